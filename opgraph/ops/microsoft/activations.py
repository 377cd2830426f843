"""onnxruntime's forms of GELU."""

from __future__ import annotations

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.infer import Primitive, register_op
from opgraph.ops.building_blocks.basics import apply

__all__ = ["Gelu"]


@register_op("com.microsoft::Gelu")
class Gelu(Primitive):
    """ONNX's exact Gelu."""

    dtypes = {"x": FLOATS}

    def expand(self, g: Graph, x: Value) -> Value:
        return apply("Gelu", x)
