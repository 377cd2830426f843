"""Operators that enlarge a tensor by repeating it, or by adding a border."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, BOOL, INDICES, INT64
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import distinct_axes, int_values, require_rank, require_scalar, size_from_values, vector_values
from opgraph.ir import Element, Shape
from opgraph.ir.types import MAX_RANK
from opgraph.ops.building_blocks.basics import (
    apply,
    flat,
    full_like,
    reshape_like,
    sizes_at,
    sum_over,
    typed_like,
    where,
)
from opgraph.ops.building_blocks.moving import moved_back

__all__ = ["CenterCropPad", "Expand", "Pad", "Tile"]


@register_op("Expand")
class Expand(Primitive):
    """x broadcast against `shape`. A 1 in `shape` leaves x's size as it is."""

    dtypes = {"shape": (INT64,)}
    moves = ("x",)
    host_inputs = ("shape",)

    def infer_shape(self, ctx: Context, x: Operand, shape: Operand) -> Shape | None:
        target = vector_values(ctx, shape)
        if target is None:
            return None
        _require_not_negative(ctx, shape, target)
        result = list(ctx.broadcast(x, [1 if size is None else size for size in target]))
        for axis, size in enumerate(target, len(result) - len(target)):
            if size is None and not ctx.known(result[axis] != 1):  # only a 1 can grow
                result[axis] = size_from_values(ctx, shape)
        return tuple(result)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, shape: Value) -> Value:
        return dy


@register_op("Tile")
class Tile(Primitive):
    """x repeated along each axis, as many times as `repeats` says."""

    dtypes = {"repeats": (INT64,)}
    moves = ("x",)
    host_inputs = ("repeats",)

    def infer_shape(self, ctx: Context, x: Operand, repeats: Operand) -> Shape:
        counts = _entries(ctx, repeats, x.rank, "one for each axis of x")
        _require_not_negative(ctx, repeats, counts)
        return tuple(size_from_values(ctx, repeats) if n is None else size * n for size, n in zip(x.shape, counts))

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, repeats: Value) -> Value:
        if x.type.shape is None or 2 * len(x.shape) > MAX_RANK:
            return moved_back(self, dy, x, repeats)
        pairs = apply("Concat", apply("Unsqueeze", repeats, [1]), apply("Unsqueeze", apply("Shape", x), [1]), axis=1)
        copies = apply("Reshape", dy, flat(pairs), allowzero=True)
        return sum_over(copies, list(range(0, 2 * len(x.shape), 2)), keepdims=False)


@register_op("Pad")
class Pad(Primitive):
    """x with a border. `pads` lists the widths before each of `axes`, then those after; a negative width crops.

    Cropping comes first, so "reflect", "edge" and "wrap" repeat only elements that are kept.
    """

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"

    dtypes = {"x": ALL, "pads": (INT64,), "constant_value": "x", "axes": INDICES}
    moves = ("x", "constant_value")
    host_inputs = ("pads", "axes")

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        pads: Operand,
        constant_value: Operand | None = None,
        axes: Operand | None = None,
    ) -> Shape:
        if self.mode == "constant":
            require_scalar(ctx, constant_value)
        shape, given = list(x.shape), int_values(ctx, axes) if axes else range(x.rank)
        if given is None:
            return tuple(size_from_values(ctx, axes or pads) for _ in shape)
        chosen = distinct_axes(ctx, given, x)
        widths = _entries(ctx, pads, 2 * len(chosen), "two for each axis")
        for axis, before, after in zip(chosen, widths, widths[len(chosen) :]):
            unknown = before is None or after is None
            shape[axis] = size_from_values(ctx, pads) if unknown else self._padded(ctx, x, axis, before, after)
        return tuple(shape)

    def grad(
        self,
        g: Graph,
        dy: Value,
        y: Value,
        x: Value,
        pads: Value,
        constant_value: Value | None = None,
        axes: Value | None = None,
    ) -> tuple[Value | None, ...]:
        d_value = None
        if self.mode != "constant":
            dx = moved_back(self, dy, x, pads, None, axes)
        else:
            dx = typed_like(apply("Pad", dy, -pads, None, axes), x)
            if constant_value is not None:
                inside = apply("Pad", full_like(x, True, BOOL), pads, None, axes)
                d_value = reshape_like(apply("ReduceSum", where(typed_like(inside, dy), 0, dy)), constant_value)
        return (dx,) if constant_value is None else (dx, None, d_value)

    def _padded(self, ctx: Context, x: Operand, axis: int, before: Size, after: Size) -> Size:
        length = x.shape[axis]
        padded = length + before + after
        ctx.require(padded >= 0, f"pads crop more than axis {axis} of x has, which is {length}")
        if self.mode != "constant" and not ctx.known((before <= 0) & (after <= 0)):
            kept = length + dims.minimum(before, 0) + dims.minimum(after, 0)
            ctx.require((kept >= 1) | (padded == 0), f"the mode {self.mode!r} needs an element on axis {axis} of x")
        return padded


@register_op("CenterCropPad")
class CenterCropPad(Primitive):
    """x cropped, or padded with zeros, about its centre, to the sizes `shape` on `axes`. An odd one goes at the end."""

    axes: Sequence[int] | None = None

    dtypes = {"shape": INDICES}
    moves = ("x",)
    host_inputs = ("shape",)

    def infer_shape(self, ctx: Context, x: Operand, shape: Operand) -> Shape:
        result, axes = list(x.shape), distinct_axes(ctx, range(x.rank) if self.axes is None else self.axes, x)
        sizes = _entries(ctx, shape, len(axes), "one for each axis")
        _require_not_negative(ctx, shape, sizes)
        for axis, size in zip(axes, sizes):
            result[axis] = size_from_values(ctx, shape) if size is None else size
        return tuple(result)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, shape: Value) -> Value:
        sizes = apply("Shape", x) if self.axes is None else sizes_at(x, g.constant(self.axes, INT64))
        return typed_like(g.apply(self, dy, sizes), x)


def _entries(ctx: Context, vector: Operand, count: int, what: str) -> tuple[Element, ...]:
    """The elements of a vector that must have `count` of them, with None for each unknown one."""
    if vector.has_rank:
        require_rank(ctx, vector, 1)
        ctx.require(vector.size == count, f"{vector.name} must have {count} entries, {what}, not {vector.size}")
    return ctx.values(vector, partial=True) or (None,) * count


def _require_not_negative(ctx: Context, vector: Operand, entries: Sequence[Element]) -> None:
    for index, entry in enumerate(entries):
        if entry is not None and not ctx.known(entry >= 0):
            ctx.require(entry >= 0, f"{vector.name}[{index}] is {entry}; it cannot be negative")
