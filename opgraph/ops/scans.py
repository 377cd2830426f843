"""Running totals, and ranking, along an axis."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from opgraph.builder import Graph, Value
from opgraph.dtypes import INDICES, INT64, INTEGERS, NUMBERS, DType
from opgraph.infer import Context, Flag, Operand, Primitive, arithmetic, register_op
from opgraph.infer.rules import int_values, replace_axis, require_rank, require_scalar, scalar_value, size_from_values
from opgraph.ir import Element, Shape
from opgraph.ir.elements import Elements
from opgraph.ops.building_blocks.basics import apply, at_full_precision, full_like, where

__all__ = ["CumProd", "CumSum", "TopK"]


class Cumulative(Primitive):
    """With `exclusive`, an entry is left out of its own total. With `reverse`, totals run from the end."""

    exclusive: Flag = False
    reverse: Flag = False

    dtypes = {"x": NUMBERS, "axis": INDICES}
    host_inputs = ("axis",)
    neutral: ClassVar[int]  # the total of no entries
    step: ClassVar[Callable[[Element, Element], Element]]

    def infer_shape(self, ctx: Context, x: Operand, axis: Operand) -> Shape:
        require_scalar(ctx, axis)
        require_rank(ctx, x, 1, None)
        if values := int_values(ctx, axis):
            ctx.axis(values[0], x)
        return x.shape

    def infer_values(self, ctx: Context, x: Operand, axis: Operand) -> Elements | None:
        values = int_values(ctx, axis)
        if x.dtype not in INTEGERS or x.tensor.elements is None or not values:
            return None

        def step(total: Element, entry: Element) -> Element:
            known = total is not None and entry is not None
            return arithmetic.settle(ctx, type(self).step(total, entry), x.dtype) if known else None

        result = x.tensor.elements.copy()
        lines = np.moveaxis(result, values[0], -1)[..., :: -1 if self.reverse else 1]
        for index in np.ndindex(lines.shape[:-1]):
            totals = list(itertools.accumulate(lines[index], step, initial=self.neutral))
            lines[index] = totals[:-1] if self.exclusive else totals[1:]
        return result

    def _sum_back(self, dy: Value, axis: Value) -> Value:
        """For each entry, the sum of dy over the totals that it went into."""
        return apply("CumSum", dy, axis, exclusive=self.exclusive, reverse=not self.reverse)


@register_op("CumSum")
class CumSum(Cumulative):
    """The running sum along an axis."""

    neutral = 0
    step = operator.add

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, axis: Value) -> Value:
        return self._sum_back(dy, axis)


@register_op("CumProd")
class CumProd(Cumulative):
    """The running product along an axis."""

    neutral = 1
    step = arithmetic.multiply

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, axis: Value) -> Value:
        """A zero cannot be divided out, so it is left out. From the third on, even second derivatives are 0."""
        is_zero = x == 0
        zeros = apply("CumSum", apply("Cast", is_zero, to=INT64), axis, reverse=self.reverse)
        dx = self._sum_back(dy * y, axis) / where(is_zero, 1, x)
        for count in (1, 2):
            left_out = is_zero & (zeros == count)
            dx = where(left_out, self._sum_back(dy * self(where(left_out, 1, x), axis), axis), dx)
        return where(is_zero & (zeros > 2), 0, dx)


@register_op("TopK")
class TopK(Primitive):
    """The k largest or smallest entries along an axis, in order, and their indices.

    Of equal entries the earlier comes first. NaN counts as larger than any number.
    """

    axis: int = -1
    largest: Flag = True
    sorted: Flag = True  # the results are sorted either way

    dtypes = {"x": NUMBERS, "k": INDICES}
    host_inputs = ("k",)

    def infer_type(self, ctx: Context, x: Operand, k: Operand) -> tuple[DType, DType]:
        return x.dtype, INT64

    def infer_shape(self, ctx: Context, x: Operand, k: Operand) -> tuple[Shape, Shape]:
        count, axis = scalar_value(ctx, k), ctx.axis(self.axis, x)
        length = x.shape[axis]
        if count is None:
            count = size_from_values(ctx, k, high=length)
        ctx.require(count >= 0, f"k must be at least 0, not {count}")
        ctx.require(count <= length, f"k is {count}, but axis {axis} of x has only {length} entries")
        shape = replace_axis(x.shape, axis, count)
        return shape, shape

    def grad(self, g: Graph, dy: Sequence[Value], y: Sequence[Value], x: Value, k: Value) -> Value:
        return apply("ScatterElements", full_like(x, 0), y[1], dy[0], axis=self.axis)
