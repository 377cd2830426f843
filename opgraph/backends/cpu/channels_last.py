"""Tuned convolution and pooling of images whose channels come last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.matrix import Product, WeightedProduct, panel_count
from opgraph.backends.cpu.native.kernel import PACKED, NativeKernel, Task, numba_kernel
from opgraph.backends.device import HostArray
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32
from opgraph.infer.windows import Window

_NO_AXIS = Window(length=1, kernel=1, stride=1, dilation=1, before=0, after=0, count=1)


def two_axes(windows: Sequence[Window]) -> Sequence[Window]:
    """A signal is an image that is one pixel wide."""
    if len(windows) > 2:
        raise Decline("it takes one or two spatial axes")
    return [*windows, _NO_AXIS][:2]


def window_words(w: Window) -> HostArray:
    return np.array([w.length, w.kernel, w.stride, w.dilation, w.before, w.count], np.int64)


class Windowed(Product):
    def padded(
        self, x: TensorInfo, images: int, channels: int, rows: Window, columns: Window
    ) -> tuple[list[Task], TensorInfo, int, int]:
        """The task that pads x, if one is needed; the result; its lines in an image; and their pitch."""
        height, line = rows.before + rows.length + max(rows.after, 0), columns.length * channels
        pitch = line + (columns.before + max(columns.after, 0)) * channels
        layout = (rows.length, line, height, rows.before, columns.before * channels, pitch)
        return *self.bordered(x, images * height, layout), height, pitch

    def bordered(self, x: TensorInfo, lines: int, layout: tuple[int, ...]) -> tuple[list[Task], TensorInfo]:
        """The first two of those, for this many padded lines in all. `layout` is as the loop takes it."""
        if lines * layout[-1] == x.size:
            return [], x
        padded = self.scratch(FLOAT32, lines * layout[-1])
        return [Task("channels_last:pad", lines, padded.size, (x, padded, *layout))], padded

    def convolve(
        self,
        operands: tuple[TensorInfo, TensorInfo, TensorInfo],
        rows: Window,
        columns: Window,
        residual: TensorInfo | None = None,
    ) -> list[Task]:
        """The operands are x, the packed weights and y."""
        (x, packed, y), groups = operands, self.op.group
        images, channels = x.shape[0], x.shape[-1]
        tasks, x, height, pitch = self.padded(x, images, channels, rows, columns)
        pixels = grid(
            (images, height * pitch), (rows.count, rows.stride * pitch), (columns.count, columns.stride * channels)
        )
        taps = [(rows.kernel, rows.dilation * pitch), (columns.kernel, columns.dilation * channels)]
        length, filters = channels // groups, y.shape[-1] // groups
        batches = np.arange(groups)[:, None] * [length, panel_count(filters), filters]
        while taps and (taps[-1][1] == length or taps[-1][0] == 1):
            length *= taps.pop()[0]  # taps that lie side by side make one segment
        layout: dict[str, Any] = {"batches": batches, "segments": grid(*taps), "pitch": y.shape[-1]}
        return [*tasks, self.product((x, packed, y), with_spares(pixels), length, filters, residual=residual, **layout)]


@numba_kernel("_Conv", dtypes=[FLOAT32])
class Conv(Windowed, WeightedProduct):
    def is_depthwise(self, w: tuple[int, ...]) -> bool:
        return bool(w[1] == 1 < w[0] == self.op.group)

    def by_step(self, w: HostArray) -> HostArray:
        groups = 1 if self.is_depthwise(w.shape) else self.op.group
        return w.reshape(groups, w.shape[0] // groups, w.shape[1], -1).transpose(0, 3, 2, 1)

    def windows(self, inputs: Sequence[TensorInfo]) -> Sequence[Window]:
        x, w, *_, residual = inputs
        if not x.size or not w.size:
            raise Decline("there is nothing to sum")
        windows = self.op.windows(x.shape[1:-1], w.shape[2:])
        self.require_unbroadcast(residual, (x.shape[0], *(window.count for window in windows), w.shape[0]))
        return two_axes(windows)

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, w, *_, residual), [y], (rows, columns) = inputs, outputs, self.windows(inputs)
        if self.is_depthwise(w.shape):
            arguments = (x, PACKED, y, *map(window_words, (rows, columns)), x.shape[-1], *self.epilogue(y, residual))
            return [Task("channels_last:depthwise", x.shape[0] * rows.count, 4 * y.size, arguments)]
        return self.convolve((x, PACKED, y), rows, columns, residual)


def with_spares(starts: HostArray) -> HostArray:
    """Where rows start, and the spare entries that a last tile reads."""
    return np.concatenate([starts, starts[:1].repeat(TILE_ROWS)])


def grid(*axes: tuple[int, int]) -> HostArray:
    """The offsets of a grid's points, row-major, from each axis's count and step."""
    offsets = np.zeros(1, np.int64)
    for count, step in axes:
        offsets = (offsets[:, None] + np.arange(count) * step).ravel()
    return offsets


@numba_kernel("_MaxPool", dtypes=[FLOAT32])
class MaxPool(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y] = inputs, outputs
        rows, columns = two_axes(self.op.windows(x.shape[1:-1]))
        if rows.dilation > rows.length or columns.dilation > columns.length:
            raise Decline("a window could step over the whole input")
        arguments = (x, y, window_words(rows), window_words(columns), x.shape[-1])
        return [Task("channels_last:max_pool", x.shape[0] * rows.count, 2 * x.size, arguments)]


@numba_kernel("_GlobalAveragePool", dtypes=[FLOAT32])
class GlobalAveragePool(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y] = inputs, outputs
        pixels = math.prod(x.shape[1:-1])
        arguments = (x, y, pixels, x.shape[-1], pixels)
        return [Task("channels_last:average", x.shape[0] * panel_count(x.shape[-1]), x.size, arguments)]
