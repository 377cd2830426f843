"""Mathematical functions, element by element."""

from __future__ import annotations

import functools

from opgraph import dims
from opgraph.dtypes import BOOL, FLOATS, INDICES, NUMBERS, DType
from opgraph.infer import Context, Flag, Operand, arithmetic, register_op
from opgraph.infer.rules import require_scalar
from opgraph.ir import Element, Shape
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


@register_op("Sign")
class Sign(Unary):
    """-1, 0 or 1, as x is below, at or above 0."""

    dtypes = {"x": NUMBERS}

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.sign(x)


@register_op("Round")
class Round(Unary):
    """The nearest whole number; of two as near, the even one."""

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.nearest(x)


class _Test(Unary):
    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return BOOL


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


@register_op("Mean")
class Mean(_Total):
    """The mean of the inputs, element by element."""


@register_op("Reciprocal")
class Reciprocal(Unary):
    """1 / x"""


@register_op("Sqrt")
class Sqrt(Unary):
    """The square root; NaN below 0."""


@register_op("Exp")
class Exp(Unary):
    """e to the power of x."""


@register_op("Expm1")
class Expm1(Unary):
    """exp(x) - 1, accurate near 0."""


@register_op("Log")
class Log(Unary):
    """The natural logarithm; NaN below 0."""


@register_op("Log1p")
class Log1p(Unary):
    """log(1 + x), accurate near 0."""


@register_op("Erf")
class Erf(Unary):
    """The error function."""


@register_op("Sin")
class Sin(Unary):
    """The sine of an angle in radians."""


@register_op("Cos")
class Cos(Unary):
    """The cosine of an angle in radians."""


@register_op("Tan")
class Tan(Unary):
    """The tangent of an angle in radians."""


@register_op("Asin")
class Asin(Unary):
    """The inverse sine; NaN outside [-1, 1]."""


@register_op("Acos")
class Acos(Unary):
    """The inverse cosine; NaN outside [-1, 1]."""


@register_op("Atan")
class Atan(Unary):
    """The inverse tangent."""


@register_op("Sinh")
class Sinh(Unary):
    """The hyperbolic sine."""


@register_op("Cosh")
class Cosh(Unary):
    """The hyperbolic cosine."""


@register_op("Tanh")
class Tanh(Unary):
    """The hyperbolic tangent."""


@register_op("Asinh")
class Asinh(Unary):
    """The inverse hyperbolic sine."""


@register_op("Acosh")
class Acosh(Unary):
    """The inverse hyperbolic cosine; NaN below 1."""


@register_op("Atanh")
class Atanh(Unary):
    """The inverse hyperbolic tangent; NaN outside [-1, 1]."""
