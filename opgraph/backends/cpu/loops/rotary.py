"""The loop of the rotary embedding."""

from __future__ import annotations

from opgraph.backends.cpu.loops.rows import copy
from opgraph.backends.cpu.native.simd import LANES, Ptr, load_first, loop, store_first


@loop
def rotate(
    start: int, stop: int, worker: int, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, heads: int, length: int, width: int,
    pairs: int, interleaved: int, second: int,
    x0: int, x1: int, x2: int, cos0: int, cos1: int, cos2: int, sin0: int, sin1: int, sin2: int,
) -> int:  # fmt: skip
    """A unit is a row of y, which is [batch, heads, length, width]. The last nine are strides along its first axes.

    The angle for the second feature of a pair lies `second` further on in the tables than that for the first.
    """
    for row in range(start, stop):
        rest, position = divmod(row, length)
        sample, head = divmod(rest, heads)
        source, target = x + (sample * x0 + head * x1 + position * x2), y + row * width
        cosines = cos + (sample * cos0 + head * cos1 + position * cos2)
        sines = sin + (sample * sin0 + head * sin1 + position * sin2)
        if interleaved:
            for i in range(pairs):
                even, odd = source[2 * i], source[2 * i + 1]
                target[2 * i] = even * cosines[i] - odd * sines[i]
                target[2 * i + 1] = odd * cosines[second + i] + even * sines[second + i]
        else:
            for i in range(0, pairs, LANES):
                count, j, k = min(pairs - i, LANES), pairs + i, second + i
                a, b = load_first(source, i, count), load_first(source, j, count)
                store_first(target, i, count, a * load_first(cosines, i, count) - b * load_first(sines, i, count))
                store_first(target, j, count, b * load_first(cosines, k, count) + a * load_first(sines, k, count))
        copy(target + 2 * pairs, source + 2 * pairs, width - 2 * pairs)
    return 0
