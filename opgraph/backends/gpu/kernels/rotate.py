"""Rotary embedding: the launches of rotate.cu."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from opgraph.backends.broadcasting import broadcast_strides, merged_axes
from opgraph.backends.gpu.flags import ErrorFlag
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, cuda_kernel
from opgraph.backends.gpu.kernels.move import View
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import Decline
from opgraph.dtypes import FLOATS, DType

_ROTATE = base.from_file("rotate.cu", "rotate", base.both_packings(FLOATS))


class _Rotating(SlabKernel):
    interleaved = False
    wide_tables = False
    table_rows = 0

    def plan(self, dtype: DType, x: View, others: Iterable[Sequence[int]], pairs: int) -> None:
        """x has the axes of the result. `others` are the shapes in which cos, sin and the positions broadcast to it."""
        strides = [x.strides, *(broadcast_strides(shape, 4) for shape in others)]
        heads = merged_axes(x.shape[:3], [each[:3] for each in strides])
        self.packing = base.packing(dtype, math.gcd(x.shape[3], pairs))
        options = (self.interleaved, self.wide_tables, self.table_rows)
        self.rotation = base.struct(*base.layout(heads), *base.divisor(x.shape[3]), pairs, *options)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_ROTATE[arguments] for arguments in base.both_packings([outputs[0].dtype])]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [y], rows = outputs, self.table_rows
        flag = ErrorFlag(f"a position must be in [{-rows}, {rows - 1}]", node) if rows else None
        count = y.size // self.packing
        yield _ROTATE[y.dtype, self.packing].bind(
            *base.per_item(count), *base.padded(inputs, 4), y, count, self.rotation, flag
        )


@cuda_kernel("_Rotary")
class Recognised(_Rotating):
    wide_tables = True

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        x, cos, sin = inputs
        self.set_whole(*inputs)
        self.plan(x.dtype, View.of(x.shape).permuted(self.op.perm), (cos.shape, sin.shape, ()), x.shape[3] // 2)


@cuda_kernel("RotaryEmbedding")
class RotaryEmbedding(_Rotating):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        x, cos, sin, positions = inputs
        self.set_whole(*inputs)
        self.interleaved, self.table_rows = self.op.interleaved, cos.shape[0] if positions else 0
        if positions and (cos.shape != sin.shape or not cos.size):
            raise Decline("the tables are empty, or of different lengths")
        by_token = [(1, 1, 1), (1, 1, 1), (*positions.shape, 1)] if positions else [cos.shape, sin.shape, (1, 1, 1)]
        heads = 1 if len(x.shape) == 4 else 2  # their axis
        shape = x.shape if len(x.shape) == 4 else (*x.shape[:2], self.op.num_heads, x.shape[2] // self.op.num_heads)
        self.plan(x.dtype, View.of(shape), [(*each[:heads], 1, *each[heads:]) for each in by_token], cos.shape[-1])
