"""Tuned Transpose, Concat and Split."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opgraph import ops
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel, strides_of
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32


@numba_kernel("Transpose", dtypes=[FLOAT32])
class Transpose(NativeKernel):
    smallest = 1 << 14

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y] = inputs, outputs
        perm = range(len(x.shape))[::-1] if self.op.perm is None else self.op.perm
        axes: list[tuple[int, int, int]] = []  # size, stride in x, stride in y; merged where both allow
        for size, source, target in zip(y.shape, (strides_of(x.shape)[axis] for axis in perm), strides_of(y.shape)):
            if size > 1:
                merges = axes and axes[-1][1] == size * source
                axes.append((axes.pop()[0] * size if merges else size, source, target))
        if len(axes) < 2:
            raise Decline("it is a plain copy")
        keeps_rows = axes[-1][1] == 1
        along = axes.pop(next(index for index, axis in enumerate(axes) if axis[1] == 1))
        rows, x_pitch, row_step = axes.pop()
        band = max(4096 // along[0], 32) // 32 * 32
        outer = np.array(axes[::-1], np.int64)
        layout = (outer, len(axes), rows, along[0], band, x_pitch, row_step if keeps_rows else along[2], keeps_rows)
        return [Task("moving:transpose", x.size // (rows * along[0]) * -(-rows // band), x.size, (x, y, *layout))]


@numba_kernel("Concat", "Split", dtypes=[FLOAT32])
class Pieces(NativeKernel):
    smallest = 1 << 11  # what it saves on a small tensor is the return to Python between its neighbours

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        joins = isinstance(self.op, ops.Concat)
        whole, pieces = (outputs[0], inputs) if joins else (inputs[0], outputs)
        if any(piece.shape is None for piece in pieces):
            raise Decline("the sizes of the parts depend on data")
        tasks, offset, pitch = [], 0, math.prod(whole.shape[self.op.axis :])
        for piece in pieces:
            length = math.prod(piece.shape[self.op.axis :])
            ends = (piece, whole, 0, offset, length, length, pitch)
            arguments = ends if joins else (whole, piece, offset, 0, length, pitch, length)
            tasks.append(Task("moving:copy_rows", piece.size, piece.size, arguments))
            offset += length
        return tasks
