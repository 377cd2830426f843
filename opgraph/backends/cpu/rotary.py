"""The tuned rotary embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel, strides_of
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32


def _steps(shape: Sequence[int]) -> list[int]:
    """The strides along the first three of four axes, to which the shape is broadcast."""
    shape = (*[1] * (4 - len(shape)), *shape)
    return [stride * (size > 1) for size, stride in zip(shape[:3], strides_of(shape))]


def _task(operands: Sequence[TensorInfo], shape: Sequence[int], *layout: int) -> Task:
    return Task("rotary:rotate", math.prod(shape[:3]), 2 * math.prod(shape), (*operands, *shape[1:], *layout))


@numba_kernel("_Rotary", dtypes=[FLOAT32])
class Recognised(NativeKernel):
    is_layer = True

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, cos, sin), [y] = inputs, outputs
        strides, half = strides_of(x.shape), y.shape[3] // 2
        steps = [*(strides[axis] for axis in self.op.perm[:3]), *_steps(cos.shape), *_steps(sin.shape)]
        return [_task((x, cos, sin, y), y.shape, half, False, half, *steps)]


@numba_kernel("RotaryEmbedding", dtypes=[FLOAT32])
class RotaryEmbedding(NativeKernel):
    is_layer = True

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        if inputs[3]:
            raise Decline("it needs the angles of each token, and looks up no positions")

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, cos, sin, _), heads = inputs, self.op.num_heads
        shape, head_axis = (x.shape, 1) if len(x.shape) == 4 else ((*x.shape[:2], heads, x.shape[2] // heads), 2)
        tables = [(*table.shape[:head_axis], 1, *table.shape[head_axis:]) for table in (cos, sin)]
        steps = [step for each in (shape, *tables) for step in _steps(each)]
        return [_task((x, cos, sin, outputs[0]), shape, cos.shape[2], self.op.interleaved, 0, *steps)]
