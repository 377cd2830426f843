"""Tuned Resize and Pad, along one axis or two neighbouring ones. `loops/resampling.py` describes the method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opgraph.backends.array.padding import padding_cells
from opgraph.backends.array.resizing import resizing_taps
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel
from opgraph.backends.device import HostArray
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32

_Taps: TypeAlias = tuple[HostArray, HostArray]  # the cells to read and their weights, each as [size, taps]

_LONG_LINE = 64  # elements: enough for a unit of work
_ZERO = np.zeros(1, FLOAT32)


class _Resampling(NativeKernel):
    __opgraph_keeps_constants__ = True  # the tables come from the operands' values

    def taps(self, inputs: Sequence[TensorInfo], y: TensorInfo) -> dict[int, _Taps]:
        """Those of each axis that changes."""
        return {}

    def border(self, inputs: Sequence[TensorInfo]) -> TensorInfo | HostArray:
        return _ZERO

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """Samples lack the values that come from sizes, but a plain copy takes the same loop."""
        plain, x = _Resampling(), TensorInfo(FLOAT32, (_LONG_LINE,))
        plain.threads, plain.smallest = self.threads, 0
        NativeKernel.warm_up(plain, [x], [x])

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        x, [y] = inputs[0], outputs
        if not x.size:
            raise Decline("there is nothing to read")
        taps = self.taps(inputs, y)
        first, last = min(taps, default=0), max(taps, default=-1)
        if last - first > 1:
            raise Decline("it changes at most two axes, which must be neighbours")
        cell = math.prod(x.shape[last + 1 :])
        if cell == 1 and all(cells.shape[1] == 1 for cells, _ in taps.values()) and not self.forced:
            raise Decline("it would copy one element at a time")
        axes = [taps[axis] for axis in sorted(taps)]
        has_rows = len(axes) == 2 or cell >= _LONG_LINE
        single = _copies(np.zeros(1, np.int64))
        rows, columns, *_ = [*axes, single, single] if has_rows else [single, *axes, single]
        image = math.prod(x.shape[first:])
        line = image // x.shape[first] if has_rows and axes else image
        tables, lines = (*_table(rows, line), *_table(columns, cell)), self.scratch_each(FLOAT32, line)
        arguments = (x, y, *tables, cell, line, image, self.border(inputs), *lines)
        return [Task("resampling:resample", x.size // image * len(rows[0]), y.size, arguments)]


@numba_kernel("Resize", dtypes=[FLOAT32])
class Resize(_Resampling):
    def taps(self, inputs: Sequence[TensorInfo], y: TensorInfo) -> dict[int, _Taps]:
        if self.op.crops:
            raise Decline("it does not crop")
        return resizing_taps(self.op, inputs[0].shape, y.shape, *map(_values, inputs[2:]))


@numba_kernel("Pad", dtypes=[FLOAT32])
class Pad(_Resampling):
    def taps(self, inputs: Sequence[TensorInfo], y: TensorInfo) -> dict[int, _Taps]:
        x, pads, _, axes = inputs
        changed = padding_cells(self.op, x.shape, y.shape, _values(pads), _values(axes))
        return {axis: _copies(cells) for axis, cells in changed.items()}

    def border(self, inputs: Sequence[TensorInfo]) -> TensorInfo | HostArray:
        return inputs[2] if inputs[2] and self.op.mode == "constant" else _ZERO


def _values(x: TensorInfo | None) -> Any:
    if x and x.data is None:
        raise Decline("its geometry depends on data")
    return x and x.data


def _copies(cells: HostArray) -> _Taps:
    return cells[:, None], np.ones((len(cells), 1), FLOAT32)


def _table(taps: _Taps, step: int) -> tuple[HostArray, HostArray, int, int]:
    cells, weights = taps
    size, count = cells.shape
    return np.ascontiguousarray(cells * step, np.int64), np.ascontiguousarray(weights, FLOAT32), count, size
