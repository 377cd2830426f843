"""The distinct values of a tensor. Equality is IEEE's: each NaN stands alone, and -0.0 is 0.0."""

from __future__ import annotations

from opgraph import dims
from opgraph.dims import Size
from opgraph.dtypes import ALL, FLOATS, INDICES, INT32, INT64, NUMBERS, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_rank
from opgraph.ir import Shape

__all__ = ["Unique", "UniqueND", "UniqueWithPad"]


def _distinct_count(ctx: Context, length: Size | None) -> Size:
    why = "the number of distinct values depends on data"
    return ctx.fresh_size(why=why) if length is None else ctx.fresh_size(dims.minimum(length, 1), length, why)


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
