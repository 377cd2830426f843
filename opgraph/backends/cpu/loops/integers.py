"""Matrix products of 8-bit integers, summed exactly in 32 bits.

A step of the sum is a word of 32 bits: four bytes where the processor has VNNI, and else two int16. The left side is
*staged* as numbers from 0 to 255 of that width. A panel is as in `matrix.py`, with zeros for biases, and then three
more rows: the sum of each column's weights, by which the left side's zero point is taken off; its scale; its bias.
"""

from __future__ import annotations

from typing import Any

from numba import int32

from opgraph.backends.cpu.loops.epilogue import ended
from opgraph.backends.cpu.loops.functions import quantized
from opgraph.backends.cpu.loops.matrix import driver, tile
from opgraph.backends.cpu.loops.rows import fill, store_part
from opgraph.backends.cpu.native.products import as_floats, as_integers
from opgraph.backends.cpu.native.simd import WIDE, Ptr, holds_floats, inline, load_wide, loop, lowest, to_floats


@loop
def stage(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    y: Ptr,
    height: int,
    line: int,
    padded: int,
    top: int,
    left: int,
    pitch: int,
    zero: Ptr,
) -> int:
    """Copies x, less the lowest value of its dtype, into a border of its zero point. See `channels_last.pad`."""
    border = zero[0] - lowest(x)
    for unit in range(start, stop):
        row, target = unit % padded - top, y + unit * pitch
        if 0 <= row < height:
            fill(target, left, border)
            source = x + (unit // padded * height + row) * line
            for i in range(line):
                target[left + i] = source[i] - lowest(x)
            fill(target + (left + line), pitch - left - line, border)
        else:
            fill(target, pitch, border)
    return 0


@inline
def _multiply(sums: Ptr, left: Any, panel: Ptr, coming: Ptr, pace: int, rows: int, turn: Any, extra: Any) -> None:
    tile(as_integers(sums), *left, panel, coming, pace, rows)


@inline
def _excess(panel_end: Ptr, x_zero: Ptr) -> Any:
    """Returns what the left side's zero point has added to each sum."""
    return load_wide(panel_end, -3 * WIDE) * int32(x_zero[0] - lowest(x_zero))


@inline
def _store_sums(y: Ptr, box: Any, sums: Ptr, panel_end: Ptr, epilogue: Any, extra: Any) -> None:
    (index, pitch, rows, count), excess = box, _excess(panel_end, extra[0])
    for i in range(rows):
        store_part(y, index + i * pitch, count, load_wide(as_integers(sums), i * WIDE) - excess)


@inline
def _rescale(y: Ptr, box: Any, sums: Ptr, panel_end: Ptr, epilogue: Any, extra: Any) -> None:
    (index, pitch, rows, count), (x_zero, x_scale, y_scale, y_zero) = box, extra
    excess, notes = _excess(panel_end, x_zero), as_floats(panel_end)
    scale, bias = load_wide(notes, -2 * WIDE) * x_scale[0], load_wide(notes, -WIDE)
    for i in range(rows):
        exact = to_floats(load_wide(as_integers(sums), i * WIDE) - excess)
        result = ended(exact * scale + bias, index + i * pitch, count, *epilogue)
        if not holds_floats(y):
            result = quantized(result, y_scale, y_zero, lowest(y), lowest(y) + 255)
        store_part(y, index + i * pitch, count, result)


sums = driver(_multiply, _store_sums)  # its extra argument is x's zero point
product = driver(_multiply, _rescale)  # and these: x's zero point and scale, and y's scale and zero point
