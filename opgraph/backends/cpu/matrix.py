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
from opgraph.dtypes import FLOAT32, HALVES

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
    memory = np.zeros(math.prod(shape) + 64, weights.dtype)
    flat = memory[-memory.ctypes.data % 64 // memory.itemsize :][: math.prod(shape)]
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
        steps = self.steps_of(length)
        loop, panel_size, extra = self.method(segments.size * steps)
        layout = (batches, starts, segments, segments.size, steps, panel_size, rows, block, columns, pitch or columns)
        cost = count * max(rows, 8) * columns * segments.size * steps // 8
        units = count * -(-rows // block) * panel_count(columns)
        return Task(loop, units, cost, (*operands, *layout, *self.epilogue(y, residual), *extra))

    def steps_of(self, length: int) -> int:
        """How many steps of the sum a segment of this many elements takes."""
        return length

    def method(self, steps: int) -> tuple[str, int, tuple[Any, ...]]:
        """The loop, the elements in a panel of this many steps, and the loop's extra arguments."""
        return "matrix:product", (steps + 1) * panel_width(), ()


class WeightedProduct(Product):
    """For the inputs (x, w, ..., bias, residual), whose `weights` are constants."""

    is_layer = True

    def weights(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Those of the inputs that `pack` gets."""
        return inputs[1:3]

    def by_step(self, w: HostArray) -> HostArray:
        """w as [groups, depth..., columns]."""
        raise NotImplementedError

    def pack(self, *weights: Any) -> HostArray:
        w, bias = weights
        return pack_weights(self.by_step(w), bias)

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        if any(x and x.data is None for x in self.weights(inputs)):
            raise Decline("the weights are not constant")
        if inputs[1].dtype in HALVES:
            self.packed_dtype = inputs[1].dtype
        # By the identities of the weights, which are kept with it. Equal layers and all their plans share this.
        self._packed: dict[tuple[int, ...], tuple[HostArray, object]] = {}

    def packed(self, inputs: Sequence[Array]) -> HostArray:
        return self.packed_once(self.weights(inputs))

    def packed_once(self, weights: Sequence[Array], variant: int = 0) -> HostArray:
        key = variant, *map(id, weights)
        return (self._packed.get(key) or self._packed.setdefault(key, (self.pack(*weights), weights)))[0]

    def require_unbroadcast(self, residual: TensorInfo | None, product: tuple[int, ...]) -> None:
        """Only a run that breaks an assumption brings anything else."""
        if residual and residual.shape != product:
            raise Decline("the residual is broadcast")


def _require_depth(depth: int) -> None:
    if not depth:
        raise Decline("there is nothing to sum")


@numba_kernel("_Linear", dtypes=[FLOAT32])
class Linear(WeightedProduct):
    def by_step(self, w: HostArray) -> HostArray:
        return (w.T if self.op.transposed else w)[None]

    def columns(self, w: TensorInfo) -> int:
        return w.shape[not self.op.transposed]

    def left_side(self, x: TensorInfo) -> tuple[list[Task], TensorInfo]:
        """x as the product reads it, and the tasks that make it so."""
        return [], x

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (x, w, *_, residual), [y] = inputs, outputs
        depth, columns = x.shape[-1], self.columns(w)
        _require_depth(depth)
        self.require_unbroadcast(residual, (*x.shape[:-1], columns))
        (tasks, a), starts = self.left_side(x), row_starts(x.size // depth, depth)
        return [*tasks, self.product((a, PACKED, y), starts, depth, columns, residual=residual)]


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
