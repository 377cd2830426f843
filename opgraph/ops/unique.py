"""The distinct values of a tensor. Equality is IEEE's: each NaN stands alone, and -0.0 is 0.0."""

from __future__ import annotations

from typing import Any

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, FLOATS, INDICES, INT32, INT64, NUMBERS, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_rank
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import full_like, reshape_like, sum_over, where
from opgraph.ops.building_blocks.moving import moved_back
from opgraph.ops.indexing import GatherElements
from opgraph.ops.slicing import Gather

__all__ = ["Unique", "UniqueND", "UniqueWithPad"]


def _distinct_count(ctx: Context, length: Size | None) -> Size:
    why = "the number of distinct values depends on data"
    return ctx.fresh_size(why=why) if length is None else ctx.fresh_size(dims.minimum(length, 1), length, why)


def _shared_out(gather: Primitive, dy: Value, inverse: Value) -> tuple[Value, Value]:
    """Equal elements share their value's gradient evenly. Also gives how many have each value."""
    picked = dy.graph.apply(gather, dy, inverse)
    counts = moved_back(gather, full_like(picked, 1), dy, inverse)
    return picked / dy.graph.apply(gather, counts, inverse), counts


class _FirstSeen(Primitive):
    def infer_type(self, ctx: Context, x: Operand, *others: Operand) -> tuple[DType, DType]:
        return x.dtype, INT64 if x.dtype == INT64 else INT32

    def require_rows(self, ctx: Context, x: Operand, rank: int) -> None:
        require_rank(ctx, x, rank)
        if x.dtype != INT64:
            ctx.require(x.shape[-1] <= 2**31, "an int32 idx must reach every element of a row")


@register_op("Unique")
class Unique(_FirstSeen):
    """The distinct values y of a vector, in the order that they first appear, and idx such that y[idx] is x."""

    dtypes = {"x": NUMBERS}

    def infer_shape(self, ctx: Context, x: Operand) -> tuple[Shape, Shape | None]:
        if not x.has_rank:
            return (_distinct_count(ctx, None),), None
        self.require_rows(ctx, x, 1)
        return (_distinct_count(ctx, x.size),), x.shape

    def grad(self, g: Graph, dy: Any, y: Any, x: Value) -> Value:
        return _shared_out(Gather(), dy[0], y[1])[0]


@register_op("UniqueWithPad")
class UniqueWithPad(_FirstSeen):
    """Unique on each row along the last axis, with the rest of each y filled with that row's pad value."""

    batch_rank: int = 0

    dtypes = {"x": FLOATS + INDICES, "pad_num": "x"}

    def infer_shape(self, ctx: Context, x: Operand, pad_num: Operand) -> tuple[Shape, Shape]:
        ctx.require(self.batch_rank >= 0, f"batch_rank must be at least 0, not {self.batch_rank}")
        self.require_rows(ctx, x, self.batch_rank + 1)
        if pad_num.has_rank:
            rows = dims.product(x.shape[:-1])
            ctx.require(
                pad_num.size == rows, f"pad_num must hold one value for each of {rows} rows, not {pad_num.size}"
            )
        return x.shape, x.shape

    def grad(self, g: Graph, dy: Any, y: Any, x: Value, pad_num: Value) -> tuple[Value, Value]:
        dx, counts = _shared_out(GatherElements(axis=-1), dy[0], y[1])
        return dx, reshape_like(sum_over(where(counts == 0, dy[0]), [-1]), pad_num)


@register_op("UniqueND")
class UniqueND(Primitive):
    """ONNX's Unique: distinct elements, or slices along `axis`; optionally their first indices, inverse and counts."""

    axis: int | None = None
    sorted: Flag = True

    dtypes = {"x": ALL}
    optional_outputs = 3

    def infer_shape(self, ctx: Context, x: Operand) -> list[Shape | None]:
        if not x.has_rank:
            count = _distinct_count(ctx, None)
            length = ctx.fresh_size(low=count, why="the rank of x is unknown")
            return [(count,) if self.axis is None else None, (count,), (length,), (count,)]
        shape, axis = ((x.size,), 0) if self.axis is None else (x.shape, ctx.axis(self.axis, x))
        count = _distinct_count(ctx, shape[axis])
        return [replace_axis(shape, axis, count), (count,), (shape[axis],), (count,)]

    def infer_type(self, ctx: Context, x: Operand) -> tuple[DType, ...]:
        return x.dtype, INT64, INT64, INT64

    def grad(self, g: Graph, dy: Any, y: Any, x: Value) -> Value:
        inverse = (y if len(y) > 2 else g.apply(self, x, outputs=3))[2]
        return reshape_like(_shared_out(Gather(axis=self.axis or 0), dy[0], inverse)[0], x)
