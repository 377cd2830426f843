"""The tuned 3x3 convolution. `loops/winograd.py` describes the method."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opgraph.backends.cpu.channels_last import Conv, grid, with_spares
from opgraph.backends.cpu.loops.matrix_words import TILE_ROWS
from opgraph.backends.cpu.matrix import pack_weights, panel_width, row_starts
from opgraph.backends.cpu.native.kernel import PACKED, Task, round_up
from opgraph.backends.device import HostArray
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.dtypes import FLOAT32

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_IN_EVERY_OUTPUT = 5  # of the 16 products, the one that carries the bias
_BLOCK_FLOATS = 64 * 1024  # of transformed patches, which stay in the second-level cache
_FEWEST_PATCHES = 32  # with fewer, reading the larger weights costs more than is saved
_MOST_UNEVEN = 1024  # the ratio of a filter's largest tap to its smallest, each summed over the channels
_NEGLIGIBLE = 1e-20  # as the weights of a filter that training has switched off


@register_kernel("_Conv", dtypes=[FLOAT32], priority=TUNED + 1, name="winograd")
class Winograd(Conv):
    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        self.packed_dtype = FLOAT32  # the transformed weights need all its digits
        assert inputs[1].data is not None
        filters, channels, *kernel = inputs[1].data.shape
        if kernel != [3, 3] or {self.op.group, *(self.op.strides or ()), *(self.op.dilations or ())} != {1}:
            raise Decline("it is for dense 3x3 windows at stride 1")
        if min(channels, filters) < 32 or channels % 16:
            raise Decline("it needs at least 32 filters and channels, the channels a multiple of 16")
        # The method mixes a filter's taps, so a huge one would drown the rest even where it lies on padding.
        taps = np.ones(channels, np.float32) @ np.abs(inputs[1].data).reshape(filters, channels, 9)
        if (taps.max(axis=1) / _MOST_UNEVEN > taps.min(axis=1) + _NEGLIGIBLE).any():
            raise Decline("the weights of one tap dwarf those of another")

    def pack(self, *weights: Any) -> HostArray:
        """Returns the transformed weights: a panel for each of the 16 positions, for each group of filters in turn."""
        w, bias = weights
        transformed = np.kron(_FILTER, _FILTER) @ w.reshape(-1, 9).T.astype(FLOAT32, copy=False)
        biases = np.zeros((16, len(w)), np.float32)
        biases[_IN_EVERY_OUTPUT] = 0 if bias is None else bias
        return pack_weights(transformed.reshape(16, *w.shape[:2]).transpose(0, 2, 1), biases, groups_inside=True)

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, w, _, residual), [y] = inputs, outputs
        rows, columns = (attrs.evolve(axis, after=axis.after + axis.count % 2) for axis in self.windows(inputs))
        images, height, width, filters = y.shape
        channels, down, across = x.shape[-1], -(-height // 2), -(-width // 2)
        patches = images * down * across
        if patches < _FEWEST_PATCHES and not self.forced:
            raise Decline("the image is too small for it to pay")
        tasks, x, lines, pitch = self.padded(x, images, channels, rows, columns)
        corners = grid((images, lines * pitch), (down, 2 * pitch), (across, 2 * channels))
        pixels = np.full((images, 2 * down, 2 * across), -1, np.int64)
        pixels[:, :height, :width] = np.arange(0, y.size, filters).reshape(y.shape[:3])
        targets = np.ascontiguousarray(pixels.reshape(images, down, 2, across, 2).swapaxes(2, 3))

        block = max(_BLOCK_FLOATS // (16 * channels), 30)
        blocks = max(min(round_up(-(-patches // block), self.workers), patches // TILE_ROWS), 1)
        most = -(-patches // blocks) + TILE_ROWS
        direct_panel = (9 * channels + 1) * panel_width()
        scratch = self.scratch_each(FLOAT32, 16 * (most * channels + (most + 2) * panel_width()) + direct_panel)
        direct = (with_spares(grid((2, pitch), (2, channels))), grid((3, pitch)), _IN_EVERY_OUTPUT)
        layout = (corners, targets, row_starts(most, channels), *direct, patches, blocks, pitch, channels, filters)
        arguments = (x, PACKED, w, y, *layout, *scratch, *self.epilogue(y, residual))
        return [*tasks, Task("winograd:convolve", blocks, y.size * channels, arguments)]
