"""onnxruntime's forms of GELU."""

from __future__ import annotations

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, plus

__all__ = ["BiasGelu", "FastGelu", "Gelu", "QuickGelu"]


def _biased_shape(ctx: Context, x: Operand, bias: Operand | None) -> Shape:
    if bias is not None:
        require_rank(ctx, x, 1, None)
        require_shape(ctx, bias, x.shape[-1:])
    return x.shape


@register_op("com.microsoft::Gelu")
class Gelu(Primitive):
    """ONNX's exact Gelu."""

    dtypes = {"x": FLOATS}

    def expand(self, g: Graph, x: Value) -> Value:
        return apply("Gelu", x)


@register_op("com.microsoft::BiasGelu")
class BiasGelu(Primitive):
    """The exact Gelu of x plus a bias along its last axis."""

    dtypes = {"x": FLOATS, "bias": "x"}

    def infer_shape(self, ctx: Context, x: Operand, bias: Operand) -> Shape:
        return _biased_shape(ctx, x, bias)

    def expand(self, g: Graph, x: Value, bias: Value) -> Value:
        return apply("Gelu", x + bias)


@register_op("com.microsoft::FastGelu")
class FastGelu(Primitive):
    """Gelu's approximation by tanh, of x plus a bias along its last axis."""

    dtypes = {"x": FLOATS, "bias": "x"}

    def infer_shape(self, ctx: Context, x: Operand, bias: Operand | None = None) -> Shape:
        return _biased_shape(ctx, x, bias)

    def expand(self, g: Graph, x: Value, bias: Value | None = None) -> Value:
        return apply("Gelu", plus(x, bias), approximate="tanh")


@register_op("com.microsoft::QuickGelu")
class QuickGelu(Primitive):
    """x * sigmoid(alpha*x)"""

    alpha: float = 1.702

    dtypes = {"x": FLOATS}

    def expand(self, g: Graph, x: Value) -> Value:
        return apply("Swish", x, alpha=self.alpha)
