"""Tuned Softmax, LayerNormalization and RMSNormalization."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opgraph import ops
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32, FLOAT64


@numba_kernel("Softmax", dtypes=[FLOAT32])
class Softmax(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], length = inputs, inputs[0].shape[self.op.axis]
        if math.prod(x.shape[self.op.axis :]) != length:
            raise Decline("the axis is not the innermost")
        return [Task("normalization:softmax", x.size // length, 4 * x.size, (x, outputs[0], length))]


@numba_kernel("LayerNormalization", "RMSNormalization", dtypes=[(FLOAT32, FLOAT32)])
class Normalization(NativeKernel):
    smallest = 1 << 9  # the array kernel makes many calls, and a model that decodes one token has one row
    is_layer = True

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        x, scale, bias = (*inputs, None)[:3]
        assert x and scale
        row = x.shape[self.op.axis :]
        length = math.prod(row)
        if len(outputs) > 1 or self.op.stash_type == FLOAT64:
            raise Decline("it keeps its statistics to itself, in float32")
        if any(other and (other.size != length or other.shape[-len(row) :] != row) for other in (scale, bias)):
            raise Decline("it needs one scale and bias for each element of a row")
        centres = isinstance(self.op, ops.LayerNormalization)
        arguments = (x, scale, bias or scale, outputs[0], length, self.op.epsilon, centres, bias is not None)
        return [Task("normalization:layer_norm", x.size // length, 2 * x.size, arguments)]
