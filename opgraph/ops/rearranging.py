"""Operators that reorder the elements of images and of sequences."""

from __future__ import annotations

from typing import Literal

from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import INT64
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, typed_like

__all__ = ["DepthToSpace", "ReverseSequence", "SpaceToDepth"]


class _Blocks(Primitive):
    """A channel's number is made of its place in the block, then its depth ("DCR"), or the other way round ("CRD")."""

    blocksize: int
    mode: Literal["DCR", "CRD"] = "DCR"

    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.require(self.blocksize >= 1, f"blocksize must be at least 1, not {self.blocksize}")
        if not x.has_rank:
            return tuple(ctx.fresh_size(why="the rank of x is unknown") for _ in range(4))
        require_rank(ctx, x, 4)
        return self._regroup(ctx, self.blocksize, *x.shape)

    def _regroup(self, ctx: Context, side: int, batch: Size, channels: Size, height: Size, width: Size) -> Shape:
        raise NotImplementedError


@register_op("DepthToSpace")
class DepthToSpace(_Blocks):
    """An NCHW image whose pixels each spread their channels over a square block."""

    def _regroup(self, ctx: Context, side: int, batch: Size, channels: Size, height: Size, width: Size) -> Shape:
        ctx.require(channels % side**2 == 0, f"x has {channels} channels, which must be a multiple of {side**2}")
        return (batch, channels // side**2, height * side, width * side)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return typed_like(apply("SpaceToDepth", dy, blocksize=self.blocksize, mode=self.mode), x)


@register_op("SpaceToDepth")
class SpaceToDepth(_Blocks):
    """An NCHW image whose square blocks each become the channels of one pixel."""

    def _regroup(self, ctx: Context, side: int, batch: Size, channels: Size, height: Size, width: Size) -> Shape:
        why = f"x is {height} by {width}, and both must be multiples of {side}"
        ctx.require((height % side == 0) & (width % side == 0), why)
        return (batch, channels * side**2, height // side, width // side)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return typed_like(apply("DepthToSpace", dy, blocksize=self.blocksize, mode=self.mode), x)


@register_op("ReverseSequence")
class ReverseSequence(Primitive):
    """x with the first `sequence_lens[i]` steps of each sample i in reverse order."""

    batch_axis: Literal[0, 1] = 1
    time_axis: Literal[0, 1] = 0

    dtypes = {"sequence_lens": (INT64,)}
    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand, sequence_lens: Operand) -> Shape:
        ctx.require(self.batch_axis != self.time_axis, "batch_axis and time_axis must differ")
        require_rank(ctx, x, 2, None)
        require_shape(ctx, sequence_lens, [x.shape[self.batch_axis]])
        return x.shape

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, sequence_lens: Value) -> Value:
        return apply("ReverseSequence", dy, sequence_lens, batch_axis=self.batch_axis, time_axis=self.time_axis)
