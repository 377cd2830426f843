"""Mathematical functions, element by element."""

from __future__ import annotations

import functools
import math

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dtypes import BOOL, FLOATS, INDICES, NUMBERS, DType
from opgraph.infer import Context, Flag, Operand, Primitive, arithmetic, register_op
from opgraph.infer.rules import require_scalar
from opgraph.ir import Element, Shape
from opgraph.ops.building_blocks.basics import apply, at_full_precision, cast_like, constant_of, where, zero_gradient
from opgraph.ops.elementwise import Binary, Elementwise, Unary, Variadic

__all__ = [
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Clip",
    "Cos",
    "Cosh",
    "Erf",
    "Exp",
    "Expm1",
    "IsInf",
    "IsNaN",
    "Log",
    "Log1p",
    "Mean",
    "Pow",
    "Reciprocal",
    "Round",
    "Sign",
    "Sin",
    "Sinh",
    "Sqrt",
    "Sum",
    "Tan",
    "Tanh",
]


@register_op("Pow")
class Pow(Binary):
    """a to the power of b, in the dtype of a. For an integer a, the result is truncated toward zero."""

    dtypes = {"a": FLOATS + INDICES, "b": NUMBERS}

    def infer_values(self, ctx: Context, *inputs: Operand | None) -> list[Element] | None:
        a, b = (x.tensor for x in inputs if x)
        # A float power is sure to be exact only where the kernel multiplies it out.
        multiplied = b.data is not None and b.data.size == 1 and b.data.item() in (2, 3)
        if not multiplied and (a.type.dtype in FLOATS or b.type.dtype in FLOATS):
            return None
        return super().infer_values(ctx, *inputs)

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        if not isinstance(b, int | float) or b not in range(4):
            return None
        return functools.reduce(arithmetic.multiply, [a] * int(b)) if b else 1

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        """a**0 does not change with a, nor 0**b with a positive b, though the derivatives give 0 * inf there."""
        exponent, b = constant_of(b), cast_like(b, a)
        is_square = exponent is not None and (exponent == 2).all()
        lowered = a if is_square else a ** where(b == 0, 0, b - 1)
        return dy * b * lowered, dy * y * apply("Log", where((a == 0) & (b >= 0), 1, a))


@register_op("Clip")
class Clip(Elementwise):
    """min(max(x, low), high). Either bound may be left out."""

    dtypes = {"x": NUMBERS, "low": "x", "high": "x"}

    def infer_shape(self, ctx: Context, x: Operand, low: Operand | None = None, high: Operand | None = None) -> Shape:
        require_scalar(ctx, low, high)
        return x.shape

    def element(self, ctx: Context, x: Element, low: Element, high: Element) -> Element:
        raised = x if low is None else arithmetic.linear(dims.maximum, x, low)
        return raised if high is None or raised is None else arithmetic.linear(dims.minimum, raised, high)

    def grad(
        self, g: Graph, dy: Value, y: Value, x: Value, low: Value | None = None, high: Value | None = None
    ) -> tuple[Value, Value | None, Value | None]:
        """At a bound, x gets it."""
        dlow = dhigh = None
        if high is not None:
            above = (x if low is None else apply("Max", x, low)) > high
            dy, dhigh = where(above, 0, dy), where(above, dy)
        if low is not None:
            below = x < low
            dy, dlow = where(below, 0, dy), where(below, dy)
        return dy, dlow, dhigh


@register_op("Sign")
class Sign(Unary):
    """-1, 0 or 1, as x is below, at or above 0."""

    dtypes = {"x": NUMBERS}

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.sign(x)

    grad = zero_gradient


@register_op("Round")
class Round(Unary):
    """The nearest whole number; of two as near, the even one."""

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.nearest(x)

    grad = zero_gradient


class _Test(Unary):
    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return BOOL

    grad = Primitive.grad  # none, since it gives no float


@register_op("IsNaN")
class IsNaN(_Test):
    """Whether x is NaN."""


@register_op("IsInf")
class IsInf(_Test):
    """Whether x is an infinity of a sign that is asked for."""

    detect_negative: Flag = True
    detect_positive: Flag = True


class _Total(Variadic):
    dtypes = {"first": FLOATS, "others": "first"}


@register_op("Sum")
class Sum(_Total):
    """The sum of the inputs, element by element."""

    def grad(self, g: Graph, dy: Value, y: Value, *inputs: Value) -> list[Value]:
        return [dy] * len(inputs)


@register_op("Mean")
class Mean(_Total):
    """The mean of the inputs, element by element."""

    def grad(self, g: Graph, dy: Value, y: Value, *inputs: Value) -> list[Value]:
        return [dy / len(inputs)] * len(inputs)


@register_op("Reciprocal")
class Reciprocal(Unary):
    """1 / x"""

    def derivative(self, x: Value, y: Value) -> Value:
        return -y * y


@register_op("Sqrt")
class Sqrt(Unary):
    """The square root; NaN below 0."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 0.5 / y


@register_op("Exp")
class Exp(Unary):
    """e to the power of x."""

    def derivative(self, x: Value, y: Value) -> Value:
        return y


@register_op("Expm1")
class Expm1(Unary):
    """exp(x) - 1, accurate near 0."""

    def derivative(self, x: Value, y: Value) -> Value:
        return apply("Exp", x)


@register_op("Log")
class Log(Unary):
    """The natural logarithm; NaN below 0."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / x


@register_op("Log1p")
class Log1p(Unary):
    """log(1 + x), accurate near 0."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / (1 + x)


@register_op("Erf")
class Erf(Unary):
    """The error function."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 2 / math.sqrt(math.pi) * apply("Exp", -x * x)


@register_op("Sin")
class Sin(Unary):
    """The sine of an angle in radians."""

    def derivative(self, x: Value, y: Value) -> Value:
        return apply("Cos", x)


@register_op("Cos")
class Cos(Unary):
    """The cosine of an angle in radians."""

    def derivative(self, x: Value, y: Value) -> Value:
        return -apply("Sin", x)


@register_op("Tan")
class Tan(Unary):
    """The tangent of an angle in radians."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 + y * y


@register_op("Asin")
class Asin(Unary):
    """The inverse sine; NaN outside [-1, 1]."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / apply("Sqrt", (1 - x) * (1 + x))


@register_op("Acos")
class Acos(Unary):
    """The inverse cosine; NaN outside [-1, 1]."""

    def derivative(self, x: Value, y: Value) -> Value:
        return -1 / apply("Sqrt", (1 - x) * (1 + x))


@register_op("Atan")
class Atan(Unary):
    """The inverse tangent."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / (1 + x * x)


@register_op("Sinh")
class Sinh(Unary):
    """The hyperbolic sine."""

    def derivative(self, x: Value, y: Value) -> Value:
        return apply("Cosh", x)


@register_op("Cosh")
class Cosh(Unary):
    """The hyperbolic cosine."""

    def derivative(self, x: Value, y: Value) -> Value:
        return apply("Sinh", x)


@register_op("Tanh")
class Tanh(Unary):
    """The hyperbolic tangent."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 - y * y


@register_op("Asinh")
class Asinh(Unary):
    """The inverse hyperbolic sine."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / apply("Cosh", y)


@register_op("Acosh")
class Acosh(Unary):
    """The inverse hyperbolic cosine; NaN below 1."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / apply("Sinh", y)


@register_op("Atanh")
class Atanh(Unary):
    """The inverse hyperbolic tangent; NaN outside [-1, 1]."""

    def derivative(self, x: Value, y: Value) -> Value:
        return 1 / ((1 - x) * (1 + x))
