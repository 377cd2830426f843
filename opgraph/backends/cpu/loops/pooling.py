"""Pooling over 2-D windows of any size, stride and dilation.

A band of input rows is first staged: padded, widened from half precision, and with each row's columns grouped by
their remainder modulo the stride. Every tap then reads neighbouring cells for neighbouring outputs, with no test
for the border.
"""

from __future__ import annotations

from typing import Any

from numba import uint64

from opgraph.backends.cpu.loops import window_words as at
from opgraph.backends.cpu.loops.rows import AHEAD, copy, fill, store_within
from opgraph.backends.cpu.loops.squares import spread_over_squares
from opgraph.backends.cpu.native.simd import (
    LANES,
    Ptr,
    element,
    inline,
    lane_numbers,
    load,
    load_alternate,
    loop,
    lowest,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    where,
)

_BAND_AHEAD = 2048


@inline
def _stage(plane: Ptr, staged: Ptr, table: Ptr, first: int, last: int, padding: Any) -> None:
    """Copies the input rows that output rows `first` to `last` read. The padding columns are filled already."""
    width, stride, pitch = table[at.WIDTH], table[at.COLUMN_STRIDE], table[at.ROW_PITCH]
    top = first * table[at.ROW_STRIDE] - table[at.TOP]
    for row in range(top, top + (last - 1 - first) * table[at.ROW_STRIDE] + table[at.ROW_SPAN]):
        line = staged + (row - top) * pitch
        if not 0 <= row < table[at.HEIGHT]:
            fill(line, pitch, padding)
            continue
        for column in range(0, width, 16):
            prefetch(plane, row * width + column + _BAND_AHEAD)
        for phase in range(table[at.PHASE_COUNT]):
            words = table + (table[at.PHASES] + 3 * phase)
            target, source, count = line + words[0], plane + (row * width + words[1]), words[2]
            if stride == 1:
                copy(target, source, count)
            elif stride == 2 and count >= LANES:
                for i in range(0, count - LANES, LANES):
                    store(target, i, load_alternate(source, 2 * i))
                store(target, count - LANES, load_alternate(source, 2 * (count - LANES)))
            else:
                for i in range(count):
                    target[i] = source[i * stride]


@inline
def _band(table: Ptr, unit: int) -> tuple[int, int, int]:
    """Returns a unit's plane, and its first and last output rows."""
    plane, band = divmod(unit, -(-table[at.OUT_HEIGHT] // table[at.BAND]))
    return plane, band * table[at.BAND], min((band + 1) * table[at.BAND], table[at.OUT_HEIGHT])


@inline
def _maxima(
    staged: Ptr, table: Ptr, first: int, last: int, y: Ptr, argmax: Ptr, wants_y: int, wants_argmax: int
) -> None:
    """Fills the rows that y and argmax point to. A vector may spill into the next row, but not past the last."""
    out_width, width, taps, tap_count = (
        table[at.OUT_WIDTH],
        table[at.WIDTH],
        table + table[at.TAPS],
        table[at.TAP_COUNT],
    )
    first_columns, stride, left = table + table[at.COLUMN_NOTES], table[at.COLUMN_STRIDE], table[at.LEFT]
    end = (last - first) * out_width
    for row in range(first, last):
        line = staged + (row - first) * table[at.ROW_STRIDE] * table[at.ROW_PITCH]
        corner = (row * table[at.ROW_STRIDE] - table[at.TOP]) * width - left
        first_row = table[table[at.ROW_NOTES] + row] * width
        for column in range(0, out_width, LANES):
            corners = (lane_numbers() + column) * stride + corner
            best, winner = splat(lowest(staged)), load(first_columns, column) + first_row - corners
            for tap in range(tap_count):
                cells = load(line, taps[2 * tap] + column)
                wins = (cells > best) | (cells != cells)
                best, winner = where(wins, cells, best), where(wins, taps[2 * tap + 1], winner)
            if wants_y:
                store_within(y, (row - first) * out_width + column, end, best)
            if wants_argmax:
                store_within(argmax, (row - first) * out_width + column, end, winner + corners)


@loop
def max_pool(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    y: Ptr,
    argmax: Ptr,
    table: Ptr,
    stages: Ptr,
    size: int,
    wants_argmax: int,
) -> int:
    """Writes each window's maximum. A unit is a band of rows of one plane."""
    staged = stages + worker * size
    fill(staged, size, lowest(x))
    for unit in range(start, stop):
        plane, first, last = _band(table, unit)
        _stage(x + plane * table[at.HEIGHT] * table[at.WIDTH], staged, table, first, last, lowest(x))
        offset = (plane * table[at.OUT_HEIGHT] + first) * table[at.OUT_WIDTH]
        _maxima(staged, table, first, last, y + offset, argmax + offset, 1, wants_argmax)
    return 0


@loop
def average_pool(
    start: int, stop: int, worker: int, x: Ptr, y: Ptr, table: Ptr, counts: Ptr, stages: Ptr, size: int
) -> int:
    """Writes each window's mean. `counts` has each output column's number of cells, as floats."""
    staged, taps, out_width = stages + worker * size, table + table[at.TAPS], table[at.OUT_WIDTH]
    fill(staged, size, 0)
    for unit in range(start, stop):
        plane, first, last = _band(table, unit)
        _stage(x + plane * table[at.HEIGHT] * table[at.WIDTH], staged, table, first, last, element(x, 0))
        target = y + (plane * table[at.OUT_HEIGHT] + first) * out_width
        for row in range(first, last):
            line = staged + (row - first) * table[at.ROW_STRIDE] * table[at.ROW_PITCH]
            for column in range(0, out_width, LANES):
                total = splat(element(x, 0))
                for tap in range(table[at.TAP_COUNT]):
                    total += load(line, taps[2 * tap] + column)
                mean = total / (load(counts, column) * table[table[at.ROW_NOTES] + row])
                store_within(target, (row - first) * out_width + column, (last - first) * out_width, mean)
    return 0


@inline
def _flush(dx: Ptr, totals: Ptr, cells: int) -> None:
    """Rounds a plane of sums into dx, and clears it for the next."""
    whole = cells - cells % LANES
    for i in range(0, whole, LANES):
        prefetch_to_write(dx, i + AHEAD)
        store(dx, i, load(totals, i))
        store(totals, i, 0)
    for i in range(whole, cells):
        dx[i], totals[i] = totals[i], 0


@loop
def max_gradient(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    dy: Ptr,
    dx: Ptr,
    table: Ptr,
    stages: Ptr,
    size: int,
    winners: Ptr,
    winners_size: int,
    sums: Ptr,
    sums_size: int,
) -> int:
    """Finds each window's maximum again, and adds dy to dx there. A unit is a plane."""
    staged, winner, totals = stages + worker * size, winners + worker * winners_size, sums + worker * sums_size
    cells, out_height, out_width = table[at.HEIGHT] * table[at.WIDTH], table[at.OUT_HEIGHT], table[at.OUT_WIDTH]
    fill(staged, size, lowest(x))
    fill(totals, cells, 0)
    for plane in range(start, stop):
        for first in range(0, out_height, table[at.BAND]):
            last = min(first + table[at.BAND], out_height)
            _stage(x + plane * cells, staged, table, first, last, lowest(x))
            _maxima(staged, table, first, last, staged, winner, 0, 1)
            shares = dy + (plane * out_height + first) * out_width
            for i in range((last - first) * out_width):
                totals[winner[i]] += shares[i]
        _flush(dx + plane * cells, totals, cells)
    return 0


@inline
def _add_at(totals: Ptr, cells: int, positions: Ptr, shares: Ptr, count: int) -> bool:
    """Adds each share to the total at its position. Returns True if a position is out of range."""
    for i in range(count):
        if uint64(positions[i]) >= uint64(cells):
            return True
        totals[positions[i]] = element(totals, totals[positions[i]] + shares[i])
    return False


@loop
def argmax_gradient(
    start: int,
    stop: int,
    worker: int,
    dy: Ptr,
    argmax: Ptr,
    dx: Ptr,
    height: int,
    width: int,
    windows: int,
    has_squares: int,
    sums: Ptr,
    size: int,
) -> int:
    """Adds each dy to dx at the position that `argmax` gives. A unit is a plane."""
    totals, cells = sums + worker * size, height * width
    spread = cells // windows
    fill(totals, cells, 0)
    for plane in range(start, stop):
        positions, shares, coming = argmax + plane * windows, dy + plane * windows, dx + plane * cells
        has_room = (stop - plane - 1) * windows >= LANES
        if has_squares and has_room and spread_over_squares(coming, shares, positions, height, width):
            continue
        for first in range(0, windows, 8):  # the three streams are fetched together, behind the additions
            prefetch(positions, first + AHEAD // 2)
            prefetch(shares, first + AHEAD)
            prefetch_to_write(coming, first * spread)
            prefetch_to_write(coming, (first + 4) * spread)
            if first + 8 <= windows:
                fault = _add_at(totals, cells, positions + first, shares + first, 8)
            else:
                fault = _add_at(totals, cells, positions + first, shares + first, windows - first)
            if fault:
                return 1
        _flush(dx + plane * cells, totals, cells)
    return 0


@loop
def average_gradient(
    start: int, stop: int, worker: int, dy: Ptr, dx: Ptr, table: Ptr, counts: Ptr, columns: int, sums: Ptr, size: int
) -> int:
    """Shares each dy among its window's cells, a row of dy at a time. A unit is a plane."""
    height, width, out_width = table[at.HEIGHT], table[at.WIDTH], table[at.OUT_WIDTH]
    totals = sums + worker * size
    line, shares = totals + height * width, totals + (height + 1) * width
    stride, left = table[at.COLUMN_STRIDE], table[at.LEFT]
    fill(totals, height * width, 0)
    for plane in range(start, stop):
        for row in range(table[at.OUT_HEIGHT]):
            source = dy + (plane * table[at.OUT_HEIGHT] + row) * out_width
            rows = element(dy, table[table[at.ROW_NOTES] + row])
            for i in range(out_width):
                shares[i] = source[i] / (counts[i] * rows)
            fill(line, width, 0)
            for offset in range(-left, columns - left):
                for i in range(max(-(offset // stride), 0), min((width - 1 - offset) // stride + 1, out_width)):
                    line[i * stride + offset] += shares[i]
            top = row * table[at.ROW_STRIDE] - table[at.TOP]
            for covered in range(max(top, 0), min(top + table[at.ROW_SPAN], height)):
                target = totals + covered * width
                for i in range(width):
                    target[i] += line[i]
        _flush(dx + plane * height * width, totals, height * width)
    return 0
