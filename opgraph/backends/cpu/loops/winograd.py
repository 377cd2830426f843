"""3x3 convolution by Winograd's F(2x2, 3x3): 16 multiplications for four outputs, in place of 36.

This small form rounds about as the direct sum does, and each output still depends on its own window alone, so a NaN
spreads no further. But it adds and subtracts inputs, which turns an infinity into NaN and can overflow where the direct
sum does not. So a patch with an output that is not finite is computed again, by the direct sum.
"""

from __future__ import annotations

from opgraph.backends.cpu.loops.epilogue import finish
from opgraph.backends.cpu.loops.matrix import TILE, tile, tile_rows
from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.native.simd import (
    LANES,
    WIDE,
    Ptr,
    Vec,
    any_lane,
    inline,
    load,
    load_wide,
    local_floats,
    loop,
    store,
)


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
def _gather(m0: Vec, m1: Vec, m2: Vec, m3: Vec) -> tuple[Vec, Vec]:
    return m0 + m1 + m2, m1 - m2 - m3


@inline
def _gather_line(line: Ptr, step: int) -> tuple[Vec, Vec]:
    return _gather(load_wide(line, 0), load_wide(line, step), load_wide(line, 2 * step), load_wide(line, 3 * step))  # type: ignore[no-any-return]


@inline
def _gather_patch(outputs: Ptr, products: Ptr, plane: int) -> bool:
    """Writes a patch's four outputs, from its 16 products. Returns whether they are finite, and their sum too."""
    a, b = _gather_line(products, plane), _gather_line(products + 4 * plane, plane)
    c, d = _gather_line(products + 8 * plane, plane), _gather_line(products + 12 * plane, plane)
    left, right = _gather(a[0], b[0], c[0], d[0]), _gather(a[1], b[1], c[1], d[1])
    _store_column(outputs, WIDE, (left[0], right[0], left[1], right[1]))
    total = (left[0] + right[0]) + (left[1] + right[1])
    return not any_lane(total - total != 0.0)


@inline
def _pack_direct(panel: Ptr, biases: Ptr, w: Ptr, channels: int, filters: int) -> None:
    """Writes the panel of the direct sum, for the first WIDE filters of w, which is [filters, channels, 3, 3]."""
    store(panel, 0, load_wide(biases, 0))
    for step in range(9 * channels):
        for i in range(WIDE):
            panel[(1 + step) * WIDE + i] = (
                w[(i * channels + step % channels) * 9 + step // channels] if i < filters else 0
            )


@loop
def convolve(
    start: int,
    stop: int,
    worker: int,
    x: Ptr,
    packed: Ptr,
    w: Ptr,
    y: Ptr,
    corners: Ptr,
    targets: Ptr,
    starts: Ptr,
    pixels: Ptr,
    lines: Ptr,
    bias_position: int,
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
    For the direct sum, `pixels` has where a patch's four windows begin, and `lines` where a window's three lines do.
    """
    most = -(-patches // blocks) + TILE_ROWS
    plane, product_plane, panel_size = most * channels + WIDE, (most | 1) * WIDE, (channels + 1) * WIDE
    transformed = scratch + worker * size
    products, pace = transformed + 16 * plane, -(-WIDE * TILE_ROWS // (most - TILE_ROWS))
    direct, outputs = products + 16 * product_plane, local_floats(TILE)
    for block in range(start, stop):
        first = block * patches // blocks
        count = (block + 1) * patches // blocks - first
        for i in range(count + 1):  # the spare row of an odd tile must not hold stale subnormals
            _transform_patch(transformed + i * channels, plane, x + corners[first + min(i, count - 1)], pitch, channels)
        panel = packed
        for column in range(0, filters, WIDE):
            biases, has_direct = panel + bias_position * panel_size, False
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
                if not _gather_patch(outputs, products + i * WIDE, product_plane):
                    if not has_direct:
                        _pack_direct(direct, biases, w + column * channels * 9, channels, filters - column)
                        has_direct = True
                    tile(outputs, x + corners[first + i], pixels, lines, 3, 3 * channels, direct, direct, 0, 4)
                for pixel in range(4):
                    index, total = targets[4 * (first + i) + pixel], load_wide(outputs, pixel * WIDE)
                    if index >= 0:
                        finish(
                            y, index + column, filters - column, total, residual, has_residual, activation, low, high
                        )
    return 0
