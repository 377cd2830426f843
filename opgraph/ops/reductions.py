"""Operators that reduce some axes to one element each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dtypes import ALL, FLOATS, INDICES, INT64, INTEGERS, NUMBERS, DType
from opgraph.infer import Context, Flag, Operand, Primitive, arithmetic, register_op
from opgraph.infer.folding import elements_of
from opgraph.infer.rules import (
    distinct_axes,
    int_values,
    reduced_shape,
    require_rank,
    size_from_values,
    sizes_from_vector,
)
from opgraph.ir import Element, Shape
from opgraph.ir.types import format_shape
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    attains,
    cast_like,
    count_per,
    expand_like,
    known,
    sum_over,
    where,
)

__all__ = [
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSum",
    "ReduceSumSquare",
    "SumTo",
]


class Reduction(Primitive):
    """With no axes, or an empty list, it reduces all of them; or none, if `noop_with_empty_axes`."""

    keepdims: Flag = True
    noop_with_empty_axes: Flag = False

    dtypes = {"x": NUMBERS, "axes": INDICES}
    host_inputs = ("axes",)
    carries: ClassVar[tuple[DType, ...]] = ()  # the dtypes in which `combine` is exact, whatever the order

    def combine(self, elements: Sequence[Element]) -> Element:
        """One element of the output as a formula, from at least one of the input."""
        raise NotImplementedError

    def chosen_axes(self, given: Sequence[int], rank: int) -> tuple[int, ...]:
        """The axes that are reduced, when the input `axes` holds these."""
        return tuple(given if given or self.noop_with_empty_axes else range(rank))

    def infer_shape(self, ctx: Context, x: Operand, axes: Operand | None = None) -> Shape | None:
        given = _given_axes(ctx, axes)
        if axes is not None and given is None:
            return self._shape_for_unknown_axes(ctx, x, axes)
        if not (given or self.noop_with_empty_axes or self.keepdims):
            return ()
        return reduced_shape(x.shape, distinct_axes(ctx, self.chosen_axes(given or (), x.rank), x), self.keepdims)

    def infer_values(self, ctx: Context, x: Operand, axes: Operand | None = None) -> list[Element] | None:
        if x.dtype not in self.carries or x.tensor.elements is None:
            return None
        given, elements = _given_axes(ctx, axes), elements_of(x.tensor)
        if given is None or elements is None or not elements.size:
            return None
        gone = distinct_axes(ctx, self.chosen_axes(given, x.rank), x)
        kept = [axis for axis in range(x.rank) if axis not in gone]
        groups = elements.transpose(kept + gone).reshape(-1, dims.product(elements.shape[axis] for axis in gone))
        return [
            None if any(e is None for e in group) else arithmetic.settle(ctx, self.combine(group), x.dtype)
            for group in groups.tolist()
        ]

    def unreduced(self, y: Value, x: Value, axes: Value | None) -> Value:
        """The output, or its gradient, in a shape that broadcasts to that of x."""
        if self.keepdims or axes is None or known(y, axes.type.shape is not None and dims.product(axes.shape) == 0):
            return y
        return apply("Unsqueeze", y, apply("Cast", axes, to=INT64))

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        """dy/dx for each element of x. Here y has kept its axes."""
        raise NotImplementedError

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, axes: Value | None = None) -> Value:
        return expand_like(self.unreduced(dy, x, axes) * self.derivative(x, self.unreduced(y, x, axes), axes), x)

    def _alike(self, op: str, x: Value, axes: Value | None) -> Value:
        """Another reduction over the same axes, which it keeps."""
        return apply(op, x, axes, noop_with_empty_axes=self.noop_with_empty_axes)

    def _shape_for_unknown_axes(self, ctx: Context, x: Operand, axes: Operand) -> Shape | None:
        count = axes.size if axes.has_rank else None
        if count is not None:
            ctx.require(count <= x.rank, f"axes must name at most the {x.rank} axes of x")
        if isinstance(count, int) and count == x.rank:
            return reduced_shape(x.shape, range(x.rank), self.keepdims)
        if self.keepdims:
            return tuple(
                1 if ctx.known(size == 1) else size_from_values(ctx, axes, high=dims.maximum(size, 1))
                for size in x.shape
            )
        return tuple(size_from_values(ctx, axes) for _ in range(x.rank - count)) if isinstance(count, int) else None


def _given_axes(ctx: Context, axes: Operand | None) -> tuple[int, ...] | None:
    if axes is not None and axes.has_rank:
        require_rank(ctx, axes, 0, 1)
    return () if axes is None or (axes.has_rank and ctx.known(axes.size == 0)) else int_values(ctx, axes)


@register_op("ReduceSum")
class ReduceSum(Reduction):
    """The sum over the axes; 0 of no elements."""

    carries = INTEGERS

    def combine(self, elements: Sequence[Element]) -> Element:
        return dims.sum_of(elements)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, axes: Value | None = None) -> Value:
        return apply("Expand", self.unreduced(dy, x, axes), apply("Shape", x))


@register_op("ReduceProd")
class ReduceProd(Reduction):
    """The product over the axes; 1 of no elements."""

    carries = INTEGERS

    def combine(self, elements: Sequence[Element]) -> Element:
        return functools.reduce(arithmetic.multiply, elements)

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        """The product of the others. For one of two zeros that is the other, whose own gradient is not 0."""
        is_zero = x == 0
        nonzero, zeros = where(is_zero, 1, x), where(is_zero, x)
        count = self._alike("ReduceSum", cast_like(is_zero, x), axes)
        other_zeros = where(count == 1, 1, where(count == 2, self._alike("ReduceSum", zeros, axes) - zeros))
        return where(is_zero, other_zeros * self._alike("ReduceProd", nonzero, axes), y / nonzero)


class _Extremum(Reduction):
    dtypes = {"x": ALL, "axes": INDICES}
    carries = NUMBERS

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        """Elements that tie share it evenly."""
        winners = cast_like(attains(x, y), x)
        return winners / self._alike("ReduceSum", winners, axes)


@register_op("ReduceMin")
class ReduceMin(_Extremum):
    """The least element over the axes; the dtype's highest value of no elements. NaN wins."""

    def combine(self, elements: Sequence[Element]) -> Element:
        return arithmetic.linear(dims.minimum, *elements)


@register_op("ReduceMax")
class ReduceMax(_Extremum):
    """The greatest element over the axes; the dtype's lowest value of no elements. NaN wins."""

    def combine(self, elements: Sequence[Element]) -> Element:
        return arithmetic.linear(dims.maximum, *elements)


@register_op("ReduceMean")
class ReduceMean(Reduction):
    """The mean over the axes, truncated toward zero for integers. Of no elements it is NaN, or 0 for integers."""

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        return 1 / count_per(x, y)


@register_op("ReduceL1")
class ReduceL1(Reduction):
    """The sum of |x| over the axes."""

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        return apply("Sign", x)


@register_op("ReduceL2")
class ReduceL2(Reduction):
    """The square root of the sum of squares over the axes."""

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        return x / where(y == 0, 1, y)


@register_op("ReduceSumSquare")
class ReduceSumSquare(Reduction):
    """The sum of squares over the axes."""

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        return 2 * x


class _Logarithmic(Reduction):
    dtypes = {"x": FLOATS, "axes": INDICES}


@register_op("ReduceLogSum")
class ReduceLogSum(_Logarithmic):
    """The logarithm of the sum over the axes; -inf of no elements."""

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        return 1 / self._alike("ReduceSum", x, axes)


@register_op("ReduceLogSumExp")
class ReduceLogSumExp(_Logarithmic):
    """log(sum(exp(x))) over the axes, without overflow; -inf of no elements."""

    def derivative(self, x: Value, y: Value, axes: Value | None) -> Value:
        weights = apply("Exp", x - y)
        return weights / self._alike("ReduceSum", weights, axes)  # which undoes the rounding of a large y


@register_op("SumTo")
class SumTo(Primitive):
    """x summed over the axes along which `shape` broadcasts to it. It is the gradient of broadcasting."""

    dtypes = {"x": NUMBERS, "shape": (INT64,)}
    host_inputs = ("shape",)

    def infer_shape(self, ctx: Context, x: Operand, shape: Operand) -> Shape | None:
        sizes = sizes_from_vector(ctx, shape)
        if sizes is not None and x.has_rank:
            why = f"shape, {format_shape(sizes)}, must broadcast to the shape of x"
            ctx.require(len(sizes) <= x.rank, why)
            ctx.require(dims.all_of((a == b) | (a == 1) for a, b in zip(sizes[::-1], x.shape[::-1])), why)
        return sizes

    def expand(self, g: Graph, x: Value, shape: Value) -> Value:
        given = apply("Shape", x)
        missing = apply("Shape", given) - apply("Shape", shape)
        padded = apply("Concat", apply("Expand", g.constant(1), missing), shape, axis=0)
        axes = apply("Squeeze", apply("NonZero", padded != given), [0])
        return apply("Reshape", sum_over(x, axes), shape, allowzero=True)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, shape: Value) -> Value:
        return apply("Expand", dy, apply("Shape", x))
