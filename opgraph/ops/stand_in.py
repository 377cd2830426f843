"""Marks the results of a saved operator that was loaded as its expansion, without the gradient rule that it had."""

from __future__ import annotations

from typing import Any

from opgraph.builder import Graph, Value
from opgraph.errors import GradientError
from opgraph.infer import Primitive, register_op

__all__: list[str] = []


@register_op("_LostGradient")
class LostGradient(Primitive):
    """Gives `y`, which the operator named `of` made from `sources`, and refuses any gradient between them."""

    of: str

    def expand(self, g: Graph, y: Value, *sources: Value) -> Value:
        return y

    def grad(self, g: Graph, dy: Value, result: Value, y: Value, *sources: Value) -> Any:
        raise GradientError(
            f"the gradient of {self.of!r} differs from its expansion's, which is all that the saved model holds; "
            "register that operator, and load the model again"
        )
