"""Pooling over windows, and the gradients of all pooling: the launches of pool.cu and pool_grad.cu."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from opgraph.backends.device import Array
from opgraph.backends.gpu.flags import ErrorFlag
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, cuda_kernel
from opgraph.backends.gpu.launcher import CudaKernel, Instance
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32, FLOATS, HALVES, INT32, INT64, NUMBERS, SIGNED, UNSIGNED, DType
from opgraph.infer.windows import Window
from opgraph.ir import TensorType

_ANY_SIZE = 0
_UNROLLED = [(dtype, size) for dtype in (*HALVES, FLOAT32) for size in (2, 3)]
_SUMMED = FLOATS + UNSIGNED
_TILE = 2048  # cells
_MOST_TILES = 2048  # at a time; nearly always, their blocks find nothing to do
_FARTHEST = 2**30  # so that the sum of two coordinates fits an int32

_MAX = base.from_file("pool.cu", "max_pool", [*_UNROLLED, *((dtype, _ANY_SIZE) for dtype in NUMBERS)])
_BY_CHANNELS = [
    (dtype, averages, packing, size)
    for dtype, size in (*_UNROLLED, *((dtype, _ANY_SIZE) for dtype in FLOATS))
    for averages, packing in itertools.product((False, True), (1, base.pack_size(dtype)))
    if packing > 1 or size == _ANY_SIZE
]
_CHANNELS = base.from_file("pool.cu", "pool_channels", _BY_CHANNELS)
_AVERAGE = base.from_file("pool.cu", "average_pool", [*_UNROLLED, *((dtype, _ANY_SIZE) for dtype in FLOATS)])
_MAX_GRAD = base.from_file("pool_grad.cu", "max_pool_grad", base.both_packings(_SUMMED))
_REDO = base.from_file("pool_grad.cu", "redo_planes_with_strays", [(dtype, _TILE) for dtype in _SUMMED])
_AVERAGE_GRAD = base.from_file("pool_grad.cu", "average_pool_grad", base.both_packings(FLOATS))
_GLOBAL_GRAD = base.from_file("pool_grad.cu", "global_pool_grad", FLOATS)

_ONE_ROW = Window(length=1, kernel=1, stride=1, dilation=1, before=0, after=0, count=1)


def _axis(w: Window) -> list[int]:
    """Return the fields of windows.cuh's Axis."""
    padded = w.before + w.length + w.after
    if max(padded, w.length + w.before, w.count * w.stride, w.span, w.dilation) >= _FARTHEST:
        raise Decline("the windows reach too far for its 32-bit coordinates")
    divisors = (w.length, w.count, w.stride, w.dilation)
    return [*(field for value in divisors for field in base.divisor(value)), w.kernel, w.before, w.span, padded]


def _always_meets_a_cell(w: Window) -> bool:
    return all((w.before < w.span, w.dilation <= w.length, (w.count - 1) * w.stride < w.before + w.length))


def _for_any_window(kernel: CudaKernel, dtype: DType) -> list[Instance]:
    return [kernel[dtype, _ANY_SIZE], *(kernel[unrolled] for unrolled in _UNROLLED if unrolled[0] == dtype)]


def _for_any_width(kernel: CudaKernel, dtype: DType) -> list[Instance]:
    return [kernel[arguments] for arguments in base.both_packings([dtype])]


class _Windowed(SlabKernel):
    """The base of the kernels that pool over windows. Each plane of x is one row of a slab."""

    def plan(self, x: TensorInfo, argmax: TensorInfo | None = None, counts_planes: bool = False) -> None:
        windows = self.op.windows(x.shape[2:])
        if len(windows) > 2:
            raise Decline("it pools over one or two axes")
        down, across = [_ONE_ROW, _ONE_ROW, *windows][-2:]
        self.cells, self.windows = down.length * across.length, down.count * across.count
        self.set_rows(x.shape[0] * x.shape[1], max(self.cells, self.windows))
        wide_indices = argmax is not None and argmax.dtype == INT64
        counts_padding = getattr(self.op, "count_include_pad", False)
        if counts_padding and not (all(map(_always_meets_a_cell, windows)) and down.kernel * across.kernel < _FARTHEST):
            raise Decline("a window may lie wholly in the padding, or has too many taps to count")
        self.pooling = base.struct(*_axis(down), *_axis(across), wide_indices, counts_planes, counts_padding)
        unrolls = down.kernel == across.kernel and (x.dtype, down.kernel) in _UNROLLED
        self.size = down.kernel if unrolls else _ANY_SIZE
        self.packing = base.packing(x.dtype, across.length)

    def max_pool(self, planes: int, x: Array, y: Array | None, argmax: Array | None) -> Launch:
        count = planes * self.windows
        return _MAX[x.dtype, self.size].bind(*base.per_item(count), x, y, argmax, count, self.pooling)

    def max_pool_grad(self, planes: int, dy: Array, argmax: Array, dx: Array, strays: Array, node: str) -> Launch:
        count = planes * self.cells // self.packing
        flag = None if strays is None else ErrorFlag(f"argmax must be in [0, {self.cells - 1}]", node)
        return _MAX_GRAD[dx.dtype, self.packing].bind(
            *base.per_item(count), dy, argmax, dx, count, self.pooling, strays, flag
        )


@cuda_kernel("MaxPool", "MaxPoolWithArgmaxV2", "MaxPoolND")
class MaxPool(_Windowed):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        argmax = outputs[1] if len(outputs) > 1 else None
        counts_planes = argmax is not None and self.op.op_name == "MaxPoolND"
        self.plan(inputs[0], argmax, counts_planes)
        if counts_planes and (self.op.storage_order or self.slab < self.rows):
            raise Decline("its indices count in row-major order, and to 2^31")

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return _for_any_window(_MAX, inputs[0].dtype)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        yield self.max_pool(rows, inputs[0], *base.padded(outputs, 2))


@cuda_kernel("_MaxPool", "_AveragePool")
class ChannelsLastPool(_Windowed):
    def init(self, inputs: Infos, outputs: Infos) -> None:
        self.kind = inputs[0].dtype, self.op.op_name == "_AveragePool"

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        [x], [y] = inputs, outputs
        batch, *spatial, channels = x.shape
        self.plan(TensorInfo(x.dtype, (batch, 1, *spatial)))
        self.set_rows(batch, max(x.size, y.size) // batch)
        self.packing = base.packing(x.dtype, channels)
        self.size, self.packs = self.size if self.packing > 1 else _ANY_SIZE, channels // self.packing

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_CHANNELS[arguments] for arguments in _BY_CHANNELS if arguments[:2] == self.kind]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        count, packs = rows * self.windows * self.packs, base.struct(*base.divisor(self.packs))
        yield _CHANNELS[*self.kind, self.packing, self.size].bind(
            *base.per_item(count), *inputs, *outputs, count, self.pooling, packs
        )


@cuda_kernel("AvgPool", "AveragePool")
class AveragePool(_Windowed):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        self.plan(inputs[0])

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return _for_any_window(_AVERAGE, inputs[0].dtype)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [x], [y], count = inputs, outputs, rows * self.windows
        yield _AVERAGE[x.dtype, self.size].bind(*base.per_item(count), x, y, count, self.pooling)


@cuda_kernel("AvgPoolGrad")
class AveragePoolGrad(_Windowed):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        self.plan(inputs[0])

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return _for_any_width(_AVERAGE_GRAD, outputs[0].dtype)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [_, _, dy], [dx], count = inputs, outputs, rows * self.cells // self.packing
        yield _AVERAGE_GRAD[dx.dtype, self.packing].bind(*base.per_item(count), dy, dx, count, self.pooling)


@cuda_kernel("MaxPoolGrad")
class MaxPoolGrad(_Windowed):
    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        self.plan(inputs[0])
        return [TensorType(INT32, (self.slab, self.windows))]

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [*_for_any_window(_MAX, inputs[0].dtype), *_for_any_width(_MAX_GRAD, outputs[0].dtype)]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [x, _, dy], [argmax], [dx] = inputs, workspace, outputs
        yield self.max_pool(rows, x, None, argmax)
        yield self.max_pool_grad(rows, dy, argmax, dx, None, node)


@cuda_kernel("MaxPoolGradWithArgmaxV2")
class MaxPoolGradWithArgmax(_Windowed):
    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        self.plan(inputs[0], inputs[2])
        return [TensorType(np.dtype(np.uint32), (self.slab,))]

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        dtype = base.unsigned(outputs[0].dtype) if outputs[0].dtype in SIGNED else outputs[0].dtype
        return [*_for_any_width(_MAX_GRAD, dtype), _REDO[dtype, _TILE]]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [_, dy, argmax], [strays], [dx] = inputs, workspace, outputs
        if dx.dtype in SIGNED:
            dy, dx = (array.view(base.unsigned(dx.dtype)) for array in (dy, dx))
        yield functools.partial(strays.fill, 0)
        yield self.max_pool_grad(rows, dy, argmax, dx, strays, node)
        blocks = min(rows * base.ceil_div(self.cells, _TILE), _MOST_TILES)
        yield _REDO[dx.dtype, _TILE].bind(blocks, base.WARP, dy, argmax, dx, rows, self.pooling, strays)


@cuda_kernel("GlobalPoolGrad")
class GlobalPoolGrad(SlabKernel):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        spatial = inputs[0].shape[2:]
        self.cells, self.divisor = math.prod(spatial), float(self.op.divisor(spatial))
        self.set_rows(inputs[1].size, self.cells)
        self.by_cells = base.struct(*base.divisor(self.cells))

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_GLOBAL_GRAD[outputs[0].dtype]]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [_, dy, winners], [dx] = inputs, outputs
        flag = None if winners is None else ErrorFlag(f"workspace must be in [0, {self.cells - 1}]", node)
        packs = base.ceil_div(dx.size, base.pack_size(dx.dtype))
        yield _GLOBAL_GRAD[dx.dtype].bind(
            *base.per_item(packs), dy, winners, dx, dx.size, self.by_cells, self.divisor, flag
        )
