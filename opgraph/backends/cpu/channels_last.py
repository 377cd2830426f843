"""Tuned convolution and pooling of images whose channels come last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.backends.array.pooling import cell_counts
from opgraph.backends.cpu.loops.matrix_words import TILE_PIXELS, TILE_ROWS
from opgraph.backends.cpu.matrix import Product, WeightedProduct, pack_weights, panel_count, panel_width
from opgraph.backends.cpu.native.kernel import PACKED, NativeKernel, Static, Task, numba_kernel
from opgraph.backends.device import HostArray
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32
from opgraph.infer.windows import Window

# The depthwise filters that have a loop of their own, which takes a second to compile: by width, stride and dilation.
_UNROLLED = {(3, 1, 1), (3, 2, 1), (5, 1, 1), (5, 2, 1), (7, 1, 1)}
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
        return w.reshape(self.op.group, -1, w.shape[1], math.prod(w.shape[2:])).transpose(0, 3, 2, 1)

    def pack(self, *weights: Any) -> HostArray:
        w, bias = weights
        if not self.is_depthwise(w.shape):
            return super().pack(w, bias)
        width, channels = panel_width(), np.arange(len(w))
        order = np.concatenate([channels[: (len(w) - 1) // width * width], channels[-width:]])
        return pack_weights(w.reshape(1, len(w), -1)[:, order].swapaxes(1, 2), None if bias is None else bias[order])

    def windows(self, inputs: Sequence[TensorInfo]) -> Sequence[Window]:
        x, w, *_, residual = inputs
        if not x.size or not w.size:
            raise Decline("there is nothing to sum")
        windows = self.op.windows(x.shape[1:-1], w.shape[2:])
        self.require_unbroadcast(residual, (x.shape[0], *(window.count for window in windows), w.shape[0]))
        return two_axes(windows)

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, w, *_, residual), [y], (rows, columns) = inputs, outputs, self.windows(inputs)
        if not self.is_depthwise(w.shape):
            return self.convolve((x, PACKED, y), rows, columns, residual)
        if columns.length == columns.kernel == columns.count == 1 and not columns.before:
            rows, columns = columns, rows  # a tile lies along a line
        tiles, cost = x.shape[0] * rows.count * -(-columns.count // TILE_PIXELS), y.size * w.size // w.shape[0] // 4
        arguments = (x, PACKED, y, *_depthwise_layout(rows, columns, x.shape[-1]), *self.epilogue(y, residual))
        return [Task("depthwise:convolve", tiles, cost + y.size, arguments)]


def _depthwise_layout(rows: Window, columns: Window, channels: int) -> tuple[Any, ...]:
    zeros = np.zeros(((min(rows.span, rows.length) - 1) * columns.length + 1) * channels, FLOAT32)
    shape, is_narrow = (columns.kernel, columns.stride, columns.dilation), channels < panel_width()
    fixed = 3 if shape in _UNROLLED and not is_narrow else 1 if columns.kernel == 3 else 0
    taps = *map(Static, shape[:fixed]), *shape[fixed:]
    return zeros, window_words(rows), window_words(columns), channels, Static(is_narrow), *taps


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


@numba_kernel("_AveragePool", dtypes=[FLOAT32])
class AveragePool(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y] = inputs, outputs
        windows = two_axes(self.op.windows(x.shape[1:-1]))
        cells = np.concatenate([cell_counts(np, [w], FLOAT32, self.op.count_include_pad) for w in windows])
        arguments = (x, y, *map(window_words, windows), x.shape[-1], cells)
        return [Task("channels_last:average_pool", x.shape[0] * windows[0].count, 2 * x.size, arguments)]


@numba_kernel("_GlobalAveragePool", dtypes=[FLOAT32])
class GlobalAveragePool(NativeKernel):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x], [y] = inputs, outputs
        pixels = math.prod(x.shape[1:-1])
        arguments = (x, y, pixels, x.shape[-1], pixels)
        return [Task("channels_last:average", x.shape[0] * panel_count(x.shape[-1]), x.size, arguments)]
