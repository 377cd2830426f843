"""Softmax(Q K) V for one head at a time, with only six rows of scores ever in memory."""

from __future__ import annotations

import math

from numba import float32

from opgraph.backends.cpu.loops.matrix import TILE, pack_panel, tile, tile_rows
from opgraph.backends.cpu.loops.matrix_words import BLIND_TO_ZERO, NAN_TO_ZERO, TILE_ROWS
from opgraph.backends.cpu.loops.normalization import exponentials
from opgraph.backends.cpu.loops.rows import fill, load_part, store_part
from opgraph.backends.cpu.native.simd import (
    LANES,
    WIDE,
    Ptr,
    Vec,
    fma,
    inline,
    load,
    load_first,
    load_wide,
    local_floats,
    loop,
    prefetch,
    splat,
    splat_wide,
    store,
    sum_lanes,
)

_LINE = 16  # floats in a cache line


@inline
def _all_hidden(scores: Ptr, keys: int) -> bool:
    key = 0
    while key < keys and scores[key] == -math.inf:
        key += 1
    return key == keys


@inline
def _multiply(row: Ptr, count: int, factor: float) -> None:
    for i in range(0, count, WIDE):
        store_part(row, i, count - i, load_part(row, i, count - i) * factor)


@inline
def _split(scale: float) -> tuple[float, float]:
    """Returns the factors for before and for after a sum of products, so that it overflows only if the result does."""
    return (float32(scale), float32(1)) if abs(scale) < 1 else (float32(1), float32(scale))


@inline
def _weigh(
    scores: Ptr, keys: int, bias: Ptr, has_bias: int, flags: Ptr, has_flags: int, seen: int, guard: int
) -> float:
    """Turn a row of scores, which has its bias, into weights. Returns 1, or 0 to ask for a row of zeros."""
    for key in range(keys if has_flags else 0):
        scores[key] = scores[key] if flags[key] else float32(-math.inf)
    if seen < keys:
        fill(scores + seen, keys - seen, -math.inf)
    if guard == BLIND_TO_ZERO and (_all_hidden(scores, keys) or (has_bias and _all_hidden(bias, keys))):
        fill(scores, keys, 0)
        return float32(0)  # type: ignore[no-any-return]
    factor = float32(1) / exponentials(scores, scores, keys)
    if guard == NAN_TO_ZERO and factor != factor:
        fill(scores, keys, 0)
    else:
        _multiply(scores, keys, factor)  # before they meet v, whose plain sum could overflow
    return float32(1)  # type: ignore[no-any-return]


@inline
def _or_zeros(sums: Vec, factor: float) -> Vec:
    return sums if factor != 0 else splat_wide(float32(0))


@inline
def _offsets(heads: Ptr, number: int) -> tuple[int, int, int, int, int]:
    """Where a head starts in q, k, v, the mask and y.

    `heads` has their number in a batch item, how many share one of k and v, each tensor's batch and head strides, and
    where the first heads of k and v start.
    """
    item, head = number // heads[0], number % heads[0]
    shared = head // heads[1]
    return (
        item * heads[2] + head * heads[3],
        item * heads[4] + shared * heads[5] + heads[12],
        item * heads[6] + shared * heads[7] + heads[13],
        item * heads[8] + head * heads[9],
        item * heads[10] + head * heads[11],
    )


@inline
def _fetch(rows: Ptr, first: int, end: int, pitch: int, length: int) -> None:
    for row in range(first, end):
        for i in range(0, length, _LINE):
            prefetch(rows, row * pitch + i)


@loop
def attend(
    start: int,
    stop: int,
    worker: int,
    q: Ptr,
    k: Ptr,
    v: Ptr,
    bias: Ptr,
    flags: Ptr,
    y: Ptr,
    heads: Ptr,
    query_starts: Ptr,
    score_starts: Ptr,
    queries: int,
    block: int,
    keys: int,
    depth: int,
    width: int,
    k_depth_stride: int,
    k_key_stride: int,
    v_key_stride: int,
    v_column_stride: int,
    mask_pitch: int,
    y_pitch: int,
    has_bias: int,
    has_flags: int,
    horizon: int,
    guard: int,
    scale: float,
    scratch: Ptr,
    size: int,
) -> int:
    """A unit is a block of one head's queries."""
    sums, factors = local_floats(TILE), local_floats(TILE_ROWS)
    blocks, pitch, key_panel, value_panel = -(-queries // block), score_starts[1], (depth + 1) * WIDE, (keys + 1) * WIDE
    scores = scratch + worker * size
    packed_keys = scores + TILE_ROWS * pitch
    early, late = _split(scale)
    packed_values = packed_keys + -(-keys // WIDE) * key_panel
    for unit in range(start, stop):
        head, row = _offsets(heads, unit // blocks), unit % blocks * block
        if unit == start or row == 0:
            for key in range(0, keys, WIDE):
                source, panel = k + (head[1] + key * k_key_stride), packed_keys + key // WIDE * key_panel
                pack_panel(panel, source, depth, keys - key, k_depth_stride, k_key_stride)
                _multiply(panel, key_panel, early)
            for column in range(0, width, WIDE):
                source, panel = v + (head[2] + column * v_column_stride), packed_values + column // WIDE * value_panel
                pack_panel(panel, source, keys, width - column, v_key_stride, v_column_stride)
        last, coming = min(row + block, queries), _offsets(heads, (unit + 1) // blocks)
        while row < last:
            height = tile_rows(last - row)
            if unit + 1 < stop:  # a head's rows lie far apart, so the processor does not fetch the next one's by itself
                first, end = row * keys // queries, (row + height) * keys // queries
                _fetch(q + coming[0], row, row + height, query_starts[1], depth)
                _fetch(k + coming[1], first, end, k_key_stride, depth if k_depth_stride == 1 else 0)
                _fetch(v + coming[2], first, end, v_key_stride, width if v_column_stride == 1 else 0)
                _fetch(y + coming[4], row, row + height, y_pitch, width)
            for key in range(0, keys, WIDE):
                panel = packed_keys + key // WIDE * key_panel
                tile(sums, q + head[0], query_starts + row, score_starts, 1, depth, panel, panel, 0, height)
                for i in range(height + height % 2):  # an odd tile's spare row must not hold stale subnormals
                    logits = load_wide(sums, i * WIDE) * late
                    if has_bias and i < height:
                        logits += load_part(bias, head[3] + (row + i) * mask_pitch + key, keys - key)
                    store(scores, i * pitch + key, logits)
            for i in range(height):
                at, seen = head[3] + (row + i) * mask_pitch, horizon + row + i
                factors[i] = _weigh(scores + i * pitch, keys, bias + at, has_bias, flags + at, has_flags, seen, guard)
            for column in range(0, width, WIDE):
                panel = packed_values + column // WIDE * value_panel
                tile(sums, scores, score_starts, score_starts, 1, keys, panel, panel, 0, height)
                for i in range(height):
                    index = head[4] + (row + i) * y_pitch + column
                    store_part(y, index, width - column, _or_zeros(load_wide(sums, i * WIDE), factors[i]))
            row += height
    return 0


@inline
def _four_products(products: Ptr, q: Ptr, factor: float, rows: Ptr, pitch: int, count: int, depth: int) -> None:
    """The dot products of factor*q with four rows. If there are fewer, the last one stands in for the rest."""
    second, third, fourth = min(1, count - 1) * pitch, min(2, count - 1) * pitch, min(3, count - 1) * pitch
    a = b = c = d = splat(float32(0))
    whole, left = depth - depth % LANES, depth % LANES
    for i in range(0, whole, LANES):
        x, at = load(q, i) * factor, rows + i
        a, b = fma(x, load(at, 0), a), fma(x, load(at, second), b)
        c, d = fma(x, load(at, third), c), fma(x, load(at, fourth), d)
    if left:
        x, at = load_first(q, whole, left) * factor, rows + whole
        a, b = fma(x, load_first(at, 0, left), a), fma(x, load_first(at, second, left), b)
        c, d = fma(x, load_first(at, third, left), c), fma(x, load_first(at, fourth, left), d)
    products[0], products[1], products[2], products[3] = sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)


@inline
def _weighted_sum(weights: Ptr, rows: Ptr, pitch: int, count: int, width: int) -> Vec:
    """Four sums take turns, so that none waits for its last addition."""
    a = b = c = d = splat_wide(float32(0))
    whole = count - count % 4 if width >= WIDE else 0
    for i in range(0, whole, 4):
        at = rows + i * pitch
        a, b = fma(weights[i], load_wide(at, 0), a), fma(weights[i + 1], load_wide(at, pitch), b)
        c, d = fma(weights[i + 2], load_wide(at, 2 * pitch), c), fma(weights[i + 3], load_wide(at, 3 * pitch), d)
    for i in range(whole, count):
        a = fma(weights[i], load_part(rows, i * pitch, width), a)
    return (a + b) + (c + d)


@loop
def attend_once(
    start: int,
    stop: int,
    worker: int,
    q: Ptr,
    k: Ptr,
    v: Ptr,
    bias: Ptr,
    flags: Ptr,
    y: Ptr,
    heads: Ptr,
    keys: int,
    depth: int,
    width: int,
    k_pitch: int,
    v_pitch: int,
    has_bias: int,
    has_flags: int,
    horizon: int,
    guard: int,
    scale: float,
    scratch: Ptr,
    size: int,
) -> int:
    """For a single query, as in decoding, packing would cost more than the products. A unit is a head."""
    scores, (early, late) = scratch + worker * size, _split(scale)
    for unit in range(start, stop):
        head = _offsets(heads, unit)
        for key in range(0, keys, 4):
            _four_products(scores + key, q + head[0], early, k + (head[1] + key * k_pitch), k_pitch, keys - key, depth)
        for key in range(0, keys, WIDE):
            logits = load_wide(scores, key) * late
            store(scores, key, logits + load_part(bias, head[3] + key, keys - key) if has_bias else logits)
        factor = _weigh(scores, keys, bias + head[3], has_bias, flags + head[3], has_flags, horizon, guard)
        for column in range(0, width, WIDE):
            total = _weighted_sum(scores, v + (head[2] + column), v_pitch, keys, width - column)
            store_part(y, head[4] + column, width - column, _or_zeros(total, factor))
    return 0
