"""3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for four outputs, in place of 36.

This small form rounds about as the direct sum does, and each output still depends on its own window alone, so a NaN
spreads no further. An infinity in the input may come out as NaN.
"""

from __future__ import annotations

from opgraph.backends.cpu.loops.epilogue import finish
from opgraph.backends.cpu.loops.matrix import tile, tile_rows
from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.native.simd import LANES, WIDE, Ptr, Vec, inline, load, load_wide, loop, store


@inline
def _spread(d0: Vec, d1: Vec, d2: Vec, d3: Vec) -> tuple[Vec, Vec, Vec, Vec]:
    return d0 - d2, d1 + d2, d2 - d1, d1 - d3


@inline
def _spread_line(line: Ptr, step: int) -> tuple[Vec, Vec, Vec, Vec]:
    return _spread(load(line, 0), load(line, step), load(line, 2 * step), load(line, 3 * step))  # type: ignore[no-any-return]


@inline
def _store_column(target: Ptr, step: int, values: tuple[Vec, Vec, Vec, Vec]) -> None:
    store(target, 0, values[0])
    store(target, step, values[1])
    store(target, 2 * step, values[2])
    store(target, 3 * step, values[3])


@inline
def _transform_patch(target: Ptr, plane: int, patch: Ptr, pitch: int, channels: int) -> None:
    for c in range(0, channels, LANES):
        a, b = _spread_line(patch + c, channels), _spread_line(patch + (pitch + c), channels)
        d, e = _spread_line(patch + (2 * pitch + c), channels), _spread_line(patch + (3 * pitch + c), channels)
        _store_column(target + c, 4 * plane, _spread(a[0], b[0], d[0], e[0]))
        _store_column(target + (plane + c), 4 * plane, _spread(a[1], b[1], d[1], e[1]))
        _store_column(target + (2 * plane + c), 4 * plane, _spread(a[2], b[2], d[2], e[2]))
        _store_column(target + (3 * plane + c), 4 * plane, _spread(a[3], b[3], d[3], e[3]))


@inline
def _gather(products: Ptr, step: int, second: int) -> Vec:
    """Of four products in a line, the first output or the second."""
    left, right = load_wide(products, step), load_wide(products, 2 * step)
    return left - right - load_wide(products, 3 * step) if second else load_wide(products, 0) + left + right


@loop
def convolve(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    packed: Ptr,
    y: Ptr,
    corners: Ptr,
    targets: Ptr,
    starts: Ptr,
    patches: int,
    blocks: int,
    pitch: int,
    channels: int,
    filters: int,
    scratch: Ptr,
    size: int,
    residual: Ptr,
    has_residual: int,
    activation: int,
    low: float,
    high: float,
) -> int:
    """A unit is a block of 4x4 patches of the padded x, which begin at `corners`.

    `targets` has each patch's four offsets in y, or -1 past the edge. `starts` are the rows of a transformed block.
    """
    most = -(-patches // blocks) + TILE_ROWS
    plane, product_plane, panel_size = most * channels + WIDE, (most | 1) * WIDE, (channels + 1) * WIDE
    transformed = scratch + worker * size
    products, pace = transformed + 16 * plane, -(-WIDE * TILE_ROWS // (most - TILE_ROWS))
    for block in range(start, stop):
        first = block * patches // blocks
        count = (block + 1) * patches // blocks - first
        for i in range(count + 1):  # the spare row of an odd tile must not hold stale subnormals
            _transform_patch(transformed + i * channels, plane, x + corners[first + min(i, count - 1)], pitch, channels)
        panel = packed
        for column in range(0, filters, WIDE):
            for position in range(16):
                row, coming = 0, panel + panel_size
                while row < count:
                    sums, height = products + (position * product_plane + row * WIDE), tile_rows(count - row)
                    tile(
                        sums,
                        transformed + position * plane,
                        starts + row,
                        starts,
                        1,
                        channels,
                        panel,
                        coming,
                        pace,
                        height,
                    )
                    row += height
                    coming += pace * channels
                panel += panel_size
            for i in range(count):
                for across in range(2):
                    m0, m1, m2, m3 = (
                        _gather(products + i * WIDE, product_plane, across),
                        _gather(products + (i * WIDE + 4 * product_plane), product_plane, across),
                        _gather(products + (i * WIDE + 8 * product_plane), product_plane, across),
                        _gather(products + (i * WIDE + 12 * product_plane), product_plane, across),
                    )
                    for down in range(2):
                        index = targets[4 * (first + i) + 2 * down + across]
                        if index >= 0:
                            total = m1 - m2 - m3 if down else m0 + m1 + m2
                            finish(
                                y,
                                index + column,
                                filters - column,
                                total,
                                residual,
                                has_residual,
                                activation,
                                low,
                                high,
                            )
    return 0
