"""Tuned products with narrow weights. `loops/blocks.py` and `loops/integers.py` describe the methods."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.backends.cpu.channels_last import Conv
from opgraph.backends.cpu.matrix import Linear, WeightedProduct, pack_weights, panel_count, panel_width
from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.kernel import NativeKernel, Static, Task, numba_kernel, round_up
from opgraph.backends.device import Array, HostArray
from opgraph.backends.kernel import TensorInfo
from opgraph.dtypes import FLOAT32, INT32, UINT8, DType
from opgraph.ops.narrow import BYTES

_INT16 = np.dtype(np.int16)
_RANGE_PARTS, _SHORTEST_PART = 64, 4096


@numba_kernel("_BlockLinear", dtypes=[FLOAT32])
class BlockLinear(Linear):
    packed_dtype = UINT8

    def weights(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[1:-1]

    def pack(self, *weights: Any) -> HostArray:
        (w, scales, zeros, bias), width = weights, panel_width()
        columns, blocks, size = w.shape
        packed = np.zeros((panel_count(columns), 4 + blocks * (5 + size), width), UINT8)
        for panel, first in zip(packed, range(0, columns, width)):
            own, count = slice(first, first + width), min(width, columns - first)
            body = panel[4:].reshape(blocks, 5 + size, width)
            panel[:4].reshape(-1).view(FLOAT32)[:count] = 0 if bias is None else bias[own]
            body[:, :4].reshape(blocks, -1).view(FLOAT32)[:, :count] = scales[own].T
            body[:, 4, :count], body[:, 5:, :count] = zeros[own].T, w[own].transpose(1, 2, 0)
        return packed

    def columns(self, w: TensorInfo) -> int:
        return w.shape[0]

    def method(self, steps: int) -> tuple[str, int, tuple[Any, ...]]:
        (_, blocks, size), bits = self.inputs[1].shape, self.op.bits
        scratch = self.scratch_each(FLOAT32, (steps + 2) * panel_width())
        return "blocks:product", (4 + blocks * (5 + size)) * panel_width(), (*scratch, size * 8 // bits, Static(bits))


class _OnIntegers(WeightedProduct):
    """For the inputs (x, w, x_scale, x_zero, w_scale, bias, residual)."""

    packed_dtype = INT32
    staged: DType  # of the left side; the weights are as wide
    _length: int  # of a segment of the sum. Each is filled up to whole words, so the packing depends on it

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        self.staged = UINT8 if host().has_vnni and inputs[1].dtype.itemsize == 1 else _INT16

    def weights(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[1], inputs[4], inputs[5]

    def packed(self, inputs: Sequence[Array]) -> HostArray:
        return self.packed_once(self.weights(inputs), self._length)

    def pack(self, *weights: Any) -> HostArray:
        (w, scale, bias), length = weights, self._length
        groups, *_, columns = (w := self.by_step(w)).shape
        segments, in_word = w.reshape(groups, -1, length, columns), 4 // self.staged.itemsize
        filled = np.zeros((*segments.shape[:2], round_up(length, in_word), columns), f"i{self.staged.itemsize}")
        filled[:, :, :length] = segments
        words = np.stack([filled[:, :, i::in_word] for i in range(in_word)], axis=-1).view(INT32)
        floats = np.stack([scale, np.zeros_like(scale) if bias is None else bias]).reshape(2, groups, columns)
        notes = segments.sum((1, 2), INT32)[:, None], floats.swapaxes(0, 1).view(INT32)
        return pack_weights(np.concatenate([words.reshape(groups, -1, columns), *notes], axis=1), None)

    def steps_of(self, length: int) -> int:
        self._length = length
        return -(-length * self.staged.itemsize // 4)

    def method(self, steps: int) -> tuple[str, int, tuple[Any, ...]]:
        x_scale, x_zero = self.inputs[2:4]
        if self.op.to == INT32:
            return "integers:sums", (steps + 4) * panel_width(), (x_zero,)
        return "integers:product", (steps + 4) * panel_width(), (x_zero, x_scale, self.op.y_scale, self.op.y_zero)

    def epilogue(self, y: TensorInfo, residual: TensorInfo | None) -> tuple[Any, ...]:
        return super().epilogue(self.inputs[2], residual)  # any floats stand in for a residual that is left out

    def stage(self, x: TensorInfo, lines: int, layout: tuple[int, ...], run: int) -> tuple[list[Task], TensorInfo]:
        """The task that stages x, unless it can be read in place, and the result. A segment is whole `run`s."""
        size = lines * layout[-1]
        if x.dtype == self.staged and size == x.size and run % 4 == 0:
            return [], x
        staged = self.scratch(self.staged, size + 4)  # the last word may reach past the end, where the weights are 0
        return [Task("integers:stage", lines, size, (x, staged, *layout, self.inputs[3]))], staged


@numba_kernel("_QuantizedLinear", dtypes=BYTES)
class QuantizedLinear(_OnIntegers, Linear):
    def left_side(self, x: TensorInfo) -> tuple[list[Task], TensorInfo]:
        rows, depth = x.size // x.shape[-1], x.shape[-1]
        return self.stage(x, rows, (rows, depth, rows, 0, 0, depth), depth)


@numba_kernel("_QuantizedConv", dtypes=BYTES)
class QuantizedConv(_OnIntegers, Conv):
    def is_depthwise(self, w: tuple[int, ...]) -> bool:
        return False  # that loop is for floats

    def bordered(self, x: TensorInfo, lines: int, layout: tuple[int, ...]) -> tuple[list[Task], TensorInfo]:
        return self.stage(x, lines, layout, x.shape[-1] // self.op.group)


@numba_kernel("DynamicQuantizeLinear", dtypes=[FLOAT32])
class DynamicQuantizeLinear(NativeKernel):
    is_layer = True

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        [x] = inputs
        part = round_up(max(x.size // _RANGE_PARTS, _SHORTEST_PART), 64)
        parts = max(-(-x.size // part), 1)
        arguments = x, self.scratch(FLOAT32, 2 * parts), x.size, part
        return [
            Task("ranges:measure", parts, x.size // 2, arguments),
            Task("ranges:quantize", parts, x.size, (*arguments, *outputs)),
        ]
