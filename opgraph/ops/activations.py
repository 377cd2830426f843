"""Activation functions. Each keeps NaN, and gives its limit at an infinity."""

from __future__ import annotations

from typing import Literal

from opgraph.dtypes import FLOATS, NUMBERS
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import match_axes, require_rank
from opgraph.ir import Shape
from opgraph.ops.elementwise import Unary

__all__ = [
    "Celu",
    "Elu",
    "GeGLU",
    "Gelu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mish",
    "PRelu",
    "Selu",
    "Shrink",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "SwiGLU",
    "Swish",
    "ThresholdedRelu",
]


@register_op("Sigmoid")
class Sigmoid(Unary):
    """1 / (1 + exp(-x))"""


@register_op("Softplus")
class Softplus(Unary):
    """log(1 + exp(x))"""


@register_op("Softsign")
class Softsign(Unary):
    """x / (1 + |x|)"""


@register_op("Mish")
class Mish(Unary):
    """x * tanh(softplus(x))"""


@register_op("HardSwish")
class HardSwish(Unary):
    """x * clip(x/6 + 1/2, 0, 1)"""


@register_op("HardSigmoid")
class HardSigmoid(Unary):
    """clip(alpha*x + beta, 0, 1)"""

    alpha: float = 0.2
    beta: float = 0.5


@register_op("Swish")
class Swish(Unary):
    """x * sigmoid(alpha*x)"""

    alpha: float = 1.0


@register_op("Gelu")
class Gelu(Unary):
    """x times the standard normal distribution function at x, or that function's approximation by tanh."""

    approximate: Literal["none", "tanh"] = "none"


@register_op("LeakyRelu")
class LeakyRelu(Unary):
    """alpha*x below 0, and x elsewhere."""

    alpha: float = 0.01


@register_op("PRelu")
class PRelu(Primitive):
    """slope*x below 0, and x elsewhere. The slope broadcasts to the shape of x."""

    dtypes = {"x": NUMBERS, "slope": "x"}

    def infer_shape(self, ctx: Context, x: Operand, slope: Operand) -> Shape:
        if slope.has_rank:
            require_rank(ctx, slope, 0, x.rank)
            for size, wanted in zip(slope.shape[::-1], x.shape[::-1]):
                why = f"slope must broadcast to x, but has {size} where x has {wanted}"
                ctx.require((size == wanted) | (size == 1), why)
        return x.shape


@register_op("ThresholdedRelu")
class ThresholdedRelu(Unary):
    """0 up to alpha, and x above it."""

    alpha: float = 1.0


@register_op("Elu")
class Elu(Unary):
    """alpha * (exp(x) - 1) below 0, and x elsewhere."""

    alpha: float = 1.0


@register_op("Selu")
class Selu(Unary):
    """gamma * Elu(x)"""

    alpha: float = 1.6732631921768188  # ONNX's defaults are float32
    gamma: float = 1.0507010221481323


@register_op("Celu")
class Celu(Unary):
    """alpha * (exp(x/alpha) - 1) below 0, and x elsewhere."""

    alpha: float = 1.0

    def __attrs_post_init__(self) -> None:
        if not self.alpha:
            raise ValueError("alpha cannot be 0")


@register_op("Shrink")
class Shrink(Unary):
    """x + bias below -lambd, x - bias above lambd, and 0 between."""

    bias: float = 0.0
    lambd: float = 0.5

    dtypes = {"x": NUMBERS}


class _Gated(Primitive):
    dtypes = {"gate": FLOATS, "value": "gate"}

    def infer_shape(self, ctx: Context, gate: Operand, value: Operand) -> Shape:
        if not (gate.has_rank and value.has_rank):
            return gate.shape if gate.has_rank else value.shape
        require_rank(ctx, value, gate.rank)
        return tuple(match_axes(ctx, gate, axis, value, axis) for axis in range(gate.rank))


@register_op("SwiGLU")
class SwiGLU(_Gated):
    """Swish(gate) * value, for inputs of one shape."""

    alpha: float = 1.0


@register_op("GeGLU")
class GeGLU(_Gated):
    """Gelu(gate) * value, for inputs of one shape."""

    approximate: Literal["none", "tanh"] = "none"
