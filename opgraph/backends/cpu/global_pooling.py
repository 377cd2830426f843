"""Tuned global pooling."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph import ops
from opgraph.backends.cpu.argmax import search_rows
from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel
from opgraph.backends.kernel import TensorInfo
from opgraph.dtypes import FLOAT32, INT64

_SHORT_PLANE = 128  # cells


@numba_kernel("GlobalPool", "GlobalAveragePool", "GlobalMaxPool")
class GlobalPool(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        x, y = inputs[0], outputs[0]
        if isinstance(self.op, ops.GlobalMaxPool) or getattr(self.op, "mode", None) == "max":
            winners = outputs[1] if len(outputs) > 1 else self.scratch(INT64, y.size)
            return search_rows(self, x, winners, y, largest=True, last_nan=True)
        divisor = float(self.op.divisor(x.shape[2:]))
        return [Task("global_pooling:average", y.size, x.size, (x, y, x.size // y.size, divisor))]


@numba_kernel("GlobalPoolGrad")
class GlobalPoolGrad(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (_, dy, winners), [dx] = inputs, outputs
        cells = dx.size // dy.size
        if self.op.mode == "max":
            fault = f"workspace must be in [0, {cells - 1}]"
            return [Task("global_pooling:max_gradient", dy.size, dx.size, (dy, winners, dx, cells), fault)]
        divisor = float(self.op.divisor(dx.shape[2:]))
        blends_cheaply = host().lanes == 16  # AVX-512 has mask registers
        is_short = blends_cheaply and 2 * host().lanes <= cells <= _SHORT_PLANE and dx.dtype == FLOAT32
        loop = "short_average_gradient" if is_short else "average_gradient"
        return [Task(f"global_pooling:{loop}", dy.size, dx.size, (dy, dx, cells, divisor))]
