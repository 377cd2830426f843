"""Helpers on one contiguous run of elements.

A run that is not a whole number of vectors ends with a vector that overlaps the one before.
"""

from __future__ import annotations

from typing import Any

from opgraph.backends.cpu.native.simd import (
    LANES,
    WIDE,
    Ptr,
    Vec,
    element,
    inline,
    lane,
    load,
    load_wide,
    load_wide_first,
    prefetch_to_write,
    splat_wide,
    store,
    store_first,
)

AHEAD = 768  # elements: how far a stream is fetched ahead, since the processor's own prefetch stops at each page


@inline
def fill(target: Ptr, count: int, value: Any) -> None:
    if count < LANES:
        for i in range(count):
            target[i] = value
        return
    for i in range(0, count - LANES, LANES):
        store(target, i, value)
    store(target, count - LANES, value)


@inline
def fill_onward(target: Ptr, start: int, stop: int, end: int, value: Any) -> None:
    """Fills from `start` to `stop`, and perhaps on towards `end`, so that all but the first store are aligned."""
    if stop + 2 * WIDE > end:
        fill(target + start, stop - start, value)
        return
    wide, aligned = splat_wide(element(target, value)), target + ((start + WIDE) & -WIDE)
    store(target, start, wide)
    for i in range((stop - start + WIDE - 2) // WIDE):  # as many turns for every run of one length: no misprediction
        if LANES < 16:  # a store that fills a whole cache line need not read it first
            prefetch_to_write(aligned, i * WIDE + AHEAD)
        store(aligned, i * WIDE, wide)


@inline
def copy(target: Ptr, source: Ptr, count: int) -> None:
    if count < LANES:
        for i in range(count):
            target[i] = source[i]
        return
    for i in range(0, count - LANES, LANES):
        store(target, i, load(source, i))
    store(target, count - LANES, load(source, count - LANES))


@inline
def store_within(target: Ptr, index: int, end: int, vector: Vec) -> None:
    """Stores the lanes that come before `end`. Unlike a masked store, this takes 16-bit floats too."""
    if index + LANES <= end:
        store(target, index, vector)
    else:
        for i in range(end - index):
            target[index + i] = lane(vector, i)


@inline
def load_part(source: Ptr, index: int, count: int) -> Vec:
    """Returns a wide vector, with zeros after the first `count` elements if those are fewer."""
    return load_wide(source, index) if count >= WIDE else load_wide_first(source, index, count)


@inline
def store_part(target: Ptr, index: int, count: int, vector: Vec) -> None:
    if count >= WIDE:
        store(target, index, vector)
    else:
        store_first(target, index, count, vector)
