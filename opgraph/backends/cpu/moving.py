"""Tuned operators that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opgraph import ops
from opgraph.backends.cpu.native.kernel import NativeKernel, Static, Task, numba_kernel, strides_of
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import BOOL, FLOAT32
from opgraph.ops.narrow import BYTES


@numba_kernel("Transpose", dtypes=[FLOAT32, *BYTES])
class Transpose(NativeKernel):
    smallest = 1 << 14

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y] = inputs, outputs
        return [transpose_task(x, y, range(len(x.shape))[::-1] if self.op.perm is None else self.op.perm)]


def transpose_task(x: TensorInfo, y: TensorInfo, perm: Sequence[int]) -> Task:
    shape, strides = [x.shape[axis] for axis in perm], strides_of(x.shape)
    axes: list[tuple[int, int, int]] = []  # size, stride in x, stride in y; merged where both allow
    for size, source, target in zip(shape, (strides[axis] for axis in perm), strides_of(shape)):
        if size > 1:
            merges = axes and axes[-1][1] == size * source
            axes.append((axes.pop()[0] * size if merges else size, source, target))
    if len(axes) < 2:
        return copy_tasks(y, [x], axis=0, joins=True)[0]
    keeps_rows = axes[-1][1] == 1
    along = axes.pop(next(index for index, axis in enumerate(axes) if axis[1] == 1))
    rows, x_pitch, row_step = axes.pop()
    band = max(4096 // along[0], 32) // 32 * 32
    outer = np.array(axes[::-1], np.int64)
    layout = (outer, len(axes), rows, along[0], band, x_pitch, row_step if keeps_rows else along[2], keeps_rows)
    return Task("moving:transpose", x.size // (rows * along[0]) * -(-rows // band), x.size, (x, y, *layout))


@numba_kernel("Concat", "Split", dtypes=[FLOAT32])
class Pieces(NativeKernel):
    smallest = 1 << 11  # what it saves on a small tensor is the return to Python between its neighbours
    is_layer = True

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        joins = isinstance(self.op, ops.Concat)
        whole, pieces = (outputs[0], inputs) if joins else (inputs[0], outputs)
        if any(piece.shape is None for piece in pieces):
            raise Decline("the sizes of the parts depend on data")
        return copy_tasks(whole, pieces, self.op.axis, joins)


def copy_tasks(whole: TensorInfo, pieces: Sequence[TensorInfo], axis: int, joins: bool) -> list[Task]:
    """From the pieces to the whole if it `joins`, and otherwise the other way."""
    tasks, offset, pitch = [], 0, math.prod(whole.shape[axis:])
    for piece in pieces:
        length = math.prod(piece.shape[axis:])
        ends = (piece, whole, 0, offset, length, length, pitch)
        arguments = ends if joins else (whole, piece, offset, 0, length, pitch, length)
        tasks.append(Task("moving:copy_rows", piece.size, piece.size, arguments))
        offset += length
    return tasks


@numba_kernel("Where", dtypes=[(BOOL, FLOAT32)])
class Where(NativeKernel):
    """NumPy branches on each element, and so mispredicts on a mask such as Relu's."""

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (condition, a, b), [y] = inputs, outputs
        if condition.size != y.size or not {a.size, b.size} <= {1, y.size}:
            raise Decline("it broadcasts only a single number")
        return [Task("moving:select", y.size, y.size, (condition, a, b, y, Static(a.size > 1), Static(b.size > 1)))]
