"""The loop that appends to a cache of keys or values."""

from __future__ import annotations

from opgraph.backends.cpu.loops.rows import copy, fill
from opgraph.backends.cpu.native.simd import Ptr, loop


@loop
def append(
    start: int, stop: int, worker: int, new: Ptr, starts: Ptr, old: Ptr, y: Ptr,
    length: int, heads: int, size: int, past: int, slots: int,
) -> int:  # fmt: skip
    """A unit is one head of one sample."""
    for unit in range(start, stop):
        sample, head = divmod(unit, heads)
        kept, target = max(min(starts[sample], past, slots - length), 0), y + unit * slots * size
        copy(target, old + unit * past * size, kept * size)
        for i in range(length):
            copy(target + (kept + i) * size, new + ((sample * length + i) * heads + head) * size, size)
        fill(target + (kept + length) * size, (slots - kept - length) * size, 0)
    return 0
