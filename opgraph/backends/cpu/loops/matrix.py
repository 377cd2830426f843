"""Matrix products, a tile of six rows by two vectors at a time.

The right side is packed in panels of WIDE columns: a row of biases, and then a row for each step of the sum. The
left side is read in place, through a table of where each row starts and a table of the segments that make up a
row. A convolution is the same product, with a row for each output pixel and a segment for each line of its window.
"""

from __future__ import annotations

from opgraph.backends.cpu.loops.epilogue import finish
from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.loops.rows import AHEAD, fill, load_part
from opgraph.backends.cpu.native.simd import (
    LANES,
    WIDE,
    Ptr,
    fma,
    inline,
    load_wide,
    local_floats,
    loop,
    prefetch,
    prefetch_to_write,
    store,
    transpose_square,
)

TILE = TILE_ROWS * WIDE


@inline
def _rows(
    sums: Ptr,
    a: Ptr,
    starts: Ptr,
    segments: Ptr,
    count: int,
    length: int,
    panel: Ptr,
    coming: Ptr,
    pace: int,
    rows: int,
) -> None:
    """`rows` is a constant, so the rows past it cost nothing. Meanwhile, `coming` is fetched at a steady pace."""
    c0 = c1 = c2 = c3 = c4 = c5 = load_wide(panel, 0)
    for segment in range(count):
        base = a + segments[segment]
        a0, a1, a2 = base + starts[0], base + starts[1], base + starts[2]
        a3, a4, a5 = base + starts[3], base + starts[4], base + starts[5]
        for k in range(length):
            panel += WIDE
            coming += pace
            prefetch(coming, 0)
            if rows == 2:  # the weights then come straight from memory, and every line must be asked for early
                for line in range(0, WIDE, 16):
                    prefetch(panel, AHEAD + line)
            b = load_wide(panel, 0)
            c0, c1, c2 = fma(a0[k], b, c0), fma(a1[k], b, c1), fma(a2[k], b, c2)
            c3, c4, c5 = fma(a3[k], b, c3), fma(a4[k], b, c4), fma(a5[k], b, c5)
    store(sums, 0, c0)
    store(sums, WIDE, c1)
    if rows > 2:
        store(sums, 2 * WIDE, c2)
        store(sums, 3 * WIDE, c3)
    if rows > 4:
        store(sums, 4 * WIDE, c4)
        store(sums, 5 * WIDE, c5)


@loop
def tile(
    sums: Ptr,
    a: Ptr,
    starts: Ptr,
    segments: Ptr,
    count: int,
    length: int,
    panel: Ptr,
    coming: Ptr,
    pace: int,
    rows: int,
) -> int:
    """Multiply some rows by a panel. `starts` must have six valid entries, however few the rows."""
    if rows > 4:
        _rows(sums, a, starts, segments, count, length, panel, coming, pace, 6)
    elif rows > 2:
        _rows(sums, a, starts, segments, count, length, panel, coming, pace, 4)
    else:
        _rows(sums, a, starts, segments, count, length, panel, coming, pace, 2)
    return 0


@inline
def tile_rows(left: int) -> int:
    """How many of the rows that are left the next tile takes. Two tiles of four beat one of six and one of two."""
    return 4 if TILE_ROWS < left <= 8 else min(left, TILE_ROWS)


@loop
def product(
    start: int,
    stop: int,
    worker: int,
    a: Ptr,
    packed: Ptr,
    y: Ptr,
    batches: Ptr,
    starts: Ptr,
    segments: Ptr,
    count: int,
    length: int,
    rows: int,
    block: int,
    columns: int,
    pitch: int,
    residual: Ptr,
    has_residual: int,
    activation: int,
    low: float,
    high: float,
) -> int:
    """A unit is a panel for a block of rows. `batches` has each product's offset in a, in the panels and in y."""
    sums, panel_size = local_floats(TILE), (count * length + 1) * WIDE
    panels, blocks = -(-columns // WIDE), -(-rows // block)
    pace = -(-WIDE * TILE_ROWS // block) if rows > 2 else 0
    for unit in range(start, stop):
        batch, column = batches + 3 * (unit // (panels * blocks)), unit % panels * WIDE
        row = unit // panels % blocks * block
        last, panel = min(row + block, rows), packed + (batch[1] + unit % panels) * panel_size
        coming = panel + panel_size
        while row < last:
            height = tile_rows(last - row)
            tile(sums, a + batch[0], starts + row, segments, count, length, panel, coming, pace, height)
            for i in range(height):
                index = batch[2] + (row + i) * pitch + column
                for line in range(0, WIDE, 16):  # a shallow product waits for its output's memory
                    prefetch_to_write(y, index + block * pitch + line)
                finish(
                    y, index, columns - column, load_wide(sums, i * WIDE), residual, has_residual, activation, low, high
                )
            row += height
            coming += pace * count * length
    return 0


@inline
def pack_panel(panel: Ptr, b: Ptr, depth: int, columns: int, depth_stride: int, column_stride: int) -> None:
    """The first WIDE columns of b, or all that there are, with no bias."""
    fill(panel, WIDE, 0)
    panel += WIDE
    if column_stride == 1:
        for k in range(depth):
            store(panel, k * WIDE, load_part(b, k * depth_stride, columns))
        return
    whole = depth - depth % LANES if depth_stride == 1 and columns >= WIDE else 0
    for k in range(0, whole, LANES):
        transpose_square(panel + k * WIDE, WIDE, b + k, column_stride)
        transpose_square(panel + (k * WIDE + LANES), WIDE, b + (k + LANES * column_stride), column_stride)
    fill(panel + whole * WIDE, (depth - whole) * WIDE, 0)
    for column in range(min(columns, WIDE)):
        for k in range(whole, depth):
            panel[k * WIDE + column] = b[k * depth_stride + column * column_stride]


@loop
def pack(
    start: int, stop: int, worker: int, b: Ptr, bias: Ptr, packed: Ptr, depth: int, columns: int, has_bias: int
) -> int:
    """A unit is a panel of one of a batch of matrices."""
    panels = -(-columns // WIDE)
    for unit in range(start, stop):
        column = unit % panels * WIDE
        source = b + (unit // panels * depth * columns + column)
        panel = packed + unit * (depth + 1) * WIDE
        pack_panel(panel, source, depth, columns - column, columns, 1)
        if has_bias:
            store(panel, 0, load_part(bias, column, columns - column))
    return 0
