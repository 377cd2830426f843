"""Activation functions. Each keeps NaN, and gives its limit at an infinity."""

from __future__ import annotations

import math
from typing import Literal

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, NUMBERS
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import match_axes, require_broadcasts_to, require_rank
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, at_full_precision, cast_like, where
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


def _bounded(x: Value) -> Value:
    """A gate is fully open or shut long before this bound, and an infinity times its slope of 0 would be NaN."""
    return apply("Clip", x, -1000, 1000)


def _sigmoid_gate_slope(inner: Value, stretched: Value) -> Value:
    """The derivative of x * sigmoid(inner), where `stretched` is x times the derivative of `inner`."""
    gate = apply("Sigmoid", inner)
    return gate * (1 + stretched * (1 - gate))


def _exponential_slope(x: Value, alpha: float, rate: float = 1) -> Value:
    return where(x > 0, 1, alpha * apply("Exp", apply("Min", x, 0) * rate))


@register_op("Sigmoid")
class Sigmoid(Unary):
    """1 / (1 + exp(-x))"""

    def derivative(self, x: Value, y: Value) -> Value:
        return y * (1 - y)


@register_op("Softplus")
class Softplus(Unary):
    """log(1 + exp(x))"""

    def derivative(self, x: Value, y: Value) -> Value:
        return apply("Sigmoid", x)


@register_op("Softsign")
class Softsign(Unary):
    """x / (1 + |x|)"""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / (1 + abs(x)) ** 2


@register_op("Mish")
class Mish(Unary):
    """x * tanh(softplus(x))"""

    def derivative(self, x: Value, y: Value) -> Value:
        gate = apply("Tanh", apply("Softplus", x))
        return gate + _bounded(x) * apply("Sigmoid", x) * (1 - gate * gate)


@register_op("HardSwish")
class HardSwish(Unary):
    """x * clip(x/6 + 1/2, 0, 1)"""

    def derivative(self, x: Value, y: Value) -> Value:
        return where(x <= -3, 0, where(x < 3, x / 3 + 0.5, 1))


@register_op("HardSigmoid")
class HardSigmoid(Unary):
    """clip(alpha*x + beta, 0, 1)"""

    alpha: float = 0.2
    beta: float = 0.5

    def derivative(self, x: Value, y: Value) -> Value:
        return cast_like((y > 0) & (y < 1), x) * self.alpha


@register_op("Swish")
class Swish(Unary):
    """x * sigmoid(alpha*x)"""

    alpha: float = 1.0

    def derivative(self, x: Value, y: Value) -> Value:
        inner = _bounded(x if self.alpha == 1 else self.alpha * x)
        return _sigmoid_gate_slope(inner, inner)


@register_op("Gelu")
class Gelu(Unary):
    """x times the standard normal distribution function at x, or that function's approximation by tanh."""

    approximate: Literal["none", "tanh"] = "none"

    def derivative(self, x: Value, y: Value) -> Value:
        x = _bounded(x)
        if self.approximate == "tanh":
            linear, cubic = math.sqrt(8 / math.pi) * x, 0.044715 * x * x
            return _sigmoid_gate_slope(linear * (1 + cubic), linear * (1 + 3 * cubic))
        density = apply("Exp", -0.5 * x * x) / math.sqrt(2 * math.pi)
        return 0.5 + 0.5 * apply("Erf", x * math.sqrt(0.5)) + x * density


@register_op("LeakyRelu")
class LeakyRelu(Unary):
    """alpha*x below 0, and x elsewhere."""

    alpha: float = 0.01

    def derivative(self, x: Value, y: Value) -> Value:
        return where(x > 0, x.graph.constant(1, x.dtype), self.alpha)


@register_op("PRelu")
class PRelu(Primitive):
    """slope*x below 0, and x elsewhere. The slope broadcasts to the shape of x."""

    dtypes = {"x": NUMBERS, "slope": "x"}

    def infer_shape(self, ctx: Context, x: Operand, slope: Operand) -> Shape:
        if slope.has_rank:
            require_rank(ctx, slope, 0, x.rank)
        require_broadcasts_to(ctx, slope, x.shape, "x, which is ")
        return x.shape

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, slope: Value) -> tuple[Value, Value]:
        return where(x > 0, dy, dy * slope), dy * apply("Min", x, 0)


@register_op("ThresholdedRelu")
class ThresholdedRelu(Unary):
    """0 up to alpha, and x above it."""

    alpha: float = 1.0

    def derivative(self, x: Value, y: Value) -> Value:
        return x > self.alpha


@register_op("Elu")
class Elu(Unary):
    """alpha * (exp(x) - 1) below 0, and x elsewhere."""

    alpha: float = 1.0

    def derivative(self, x: Value, y: Value) -> Value:
        return _exponential_slope(x, self.alpha)


@register_op("Selu")
class Selu(Unary):
    """gamma * Elu(x)"""

    alpha: float = 1.6732631921768188  # ONNX's defaults are float32
    gamma: float = 1.0507010221481323

    def derivative(self, x: Value, y: Value) -> Value:
        return self.gamma * _exponential_slope(x, self.alpha)


@register_op("Celu")
class Celu(Unary):
    """alpha * (exp(x/alpha) - 1) below 0, and x elsewhere."""

    alpha: float = 1.0

    def __attrs_post_init__(self) -> None:
        if not self.alpha:
            raise ValueError("alpha cannot be 0")

    def derivative(self, x: Value, y: Value) -> Value:
        return _exponential_slope(x, 1, 1 / self.alpha)


@register_op("Shrink")
class Shrink(Unary):
    """x + bias below -lambd, x - bias above lambd, and 0 between."""

    bias: float = 0.0
    lambd: float = 0.5

    dtypes = {"x": NUMBERS}

    def derivative(self, x: Value, y: Value) -> Value:
        return abs(x) > self.lambd


class _Gated(Primitive):
    dtypes = {"gate": FLOATS, "value": "gate"}

    def infer_shape(self, ctx: Context, gate: Operand, value: Operand) -> Shape:
        if not (gate.has_rank and value.has_rank):
            return gate.shape if gate.has_rank else value.shape
        require_rank(ctx, value, gate.rank)
        return tuple(match_axes(ctx, gate, axis, value, axis) for axis in range(gate.rank))

    def activation(self) -> Unary:
        raise NotImplementedError

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, gate: Value, value: Value) -> tuple[Value, Value]:
        opened = self.activation()(gate)
        return dy * value * self.activation().derivative(gate, opened), dy * opened


@register_op("SwiGLU")
class SwiGLU(_Gated):
    """Swish(gate) * value, for inputs of one shape."""

    alpha: float = 1.0

    def activation(self) -> Unary:
        return Swish(alpha=self.alpha)


@register_op("GeGLU")
class GeGLU(_Gated):
    """Gelu(gate) * value, for inputs of one shape."""

    approximate: Literal["none", "tanh"] = "none"

    def activation(self) -> Unary:
        return Gelu(approximate=self.approximate)
