"""Operators that make a tensor from attributes, sizes and a few numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, FLOAT32, FLOATS, INT64, NUMBERS, SIGNED, DType
from opgraph.errors import InferenceError
from opgraph.infer import Context, DTypeAttribute, Operand, Primitive, arithmetic, register_op
from opgraph.infer.folding import Filled
from opgraph.infer.rules import require_rank, scalar_value, size_from_values, vector_values
from opgraph.ir import Element, Ratio, Shape
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    full_like,
    reshape_like,
    sizes_at,
    sum_over,
    where,
    zero_gradient,
)

__all__ = ["Constant", "ConstantOfShape", "EyeLike", "OneHot", "Range"]

# Multiples of 2**-10 up to 2**40 subtract exactly in float64, and their quotient is not rounded across a whole number.
_FINEST, _LARGEST = 2**10, 2**40


@register_op("Constant")
class Constant(Primitive):
    """The tensor that its one attribute holds. Plain floats are float32, and plain ints are int64."""

    value: np.ndarray[Any, Any] | None = None
    value_float: float | None = None
    value_floats: Sequence[float] | None = None
    value_int: int | None = None
    value_ints: Sequence[int] | None = None

    def expand(self, g: Any) -> Any:
        forms = (
            (self.value, None),
            (self.value_float, FLOAT32),
            (self.value_floats, FLOAT32),
            (self.value_int, INT64),
            (self.value_ints, INT64),
        )
        given = [(value, dtype) for value, dtype in forms if value is not None]
        if len(given) != 1:
            raise InferenceError("needs exactly one of value, value_float, value_floats, value_int and value_ints")
        return g.constant(np.asarray(*given[0]))


@register_op("ConstantOfShape")
class ConstantOfShape(Filled):
    """A tensor of the given shape, filled with the one element of `value`; by default, a float32 zero."""

    value: np.ndarray[Any, Any] | None = None

    dtypes = {"shape": (INT64,)}
    host_inputs = ("shape",)

    @property
    def fill(self) -> Any:
        return np.float32(0) if self.value is None else self.value.flat[0]

    def infer_shape(self, ctx: Context, shape: Operand) -> Shape | None:
        sizes = vector_values(ctx, shape)
        return sizes and tuple(size_from_values(ctx, shape) if size is None else size for size in sizes)

    def infer_type(self, ctx: Context, shape: Operand) -> Any:
        if self.value is not None:
            ctx.require(self.value.size == 1, f"value must hold one element, not {self.value.size}")
        return self.fill.dtype

    def infer_values(self, ctx: Context, shape: Operand) -> list[Element] | None:
        sizes = ctx.values(shape)
        return None if sizes is None else [self.fill.item()] * math.prod(sizes)


@register_op("Range")
class Range(Primitive):
    """start, start + delta, and so on, up to but without `limit`. Halves are computed in `stash_type`."""

    stash_type: DTypeAttribute = FLOAT32

    dtypes = {"start": FLOATS + SIGNED, "limit": "start", "delta": "start"}
    host_inputs = ("start", "limit", "delta")

    def infer_shape(self, ctx: Context, start: Operand, limit: Operand, delta: Operand) -> Shape:
        ctx.require(self.stash_type in FLOATS, f"stash_type must be a float, not {self.stash_type}")
        operands = (start, limit, delta)
        values = [scalar_value(ctx, x) for x in operands]
        count = _range_length(ctx, *values)
        if count is not None:
            return (count,)
        return (size_from_values(ctx, next((x for x, value in zip(operands, values) if value is None), limit)),)

    def infer_values(self, ctx: Context, start: Operand, limit: Operand, delta: Operand) -> list[Element] | None:
        first, last, step = (scalar_value(ctx, x) for x in (start, limit, delta))
        count = _range_length(ctx, first, last, step)
        if not isinstance(count, int):
            return None

        def entry(index: int) -> Element:
            offset = arithmetic.settle(ctx, arithmetic.multiply(step, index), start.dtype)
            total = None if offset is None else arithmetic.linear(operator.add, first, offset)
            return arithmetic.settle(ctx, total, start.dtype)

        return list(map(entry, range(count)))

    @at_full_precision
    def grad(
        self, g: Graph, dy: Value, y: Value, start: Value, limit: Value, delta: Value
    ) -> tuple[Value, None, Value]:
        steps = apply("CumSum", full_like(dy, 1), 0, exclusive=True)
        return reshape_like(sum_over(dy, [0]), start), None, reshape_like(sum_over(dy * steps, [0]), delta)


def _range_length(ctx: Context, start: Element, limit: Element, delta: Element) -> Size | None:
    """max(ceil((limit - start)/delta), 0), which for floats is computed in float64. None if no formula is exact."""
    numbers = [start, limit, delta]
    if isinstance(delta, int | float):
        ctx.require(delta != 0, "delta cannot be 0")
    if all(isinstance(number, float) for number in numbers):
        steps = (limit - start) / delta
        ctx.require(math.isfinite(steps), f"cannot count from {start} to {limit} in steps of {delta}")
        return max(math.ceil(steps), 0)
    if any(isinstance(number, float | Ratio) for number in numbers):
        numbers = list(map(_in_finest_steps, numbers))
    if any(number is None for number in numbers):
        return None
    span, step = numbers[1] - numbers[0], numbers[2]
    if ctx.known(step <= 0):
        span, step = -span, -step
    if not ctx.known(step >= 0):
        return None
    ctx.require(step >= 1, "delta cannot be 0")
    return ctx.simplify(dims.maximum(dims.ceil_div(span, step), 0))


def _in_finest_steps(number: Element) -> Size | None:
    ratio = arithmetic.to_ratio(number)
    if ratio is None or _FINEST % ratio.denominator or (isinstance(number, float) and abs(number) > _LARGEST):
        return None
    return ratio.numerator * (_FINEST // ratio.denominator)


@register_op("EyeLike")
class EyeLike(Primitive):
    """A matrix of x's shape, with ones on the `k`-th diagonal above the main one, and zeros elsewhere."""

    dtype: DTypeAttribute | None = None
    k: int = 0

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        require_rank(ctx, x, 2)
        return x.shape

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return x.dtype if self.dtype is None else self.dtype

    grad = zero_gradient


@register_op("OneHot")
class OneHot(Primitive):
    """A new axis of `depth` entries: values[1] at each index, and values[0] elsewhere.

    A negative index counts from the end, and one out of range marks nothing. Floats are truncated.
    """

    axis: int = -1

    dtypes = {"indices": NUMBERS, "depth": NUMBERS, "values": ALL}
    moves = ("values",)
    host_inputs = ("depth",)

    def infer_shape(self, ctx: Context, indices: Operand, depth: Operand, values: Operand) -> Shape:
        if values.has_rank:
            ctx.require(values.size == 2, "values must hold two elements: off, then on")
        axis, given = ctx.axis(self.axis, indices.rank + 1), scalar_value(ctx, depth)
        if isinstance(given, float):
            ctx.require(math.isfinite(given), f"depth must be finite, not {given}")
        length = arithmetic.cast(ctx, given, INT64)
        return (
            *indices.shape[:axis],
            size_from_values(ctx, depth) if length is None else length,
            *indices.shape[axis:],
        )

    def infer_type(self, ctx: Context, indices: Operand, depth: Operand, values: Operand) -> DType:
        return values.dtype

    def grad(
        self, g: Graph, dy: Value, y: Value, indices: Value, depth: Value, values: Value
    ) -> tuple[None, None, Value]:
        hot = self(indices, sizes_at(y, self.axis), np.array([False, True]))
        off, on = (apply("Reshape", apply("ReduceSum", where(chosen, dy)), [1]) for chosen in (~hot, hot))
        return None, None, reshape_like(apply("Concat", off, on, axis=0), values)
