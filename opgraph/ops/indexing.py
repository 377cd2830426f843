"""Operators that read or write elements at places that another tensor lists."""

from __future__ import annotations

from typing import Literal

from opgraph.builder import Graph, Value
from opgraph.dtypes import ALL, BOOL, INDICES, INT64, DType
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import match_axes, require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, full_like, known, recast, reshape_like, typed_like, where
from opgraph.ops.building_blocks.moving import added_at, moved_back, numbered

__all__ = ["GatherElements", "GatherND", "ScatterElements", "ScatterND", "TensorScatter"]


@register_op("GatherElements")
class GatherElements(Primitive):
    """For each place in `indices`, the element of x at that place, but with the index found there on `axis`."""

    axis: int = 0

    dtypes = {"indices": INDICES}
    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand, indices: Operand) -> Shape:
        _require_within(ctx, indices, x, self.axis)
        return indices.shape

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, indices: Value) -> Value:
        return apply("ScatterElements", full_like(x, 0), indices, dy, axis=self.axis, reduction="add")


@register_op("GatherND")
class GatherND(Primitive):
    """The slices of x that the rows of `indices` address. The two share their first `batch_dims` axes."""

    batch_dims: int = 0

    dtypes = {"indices": INDICES}
    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand, indices: Operand) -> Shape | None:
        shared = self.batch_dims
        ctx.require(0 <= shared < min(x.rank, indices.rank), f"batch_dims is {shared}; it must be in [0, both ranks)")
        batch = [match_axes(ctx, x, axis, indices, axis) for axis in range(shared)]
        depth = _depth(ctx, indices, 1, x.rank - shared)
        return None if depth is None else (*batch, *indices.shape[shared:-1], *x.shape[shared + depth :])

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, indices: Value) -> Value:
        return moved_back(self, dy, x, indices)


class _Scatter(Primitive):
    """A reduction takes in x's own element once, and every update to it. The mean of integers is rounded down."""

    reduction: Literal["none", "add", "mul", "max", "min", "mean"] = "none"

    dtypes = {"x": ALL, "indices": INDICES, "updates": "x"}

    @property
    def moves(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("x", "updates") if self.reduction == "none" else ()

    def infer_type(self, ctx: Context, x: Operand, indices: Operand, updates: Operand) -> DType:
        ctx.require(self.reduction != "mean" or x.dtype != BOOL, "the reduction 'mean' takes numbers, not bool")
        return x.dtype

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, indices: Value, updates: Value) -> tuple[Value | None, ...]:
        def read(source: Value) -> Value:
            return self._read(source, indices, updates)

        def write(reduction: str, target: Value, source: Value) -> Value:
            written: Value = g.apply(recast(self, type(self), reduction=reduction), target, indices, source)
            return written

        def count(own: Value, others: Value) -> Value:
            return write("add", apply("Cast", own, to=INT64), apply("Cast", others, to=INT64))

        if self.reduction == "add":
            return dy, None, read(dy)
        if self.reduction == "none":  # of the updates to one place, only the one that stays counts
            numbers = numbered(updates)
            stayed = write("none", full_like(x, -1, INT64), numbers)
            return where(stayed < 0, dy), None, where(read(stayed) == numbers, read(dy))
        if self.reduction == "mean":
            share = dy / apply("Cast", count(full_like(x, 1), full_like(updates, 1)), to=dy.dtype)
            return share, None, read(share)
        if self.reduction == "mul":  # the product of all the other factors, without dividing by a zero
            is_zero = updates == 0
            factors, zeros = where(is_zero, 1, updates), apply("Cast", is_zero, to=INT64)
            is_alone = read(count(full_like(x, 0), zeros)) == zeros
            others = where(is_alone, read(write("mul", x, factors)) / factors)
            return write("mul", dy, updates), None, read(dy) * others
        x_won, won = x == y, updates == read(y)  # those that tie share evenly
        share = dy / apply("Cast", apply("Max", count(x_won, won), 1), to=dy.dtype)
        return where(x_won, share), None, where(won, read(share))

    def _read(self, source: Value, indices: Value, updates: Value) -> Value:
        """For each update, the element of `source` at its place."""
        raise NotImplementedError


@register_op("ScatterElements")
class ScatterElements(_Scatter):
    """x with `updates` written, or reduced, at the places that GatherElements would read."""

    axis: int = 0

    def infer_shape(self, ctx: Context, x: Operand, indices: Operand, updates: Operand) -> Shape:
        _require_within(ctx, indices, x, self.axis)
        if indices.has_rank:
            require_shape(ctx, updates, indices.shape)
        return x.shape

    def _read(self, source: Value, indices: Value, updates: Value) -> Value:
        return typed_like(apply("GatherElements", source, indices, axis=self.axis), updates)


@register_op("ScatterND")
class ScatterND(_Scatter):
    """x with `updates` written, or reduced, at the slices that the rows of `indices` address."""

    def infer_shape(self, ctx: Context, x: Operand, indices: Operand, updates: Operand) -> Shape:
        require_rank(ctx, x, 1, None)
        if indices.has_rank and updates.has_rank:
            _depth(ctx, indices, 0, x.rank)
            depth = indices.rank - 1 + x.rank - updates.rank  # known even if the last size of indices is a formula
            ctx.require(indices.shape[-1] == depth, f"updates cannot have rank {updates.rank} with these indices")
            require_shape(ctx, updates, (*indices.shape[:-1], *x.shape[depth:]))
        return x.shape

    def _read(self, source: Value, indices: Value, updates: Value) -> Value:
        if indices.type.shape and known(indices, indices.shape[-1] == 0):  # each row addresses all of x
            return apply("Expand", source, apply("Shape", updates))
        return typed_like(apply("GatherND", source, indices), updates)


@register_op("TensorScatter")
class TensorScatter(Primitive):
    """A cache with `update` written along `axis`, from each sample's own index. "circular" wraps around the end."""

    axis: int = -2
    mode: Literal["linear", "circular"] = "linear"

    dtypes = {"cache": ALL, "update": "cache", "write_indices": (INT64,)}
    moves = ("cache", "update")

    def infer_shape(self, ctx: Context, cache: Operand, update: Operand, write_indices: Operand | None = None) -> Shape:
        axis = ctx.axis(self.axis, cache)
        ctx.require(axis != 0, "axis cannot be 0, which is the batch")
        require_shape(ctx, write_indices, cache.shape[:1])
        if update.has_rank:
            require_rank(ctx, update, cache.rank)
            for other in range(cache.rank):
                if other != axis:
                    match_axes(ctx, cache, other, update, other)
            ctx.require(update.shape[axis] <= cache.shape[axis], f"update cannot be longer than cache on axis {axis}")
        return cache.shape

    def grad(
        self, g: Graph, dy: Value, y: Value, cache: Value, update: Value, write_indices: Value | None = None
    ) -> tuple[Value, Value]:
        count = apply("Size", update)  # also the number of a spare place, for all that the cache keeps
        sources = g.apply(self, apply("Expand", count, apply("Shape", cache)), numbered(update), write_indices)
        totals = added_at(apply("Expand", g.constant(0, dy.dtype), [count + 1]), sources, dy)
        return where(sources == count, dy), reshape_like(apply("Slice", totals, [0], [-1]), update)


def _require_within(ctx: Context, indices: Operand, x: Operand, axis: int) -> None:
    if x.has_rank and indices.has_rank:
        axis = ctx.axis(axis, x)
        require_rank(ctx, indices, x.rank)
        for other, (size, limit) in enumerate(zip(indices.shape, x.shape)):
            if other != axis:
                ctx.require(size <= limit, f"indices[{other}] is {size}, which cannot exceed x[{other}], {limit}")


def _depth(ctx: Context, indices: Operand, low: int, high: int) -> int | None:
    """The number of axes that a row of `indices` addresses, if it is known."""
    require_rank(ctx, indices, 1, None)
    depth = indices.shape[-1]
    ctx.require((depth >= low) & (depth <= high), f"the last size of indices must be in [{low}, {high}], not {depth}")
    depth = ctx.simplify(depth)
    return depth if isinstance(depth, int) else None
