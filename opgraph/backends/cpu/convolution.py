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
        self._slide(image, self._moved(w, (*range(2, len(w.shape)), 1, 0)), bias, cells, two_axes(windows))

    def spread(
        self, cells: TensorInfo, w: TensorInfo, bias: TensorInfo | None, image: TensorInfo, windows: Sequence[Window]
    ) -> None:
        """Add a scaled copy of w to the image for each cell."""
        axes, kernel = two_axes(windows), range(2, len(w.shape))
        if all(a.stride == 1 and 0 <= a.before < a.span for a in axes):  # the same as convolving with w turned around
            befores = [a.span - 1 - a.before for a in axes]
            turned = [
                Window(a.count, a.kernel, 1, a.dilation, before, a.length + a.before - a.count, a.length)
                for a, before in zip(axes, befores)
            ]
            self._slide(cells, self._moved(w, (*kernel, 0, 1)), bias, image, turned, backwards=True)
            return
        depth, width, pixels = w.shape[0], w.size // w.shape[0], cells.size // w.shape[0]
        if pixels * width > _MOST_PATCHES:
            raise Decline("the patches would take too much memory")
        operands = self._channels_last(cells), self._packed(self._moved(w, (0, *kernel, 1)), depth, width)
        patches, result = self.scratch(FLOAT32, pixels * width), self._result(image)
        arguments = (patches, bias or patches, result, *map(window_words, axes), image.shape[1], bias is not None)
        self._tasks += [
            self.product((*operands, patches), row_starts(pixels, depth), depth, width),
            Task("channels_last:add_patches", image.shape[0] * axes[0].length, patches.size, arguments),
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

    def _slide(
        self,
        x: TensorInfo,
        w: TensorInfo,
        bias: TensorInfo | None,
        y: TensorInfo,
        axes: Sequence[Window],
        backwards: bool = False,
    ) -> None:
        """w is [*kernel, channels of x, channels of y]."""
        x, result, filters = self._channels_last(x), self._result(y), y.shape[1]
        packed = self._packed(w, w.size // filters, filters, bias)
        self._tasks += self.convolve((x, packed, result), axes[0], axes[1], backwards=backwards)
        self._channels_first(result, y)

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
