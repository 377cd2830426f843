"""Weights of 2, 4 or 8 bits, with a scale for each block of them."""

from __future__ import annotations

from typing import Literal

import numpy as np

from opgraph.builder import Graph, Value
from opgraph.dims import Size, ceil_div
from opgraph.dtypes import FLOATS, INDICES, INT32, INT64, NIBBLES, UINT8, DType
from opgraph.errors import UnsupportedError
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ir.types import format_shape
from opgraph.ops.building_blocks.basics import apply, cast_like, cast_to, full_like, reshaped, where

__all__ = ["GatherBlockQuantized", "MatMulNBits"]


class _Blocked(Primitive):
    block_size: int
    bits: Literal[2, 4, 8] = 4

    def __attrs_post_init__(self) -> None:
        if self.block_size < 16 or self.block_size.bit_count() != 1:
            raise ValueError(f"block_size must be a power of 2 from 16 on, not {self.block_size}")

    def bytes_for(self, codes: Size) -> Size:
        return ceil_div(codes, 8 // self.bits)

    def unpacked(self, packed: Value) -> Value:
        """The codes in each row of bytes, the lowest bits first."""
        if self.bits == 8:
            return packed
        shifts = np.arange(0, 8, self.bits, dtype=UINT8)
        codes = apply("BitShift", apply("Unsqueeze", packed, [-1]), shifts, direction="RIGHT")
        return reshaped(
            apply("BitwiseAnd", codes, 2**self.bits - 1), *packed.shape[:-1], packed.shape[-1] * len(shifts)
        )


def _cut(x: Value, length: Size) -> Value:
    """x without what fills up the last block, or the last byte, of its rows."""
    return apply("Slice", x, [0], [length], [-1])


def _require_table(ctx: Context, x: Operand | None, rows: int, columns: Size) -> None:
    """Older files store the table flat."""
    if x is not None and x.has_rank:
        is_flat = x.rank == 1
        shape = (rows * columns,) if is_flat else (rows, columns)
        require_shape(
            ctx, x, shape, f"elements of {format_shape((rows, columns))}, in the shape" if is_flat else "shape"
        )


@register_op("com.microsoft::MatMulNBits")
class MatMulNBits(_Blocked):
    """a @ w.T + bias, where w is [N, K], and each block of a row is (codes - zero point) * scale.

    b holds the codes, as [N, blocks, bytes]. Zero points are packed in the same way, or are floats; by default they
    are 2 ** (bits - 1). g_idx names the scale and the zero point that each of the K columns takes in place of its
    block's. `accuracy_level` allows less precision than a's, and never demands it.
    """

    K: int
    N: int
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0
    weight_prepacked: int = 0

    dtypes = {
        "a": FLOATS,
        "b": (UINT8,),
        "scales": "a",
        "zero_points": (UINT8, *FLOATS),
        "g_idx": (INT32,),
        "bias": "a",
    }

    @property
    def blocks(self) -> int:
        return -(-self.K // self.block_size)

    def infer_shape(
        self,
        ctx: Context,
        a: Operand,
        b: Operand,
        scales: Operand,
        zero_points: Operand | None = None,
        g_idx: Operand | None = None,
        bias: Operand | None = None,
    ) -> Shape:
        if self.weight_prepacked:
            raise UnsupportedError("weight_prepacked is not supported, since it is the layout of one CUDA kernel")
        ctx.require(self.K > 0 and self.N > 0, f"K and N must be at least 1, not {self.K} and {self.N}")
        if b.has_rank and ctx.known(b.size == 0):
            raise UnsupportedError("an empty b, which stands for a product that is left out, is not supported")
        require_shape(ctx, b, (self.N, self.blocks, self.bytes_for(self.block_size)))
        _require_table(ctx, scales, self.N, self.blocks)
        is_packed = zero_points is not None and zero_points.dtype == UINT8
        _require_table(ctx, zero_points, self.N, self.bytes_for(self.blocks) if is_packed else self.blocks)
        if g_idx is not None and g_idx.has_rank:
            require_rank(ctx, g_idx, 1)
            fits = (g_idx.size == self.K) | (g_idx.size == self.blocks * self.block_size)
            ctx.require(fits, f"g_idx must have an entry for each of the {self.K} columns")
        require_shape(ctx, bias, (self.N,))
        require_rank(ctx, a, 1, None)
        ctx.require(a.shape[-1] == self.K, f"the last size of a must be K, which is {self.K}")
        return (*a.shape[:-1], self.N)

    def expand(
        self,
        g: Graph,
        a: Value,
        b: Value,
        scales: Value,
        zero_points: Value | None = None,
        g_idx: Value | None = None,
        bias: Value | None = None,
    ) -> Value:
        rows, blocks = self.N, self.blocks
        if zero_points is None:
            zero_points = g.constant(2 ** (self.bits - 1), a.dtype)
        else:
            zero_points = reshaped(zero_points, rows, -1)
            if zero_points.dtype == UINT8:
                zero_points = _cut(self.unpacked(zero_points), blocks)

        def spread(table: Value) -> Value:
            table = reshaped(cast_like(table, a), rows, blocks)
            return (
                apply("Unsqueeze", table, [2]) if g_idx is None else apply("Gather", table, _cut(g_idx, self.K), axis=1)
            )

        def as_rows(x: Value) -> Value:
            return _cut(reshaped(x, rows, blocks * self.block_size), self.K)

        codes = cast_like(self.unpacked(b), a)
        codes = codes if g_idx is None else as_rows(codes)
        weights = (codes - (spread(zero_points) if zero_points.shape else zero_points)) * spread(scales)
        return apply("Gemm", a, as_rows(weights) if g_idx is None else weights, bias, transB=True)


@register_op("com.microsoft::GatherBlockQuantized")
class GatherBlockQuantized(_Blocked):
    """Gather from a table of codes, which are then dequantised. An index out of range gives zeros.

    A table of uint8 packs codes of `bits` bits along its last axis, and its zero points too, which by default are
    2 ** (bits - 1). Those of a table of int4 or uint4 are by default 0.
    """

    block_size: int = 128
    gather_axis: int = 0
    quantize_axis: int = 1

    dtypes = {"table": (*NIBBLES, UINT8), "indices": INDICES, "scales": FLOATS, "zero_points": "table"}

    def infer_shape(
        self, ctx: Context, table: Operand, indices: Operand, scales: Operand, zero_points: Operand | None = None
    ) -> Shape:
        shape, gathered, blocked = table.shape, ctx.axis(self.gather_axis, table), ctx.axis(self.quantize_axis, table)
        is_packed = table.dtype == UINT8 and self.bits < 8
        ctx.require(table.dtype == UINT8 or self.bits == 4, f"bits must be 4 for a table of {table.dtype}")
        if is_packed:
            ctx.require(gathered != blocked, "gather_axis and quantize_axis must differ for a packed table")
            if blocked != table.rank - 1:
                raise UnsupportedError("a packed table whose quantize_axis is not its last is not supported")
            shape = replace_axis(shape, blocked, shape[blocked] * (8 // self.bits))
        blocks = ceil_div(shape[blocked], self.block_size)
        require_shape(ctx, scales, replace_axis(shape, blocked, blocks))
        require_shape(ctx, zero_points, replace_axis(shape, blocked, self.bytes_for(blocks) if is_packed else blocks))
        return replace_axis(shape, gathered, *indices.shape)

    def infer_type(self, ctx: Context, table: Operand, indices: Operand, scales: Operand, *_: Operand | None) -> DType:
        return scales.dtype

    def expand(self, g: Graph, table: Value, indices: Value, scales: Value, zero_points: Value | None) -> Value:
        gathered, blocked = self.gather_axis % table.ndim, self.quantize_axis % table.ndim
        indices, length = cast_to(indices, INT64), table.shape[gathered]
        indices = where(indices < 0, indices + length, indices)
        is_inside = (indices >= 0) & (indices < length)
        indices = where(is_inside, indices)
        places = apply("Div", indices, self.block_size) if gathered == blocked else indices

        codes, scales = apply("Gather", table, indices, axis=gathered), apply("Gather", scales, places, axis=gathered)
        scales = where(reshaped(is_inside, *indices.shape, *[1] * (table.ndim - 1 - gathered)), scales)
        if zero_points is not None:
            zero_points = apply("Gather", zero_points, places, axis=gathered)
        if table.dtype == UINT8:
            codes = self.unpacked(codes)
            if zero_points is None:
                zero_points = full_like(scales, 2 ** (self.bits - 1), UINT8)
            else:
                zero_points = _cut(self.unpacked(zero_points), scales.shape[-1])
        if gathered == blocked:  # each code has brought its own scale along
            steps = cast_like(codes, scales)
            return (steps if zero_points is None else steps - cast_like(zero_points, scales)) * scales
        axis = blocked if blocked < gathered else blocked - table.ndim
        return apply("DequantizeLinear", codes, scales, zero_points, axis=axis, block_size=self.block_size)
