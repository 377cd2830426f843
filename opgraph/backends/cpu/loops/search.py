"""Finding the largest or the least element. NaN beats any number, and the first of equals wins."""

from __future__ import annotations

from typing import Any

from numba import int32, int64

from opgraph.backends.cpu.loops.rows import AHEAD, copy, fill
from opgraph.backends.cpu.native.simd import (
    LANES,
    Ptr,
    any_lane,
    inline,
    lane_numbers,
    load,
    loop,
    max_lane,
    min_lane,
    prefetch,
    splat,
    store,
    where,
)

_ROWS_AT_ONCE = 5  # more streams than this, at a power of two apart, evict each other from the cache
_BLOCK = 512  # a long row is searched for its best block, and only that block for a position


@inline
def _beats(a: Any, b: Any, largest: int) -> Any:
    return a > b if largest else a < b


@inline
def _extreme(x: Ptr, count: int, largest: int) -> tuple[Any, bool]:
    """Of at least LANES elements: the best, and whether there is a NaN."""
    even = odd = load(x, count - LANES)
    nans = even != even
    for i in range(0, count - 2 * LANES + 1, 2 * LANES):
        prefetch(x, i + AHEAD)
        a, b = load(x, i), load(x, i + LANES)
        even, odd = where(_beats(a, even, largest), a, even), where(_beats(b, odd, largest), b, odd)
        nans |= (a != a) | (b != b)
    a = load(x, max(count - 2 * LANES, 0))
    even = where(_beats(a, even, largest), a, even)
    even = where(_beats(odd, even, largest), odd, even)
    return max_lane(even) if largest else min_lane(even), any_lane(nans | (a != a))


@inline
def _position(x: Ptr, count: int, value: Any) -> int:
    """Where a value first is, among at least LANES elements."""
    found = splat(int32(count))  # for each lane, the start of the first vector that has the value there
    for i in range(count - LANES, 0, -LANES):
        found = where(load(x, i) == value, i, found)
    return int(min_lane(where(load(x, 0) == value, 0, found) + lane_numbers()))


@inline
def search(x: Ptr, count: int, largest: int, last_nan: int) -> int:
    """The position of the winner in a row."""
    best, start, size, has_nan = x[0], 0, min(count, _BLOCK), count < LANES
    for block in range(0, 0 if has_nan else count, _BLOCK):
        first = min(block, count - LANES)
        length = min(count - first, _BLOCK)
        value, has_nan = _extreme(x + first, length, largest)
        if has_nan:
            break
        if _beats(value, best, largest):
            best, start, size = value, first, length
    if not has_nan:
        return start + int(_position(x + start, size, best))
    best, start = x[0], 0
    for i in range(1, count):
        value = x[i]
        wins = _beats(value, best, largest) | ((value != value) & ((last_nan != 0) | (best == best)))
        best, start = value if wins else best, i if wins else start
    return start


@loop
def rows(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    index: Ptr,
    value: Ptr,
    length: int,
    parts: int,
    largest: int,
    last_nan: int,
) -> int:
    """A unit is one of the `parts` pieces of a row."""
    for unit in range(start, stop):
        row, first, count = unit, 0, length
        if parts > 1:
            row, part = divmod(unit, parts)
            first = part * length // parts
            count = (part + 1) * length // parts - first
        at = first + search(x + (row * length + first), count, largest, last_nan)
        index[unit], value[unit] = at, x[row * length + at]
    return 0


@loop
def merge_parts(
    start: int,
    stop: int,
    worker: int,
    indices: Ptr,
    values: Ptr,
    index: Ptr,
    value: Ptr,
    parts: int,
    largest: int,
    last_nan: int,
) -> int:
    for row in range(start, stop):
        winner = row * parts + search(values + row * parts, parts, largest, last_nan)
        index[row], value[row] = indices[winner], values[winner]
    return 0


@loop
def columns(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    index: Ptr,
    value: Ptr,
    bests: Ptr,
    winners: Ptr,
    tile: int,
    length: int,
    inner: int,
    largest: int,
) -> int:
    """For an axis that is not the last. A unit is a tile of neighbouring columns, whose winners stay in the cache."""
    best, winner = bests + worker * tile, winners + worker * tile
    tiles = -(-inner // tile)
    for unit in range(start, stop):
        outer, first = unit // tiles, unit % tiles * tile
        width, source = min(inner - first, tile), x + (outer * length * inner + first)
        copy(best, source, width)
        fill(winner, width, 0)
        for top in range(1, length, _ROWS_AT_ONCE):
            bottom = min(top + _ROWS_AT_ONCE, length)
            for column in range(0, width if width >= LANES else 0, LANES):
                i = min(column, width - LANES)
                old, where_old = load(best, i), load(winner, i)
                for k in range(top, bottom):
                    prefetch(source, k * inner + i + 128)
                    new = load(source, k * inner + i)
                    wins = ~(new <= old if largest else new >= old) & (old == old)
                    old, where_old = where(wins, new, old), where(wins, k, where_old)
                store(best, i, old)
                store(winner, i, where_old)
            for i in range(width if width < LANES else 0):
                a, at = best[i], int64(winner[i])
                for k in range(top, bottom):
                    b = source[k * inner + i]
                    won = _beats(b, a, largest) | ((b != b) & (a == a))
                    a, at = b if won else a, k if won else at
                best[i], winner[i] = a, at
        copy(index + (outer * inner + first), winner, width)
        copy(value + (outer * inner + first), best, width)
    return 0
