"""Operators that keep some elements, and drop or clear the others."""

from __future__ import annotations

import numpy as np

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import BOOL, INT64, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_rank, require_scalar
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, reshape_like, sizes_at

__all__ = ["Compress", "NonZero", "Trilu"]


@register_op("NonZero")
class NonZero(Primitive):
    """The indices of the elements that are not zero: a row for each axis of x, and a column for each element."""

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        if not x.has_rank:
            return (ctx.fresh_size(why="it is a rank that is unknown"), ctx.fresh_size())
        return (x.rank, _count_nonzero(ctx, x, x.size))

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return INT64


@register_op("Compress")
class Compress(Primitive):
    """The slices of x along an axis, or its elements if there is none, where `condition` is true.

    Where the two differ in length, the rest of the longer is ignored.
    """

    axis: int | None = None

    dtypes = {"condition": (BOOL,)}
    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand, condition: Operand) -> Shape:
        if condition.has_rank:
            require_rank(ctx, condition, 1)
        if self.axis is None and not x.has_rank:
            return (ctx.fresh_size(),)
        shape, axis = ((x.size,), 0) if self.axis is None else (x.shape, ctx.axis(self.axis, x))
        length = dims.minimum(shape[axis], condition.size) if condition.has_rank else shape[axis]
        return replace_axis(shape, axis, _count_nonzero(ctx, condition, ctx.simplify(length)))

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, condition: Value) -> Value:
        """Each slice reads its place in dy, counted from 1; one that was dropped reads zeros that are put in front."""
        axis = self.axis or 0
        length = apply("Size", x) if self.axis is None else sizes_at(x, axis)
        widths = apply("Concat", [0], length - apply("Shape", condition), axis=0)
        kept = apply("Pad", apply("Cast", condition, to=INT64), widths)
        padded = apply("Pad", dy, [1, 0], None, [axis])
        return reshape_like(apply("Gather", padded, kept * apply("CumSum", kept, 0), axis=axis), x)


def _count_nonzero(ctx: Context, x: Operand, length: Size) -> Size:
    """Among the first `length` elements."""
    if x.tensor.data is not None and isinstance(length, int):
        return int(np.count_nonzero(x.tensor.data.ravel()[:length] != 0))
    if x.tensor.fill is not None:  # old exporters write a range as NonZero(ConstantOfShape(n))
        return length if x.tensor.fill else 0
    return 0 if dims.same(length, 0) else ctx.fresh_size(high=length)


@register_op("Trilu")
class Trilu(Primitive):
    """The upper or the lower triangle of each matrix, from the `k`-th diagonal above the main one; zeros elsewhere."""

    upper: Flag = True

    dtypes = {"k": (INT64,)}
    moves = ("x",)
    host_inputs = ("k",)

    def infer_shape(self, ctx: Context, x: Operand, k: Operand | None = None) -> Shape:
        require_rank(ctx, x, 2, None)
        require_scalar(ctx, k)
        return x.shape

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, k: Value | None = None) -> Value:
        return apply("Trilu", dy, k, upper=self.upper)
