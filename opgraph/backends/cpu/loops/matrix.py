"""Matrix products, a tile of six rows by two vectors at a time.

The right side is packed in panels of WIDE columns: a row of biases, and then a row for each step of the sum. The
left side is read in place, through a table of where each row starts and a table of the segments that make up a
row. A convolution is the same product, with a row for each output pixel and a segment for each line of its window.
Panels of half floats are widened as they are read. `blocks.py` and `integers.py` give the same driver other panels.
"""

from __future__ import annotations

from typing import Any

from opgraph.backends.cpu.loops.epilogue import finish
from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.loops.rows import AHEAD, fill, load_part
from opgraph.backends.cpu.native.products import multiply_add
from opgraph.backends.cpu.native.simd import (
    LANES,
    WIDE,
    Function,
    Ptr,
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
_STREAMS = 4  # the panels that a lone row meets at once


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
            c0, c1, c2 = multiply_add(a0, k, b, c0), multiply_add(a1, k, b, c1), multiply_add(a2, k, b, c2)
            c3, c4, c5 = multiply_add(a3, k, b, c3), multiply_add(a4, k, b, c4), multiply_add(a5, k, b, c5)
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


@loop
def _lone_row(
    sums: Ptr, a: Ptr, starts: Ptr, segments: Ptr, count: int, length: int, p0: Ptr, panel_size: int, panels: int
) -> int:
    """Multiply one row by up to four panels, into a row of `sums` each. Several streams are read faster than one."""
    p3 = p0 + (panels - 1) * panel_size
    p1, p2 = p0 + min(1, panels - 1) * panel_size, p0 + min(2, panels - 1) * panel_size
    c0, c1, c2, c3, at = load_wide(p0, 0), load_wide(p1, 0), load_wide(p2, 0), load_wide(p3, 0), 0
    for segment in range(count):
        row = a + (segments[segment] + starts[0])
        for k in range(length):
            at += WIDE
            c0, c1 = multiply_add(row, k, load_wide(p0, at), c0), multiply_add(row, k, load_wide(p1, at), c1)
            c2, c3 = multiply_add(row, k, load_wide(p2, at), c2), multiply_add(row, k, load_wide(p3, at), c3)
    store(sums, 0, c0)
    store(sums, WIDE, c1)
    store(sums, 2 * WIDE, c2)
    store(sums, 3 * WIDE, c3)
    return 0


@inline
def tile_rows(left: int) -> int:
    """How many of the rows that are left the next tile takes. Two tiles of four beat one of six and one of two."""
    return 4 if TILE_ROWS < left <= 8 else min(left, TILE_ROWS)


def driver(multiply: Function, store_tile: Function, of_floats: bool = False) -> Function:
    """Returns the loop of a product, given what computes a tile and what stores it. Both get the `extra` arguments."""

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
        panel_size: int,
        rows: int,
        block: int,
        columns: int,
        pitch: int,
        residual: Ptr,
        has_residual: int,
        activation: int,
        low: float,
        high: float,
        *extra: Any,
    ) -> int:
        """A unit is a panel for a block of rows. `batches` has each product's offset in a, in the panels and in y."""
        sums, epilogue = local_floats(TILE), (residual, has_residual, activation, low, high)
        panels, blocks = -(-columns // WIDE), -(-rows // block)
        pace = -(-(panel_size // (count * length)) * TILE_ROWS // block) if rows > 2 else 0
        first_held = held = 0  # the units whose sums `_lone_row` has left
        for unit in range(start, stop):
            batch, column = batches + 3 * (unit // (panels * blocks)), unit % panels * WIDE
            row = first = unit // panels % blocks * block
            last, panel = min(row + block, rows), packed + (batch[1] + unit % panels) * panel_size
            coming = panel + panel_size
            while row < last:
                height, index = tile_rows(last - row), batch[2] + row * pitch + column
                left = a + batch[0], starts + row, segments, count, length
                own = sums
                if of_floats and rows == 1:
                    if unit >= first_held + held:
                        first_held, held = unit, min(_STREAMS, stop - unit, panels - unit % panels)
                        _lone_row(sums, *left, panel, panel_size, held)
                    own += (unit - first_held) * WIDE
                else:
                    multiply(sums, left, panel, coming, pace, height, (worker, row == first), extra)
                for i in range(block, block + height):
                    for line in range(0, WIDE, 16):  # a shallow product waits for its output's memory
                        prefetch_to_write(y, index + i * pitch + line)
                store_tile(y, (index, pitch, height, columns - column), own, panel + panel_size, epilogue, extra)
                row += height
                coming += pace * count * length
        return 0

    return loop(product)


@inline
def _multiply(sums: Ptr, left: Any, panel: Ptr, coming: Ptr, pace: int, rows: int, turn: Any, extra: Any) -> None:
    """`turn` is the worker, and whether this is its first tile with this panel."""
    tile(sums, *left, panel, coming, pace, rows)


@inline
def finish_tile(y: Ptr, box: Any, sums: Ptr, panel_end: Ptr, epilogue: Any, extra: Any) -> None:
    """`box` is where the tile starts in y, the pitch there, its rows, and the columns that are left."""
    index, pitch, rows, count = box
    for i in range(rows):
        finish(y, index + i * pitch, count, load_wide(sums, i * WIDE), *epilogue)


product = driver(_multiply, finish_tile, of_floats=True)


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
