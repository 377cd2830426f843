"""Arithmetic and casts: the elementwise operators that exporters also use on sizes."""

from __future__ import annotations

import functools
import operator
from typing import Any, Literal

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, NUMBERS, SIGNED, STORED, DType
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, arithmetic, register_op
from opgraph.ir import Element, Ratio
from opgraph.ops.building_blocks.basics import apply, at_full_precision, attains, cast_like, where, zero_gradient
from opgraph.ops.elementwise import Binary, Unary, Variadic

__all__ = ["Abs", "Add", "Cast", "CastLike", "Ceil", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Relu", "Sub"]


@register_op("Add")
class Add(Binary):
    """a + b"""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return arithmetic.linear(operator.add, a, b)

    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy


@register_op("Sub")
class Sub(Binary):
    """a - b"""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return arithmetic.linear(operator.sub, a, b)

    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, -dy


@register_op("Mul")
class Mul(Binary):
    """a * b"""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return arithmetic.multiply(a, b)

    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy * b, dy * a


@register_op("Div")
class Div(Binary):
    """a / b. Integers are truncated toward zero, and dividing one by 0 is an error."""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return arithmetic.divide(ctx, a, b)

    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy / b, -(dy / b) * y


@register_op("Mod")
class Mod(Binary):
    """The remainder of a / b, with the sign of b; with `fmod`, with the sign of a."""

    fmod: Flag = False

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        quotient = None if isinstance(a, float | Ratio) else arithmetic.truncated_quotient(ctx, a, b)
        return None if quotient is None else a - b * quotient if self.fmod else a % b

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        return dy, dy * apply("Round", (y - a) / b)


class _Extremum(Variadic):
    def grad(self, g: Graph, dy: Value, y: Value, *inputs: Value) -> list[Value]:
        """Inputs that tie share it evenly."""
        winners = [attains(x, y) for x in inputs]
        share = dy / functools.reduce(operator.add, (cast_like(won, dy) for won in winners))
        return [where(won, share) for won in winners]


@register_op("Min")
class Min(_Extremum):
    """The least of the inputs, element by element. NaN wins."""

    def element(self, ctx: Context, *elements: Element) -> Element:
        return arithmetic.linear(dims.minimum, *elements)


@register_op("Max")
class Max(_Extremum):
    """The greatest of the inputs, element by element. NaN wins."""

    def element(self, ctx: Context, *elements: Element) -> Element:
        return arithmetic.linear(dims.maximum, *elements)


@register_op("Neg")
class Neg(Unary):
    """-x"""

    dtypes = {"x": FLOATS + SIGNED}

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.linear(operator.neg, x)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return -dy


@register_op("Abs")
class Abs(Unary):
    """|x|"""

    dtypes = {"x": NUMBERS}

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.linear(abs, x)

    def derivative(self, x: Value, y: Value) -> Value:
        return apply("Sign", x)


@register_op("Relu")
class Relu(Unary):
    """max(x, 0)"""

    dtypes = {"x": FLOATS + SIGNED}

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.linear(dims.maximum, x, 0)

    def derivative(self, x: Value, y: Value) -> Value:
        return y > 0


@register_op("Floor")
class Floor(Unary):
    """The greatest whole number that is at most x."""

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.rounded(x, up=False)

    grad = zero_gradient


@register_op("Ceil")
class Ceil(Unary):
    """The least whole number that is at least x."""

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.rounded(x, up=True)

    grad = zero_gradient


@register_op("Cast")
class Cast(Unary):
    """x in another dtype. Floats are truncated toward zero; out of an integer's range, the result is undefined."""

    to: DTypeAttribute
    saturate: Flag = True  # this and round_mode concern only ONNX's 8-bit floats
    round_mode: Literal["up", "down", "nearest"] = "up"

    dtypes = {"x": STORED}

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        to: DType = self.to
        return to

    def element(self, ctx: Context, x: Element) -> Element:
        return arithmetic.cast(ctx, x, self.to)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return apply("Cast", dy, to=x.dtype)


@register_op("CastLike")
class CastLike(Primitive):
    """x in the dtype of `like`, whose shape and elements do not matter."""

    saturate: Flag = True  # as for Cast
    round_mode: Literal["up", "down", "nearest"] = "up"

    def expand(self, g: Any, x: Any, like: Any) -> Any:
        return g.apply(Cast(to=like.dtype), x)
