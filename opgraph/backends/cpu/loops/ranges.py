"""DynamicQuantizeLinear: the range of each part of a tensor, and then its codes."""

from __future__ import annotations

import math

from numba import float32

from opgraph.backends.cpu.loops.functions import quantized
from opgraph.backends.cpu.loops.rows import load_part, store_part
from opgraph.backends.cpu.native.simd import WIDE, Ptr, any_lane, lane, loop, max_lane, min_lane, splat_wide, where


@loop
def measure(start: int, stop: int, worker: int, x: Ptr, ranges: Ptr, size: int, part: int) -> int:
    """Writes the least and the greatest of 0 and a part of x, which is a unit. The first is NaN if an element is."""
    for unit in range(start, stop):
        low = high = splat_wide(float32(0))
        is_nan = low != low
        for i in range(unit * part, min((unit + 1) * part, size), WIDE):
            some = load_part(x, i, size - i)
            low, high, is_nan = where(some < low, some, low), where(some > high, some, high), is_nan | (some != some)
        ranges[2 * unit], ranges[2 * unit + 1] = math.nan if any_lane(is_nan) else min_lane(low), max_lane(high)
    return 0


@loop
def quantize(
    start: int, stop: int, worker: int, x: Ptr, ranges: Ptr, size: int, part: int, y: Ptr, y_scale: Ptr, y_zero: Ptr
) -> int:
    low = high = float32(0)
    for unit in range(-(-size // part)):
        low = low if low != low or low < ranges[2 * unit] else ranges[2 * unit]
        high = max(high, ranges[2 * unit + 1])
    scale = float32(1) if high == low else (high - low) / float32(255)
    zero = lane(quantized(splat_wide(-low), scale, 0, 0, 255), 0)
    if start == 0:
        y_scale[0], y_zero[0] = scale, zero
    for i in range(start * part, min(stop * part, size), WIDE):
        store_part(y, i, size - i, quantized(load_part(x, i, size - i), scale, zero, 0, 255))
    return 0
