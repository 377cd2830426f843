"""Resize and Pad: each cell of y is a copy, or a weighted sum, of the cells that tables list for its row and column.

A *cell* is a run of contiguous elements, such as a pixel's channels. The tables hold offsets in elements.
"""

from __future__ import annotations

from typing import Any

from opgraph.backends.cpu.loops.rows import copy, fill
from opgraph.backends.cpu.native.simd import LANES, Ptr, inline, load, loop, store


@inline
def _blend(target: Ptr, source: Ptr, offsets: Ptr, weights: Ptr, taps: int, count: int) -> None:
    if count < LANES:
        for i in range(count):
            value = source[offsets[0] + i] * weights[0]
            for tap in range(1, taps):
                value += source[offsets[tap] + i] * weights[tap]
            target[i] = value
        return
    first, second, first_weight, second_weight = source + offsets[0], source + offsets[1], weights[0], weights[1]
    for step in range(0, count, LANES):
        i = min(step, count - LANES)
        total = load(first, i) * first_weight + load(second, i) * second_weight
        for tap in range(2, taps):
            total += load(source, offsets[tap] + i) * weights[tap]
        store(target, i, total)


@inline
def _line(target: Ptr, source: Ptr, columns: Ptr, weights: Ptr, taps: int, width: int, cell: int, border: Any) -> None:
    if taps > 1:
        for j in range(width):
            _blend(target + j * cell, source, columns + j * taps, weights + j * taps, taps, cell)
        return
    for j in range(width):
        if columns[j] < 0:
            fill(target + j * cell, cell, border)
        else:
            copy(target + j * cell, source + columns[j], cell)


@loop
def resample(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    y: Ptr,
    rows: Ptr,
    row_weights: Ptr,
    row_taps: int,
    height: int,
    columns: Ptr,
    column_weights: Ptr,
    column_taps: int,
    width: int,
    cell: int,
    line: int,
    image: int,
    border: Ptr,
    lines: Ptr,
    pitch: int,
) -> int:
    """A unit is a line of y. `line` and `image` count elements of x. A single tap is copied; at -1 it is `border`."""
    for unit in range(start, stop):
        source, taps, target = x + unit // height * image, unit % height * row_taps, y + unit * width * cell
        if rows[taps] < 0:
            fill(target, width * cell, border[0])
            continue
        if row_taps > 1:
            _blend(lines + worker * pitch, source, rows + taps, row_weights + taps, row_taps, line)
        source = lines + worker * pitch if row_taps > 1 else source + rows[taps]
        _line(target, source, columns, column_weights, column_taps, width, cell, border[0])
    return 0
