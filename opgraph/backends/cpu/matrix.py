"""Tuned matrix products. `loops/matrix.py` describes the method."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.backends.cpu.loops import matrix_words as words
from opgraph.backends.cpu.moving import transpose_task
from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.kernel import PACKED, NativeKernel, Task, numba_kernel, round_up
from opgraph.backends.device import Array, HostArray
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import FLOAT32

_BLOCK_FLOATS = 48 * 1024  # of the left side: they stay in the second-level cache while every panel passes
_ACTIVATIONS = {"gelu": words.GELU, "gelu_tanh": words.GELU_TANH, "silu": words.SILU, "hardswish": words.HARDSWISH}
_ONE_SEGMENT = np.zeros(1, np.int64)
_ONE_BATCH = np.zeros(3, np.int64)


def panel_width() -> int:
    return 2 * host().lanes


def panel_count(columns: int) -> int:
    return -(-columns // panel_width())


def pack_weights(weights: HostArray, bias: HostArray | None, groups_inside: bool = False) -> HostArray:
    """From [groups, depth..., columns], with any strides. In memory, the groups come first unless `groups_inside`."""
    groups, *depth, columns = weights.shape
    width = panel_width()
    shape = (groups, panel_count(columns), math.prod(depth) + 1, width)
    memory = np.zeros(math.prod(shape) + 16, np.float32)
    flat = memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)]
    packed = flat.reshape(shape[1], groups, *shape[2:]).swapaxes(0, 1) if groups_inside else flat.reshape(shape)
    for panel, first in enumerate(range(0, columns, width)):
        part = weights[..., first : first + width]
        packed[:, panel, 1:, : part.shape[-1]] = part.reshape(groups, -1, part.shape[-1])
        if bias is not None:
            packed[:, panel, 0, : part.shape[-1]] = bias.reshape(groups, columns)[:, first : first + width]
    return flat


@functools.lru_cache(maxsize=8)  # a model's layers ask for the same few
def row_starts(rows: int, pitch: int) -> HostArray:
    """With the spare entries that a last tile reads."""
    starts = np.arange(0, (rows + words.TILE_ROWS) * pitch, pitch)
    starts[rows:] = 0
    return starts


def batch_offsets(shape: Sequence[int], own: Sequence[int], step: int) -> HostArray:
    """Where each item of a batch of this shape starts, in an operand whose own batch broadcasts to it."""
    return np.broadcast_to((np.arange(math.prod(own)) * step).reshape(own), shape).ravel()


class Product(NativeKernel):
    """A kernel that ends in a matrix product, with the operator's epilogue if it has one."""

    def epilogue(self, y: TensorInfo, residual: TensorInfo | None) -> tuple[Any, ...]:
        name = getattr(self.op, "activation", "none")
        at_minus_inf = math.nan if getattr(self.op, "spelled_out", False) else -math.inf
        limits = (self.op.low, self.op.high) if name == "clip" else (at_minus_inf, math.inf)
        return residual or y, residual is not None, _ACTIVATIONS.get(name, words.CLIP), *limits

    def pack_now(
        self, b: TensorInfo, depth: int, columns: int, bias: TensorInfo | None = None
    ) -> tuple[Task, TensorInfo]:
        """The task that packs a batch of matrices in each run, and where to."""
        panels = b.size // (depth * columns) * panel_count(columns)
        packed = self.scratch(FLOAT32, panels * (depth + 1) * panel_width())
        return Task("matrix:pack", panels, b.size, (b, bias or b, packed, depth, columns, bias is not None)), packed

    def product(
        self,
        operands: tuple[TensorInfo, TensorInfo, TensorInfo],
        starts: HostArray,
        length: int,
        columns: int,
        *,
        batches: HostArray = _ONE_BATCH,
        segments: HostArray = _ONE_SEGMENT,
        pitch: int | None = None,
        residual: TensorInfo | None = None,
    ) -> Task:
        a, _, y = operands
        rows, count = starts.size - words.TILE_ROWS, batches.size // 3
        footprint = max(min(segments.size * length, a.size // (rows * count)), 1)  # windows overlap
        most = min(max(_BLOCK_FLOATS // footprint, 48), 192)
        block = round_up(-(-rows // -(-rows // most)), words.TILE_ROWS)
        layout = (batches, starts, segments, segments.size, length, rows, block, columns, pitch or columns)
        cost = count * max(rows, 8) * columns * segments.size * length // 8
        units = count * -(-rows // block) * panel_count(columns)
        return Task("matrix:product", units, cost, (*operands, *layout, *self.epilogue(y, residual)))


class WeightedProduct(Product):
    """For the inputs (x, w, bias, residual), where w and the bias are constants."""

    is_layer = True

    def pack(self, w: HostArray, bias: HostArray | None) -> HostArray:
        raise NotImplementedError

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        _, w, bias, _ = inputs
        if w.data is None or (bias and bias.data is None):
            raise Decline("the weights are not constant")
        # By the identities of w and the bias, which are kept with it. Equal layers and all their plans share this.
        self._packed: dict[tuple[int, int], tuple[HostArray, Any, Any]] = {}

    def packed(self, inputs: Sequence[Array]) -> HostArray:
        _, w, bias, _ = inputs
        key = id(w), id(bias)
        return (self._packed.get(key) or self._packed.setdefault(key, (self.pack(w, bias), w, bias)))[0]

    def require_unbroadcast(self, residual: TensorInfo | None, product: tuple[int, ...]) -> None:
        """Only a run that breaks an assumption brings anything else."""
        if residual and residual.shape != product:
            raise Decline("the residual is broadcast")


def _require_depth(depth: int) -> None:
    if not depth:
        raise Decline("there is nothing to sum")


@numba_kernel("_Linear", dtypes=[FLOAT32])
class Linear(WeightedProduct):
    def pack(self, w: HostArray, bias: HostArray | None) -> HostArray:
        return pack_weights((w.T if self.op.transposed else w)[None], bias)

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, w, _, residual), [y] = inputs, outputs
        depth, columns = x.shape[-1], y.shape[-1]
        _require_depth(depth)
        self.require_unbroadcast(residual, (*x.shape[:-1], w.shape[not self.op.transposed]))
        return [self.product((x, PACKED, y), row_starts(x.size // depth, depth), depth, columns, residual=residual)]


@numba_kernel("MatMul", dtypes=[FLOAT32])
class MatMul(Product):
    """Packs the right side on every run."""

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (a, b), [y] = inputs, outputs
        if len(a.shape) < 2 or len(b.shape) < 2:
            raise Decline("packing does not pay for a vector")
        depth, columns = b.shape[-2:]
        _require_depth(depth)
        packing, packed = self.pack_now(b, depth, columns)
        rows, batch, batches = a.size // depth, y.shape[:-2], _ONE_BATCH
        if b.size > depth * columns:
            rows = a.shape[-2]
            steps = ((a.shape[:-2], rows * depth), (b.shape[:-2], panel_count(columns)), (batch, rows * columns))
            batches = np.stack([batch_offsets(batch, own, step) for own, step in steps], axis=1)
        return [packing, self.product((a, packed, y), row_starts(rows, depth), depth, columns, batches=batches)]


@numba_kernel("Gemm", dtypes=[FLOAT32])
class Gemm(Product):
    """For weights that change, and for gradients: it transposes and packs on every run."""

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (a, b, c), [y], op = inputs, outputs, self.op
        if len(a.shape) != 2 or op.alpha != 1 or (c and (op.beta != 1 or c.shape != y.shape[1:])):
            raise Decline("it takes a matrix, no factors, and for c only a row")
        (rows, columns), depth, tasks, operands = y.shape, b.shape[op.transB], [], []
        _require_depth(depth)
        if rows < words.TILE_ROWS and not self.forced:
            raise Decline("packing does not pay for so few rows")
        for x, is_transposed in ((a, op.transA), (b, op.transB)):
            operands.append(self.scratch(FLOAT32, *x.shape[::-1]) if is_transposed else x)
            tasks += [transpose_task(x, operands[-1], (1, 0))] if is_transposed else []
        packing, packed = self.pack_now(operands[1], depth, columns, c)
        return [*tasks, packing, self.product((operands[0], packed, y), row_starts(rows, depth), depth, columns)]
