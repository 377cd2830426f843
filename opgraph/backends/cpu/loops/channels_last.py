"""Loops over images whose channels are contiguous, so that a vector holds neighbouring channels of one pixel."""

from __future__ import annotations

from numba import float32

from opgraph.backends.cpu.loops.rows import copy, fill, load_part, store_part
from opgraph.backends.cpu.native.simd import WIDE, Ptr, inline, loop, splat_wide, where

# The words that describe a window along one axis.
LENGTH, KERNEL, STRIDE, DILATION, BEFORE, COUNT = range(6)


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
def reach(axis: Ptr, index: int) -> tuple[int, int, int]:
    """Returns where a window starts, and the range of its taps that land on real cells."""
    origin = index * axis[STRIDE] - axis[BEFORE]
    first, last = 0, axis[KERNEL]
    while first < last and origin + first * axis[DILATION] < 0:
        first += 1
    while first < last and origin + (last - 1) * axis[DILATION] >= axis[LENGTH]:
        last -= 1
    return origin, first, last


@loop
def max_pool(start: int, stop: int, worker: int, x: Ptr, y: Ptr, rows: Ptr, columns: Ptr, channels: int) -> int:
    """Writes each window's maximum. A unit is an output line. Every window must have a real cell."""
    down, across = rows[DILATION] * columns[LENGTH] * channels, columns[DILATION] * channels
    for unit in range(start, stop):
        top, first_row, last_row = reach(rows, unit % rows[COUNT])
        line = x + (unit // rows[COUNT] * rows[LENGTH] + top) * columns[LENGTH] * channels
        for column in range(columns[COUNT]):
            left, first, last = reach(columns, column)
            for c in range(0, channels, WIDE):
                corner = line + (left * channels + c)
                best = load_part(corner, first_row * down + first * across, channels - c)
                for i in range(first_row, last_row):
                    for j in range(first, last):
                        cells = load_part(corner, i * down + j * across, channels - c)
                        best = where((cells > best) | (cells != cells), cells, best)
                store_part(y, (unit * columns[COUNT] + column) * channels + c, channels - c, best)
    return 0


@loop
def average_pool(
    start: int, stop: int, worker: int, x: Ptr, y: Ptr, rows: Ptr, columns: Ptr, channels: int, cells: Ptr
) -> int:
    """Writes each window's mean. A unit is an output line. `cells` has the divisor of each row, then of each column."""
    down, across = rows[DILATION] * columns[LENGTH] * channels, columns[DILATION] * channels
    for unit in range(start, stop):
        top, first_row, last_row = reach(rows, unit % rows[COUNT])
        line = x + (unit // rows[COUNT] * rows[LENGTH] + top) * columns[LENGTH] * channels
        for column in range(columns[COUNT]):
            left, first, last = reach(columns, column)
            divisor = cells[unit % rows[COUNT]] * cells[rows[COUNT] + column]
            for c in range(0, channels, WIDE):
                corner, total = line + (left * channels + c), splat_wide(float32(0))
                for i in range(first_row, last_row):
                    for j in range(first, last):
                        total += load_part(corner, i * down + j * across, channels - c)
                store_part(y, (unit * columns[COUNT] + column) * channels + c, channels - c, total / divisor)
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
    patch = rows[KERNEL] * columns[KERNEL] * channels
    for unit in range(start, stop):
        image, row = divmod(unit, rows[LENGTH])
        line = y + (first_image * rows[LENGTH] + unit) * columns[LENGTH] * channels
        for c in range(0, channels, WIDE):
            first = load_part(bias, c, channels - c) if has_bias else splat_wide(float32(0))
            for column in range(columns[LENGTH]):
                store_part(line, column * channels + c, channels - c, first)
        for i in range(rows[KERNEL]):
            down, rest = divmod(row + rows[BEFORE] - i * rows[DILATION], rows[STRIDE])
            for across in range(columns[COUNT] if rest == 0 and 0 <= down < rows[COUNT] else 0):
                left, first_tap, last_tap = reach(columns, across)
                source = patches + ((image * rows[COUNT] + down) * columns[COUNT] + across) * patch
                for j in range(first_tap, last_tap):
                    at, tap = (left + j * columns[DILATION]) * channels, (i * columns[KERNEL] + j) * channels
                    for c in range(0, channels, WIDE):
                        total = load_part(line, at + c, channels - c) + load_part(source, tap + c, channels - c)
                        store_part(line, at + c, channels - c, total)
    return 0
