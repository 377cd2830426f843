"""One ONNX node on its way into a graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph import dtypes, registry
from opgraph.builder.draft import Draft
from opgraph.dims import Truth
from opgraph.dtypes import DType
from opgraph.errors import InferenceError, ModelError
from opgraph.infer import Primitive
from opgraph.infer.attributes import identity_of
from opgraph.ir import Tensor


class Operators(dict[Hashable, Primitive]):
    """A model repeats a few operators many times, and checking their attributes is slow."""

    def make(self, name: str, attributes: dict[str, Any]) -> Primitive:
        key = (
            (name, *attributes, *[v if type(v) is int else identity_of(v) for v in attributes.values()])
            if attributes
            else name
        )
        op = self.get(key)
        if op is None:
            op = self[key] = registry.lookup(name).inferer(**attributes)
        return op


@attrs.define(eq=False)
class Call:
    """An adapter changes these fields, or adds other nodes that do the same."""

    draft: Draft
    operators: Operators
    node: str
    op: str
    inputs: list[Tensor | None]
    attributes: dict[str, Any]
    outputs: Sequence[str]

    def add(self) -> Sequence[Tensor]:
        """Add the node as it now stands."""
        op, names = self._make(self.op, self.attributes), self.outputs
        for _ in range(op.optional_outputs):
            names = names if names[-1] or len(names) == 1 else names[:-1]
        return self.draft.add_node(op, self.inputs, self.node, names).outputs

    def apply(self, op: str, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """Add a helping node."""
        name = self.draft.unused_name(f"{self.node}/{op}")
        return self.draft.add_node(self._make(op, attributes), inputs, name).outputs[0]

    def constant(self, value: Any, dtype: DType = dtypes.INT64) -> Tensor:
        with np.errstate(over="ignore"):
            array = np.array(value).astype(dtypes.FLOAT32 if dtype is dtypes.UNKNOWN else dtype)
        return self.draft.add_constant(array, self.draft.unused_name(f"{self.node}/constant"))

    def input(self, index: int) -> Tensor:
        """An input that the operator cannot do without."""
        tensor = self.inputs[index] if index < len(self.inputs) else None
        if tensor is None:
            raise ModelError(f"{self.op} {self.node!r}: its input {index} is missing")
        return tensor

    def require(self, condition: Truth, why: str) -> None:
        """What the node needs of the sizes, beyond what the nodes that take its place do."""
        if not self.draft.knowledge.require(condition, why, self.node):
            raise InferenceError(f"{self.op} {self.node!r}: {why}")

    def set_input(self, index: int, tensor: Tensor | None) -> None:
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = tensor

    def _make(self, op: str, attributes: dict[str, Any]) -> Primitive:
        try:
            return self.operators.make(op, attributes)
        except InferenceError as error:
            raise InferenceError(f"{op} {self.node!r}: {str(error).removeprefix(op).lstrip(': ')}") from None
