"""Softmax and the normalisations, along the last axis. A unit is a row."""

from __future__ import annotations

import math

from numba import float32

from opgraph.backends.cpu.loops.functions import LOG2_E, exp2_below_one
from opgraph.backends.cpu.loops.global_pooling import block_sum
from opgraph.backends.cpu.native.simd import (
    LANES,
    Ptr,
    fma,
    inline,
    lane_numbers,
    load,
    load_first,
    loop,
    max_lane,
    splat,
    store,
    store_first,
    sum_lanes,
    where,
)


@inline
def exponentials(y: Ptr, x: Ptr, count: int) -> float:
    """Writes exp(x - max(x)), and returns its sum. y may be x."""
    whole = count - count % LANES
    tail = where(lane_numbers() < count - whole, load_first(x, whole, count - whole), -math.inf)
    largest = tail
    for i in range(0, whole, LANES):
        largest = where(load(x, i) > largest, load(x, i), largest)
    peak = max_lane(largest)
    total = exp2_below_one((tail - peak) * LOG2_E)
    if whole < count:
        store_first(y, whole, count - whole, total)
    for i in range(0, whole, LANES):
        weights = exp2_below_one((load(x, i) - peak) * LOG2_E)
        store(y, i, weights)
        total += weights
    return sum_lanes(total)  # type: ignore[no-any-return]


@loop
def softmax(start: int, stop: int, worker: int, x: Ptr, y: Ptr, length: int) -> int:
    whole = length - length % LANES
    for row in range(start, stop):
        target = y + row * length
        scale = float32(1) / exponentials(target, x + row * length, length)
        for i in range(0, whole, LANES):
            store(target, i, load(target, i) * scale)
        for i in range(whole, length):
            target[i] *= scale
    return 0


@loop
def layer_norm(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    scale: Ptr,
    bias: Ptr,
    y: Ptr,
    length: int,
    epsilon: float,
    centres: int,
    has_bias: int,
) -> int:
    """Normalises each row, then scales and shifts it. Without `centres`, it is RMS normalisation."""
    whole = length - length % LANES
    for row in range(start, stop):
        source, target = x + row * length, y + row * length
        mean = block_sum(source, length) / float32(length) if centres else float32(0)
        rest = where(lane_numbers() < length - whole, load_first(source, whole, length - whole) - mean, 0.0)
        squares, others = rest * rest, splat(float32(0))
        for i in range(0, whole, LANES):
            centred = load(source, i) - mean
            squares, others = fma(centred, centred, others), squares  # two sums in turn, to hide the latency
        factor = float32(1 / math.sqrt(sum_lanes(squares + others) / length + epsilon))
        for i in range(0, whole, LANES):
            scaled = (load(source, i) - mean) * factor * load(scale, i)
            store(target, i, scaled + load(bias, i) if has_bias else scaled)
        for i in range(whole, length):
            target[i] = (source[i] - mean) * factor * scale[i] + (bias[i] if has_bias else float32(0))
    return 0
