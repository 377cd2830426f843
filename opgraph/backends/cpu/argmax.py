"""Tuned ArgMax and ArgMin."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph import dtypes
from opgraph.backends.array.argmax import split_at_axis
from opgraph.backends.cpu.native.kernel import NativeKernel, Static, Task, numba_kernel, round_up
from opgraph.backends.kernel import Decline, TensorInfo

_PART = 1 << 16  # elements; a few long rows are cut into parts of at least this, so that every thread has work
_TILE = 1024  # columns


def search_rows(
    kernel: NativeKernel, x: TensorInfo, index: TensorInfo, value: TensorInfo, largest: bool, last_nan: bool
) -> list[Task]:
    """The tasks that find the winner in each of the contiguous rows of x."""
    rows, rule = value.size, (Static(largest), Static(last_nan))
    length = x.size // rows
    parts = min(length // _PART, 4 * kernel.workers // rows) if kernel.workers > 1 else 1
    if parts <= 1:
        return [Task("search:rows", rows, x.size, (x, index, value, length, 1, *rule))]
    indices, values = kernel.scratch(index.dtype, rows * parts), kernel.scratch(x.dtype, rows * parts)
    return [
        Task("search:rows", rows * parts, x.size, (x, indices, values, length, parts, *rule)),
        Task("search:merge_parts", rows, 0, (indices, values, index, value, parts, *rule)),
    ]


@numba_kernel("ArgMaxWithValue", "ArgMinWithValue", "ArgMax", "ArgMin")
class Search(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        if getattr(self.op, "select_last_index", False):
            raise Decline("it finds only the first of equals")
        x, index = inputs[0], outputs[0]
        value = outputs[1] if len(outputs) > 1 else self.scratch(x.dtype, index.size)
        outer, length, inner = split_at_axis(x.shape, self.op.axis)
        if inner == 1:
            return search_rows(self, x, index, value, self.op.largest, last_nan=False)
        if length > 2**31:
            raise Decline("the axis is too long for its 32-bit positions")
        wanted_tiles = -(-self.workers // outer)
        bests, tile = self.scratch_each(
            dtypes.accumulator(x.dtype), min(round_up(inner // wanted_tiles + 1, 64), _TILE)
        )
        winners, _ = self.scratch_each(dtypes.INT32, tile)
        arguments = (x, index, value, bests, winners, tile, length, inner, Static(self.op.largest))
        return [Task("search:columns", outer * -(-inner // tile), x.size, arguments)]
