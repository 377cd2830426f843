"""Tuned attention, which reads its operands in whatever order of axes they come."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.matrix import panel_count, panel_width, row_starts
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel, round_up, strides_of
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32


@numba_kernel("_Attention")
class Attention(NativeKernel):
    smallest = 1 << 10

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (q, k, v, mask), [y], op = inputs, outputs, self.op
        batch, heads, queries, depth = (q.shape[axis] for axis in op.q_perm)
        keys, width = v.shape[op.v_perm[2]], v.shape[op.v_perm[3]]
        mask_shape = (1, 1, 1, keys) if mask is None else (1,) * (4 - len(mask.shape)) + mask.shape
        leading = {tuple(x.shape[axis] for axis in perm[:2]) for x, perm in ((k, op.k_perm), (v, op.v_perm))}
        if leading != {(batch, heads)} or y.size != batch * heads * queries * width or k.shape[op.k_perm[3]] != keys:
            raise Decline("its operands are broadcast")
        q_strides, k_strides, v_strides, y_strides = (
            [strides_of(x.shape)[axis] for axis in perm]
            for x, perm in ((q, op.q_perm), (k, op.k_perm), (v, op.v_perm), (y, map(op.out_perm.index, range(4))))
        )
        mask_strides = [stride * (size > 1) for size, stride in zip(mask_shape, strides_of(mask_shape))]
        if not keys or not depth or q_strides[3] != 1 or y_strides[3] != 1 or mask_shape[3] != keys:
            raise Decline("it needs contiguous rows, and none empty, in q, the mask and the output")

        steps = np.array([strides[:2] for strides in (q_strides, k_strides, v_strides, mask_strides, y_strides)]).T
        offsets = np.arange(batch)[:, None, None] * steps[0] + np.arange(heads)[:, None] * steps[1]
        operands = (q, k, v, mask or q, y, np.ascontiguousarray(offsets))
        options = (mask is not None, op.nan_to_zero, float(op.scale))
        cost = batch * heads * max(queries, 16) * keys * (depth + width) // 4
        if queries == 1 and k_strides[2] == v_strides[3] == 1:
            sizes = (keys, depth, width, k_strides[3], v_strides[2])
            scores = self.scratch_each(FLOAT32, keys)
            return [Task("attention:attend_once", batch * heads, cost, (*operands, *sizes, *options, *scores))]
        block = round_up(-(-queries // -(-2 * self.workers // (batch * heads))), TILE_ROWS)
        pitch = panel_count(keys) * panel_width()
        size = (TILE_ROWS + depth + 1) * pitch + panel_count(width) * panel_width() * (keys + 1)
        arguments = (
            *operands,
            *(row_starts(queries, q_strides[2]), row_starts(TILE_ROWS, pitch)),
            *(queries, block, keys, depth, width),
            *(*k_strides[2:], *v_strides[2:], mask_strides[2], y_strides[2]),
            *(*options, *self.scratch_each(FLOAT32, size)),
        )
        return [Task("attention:attend", batch * heads * -(-queries // block), cost, arguments)]
