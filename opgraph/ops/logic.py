"""Comparisons, logic and Where."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, ClassVar

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dtypes import ALL, BOOL, DType
from opgraph.infer import Context, Operand, Primitive, arithmetic, register_op
from opgraph.ir import Element, Shape
from opgraph.ops.building_blocks.basics import where
from opgraph.ops.elementwise import Binary, Elementwise, Unary

__all__ = ["And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where", "Xor"]


class _Comparison(Binary):
    compare: ClassVar[Callable[..., Any]]

    def infer_type(self, ctx: Context, a: Operand, b: Operand) -> DType:
        return BOOL

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return arithmetic.linear(type(self).compare, a, b)


@register_op("Equal")
class Equal(_Comparison):
    """a == b"""

    dtypes = {"a": ALL, "b": "a"}
    compare = operator.eq


@register_op("Less")
class Less(_Comparison):
    """a < b"""

    compare = operator.lt


@register_op("LessOrEqual")
class LessOrEqual(_Comparison):
    """a <= b"""

    compare = operator.le


@register_op("Greater")
class Greater(_Comparison):
    """a > b"""

    compare = operator.gt


@register_op("GreaterOrEqual")
class GreaterOrEqual(_Comparison):
    """a >= b"""

    compare = operator.ge


class _Logical(Binary):
    dtypes = {"a": (BOOL,), "b": "a"}


@register_op("And")
class And(_Logical):
    """a and b"""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return a & b


@register_op("Or")
class Or(_Logical):
    """a or b"""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return a | b


@register_op("Xor")
class Xor(_Logical):
    """a or b, but not both"""

    def element(self, ctx: Context, a: Element, b: Element) -> Element:
        return (a | b) & dims.negate(a & b)


@register_op("Not")
class Not(Unary):
    """not x"""

    dtypes = {"x": (BOOL,)}

    def element(self, ctx: Context, x: Element) -> Element:
        return dims.negate(x)

    grad = Primitive.grad  # none, since it gives no float


@register_op("Where")
class Where(Elementwise):
    """x where the condition holds, and y elsewhere."""

    dtypes = {"condition": (BOOL,), "x": ALL, "y": "x"}
    takes_unknown_elements = True

    def infer_shape(self, ctx: Context, condition: Operand, x: Operand, y: Operand) -> Shape:
        return ctx.broadcast(condition, x, y)

    def infer_type(self, ctx: Context, condition: Operand, x: Operand, y: Operand) -> DType:
        return x.dtype

    def element(self, ctx: Context, condition: Element, x: Element, y: Element) -> Element:
        return None if condition is None else arithmetic.select(ctx, condition, x, y)

    def grad(self, g: Graph, dy: Value, y: Value, condition: Value, *branches: Value) -> tuple[None, Value, Value]:
        return None, where(condition, dy), where(condition, 0, dy)
