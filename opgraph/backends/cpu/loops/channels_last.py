"""Loops over images whose channels are contiguous, so that a vector holds neighbouring channels of one pixel."""

from __future__ import annotations

from numba import float32

from opgraph.backends.cpu.loops.epilogue import finish
from opgraph.backends.cpu.loops.rows import copy, fill, load_part, store_part
from opgraph.backends.cpu.native.simd import WIDE, Ptr, Vec, fma, inline, load_wide, loop, splat_wide, where

# The words that describe a window along one axis.
_LENGTH, _KERNEL, _STRIDE, _DILATION, _BEFORE, _COUNT = range(6)


@loop
def pad(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    y: Ptr,
    height: int,
    line: int,
    padded: int,
    top: int,
    left: int,
    pitch: int,
) -> int:
    """Copies x into a border of zeros. A unit is a padded line. `pitch`, `line` and `left` count elements."""
    for unit in range(start, stop):
        row, target = unit % padded - top, y + unit * pitch
        if 0 <= row < height:
            fill(target, left, 0)
            copy(target + left, x + (unit // padded * height + row) * line, line)
            fill(target + (left + line), pitch - left - line, 0)
        else:
            fill(target, pitch, 0)
    return 0


@inline
def _reach(axis: Ptr, index: int) -> tuple[int, int, int]:
    """Returns where a window starts, and the range of its taps that land on real cells."""
    origin = index * axis[_STRIDE] - axis[_BEFORE]
    first, last = 0, axis[_KERNEL]
    while first < last and origin + first * axis[_DILATION] < 0:
        first += 1
    while first < last and origin + (last - 1) * axis[_DILATION] >= axis[_LENGTH]:
        last -= 1
    return origin, first, last


@inline
def _weighted(x: Ptr, weights: Ptr, down: int, across: int, rows: int, columns: int, pitch: int, count: int) -> Vec:
    total = load_part(x, 0, count) * load_wide(weights, 0)
    for i in range(rows):
        for j in range(i == 0, columns):
            total = fma(load_part(x, i * down + j * across, count), load_wide(weights, i * pitch + j * WIDE), total)
    return total


@loop
def depthwise(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    packed: Ptr,
    y: Ptr,
    rows: Ptr,
    columns: Ptr,
    channels: int,
    residual: Ptr,
    has_residual: int,
    activation: int,
    low: float,
    high: float,
) -> int:
    """Convolves each channel with its own filter. A unit is an output line. The weights have a packed row a tap."""
    pitch, width = columns[_KERNEL] * WIDE, columns[_LENGTH]
    down, across, panel_size = (
        rows[_DILATION] * width * channels,
        columns[_DILATION] * channels,
        rows[_KERNEL] * pitch + WIDE,
    )
    for unit in range(start, stop):
        top, first_row, last_row = _reach(rows, unit % rows[_COUNT])
        line = x + ((unit // rows[_COUNT] * rows[_LENGTH] + top) * width * channels + first_row * down)
        for column in range(columns[_COUNT]):
            left, first, last = _reach(columns, column)
            corner, panel = line + (left * channels + first * across), packed
            height, taps, index = last_row - first_row, last - first, (unit * columns[_COUNT] + column) * channels
            for c in range(0, channels, WIDE):
                sums, weights = load_wide(panel, 0), panel + (first_row * pitch + (first + 1) * WIDE)
                if height == 3 and taps == 3 and channels - c >= WIDE:  # the usual window, unrolled
                    sums += _weighted(corner + c, weights, down, across, 3, 3, pitch, WIDE)
                elif height and taps:
                    sums += _weighted(corner + c, weights, down, across, height, taps, pitch, channels - c)
                finish(y, index + c, channels - c, sums, residual, has_residual, activation, low, high)
                panel += panel_size
    return 0


@loop
def max_pool(start: int, stop: int, worker: int, x: Ptr, y: Ptr, rows: Ptr, columns: Ptr, channels: int) -> int:
    """Writes each window's maximum. A unit is an output line. Every window must have a real cell."""
    down, across = rows[_DILATION] * columns[_LENGTH] * channels, columns[_DILATION] * channels
    for unit in range(start, stop):
        top, first_row, last_row = _reach(rows, unit % rows[_COUNT])
        line = x + (unit // rows[_COUNT] * rows[_LENGTH] + top) * columns[_LENGTH] * channels
        for column in range(columns[_COUNT]):
            left, first, last = _reach(columns, column)
            for c in range(0, channels, WIDE):
                corner = line + (left * channels + c)
                best = load_part(corner, first_row * down + first * across, channels - c)
                for i in range(first_row, last_row):
                    for j in range(first, last):
                        cells = load_part(corner, i * down + j * across, channels - c)
                        best = where((cells > best) | (cells != cells), cells, best)
                store_part(y, (unit * columns[_COUNT] + column) * channels + c, channels - c, best)
    return 0


@loop
def average(start: int, stop: int, worker: int, x: Ptr, y: Ptr, pixels: int, channels: int, divisor: int) -> int:
    """Sums over an image's pixels and divides, in blocks for precision. A unit is WIDE channels of one image."""
    groups = -(-channels // WIDE)
    for unit in range(start, stop):
        image, c = unit // groups, unit % groups * WIDE
        source = x + (image * pixels * channels + c)
        total = load_part(source, 0, channels - c)
        for first in range(1, pixels, 1024):
            part = load_part(source, first * channels, channels - c)
            for pixel in range(first + 1, min(first + 1024, pixels)):
                part += load_part(source, pixel * channels, channels - c)
            total += part
        store_part(y, image * channels + c, channels - c, total / divisor)
    return 0


@loop
def add_patches(
    start: int,
    stop: int,
    worker: int,
    patches: Ptr,
    bias: Ptr,
    y: Ptr,
    first_image: int,
    rows: Ptr,
    columns: Ptr,
    channels: int,
    has_bias: int,
) -> int:
    """Adds every window's patch, [*kernel, channels], into the image y. A unit is a line of y."""
    patch = rows[_KERNEL] * columns[_KERNEL] * channels
    for unit in range(start, stop):
        image, row = divmod(unit, rows[_LENGTH])
        line = y + (first_image * rows[_LENGTH] + unit) * columns[_LENGTH] * channels
        for c in range(0, channels, WIDE):
            first = load_part(bias, c, channels - c) if has_bias else splat_wide(float32(0))
            for column in range(columns[_LENGTH]):
                store_part(line, column * channels + c, channels - c, first)
        for i in range(rows[_KERNEL]):
            down, rest = divmod(row + rows[_BEFORE] - i * rows[_DILATION], rows[_STRIDE])
            for across in range(columns[_COUNT] if rest == 0 and 0 <= down < rows[_COUNT] else 0):
                left, first_tap, last_tap = _reach(columns, across)
                source = patches + ((image * rows[_COUNT] + down) * columns[_COUNT] + across) * patch
                for j in range(first_tap, last_tap):
                    at, tap = (left + j * columns[_DILATION]) * channels, (i * columns[_KERNEL] + j) * channels
                    for c in range(0, channels, WIDE):
                        total = load_part(line, at + c, channels - c) + load_part(source, tap + c, channels - c)
                        store_part(line, at + c, channels - c, total)
    return 0
