"""Averages over whole planes, and the gradients of global pooling. A unit is a plane."""

from __future__ import annotations

from typing import Any

from opgraph.backends.cpu.loops.rows import AHEAD, fill, fill_onward
from opgraph.backends.cpu.native.simd import (
    LANES,
    WIDE,
    Ptr,
    element,
    inline,
    lane_numbers,
    load,
    local_floats,
    loop,
    prefetch,
    prefetch_to_write,
    splat,
    store,
    sum_lanes,
    where,
)

_SHARES, _SHARES_ROOM = 256, 258  # planes at a time, and with the two that are read past the last
_BLOCK = 4096  # sums of blocks are added in float64, so that a large plane loses nothing


@inline
def block_sum(x: Ptr, count: int) -> Any:
    if count < LANES:
        total = element(x, 0)
        for i in range(count):
            total += x[i]
        return total
    rest = count % LANES
    even = where(lane_numbers() >= LANES - rest, load(x, count - LANES), 0)
    odd = where(lane_numbers() < (LANES if count & LANES else 0), load(x, count - rest - LANES), 0)
    for i in range(0, count - 2 * LANES + 1, 2 * LANES):
        prefetch(x, i + AHEAD)
        even, odd = even + load(x, i), odd + load(x, i + LANES)
    return sum_lanes(even + odd)


@loop
def average(start: int, stop: int, worker: int, x: Ptr, y: Ptr, cells: int, divisor: float) -> int:
    if cells <= _BLOCK:
        for plane in range(start, stop):
            y[plane] = block_sum(x + plane * cells, cells) / element(x, divisor)
        return 0
    for plane in range(start, stop):
        total = 0.0
        for first in range(0, cells, _BLOCK):
            total += block_sum(x + (plane * cells + first), min(cells - first, _BLOCK))
        y[plane] = total / divisor
    return 0


@inline
def _repeat_each(dx: Ptr, start: int, cells: int, shares: Ptr, count: int) -> None:
    """Fills each plane with its share, in one stream of aligned stores. A plane needs at least WIDE cells."""
    end, aligned = start + count * cells, -(-start // WIDE) * WIDE
    fill(dx + start, WIDE, shares[0])
    left = start + cells - aligned  # cells of the current plane
    for i in range(aligned, end - WIDE + 1, WIDE):
        prefetch_to_write(dx, i + AHEAD)
        this, following = splat(shares[0]), splat(shares[1])
        store(dx, i, where(lane_numbers() < left, this, following))
        store(dx, i + LANES, where(lane_numbers() + LANES < left, this, following))
        ends = (left - WIDE - 1) >> 63  # -1 if the plane ends here
        shares, left = shares + -ends, left - WIDE + (cells & ends)
    fill(dx + (end - WIDE), WIDE, shares[0])


@loop
def average_gradient(start: int, stop: int, worker: int, dy: Ptr, dx: Ptr, cells: int, divisor: float) -> int:
    for plane in range(start, stop):
        fill_onward(dx, plane * cells, (plane + 1) * cells, stop * cells, dy[plane] / element(dy, divisor))
    return 0


@loop
def short_average_gradient(start: int, stop: int, worker: int, dy: Ptr, dx: Ptr, cells: int, divisor: float) -> int:
    """Does `average_gradient` for float32 planes so short that a loop over each would cost more than its stores."""
    shares = local_floats(_SHARES_ROOM)
    for first in range(start, stop, _SHARES):
        count = min(stop - first, _SHARES)
        for i in range(count):
            shares[i] = dy[first + i] / element(dy, divisor)
        shares[count] = shares[count + 1] = shares[count - 1]
        _repeat_each(dx, first * cells, cells, shares, count)
    return 0


@loop
def max_gradient(start: int, stop: int, worker: int, dy: Ptr, winners: Ptr, dx: Ptr, cells: int) -> int:
    for plane in range(start, stop):
        if not 0 <= winners[plane] < cells:
            return 1
        fill_onward(dx, plane * cells, (plane + 1) * cells, stop * cells, 0)
        dx[plane * cells + winners[plane]] = dy[plane]
    return 0
