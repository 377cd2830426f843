"""Convolves each channel with its own filter, a tile of four pixels by two vectors of channels at a time.

A weight is read once for the four pixels. Where the filter's width, stride and dilation are constants, a row of it
unrolls, and each pixel that the windows share is read once too. Rows in the padding are skipped, and a column there is
read from zeros, so a tile at the border takes the same code as any other.
"""

from __future__ import annotations

import math
from typing import Any

from opgraph.backends.cpu.loops.channels_last import BEFORE, COUNT, DILATION, KERNEL, LENGTH, reach
from opgraph.backends.cpu.loops.epilogue import finish
from opgraph.backends.cpu.loops.functions import clip
from opgraph.backends.cpu.loops.matrix_words import TILE_PIXELS
from opgraph.backends.cpu.loops.rows import load_part, store_part
from opgraph.backends.cpu.native.simd import WIDE, Ptr, Vec, fma, inline, load_wide, loop


@inline
def _pixel(source: Any, column: int, at: int, count: int) -> Vec:
    """`column` counts from the first one that the tile's windows reach."""
    line, zeros, left, width, channels = source
    return load_part(line + (left + column) * channels if 0 <= left + column < width else zeros, at, count)


@inline
def _sums(source: Any, bias: Vec, weights: Ptr, at: int, end: int, down: int, count: int, shape: Any) -> Any:
    """Sums over the rows from the offset `at` up to `end`."""
    taps, stride, dilation = shape
    s0 = s1 = s2 = s3 = bias
    while at != end:
        for tap in range(taps):
            w, column = load_wide(weights, tap * WIDE), tap * dilation
            s0 = fma(_pixel(source, column, at, count), w, s0)
            s1 = fma(_pixel(source, column + stride, at, count), w, s1)
            s2 = fma(_pixel(source, column + 2 * stride, at, count), w, s2)
            s3 = fma(_pixel(source, column + 3 * stride, at, count), w, s3)
        at, weights = at + down, weights + taps * WIDE
    return s0, s1, s2, s3


@inline
def _store(y: Ptr, sums: Any, pixels: int, channels: int, count: int, low: float, high: float) -> None:
    store_part(y, 0, count, clip(sums[0], low, high))
    if pixels > 1:
        store_part(y, channels, count, clip(sums[1], low, high))
    if pixels > 2:
        store_part(y, 2 * channels, count, clip(sums[2], low, high))
    if pixels > 3:
        store_part(y, 3 * channels, count, clip(sums[3], low, high))


@loop
def convolve(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    packed: Ptr,
    y: Ptr,
    zeros: Ptr,
    rows: Ptr,
    columns: Ptr,
    channels: int,
    is_narrow: int,
    taps: int,
    stride: int,
    dilation: int,
    residual: Ptr,
    has_residual: int,
    activation: int,
    low: float,
    high: float,
) -> int:
    """A unit is all channels of a tile's pixels. A panel has the biases, and a row for each tap.

    The last panel holds the last WIDE channels, and so may overlap the one before, unless there are fewer: `is_narrow`.
    """
    width, out_width, count = columns[LENGTH], columns[COUNT], channels if is_narrow else WIDE
    down, panel_size = rows[DILATION] * width * channels, (rows[KERNEL] * taps + 1) * WIDE
    tiles, only_clips = -(-out_width // TILE_PIXELS), not (activation or has_residual)
    limits = (low, high) if only_clips else (-math.inf, math.inf)
    for number in range(start // tiles, -(-stop // tiles)):
        image, row = divmod(number, rows[COUNT])
        top, first, last = reach(rows, row)
        line = x + ((image * rows[LENGTH] + top) * width * channels + first * down)
        begin = max(start - number * tiles, 0) * TILE_PIXELS
        end = min((stop - number * tiles) * TILE_PIXELS, out_width)
        for pixel in range(begin, end, TILE_PIXELS):
            source, panel = (line, zeros, pixel * stride - columns[BEFORE], width, channels), packed
            target = y + (number * out_width + pixel) * channels
            for step in range(0, channels, WIDE):
                c, bias, weights = min(step, channels - count), load_wide(panel, 0), panel + (first * taps + 1) * WIDE
                sums = _sums(source, bias, weights, c, c + (last - first) * down, down, count, (taps, stride, dilation))
                _store(target + c, sums, end - pixel, channels, count, *limits)
                panel += panel_size
        if not only_clips:
            past = (number * out_width + end) * channels
            for i in range((number * out_width + begin) * channels, past, WIDE):
                finish(y, i, past - i, load_part(y, i, past - i), residual, has_residual, activation, low, high)
    return 0
