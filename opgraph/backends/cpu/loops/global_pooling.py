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
_SHORTEST_STREAM = 128  # cells in a plane


@inline
def _ends(x: Ptr, count: int) -> Any:
    """Returns the two vectors that start a sum: what is left of a run after its whole pairs of vectors."""
    rest = count % LANES
    even = where(lane_numbers() >= LANES - rest, load(x, count - LANES), 0)
    return even, where(lane_numbers() < (LANES if count & LANES else 0), load(x, count - rest - LANES), 0)


@inline
def _added(sums: Any, x: Ptr, i: int, ahead: int = AHEAD // 3) -> Any:
    prefetch(x, i + ahead)
    return sums[0] + load(x, i), sums[1] + load(x, i + LANES)


@inline
def _total(sums: Any) -> Any:
    return sum_lanes(sums[0] + sums[1])


@inline
def block_sum(x: Ptr, count: int) -> Any:
    if count < LANES:
        total = element(x, 0)
        for i in range(count):
            total += x[i]
        return total
    sums = _ends(x, count)
    for i in range(0, count - WIDE + 1, WIDE):
        sums = _added(sums, x, i, AHEAD)
    return _total(sums)


@inline
def _four_sums(a: Ptr, b: Ptr, c: Ptr, d: Ptr, count: int) -> Any:
    """If `count` is under LANES, as a last block's may be, the LANES elements before each run must exist."""
    s0, s1, s2, s3 = _ends(a, count), _ends(b, count), _ends(c, count), _ends(d, count)
    for i in range(0, count - WIDE + 1, WIDE):
        s0, s1, s2, s3 = _added(s0, a, i), _added(s1, b, i), _added(s2, c, i), _added(s3, d, i)
    return _total(s0), _total(s1), _total(s2), _total(s3)


@loop
def average(start: int, stop: int, worker: int, x: Ptr, y: Ptr, cells: int, divisor: float) -> int:
    """Reads the four quarters of its planes side by side, since a core fetches four streams faster than one."""
    if cells < _SHORTEST_STREAM:
        for plane in range(start, stop):
            y[plane] = block_sum(x + plane * cells, cells) / element(x, divisor)
        return 0
    quarter, blocks = -(-(stop - start) // 4), -(-cells // _BLOCK)
    for p0 in range(start, start + quarter):
        p1, p2, p3 = min(p0 + quarter, stop - 1), min(p0 + 2 * quarter, stop - 1), min(p0 + 3 * quarter, stop - 1)
        t0 = t1 = t2 = t3 = 0.0
        for block in range(blocks):
            at, count = x + block * _BLOCK, min(cells - block * _BLOCK, _BLOCK)
            s0, s1, s2, s3 = _four_sums(at + p0 * cells, at + p1 * cells, at + p2 * cells, at + p3 * cells, count)
            t0, t1, t2, t3 = t0 + s0, t1 + s1, t2 + s2, t3 + s3
        y[p0], y[p1], y[p2], y[p3] = t0 / divisor, t1 / divisor, t2 / divisor, t3 / divisor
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
