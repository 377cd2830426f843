"""Averages over whole planes, and the gradients of global pooling. A unit is a plane."""

from __future__ import annotations

from typing import Any

from opgraph.backends.cpu.loops.rows import AHEAD, fill_onward
from opgraph.backends.cpu.native.simd import (
    LANES,
    Ptr,
    element,
    inline,
    lane_numbers,
    load,
    loop,
    prefetch,
    sum_lanes,
    where,
)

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


@loop
def average_gradient(start: int, stop: int, worker: int, dy: Ptr, dx: Ptr, cells: int, divisor: float) -> int:
    for plane in range(start, stop):
        fill_onward(dx, plane * cells, (plane + 1) * cells, stop * cells, dy[plane] / element(dy, divisor))
    return 0


@loop
def max_gradient(start: int, stop: int, worker: int, dy: Ptr, winners: Ptr, dx: Ptr, cells: int) -> int:
    for plane in range(start, stop):
        if not 0 <= winners[plane] < cells:
            return 1
        fill_onward(dx, plane * cells, (plane + 1) * cells, stop * cells, 0)
        dx[plane * cells + winners[plane]] = dy[plane]
    return 0
