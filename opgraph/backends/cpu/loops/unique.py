"""Numbers the distinct values of a row in the order that they first appear."""

from __future__ import annotations

from typing import Any

from numba import int64, uint64

from opgraph.backends.cpu.loops.rows import fill
from opgraph.backends.cpu.native.simd import Ptr, bits_of, element, holds_floats, inline, loop, prefetch

_FIRST_BITS = 15  # the hash table starts at a size that the cache holds, and grows with the values found
_AHEAD = 16


@inline
def _slot(x: Ptr, value: Any, bits: int) -> int:
    key = bits_of(element(x, value + element(x, 0)))  # -0.0 + 0.0 is 0.0
    key = (key ^ (key >> uint64(32))) * uint64(0x9E3779B97F4A7C15)
    return int(int64(key >> uint64(64 - bits)))


@inline
def _by_hash(x: Ptr, length: int, y: Ptr, idx: Ptr, table: Ptr, most_bits: int) -> int:
    """Numbers the values through a hash table, whose slots hold a number or -1. Returns how many are distinct."""
    bits, count = min(_FIRST_BITS, most_bits), 0
    fill(table, 1 << bits, -1)
    for i in range(length):
        if bits > _FIRST_BITS:
            prefetch(table, _slot(x, x[min(i + 2 * _AHEAD, length - 1)], bits))
            prefetch(y, table[_slot(x, x[min(i + _AHEAD, length - 1)], bits)])
        value = x[i]
        slot = _slot(x, value, bits)
        number = table[slot]
        while number >= 0 and y[number] != value:
            slot = (slot + 1) & ((1 << bits) - 1)
            number = table[slot]
        if number >= 0:
            idx[i] = number
            continue
        idx[i], y[count] = count, value
        if value == value:
            table[slot] = count
        count += 1
        if count > 1 << (bits - 2) and bits < most_bits:
            bits = min(bits + 2, most_bits)
            fill(table, 1 << bits, -1)
            for old in range(count):
                if y[old] == y[old]:
                    slot = _slot(x, y[old], bits)
                    while table[slot] >= 0:
                        slot = (slot + 1) & ((1 << bits) - 1)
                    table[slot] = old
    return count


@inline
def _by_offset(x: Ptr, length: int, y: Ptr, idx: Ptr, table: Ptr, least: Any, span: int) -> int:
    """Does the same for integers that lie close together: they index the table directly, with no branch."""
    fill(table, span + 1, -1)
    count = 0
    for i in range(length):
        value = x[i]
        slot = int64(bits_of(value) - bits_of(least))
        seen = int64(table[slot])
        is_new = seen >> 63
        number = seen + ((count + 1) & is_new)
        table[slot], idx[i], y[count] = number, number, value
        count -= is_new
    return count


@inline
def _number(x: Ptr, length: int, y: Ptr, idx: Ptr, table: Ptr, bits: int) -> int:
    if not holds_floats(x):
        least = most = x[0]
        for i in range(length):
            least, most = min(least, x[i]), max(most, x[i])
        span = bits_of(most) - bits_of(least)
        if span < uint64(1 << bits):
            return int(_by_offset(x, length, y, idx, table, least, int64(span)))
    return int(_by_hash(x, length, y, idx, table, bits))


@loop
def padded(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    pads: Ptr,
    y: Ptr,
    idx: Ptr,
    length: int,
    tables: Ptr,
    size: int,
    bits: int,
) -> int:
    """Numbers each row's values, and fills the rest of its y with its pad. A unit is a row."""
    for row in range(start, stop):
        first = row * length
        count = _number(x + first, length, y + first, idx + first, tables + worker * size, bits)
        fill(y + (first + count), length - count, pads[row])
    return 0


@loop
def counted(
    start: int, stop: int, worker: int, x: Ptr, y: Ptr, idx: Ptr, count: Ptr, length: int, table: Ptr, bits: int
) -> int:
    count[0] = _number(x, length, y, idx, table, bits)
    return 0
