"""Operators that cut tensors along an axis, or join them."""

from __future__ import annotations

from typing import Any

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, INDICES, INT64, DType
from opgraph.infer import Context, Operand, Primitive, arithmetic, register_op
from opgraph.infer.rules import (
    distinct_axes,
    int_values,
    match_axes,
    replace_axis,
    require_rank,
    size_from_values,
    vector_values,
)
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, cast_like, constant_of, sizes_at, typed_like, where
from opgraph.ops.building_blocks.moving import gathered_back, moved_back

__all__ = ["Concat", "Gather", "Slice", "Split"]

_NO_LIMIT = 2**62  # a bound past any real size
_LIKELY_NO_LIMIT = 10**9  # what some exporters write for "to the end"


@register_op("Concat")
class Concat(Primitive):
    """The inputs joined along an axis."""

    axis: int

    dtypes = {"first": ALL, "others": "first"}
    moves = ("first", "others")

    def infer_shape(self, ctx: Context, first: Operand, *others: Operand) -> Shape:
        ranked = [x for x in (first, *others) if x.has_rank] or [first]
        axis = ctx.axis(self.axis, ranked[0])
        for x in ranked[1:]:
            require_rank(ctx, x, ranked[0].rank)
            for other_axis in range(x.rank):
                if other_axis != axis:
                    match_axes(ctx, ranked[0], other_axis, x, other_axis)
        length = dims.sum_of(x.shape[axis] for x in ranked)
        if len(ranked) <= len(others):
            length = ctx.fresh_size(low=length, why="the rank of an input is unknown")
        return replace_axis(ranked[0].shape, axis, length)

    def grad(self, g: Graph, dy: Value, y: Value, first: Value, *others: Value) -> list[Value]:
        inputs = (first, *others)
        parts = g.apply("Split", dy, [sizes_at(x, [self.axis]) for x in inputs], axis=self.axis)
        return list(map(typed_like, parts, inputs))


@register_op("Split")
class Split(Primitive):
    """x cut along an axis into parts of the sizes `split`, or into `num_outputs` parts, the last perhaps shorter."""

    axis: int = 0
    num_outputs: int | None = None

    dtypes = {"split": (INT64,)}
    variadic_outputs = True
    moves = ("x",)
    host_inputs = ("split",)

    def infer_shape(self, ctx: Context, x: Operand, split: Operand | None = None) -> list[Shape]:
        count, axis = self._count(ctx, split), ctx.axis(self.axis, x)
        length = x.shape[axis]
        if split is None:
            part = ctx.simplify(dims.ceil_div(length, count))
            sizes = [part] * (count - 1) + [length - part * (count - 1)]
            ctx.require(sizes[-1] >= 0, f"axis {axis} of x, of size {length}, must hold {count - 1} parts of {part}")
        else:
            given = vector_values(ctx, split) or (None,) * count
            ctx.require(split.shape[0] == count, f"split must have a size for each of the {count} outputs")
            sizes = [size_from_values(ctx, split, high=length) if size is None else size for size in given]
            ctx.require(dims.all_of(size >= 0 for size in sizes), "the sizes in split cannot be negative")
            if all(size is not None for size in given):
                ctx.require(sum(sizes) == length, f"the sizes {sizes} must add up to x[{axis}], which is {length}")
        return [replace_axis(x.shape, axis, size) for size in sizes]

    def infer_type(self, ctx: Context, x: Operand, split: Operand | None = None) -> tuple[DType, ...]:
        return (x.dtype,) * self._count(ctx, split)

    def grad(self, g: Graph, dy: tuple[Value, ...], y: object, x: Value, split: Value | None = None) -> Value:
        return typed_like(apply("Concat", *dy, axis=self.axis), x)

    def _count(self, ctx: Context, split: Operand | None) -> int:
        ctx.require(split is None or self.num_outputs is None, "takes split or num_outputs, not both")
        listed = split.size if split and split.type.is_static else None
        count = next((n for n in (self.num_outputs, listed, ctx.outputs) if isinstance(n, int)), None)
        if count is None or not 1 <= count <= 2**16:
            ctx.fail("needs num_outputs, or a split of known length, for 1 to 65536 parts")
        return count


@register_op("Slice")
class Slice(Primitive):
    """x[start:end:step] on each of `axes`. Negative bounds count from the end, and all are clamped."""

    dtypes = {"starts": INDICES, "ends": INDICES, "axes": INDICES, "steps": INDICES}
    moves = ("x",)
    host_inputs = ("starts", "ends", "axes", "steps")

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        starts: Operand,
        ends: Operand,
        axes: Operand | None = None,
        steps: Operand | None = None,
    ) -> Shape:
        shape = list(x.shape)
        for other in filter(None, (ends, axes, steps)):
            require_rank(ctx, other, 1)
            require_rank(ctx, starts, 1)
            match_axes(ctx, starts, 0, other, 0)
        firsts, lasts = vector_values(ctx, starts), vector_values(ctx, ends)
        strides = vector_values(ctx, steps) if steps else (1,) * len(firsts or ())
        chosen = int_values(ctx, axes) if axes else range(len(firsts or ()))
        if firsts is None or lasts is None or strides is None or chosen is None:
            return tuple(size_from_values(ctx, axes or starts, high=size) for size in shape)
        for axis, start, end, step in zip(distinct_axes(ctx, chosen, x), firsts, lasts, strides):
            if start is None or end is None or not isinstance(step, int):
                unknown = starts if start is None else ends if end is None else steps
                shape[axis] = size_from_values(ctx, unknown or starts, high=shape[axis])
            else:
                ctx.require(step != 0, "a step cannot be 0")
                shape[axis] = _slice_length(ctx, shape[axis], start, end, step)
        return tuple(shape)

    def grad(
        self,
        g: Graph,
        dy: Value,
        y: Value,
        x: Value,
        starts: Value,
        ends: Value,
        axes: Value | None = None,
        steps: Value | None = None,
    ) -> Value:
        strides = constant_of(steps)
        if not starts.type.is_static or (steps is not None and (strides is None or (strides != 1).any())):
            return moved_back(self, dy, x, starts, ends, axes, steps)
        leading = g.constant(list(range(*starts.type.static_shape)), INT64)
        starts, axes = cast_like(starts, leading), leading if axes is None else cast_like(axes, leading)
        lengths = sizes_at(x, axes)
        if constant_of(starts) is not None:  # a formula with the least integer in it might overflow
            starts = where(starts > -_NO_LIMIT, starts)
        before = apply("Max", apply("Min", starts, lengths) + lengths * apply("Cast", starts < 0, to=INT64), 0)
        pads = apply("Concat", before, lengths - before - sizes_at(dy, axes), axis=0)
        return typed_like(apply("Pad", dy, pads, None, axes), x)


def _slice_length(ctx: Context, length: Size, start: Size, end: Size, step: int) -> Size:
    """Each clamp is one more candidate for the distance covered, and the shortest candidate holds."""
    first, last = _position(ctx, start, length), _position(ctx, end, length)
    if step > 0:
        distances = [stop - begin for stop in (last, length) for begin in (first, 0)]
    else:
        distances = [begin - stop for begin in (dims.maximum(first, 0), length - 1) for stop in (last, -1)]
    distance = ctx.simplify(dims.minimum(*distances))
    count = dims.minimum(distance, 1) if abs(step) >= _NO_LIMIT else dims.ceil_div(distance, abs(step))
    return ctx.simplify(dims.maximum(count, 0))


def _position(ctx: Context, index: Size, length: Size) -> Size:
    """An index counted from the front, not yet clamped."""
    if not isinstance(index, int):
        position: Size = arithmetic.select(ctx, index < 0, index + length, index)
        return position
    if abs(index) >= _NO_LIMIT or (
        abs(index) >= _LIKELY_NO_LIMIT and ctx.assume(length < abs(index), "a Slice's bound")
    ):
        return length if index > 0 else -1
    return index + length if index < 0 else index


@register_op("Gather")
class Gather(Primitive):
    """The slices of x at `indices` along an axis. A negative index counts from the end."""

    axis: int = 0

    dtypes = {"indices": INDICES}
    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand, indices: Operand) -> Shape:
        axis = ctx.axis(self.axis, x)
        length, known = x.shape[axis], indices.tensor
        extremes: list[Any]
        if known.data is not None:
            extremes = [int(known.data.min()), int(known.data.max())] if known.data.size else []
        else:
            extremes = [] if known.elements is None else [index for index in known.elements.flat if index is not None]
        for index in extremes:
            why = f"the index {index} must be in range for axis {axis} of x, of size {length}"
            ctx.require((index >= -length) & (index < length), why)
        return replace_axis(x.shape, axis, *indices.shape)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, indices: Value) -> Value:
        if self.axis >= 0 and x.type.shape is None:
            return moved_back(self, dy, x, indices)
        return gathered_back(dy, x, indices, self.axis if self.axis < 0 else self.axis - len(x.shape))
