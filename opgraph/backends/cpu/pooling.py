"""Tuned pooling over 2-D windows. `loops/pooling.py` describes the method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.cpu.loops import window_words as at
from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.kernel import NativeKernel, Static, Task, numba_kernel, round_up
from opgraph.backends.device import HostArray
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.infer.windows import Window

_BAND_CELLS = 6 * 1024  # staged at once, so that they stay in the first-level cache
_MAX_STAGED = 1 << 28
_SQUARE = (2, 2, 1, 0, 0)  # a window's kernel, stride, dilation, padding, and how many there are beyond whole pairs


@attrs.frozen
class _Staging:
    table: HostArray
    column_notes: HostArray
    cells: int  # in one band
    bands: int
    band_outputs: int


def _notes(window: Window, counts_cells: bool) -> HostArray:
    """Returns, for each window along an axis, either its number of real cells or the place of the first."""
    starts = np.arange(window.count) * window.stride - window.before
    skipped = np.maximum(-(starts // window.dilation), 0)
    reached = np.minimum((window.length - 1 - starts) // window.dilation + 1, window.kernel)
    first = np.minimum(starts + skipped * window.dilation, window.length - 1)
    return np.asarray(reached - skipped if counts_cells else first)


def _staging(rows: Window, columns: Window, counts_cells: bool) -> _Staging:
    out_width = round_up(columns.count, host().lanes)
    offsets = [tap * columns.dilation for tap in range(columns.kernel)]
    remainders = {remainder: i for i, remainder in enumerate(sorted({offset % columns.stride for offset in offsets}))}
    phase_pitch = out_width + offsets[-1] // columns.stride
    row_pitch = len(remainders) * phase_pitch
    band = min(max((_BAND_CELLS // row_pitch - rows.span) // rows.stride + 1, 4), rows.count)
    cells = ((band - 1) * rows.stride + rows.span) * row_pitch
    if cells > _MAX_STAGED or (rows.length + rows.span) * (columns.length + columns.span) >= 2**31:
        raise Decline("the planes or the windows are too large for its 32-bit positions")

    phases = []
    for remainder, phase in remainders.items():
        real, source = attrs.evolve(columns, count=phase_pitch, dilation=1).reach(remainder)
        phases += [phase * phase_pitch + real.start, source.start, real.stop - real.start]
    tap_rows = np.arange(rows.kernel)[:, None] * rows.dilation
    staged = [remainders[offset % columns.stride] * phase_pitch + offset // columns.stride for offset in offsets]
    taps = np.stack([tap_rows * row_pitch + staged, tap_rows * columns.length + offsets], axis=-1)
    column_notes = np.pad(_notes(columns, counts_cells), (0, out_width - columns.count), constant_values=1)
    lists: dict[int, Any] = {
        at.PHASES: phases,
        at.TAPS: taps.ravel(),
        at.ROW_NOTES: _notes(rows, counts_cells),
        at.COLUMN_NOTES: column_notes,
    }
    words = {
        at.HEIGHT: rows.length,
        at.WIDTH: columns.length,
        at.OUT_HEIGHT: rows.count,
        at.OUT_WIDTH: columns.count,
        at.ROW_STRIDE: min(rows.stride, 2**30),
        at.COLUMN_STRIDE: min(columns.stride, 2**30),
        at.TOP: rows.before,
        at.LEFT: columns.before,
        at.ROW_SPAN: rows.span,
        at.BAND: band,
        at.ROW_PITCH: row_pitch,
        at.PHASE_COUNT: len(remainders),
        at.TAP_COUNT: rows.kernel * columns.kernel,
        **dict(zip(lists, np.cumsum([at.WORDS, *map(len, lists.values())]))),
    }
    table = np.concatenate([[words[word] for word in range(at.WORDS)], *lists.values()]).astype(np.int32)
    return _Staging(table, column_notes, cells, -(-rows.count // band), band * columns.count)


class _Pooling(NativeKernel):
    def staging(self, x: TensorInfo, counts_cells: bool = False) -> _Staging:
        if len(x.shape) != 4:
            raise Decline("it pools two spatial axes")
        rows, columns = self.op.windows(x.shape[2:])
        return _staging(rows, columns, counts_cells)

    def wide_scratch(self, x: TensorInfo, size: int) -> tuple[TensorInfo, int]:
        return self.scratch_each(dtypes.accumulator(x.dtype), size)


def _planes(x: TensorInfo) -> int:
    return x.shape[0] * x.shape[1]


@numba_kernel("MaxPool", "MaxPoolWithArgmaxV2", "MaxPoolND")
class MaxPool(_Pooling):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        if len(outputs) > 1 and self.op.op_name == "MaxPoolND":
            raise Decline("it counts positions within a plane only")
        [x], staging = inputs, self.staging(inputs[0])
        argmax = outputs[1] if len(outputs) > 1 else staging.table  # without an argmax, it is never written
        arguments = (
            x,
            outputs[0],
            argmax,
            staging.table,
            *self.wide_scratch(x, staging.cells),
            Static(len(outputs) > 1),
        )
        return [Task("pooling:max_pool", _planes(x) * staging.bands, 2 * x.size, arguments)]


@numba_kernel("AvgPool", "AveragePool")
class AvgPool(_Pooling):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y], staging = inputs, outputs, self.staging(inputs[0], counts_cells=True)
        if getattr(self.op, "count_include_pad", False) and any(
            w.before or w.after for w in self.op.windows(x.shape[2:])
        ):
            raise Decline("it divides by the real cells only")
        counts = staging.column_notes.astype(dtypes.accumulator(x.dtype))
        arguments = (x, y, staging.table, counts, *self.wide_scratch(x, staging.cells))
        return [Task("pooling:average_pool", _planes(x) * staging.bands, 2 * x.size, arguments)]


@numba_kernel("MaxPoolGrad")
class MaxPoolGrad(_Pooling):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, _, dy), [dx], staging = inputs, outputs, self.staging(inputs[0])
        scratch = (
            *self.wide_scratch(x, staging.cells),
            *self.scratch_each(dtypes.INT32, staging.band_outputs),
            *self.wide_scratch(x, x.size // _planes(x)),
        )
        return [Task("pooling:max_gradient", _planes(x), 3 * x.size, (x, dy, dx, staging.table, *scratch))]


@numba_kernel("MaxPoolGradWithArgmaxV2")
class MaxPoolGradWithArgmax(_Pooling):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, dy, argmax), [dx] = inputs, outputs
        cells, windows = x.size // _planes(x), self.op.windows(x.shape[2:])
        has_squares = {(w.kernel, w.stride, w.dilation, w.before, w.count - w.length // 2) for w in windows} == {
            _SQUARE
        }
        layout = (*x.shape[2:], dy.size // _planes(x), has_squares and cells < _MAX_STAGED)
        arguments = (dy, argmax, dx, *layout, *self.wide_scratch(x, cells))
        return [Task("pooling:argmax_gradient", _planes(x), x.size, arguments, f"argmax must be in [0, {cells - 1}]")]


@numba_kernel("AvgPoolGrad")
class AvgPoolGrad(_Pooling):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, _, dy), [dx], staging = inputs, outputs, self.staging(inputs[0], counts_cells=True)
        counts = staging.column_notes.astype(dtypes.accumulator(x.dtype))
        sums = self.wide_scratch(x, (x.shape[2] + 1) * x.shape[3] + dy.shape[3])
        arguments = (dy, dx, staging.table, counts, self.op.kernel_size[1], *sums)
        return [Task("pooling:average_gradient", _planes(x), 2 * x.size, arguments)]
