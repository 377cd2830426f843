"""Tuned Unique and UniqueWithPad."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel
from opgraph.backends.device import Array, Stream
from opgraph.backends.kernel import Decline, KernelMod, PendingOutput, TensorInfo
from opgraph.dtypes import INT32, INT64


def _table_bits(length: int) -> int:
    """Returns log2 of the hash table's size: at most half full if all elements differ, and roomier for short rows."""
    if length >= 2**30:
        raise Decline("the rows are too long for its 32-bit numbers")
    return (2 * length - 1).bit_length() + 2 * (length <= 1 << 13)


@numba_kernel("UniqueWithPad")
class UniqueWithPad(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        x, pads = inputs
        bits = _table_bits(x.shape[-1])
        tables = self.scratch_each(INT32, 1 << bits) if pads.size > 1 else (self.scratch(INT32, 1 << bits), 0)
        return [Task("unique:padded", pads.size, 4 * x.size, (x, pads, *outputs, x.shape[-1], *tables, bits))]


@numba_kernel("Unique")
class Unique(NativeKernel):
    """Gathers the distinct values in workspace first, since y cannot be allocated until they are counted."""

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], bits = inputs, _table_bits(inputs[0].size)
        values, count = self.scratch(x.dtype, x.size), self.scratch(INT64, 1)
        arguments = (x, values, outputs[1], count, x.size, self.scratch(INT32, 1 << bits), bits)
        return [Task("unique:counted", 1, x.size, arguments)]

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        self.prepare(inputs, workspace, outputs)()
        values, [count], y = workspace[0], workspace[1], outputs[0]
        (y.allocate([count]) if isinstance(y, PendingOutput) else y)[...] = values[:count]

    bind = KernelMod.bind
