"""Loops that only move elements. Transposes, joins and splits are copies of 2-D pieces."""

from __future__ import annotations

from opgraph.backends.cpu.loops.rows import copy
from opgraph.backends.cpu.native.simd import LANES, Ptr, inline, load, loop, splat, store, transpose_square, where


@inline
def _offsets(axes: Ptr, count: int, piece: int) -> tuple[int, int]:
    """`axes` has the size, the stride in x and the stride in y of each axis outside the piece, innermost first."""
    source = target = 0
    for axis in range(count):
        piece, index = divmod(piece, axes[3 * axis])
        source, target = source + index * axes[3 * axis + 1], target + index * axes[3 * axis + 2]
    return source, target


@loop
def transpose(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    y: Ptr,
    axes: Ptr,
    count: int,
    rows: int,
    columns: int,
    band: int,
    x_pitch: int,
    y_pitch: int,
    keeps_rows: int,
) -> int:
    """A unit is a band of rows of one piece of x. Unless it `keeps_rows`, each row becomes a column of y."""
    bands = -(-rows // band)
    for unit in range(start, stop):
        first = unit % bands * band
        last = min(first + band, rows)
        x_offset, y_offset = _offsets(axes, count, unit // bands)
        source, target = x + x_offset, y + y_offset
        if keeps_rows:
            for i in range(first, last):
                copy(target + i * y_pitch, source + i * x_pitch, columns)
        elif last - first >= LANES and columns >= LANES:
            for column in range(0, columns, LANES):
                j = min(column, columns - LANES)
                for row in range(first, last, LANES):
                    i = min(row, last - LANES)
                    transpose_square(target + (j * y_pitch + i), y_pitch, source + (i * x_pitch + j), x_pitch)
        else:
            for column in range(0, columns, 256):  # as for an image's three channels: the long side goes innermost
                for i in range(first, last):
                    for j in range(column, min(column + 256, columns)):
                        target[j * y_pitch + i] = source[i * x_pitch + j]
    return 0


@loop
def copy_rows(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    y: Ptr,
    x_offset: int,
    y_offset: int,
    length: int,
    x_pitch: int,
    y_pitch: int,
) -> int:
    """A unit is an element."""
    row, column = divmod(start, length)
    while start < stop:
        count = min(length - column, stop - start)
        copy(y + (y_offset + row * y_pitch + column), x + (x_offset + row * x_pitch + column), count)
        start, row, column = start + count, row + 1, 0
    return 0


@loop
def select(start: int, stop: int, worker: int, condition: Ptr, a: Ptr, b: Ptr, y: Ptr, a_step: int, b_step: int) -> int:
    """A unit is an element. A step is 1, or 0 for a single number."""
    whole = stop - (stop - start) % LANES
    for i in range(start, whole, LANES):
        first, second = load(a, i) if a_step else splat(a[0]), load(b, i) if b_step else splat(b[0])
        store(y, i, where(load(condition, i) != 0, first, second))
    for i in range(whole, stop):
        y[i] = a[i * a_step] if condition[i] else b[i * b_step]
    return 0
