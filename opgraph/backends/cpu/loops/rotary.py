"""The loop of the rotary embedding."""

from __future__ import annotations

from opgraph.backends.cpu.native.simd import LANES, Ptr, load_first, loop, store_first


@loop
def rotate(
    start: int, stop: int, worker: int, x: Ptr, cos: Ptr, sin: Ptr, y: Ptr, heads: int, length: int, width: int,
    x0: int, x1: int, x2: int, cos0: int, cos1: int, cos2: int, sin0: int, sin1: int, sin2: int,
) -> int:  # fmt: skip
    """A unit is a row of y, which is [batch, heads, length, width]. The last nine are strides along its first axes."""
    half = width // 2
    for row in range(start, stop):
        rest, position = divmod(row, length)
        sample, head = divmod(rest, heads)
        source = x + (sample * x0 + head * x1 + position * x2)
        cosines = cos + (sample * cos0 + head * cos1 + position * cos2)
        sines = sin + (sample * sin0 + head * sin1 + position * sin2)
        for i in range(0, half, LANES):
            count, j = min(half - i, LANES), half + i
            a, b = load_first(source, i, count), load_first(source, j, count)
            store_first(y, row * width + i, count, a * load_first(cosines, i, count) - b * load_first(sines, i, count))
            store_first(y, row * width + j, count, b * load_first(cosines, j, count) + a * load_first(sines, j, count))
    return 0
