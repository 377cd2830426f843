"""The gradient of a max pool over 2x2 squares that do not overlap: dx is written once, a vector at a time."""

from __future__ import annotations

from typing import Any

from numba import int32

from opgraph.backends.cpu.loops.rows import fill
from opgraph.backends.cpu.native.numba_types import Vector
from opgraph.backends.cpu.native.simd import (
    LANES,
    Ptr,
    any_lane,
    builtin,
    inline,
    lane_numbers,
    load,
    shuffle,
    store,
    where,
    widen,
)


@builtin
def _interleave(a: Any, b: Any) -> Any:
    """Returns a[0], b[0], a[1], b[1], ..."""
    picks = [i // 2 + i % 2 * a.lanes for i in range(2 * a.lanes)]
    return Vector(a.element, 2 * a.lanes), lambda c, builder, s, args: shuffle(builder, args[0], args[1], picks)


@inline
def spread_over_squares(dx: Ptr, dy: Ptr, argmax: Ptr, height: int, width: int) -> bool:
    """Fills one plane, whose squares start at its corner. Returns False if a position lies outside its own square.

    It reads up to LANES elements past the plane of dy and of argmax, and writes up to twice as many past that of dx.
    """
    squares, bits = width // 2, load(argmax, 0)
    is_astray = lane_numbers() < 0
    for row in range(height // 2):
        # From right to left, since the last vector spills over the start of the next line.
        for column in range((width - 1) // (2 * LANES) * LANES, -1, -LANES):
            positions, corner = load(argmax, row * squares + column), 2 * (row * width + column)
            is_real = lane_numbers() < int32(squares - column)
            share = where(is_real, load(dy, row * squares + column) + 0, 0)  # as in a sum, -0 becomes 0
            offset = widen(positions) - (lane_numbers() * 2 + corner)
            a, b, c, d = offset == 0, offset == 1, offset == width, offset == width + 1
            store(dx, corner, _interleave(where(a, share, 0), where(b, share, 0)))
            store(dx, corner + width, _interleave(where(c, share, 0), where(d, share, 0)))
            bits, is_astray = bits | positions, is_astray | (is_real & ~(a | b | c | d))
    fill(dx + (height - 1) * width, height % 2 * width, 0)
    return not any_lane(is_astray) and not any_lane((bits < 0) | (bits > 2**31 - 1))
