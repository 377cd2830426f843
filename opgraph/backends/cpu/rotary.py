"""The tuned rotary embedding."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel, strides_of
from opgraph.backends.kernel import TensorInfo
from opgraph.dtypes import FLOAT32


@numba_kernel("_Rotary", dtypes=[FLOAT32])
class Rotary(NativeKernel):
    is_layer = True

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, cos, sin), [y] = inputs, outputs
        strides = strides_of(x.shape)
        steps = [strides[axis] for axis in self.op.perm[:3]]
        for table in (cos, sin):
            shape = (1,) * (4 - len(table.shape)) + table.shape
            steps += [stride * (size > 1) for size, stride in zip(shape[:3], strides_of(shape))]
        rows = y.shape[0] * y.shape[1] * y.shape[2]
        return [Task("rotary:rotate", rows, 2 * y.size, (x, cos, sin, y, *y.shape[1:], *steps))]
