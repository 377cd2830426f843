"""Matrix products whose weights are codes of 4 or 8 bits, with a scale and a zero point for each block of steps.

A panel is bytes: WIDE float32 biases, and then for each block WIDE float32 scales, WIDE zero points and the codes.
Those come two steps at a time: WIDE bytes that hold both, or twice WIDE bytes. For a row or two they are widened in
registers. For more rows, a worker widens a panel once, into its cache, and all its tiles read that.
"""

from __future__ import annotations

from typing import Any

from opgraph.backends.cpu.loops.matrix import driver, finish_tile, tile
from opgraph.backends.cpu.native.products import as_floats
from opgraph.backends.cpu.native.simd import WIDE, Ptr, Vec, fma, inline, load_wide, prefetch, store, to_floats, widen

_BIASES, _HEADER = 4 * WIDE, 5 * WIDE  # bytes at the start of a panel, and of a block
_AHEAD = 2048  # bytes


@inline
def _scaling(block: Ptr, bits: int) -> tuple[Vec, Vec, Vec]:
    """Returns the factors of the even and the odd steps' codes, and what is added to both."""
    scale = load_wide(as_floats(block), 0)
    return scale, scale * (1 / 16 if bits == 4 else 1.0), to_floats(load_wide(block, 4 * WIDE)) * -scale


@inline
def _two_steps(codes: Ptr, scaling: tuple[Vec, Vec, Vec], bits: int) -> tuple[Vec, Vec]:
    even, odd, offset = scaling
    first = widen(load_wide(codes, 0))
    if bits == 4:
        first, second = first & 0x0F, first & 0xF0
    else:
        second = widen(load_wide(codes, WIDE))
    return fma(to_floats(first), even, offset), fma(to_floats(second), odd, offset)


@inline
def _row(a: Ptr, panel: Ptr, length: int, size: int, bits: int) -> Vec:
    """Multiplies one row, of an even length, by a panel."""
    even = load_wide(as_floats(panel), 0)
    odd = to_floats(widen(load_wide(panel, 0)) & 0)
    panel += _BIASES
    for first in range(0, length, size):
        scaling = _scaling(panel, bits)
        for line in range(0, _HEADER, 64):
            prefetch(panel, _AHEAD + line)
        panel += _HEADER
        for k in range(first, min(first + size, length), 2):
            prefetch(panel, _AHEAD)
            low, high = _two_steps(panel, scaling, bits)
            even, odd = fma(a[k], low, even), fma(a[k + 1], high, odd)
            panel += bits // 4 * WIDE
    return even + odd


@inline
def _widen(floats: Ptr, panel: Ptr, length: int, size: int, bits: int) -> None:
    """Writes a panel as `matrix.py` has them, with a spare step if the length is odd."""
    store(floats, 0, load_wide(as_floats(panel), 0))
    panel += _BIASES
    for first in range(0, length, size):
        scaling = _scaling(panel, bits)
        panel += _HEADER
        for k in range(first, min(first + size, length), 2):
            low, high = _two_steps(panel, scaling, bits)
            store(floats, (k + 1) * WIDE, low)
            store(floats, (k + 2) * WIDE, high)
            panel += bits // 4 * WIDE


@inline
def _multiply(sums: Ptr, left: Any, panel: Ptr, coming: Ptr, pace: int, rows: int, turn: Any, extra: Any) -> None:
    (a, starts, _, _, length), (worker, is_first), (scratch, pitch, size, bits) = left, turn, extra
    if is_first and rows <= 2 and length % 2 == 0:
        for i in range(rows):
            store(sums, i * WIDE, _row(a + starts[i], panel, length, size, bits))
        return
    floats = scratch + worker * pitch
    if is_first:
        _widen(floats, panel, length, size, bits)
    tile(sums, *left, floats, coming, pace, rows)


# Its extra arguments: each worker's scratch and their distance, the steps of a block, and the bits of a code.
product = driver(_multiply, finish_tile)
