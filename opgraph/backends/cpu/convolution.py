"""Tuned convolutions as written, with the channels first, and their gradients: for weights that may change each run.

Each transposes its operands, packs them, and runs the matrix product. Constant weights go through `_Conv` instead.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.backends.cpu.channels_last import Windowed, grid, two_axes, window_words, with_spares
from opgraph.backends.cpu.matrix import panel_count, row_starts
from opgraph.backends.cpu.moving import transpose_task
from opgraph.backends.cpu.native.kernel import Task, numba_kernel
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32
from opgraph.infer.windows import Window
from opgraph.ops.tuned import to_channels_first, to_channels_last

_MOST_PATCHES = 1 << 25  # floats of workspace; the array kernel works in tiles
_CACHED_PATCHES = 1 << 18  # floats that stay in the caches between being made and being added
_SHORTEST_SUM = 512  # pixels in a partial sum of a filter's gradient


class _ChannelsFirst(Windowed):
    """An *image* is what the windows lie on, and *cells* has one element a window. w is [cells', image's, *kernel]."""

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        if self.op.group != 1:
            raise Decline("it takes one group")

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        if not all(x.size for x in inputs if x):
            raise Decline("there is nothing to sum")
        self._tasks: list[Task] = []
        x, w, other = inputs
        self.add_tasks(x, w, other, outputs[0])
        return self._tasks

    def add_tasks(self, x: TensorInfo, w: TensorInfo, other: TensorInfo, y: TensorInfo) -> None:
        raise NotImplementedError

    def gather(
        self, image: TensorInfo, w: TensorInfo, bias: TensorInfo | None, cells: TensorInfo, windows: Sequence[Window]
    ) -> None:
        """Convolve the image into the cells."""
        (rows, columns), filters = two_axes(windows), w.shape[0]
        packed = self._packed(self._moved(w, (*range(2, len(w.shape)), 1, 0)), w.size // filters, filters, bias)
        x, result = self._channels_last(image), self._result(cells)
        self._tasks += self.convolve((x, packed, result), rows, columns)
        self._channels_first(result, cells)

    def spread(
        self, cells: TensorInfo, w: TensorInfo, bias: TensorInfo | None, image: TensorInfo, windows: Sequence[Window]
    ) -> None:
        """Add a scaled copy of w to the image for each cell: a product makes those patches, a few images at a time."""
        (rows, columns), (count, depth), width = two_axes(windows), cells.shape[:2], w.size // w.shape[0]
        pixels = rows.count * columns.count
        if pixels * width > _MOST_PATCHES:
            raise Decline("one image's patches would take too much memory")
        packed = self._packed(self._moved(w, (0, *range(2, len(w.shape)), 1)), depth, width)
        together = min(max(_CACHED_PATCHES // (pixels * width), 1), count)
        x, patches = self._channels_last(cells), self.scratch(FLOAT32, together * pixels * width)
        result, layout = self._result(image), (window_words(rows), window_words(columns), image.shape[1])
        for first in range(0, count, together):
            images, offsets = min(together, count - first), np.array([first * pixels * depth, 0, 0])
            arguments = (patches, bias or patches, result, first, *layout, bias is not None)
            self._tasks += [
                self.product((x, packed, patches), row_starts(images * pixels, depth), depth, width, batches=offsets),
                Task("channels_last:add_patches", images * rows.length, images * pixels * width, arguments),
            ]
        self._channels_first(result, image)

    def correlate(self, image: TensorInfo, cells: TensorInfo, w: TensorInfo, windows: Sequence[Window]) -> None:
        """Sum, into w, each cell times its window: a product with a row for each tap and a step for each pixel."""
        (rows, columns), (count, filters), channels = two_axes(windows), cells.shape[:2], image.shape[1]
        tasks, padded, height, pitch = self.padded(image, count * channels, 1, rows, columns)
        pixels, plane, taps = rows.count * columns.count, height * pitch, w.size // filters
        together = next(
            n for n in range(1, count + 1) if count % n == 0 and (n * pixels >= _SHORTEST_SUM or n == count)
        )
        parts, packed = count // together, self._packed(self._channels_last(cells), together * pixels, filters)
        starts = grid((channels, plane), (rows.kernel, rows.dilation * pitch), (columns.kernel, columns.dilation))
        steps = [(together, channels * plane), (rows.count, rows.stride * pitch), (columns.count, columns.stride)]
        length = steps.pop()[0] if columns.stride == 1 else 1
        batches = np.arange(parts)[:, None] * [together * channels * plane, panel_count(filters), w.size]
        partial, total = self.scratch(FLOAT32, parts * w.size), self.scratch(FLOAT32, taps, filters)
        product = self.product(
            (padded, packed, partial), with_spares(starts), length, filters, batches=batches, segments=grid(*steps)
        )
        add_up = Task("channels_last:average", panel_count(w.size), partial.size, (partial, total, parts, w.size, 1))
        self._tasks += [*tasks, product, add_up, transpose_task(total, w, (1, 0))]

    def _packed(self, b: TensorInfo, depth: int, columns: int, bias: TensorInfo | None = None) -> TensorInfo:
        task, packed = self.pack_now(b, depth, columns, bias)
        self._tasks.append(task)
        return packed

    def _moved(self, x: TensorInfo, perm: Sequence[int]) -> TensorInfo:
        moved = self.scratch(FLOAT32, *(x.shape[axis] for axis in perm))
        self._tasks.append(transpose_task(x, moved, perm))
        return moved

    def _channels_last(self, x: TensorInfo) -> TensorInfo:
        return self._moved(x, to_channels_last(len(x.shape)))

    def _result(self, y: TensorInfo) -> TensorInfo:
        return self.scratch(FLOAT32, y.shape[0], *y.shape[2:], y.shape[1])

    def _channels_first(self, result: TensorInfo, y: TensorInfo) -> None:
        self._tasks.append(transpose_task(result, y, to_channels_first(len(y.shape))))


@numba_kernel("Conv", dtypes=[FLOAT32])
class Conv(_ChannelsFirst):
    def add_tasks(self, x: TensorInfo, w: TensorInfo, bias: TensorInfo | None, y: TensorInfo) -> None:
        self.gather(x, w, bias, y, self.op.windows(x.shape[2:], w.shape[2:]))


@numba_kernel("ConvTranspose", dtypes=[FLOAT32])
class ConvTranspose(_ChannelsFirst):
    def add_tasks(self, x: TensorInfo, w: TensorInfo, bias: TensorInfo | None, y: TensorInfo) -> None:
        self.spread(x, w, bias, y, self.op.output_windows(x.shape[2:], w.shape[2:]))


@numba_kernel("ConvGradInput", dtypes=[FLOAT32])
class ConvGradInput(_ChannelsFirst):
    def add_tasks(self, x: TensorInfo, w: TensorInfo, dy: TensorInfo, dx: TensorInfo) -> None:
        method = self.gather if self.op.transposed else self.spread
        method(dy, w, None, dx, self.op.image_windows(x.shape[2:], w.shape[2:]))


@numba_kernel("ConvGradFilter", dtypes=[FLOAT32])
class ConvGradFilter(_ChannelsFirst):
    def add_tasks(self, x: TensorInfo, w: TensorInfo, dy: TensorInfo, dw: TensorInfo) -> None:
        image, cells = (dy, x) if self.op.transposed else (x, dy)
        self.correlate(image, cells, dw, self.op.image_windows(x.shape[2:], w.shape[2:]))
