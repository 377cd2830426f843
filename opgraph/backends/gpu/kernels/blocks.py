"""`_BlockLinear`, whose weights stay packed on the card: the launches of blocks.cu."""

from __future__ import annotations

import itertools
import math
import typing
from collections.abc import Iterable, Iterator

import attrs

from opgraph.backends.choice import Candidates, Settings
from opgraph.backends.device import Stream
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, ceil_div, cuda_kernel
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.dtypes import FLOATS
from opgraph.ir import Node, Tensor, TensorType
from opgraph.ops import tuned

_RUN, _TEAM_COLUMNS, _THREADS = 16, 4, 128  # as in blocks.cu
_TEAM_ROWS = 4
_FEW_ROWS = 16  # each four take a pass over the codes; more passes would cost as much as unpacking
_FORMATS = list(itertools.product(FLOATS, (4, 8)))

_MULTIPLY = base.from_file("blocks.cu", "multiply_blocks", [(*each, m) for each in _FORMATS for m in (1, _TEAM_ROWS)])
_UNPACK = base.from_file("blocks.cu", "unpack_blocks", _FORMATS)


class _OnBlocks(SlabKernel):
    __opgraph_keeps_constants__ = False
    takes_small = True

    def init(self, inputs: Infos, outputs: Infos) -> None:
        x, _, scales, _, bias, _ = inputs
        if any(each and each.dtype != x.dtype for each in (scales, bias)):
            raise Decline("the scales or the bias have another dtype than x")

    def plan(self, inputs: Infos, outputs: Infos) -> None:
        (x, w, *_, residual), [y], depth = inputs, outputs, self.op.depth
        self.columns, blocks, size = w.shape
        self.x_rows = math.prod(x.shape[:-1])
        if not depth or y.size != self.x_rows * self.columns or (residual and residual.size != y.size):
            raise Decline("the sum is empty, or the product and the residual broadcast")
        self.set_whole(x, w, y, TensorInfo(x.dtype, (self.columns, depth)))
        self.blocks = base.struct(self.columns, depth, blocks, *base.divisor(size * 8 // self.op.bits // _RUN))


@cuda_kernel("_BlockLinear")
class FewRows(_OnBlocks):
    """Reads the codes in place, so that a token costs a quarter of the memory traffic of half floats."""

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        self.plan(inputs, outputs)
        if self.x_rows > _FEW_ROWS and not self.forced:
            raise Decline(f"with more than {_FEW_ROWS} rows, a product on unpacked weights is faster")
        self.team_rows = 1 if self.x_rows == 1 else _TEAM_ROWS
        self.tiles = ceil_div(self.x_rows, self.team_rows) * ceil_div(self.columns, _TEAM_COLUMNS)
        runs = ceil_div(self.op.depth, _RUN)
        wanted = min(runs, max(base.WARP, base.FULL_CARD // self.tiles), _THREADS)  # past a warp, only to fill the card
        self.team = 1 << (wanted - 1).bit_length()

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_MULTIPLY[outputs[0].dtype, self.op.bits, rows] for rows in (1, _TEAM_ROWS)]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        op, [y], threads = self.op, outputs, self.team if self.team > base.WARP else _THREADS
        epilogue = typing.get_args(tuned.Activation).index(op.activation), op.spelled_out, op.low, op.high
        yield _MULTIPLY[y.dtype, op.bits, self.team_rows].bind(
            ceil_div(self.tiles * self.team, threads),
            threads,
            *inputs,
            y,
            self.x_rows,
            self.blocks,
            self.team,
            *epilogue,
        )


@register_kernel("_BlockLinear", device="gpu", priority=TUNED - 1, name="unpacking")
class Unpacking(_OnBlocks):
    """Unpacks the weights into the workspace, which all layers share, and runs the best kernel of `_Linear` on them."""

    def init(self, inputs: Infos, outputs: Infos) -> None:
        super().init(inputs, outputs)
        x, *_, bias, residual = (each and Tensor("", TensorType(each.dtype, None)) for each in inputs)
        epilogue = attrs.asdict(self.op, filter=lambda field, _: field.name not in ("depth", "bits"))
        node = Node("", tuned.Linear(transposed=True, **epilogue), (x, x, bias, residual), (x,))
        self._linears = Candidates(
            node, Settings(self.device.name, among_many=True, tf32=self.allows_tf32), self.compile
        )

    def warm_up(self, inputs: Infos, outputs: Infos) -> None:
        _UNPACK[outputs[0].dtype, self.op.bits].warm_up(self.device)
        self._linears.warm_up()

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        self.plan(inputs, outputs)
        weights = TensorInfo(outputs[0].dtype, (self.columns, self.op.depth))
        self._linear = self._linears.resized([inputs[0], weights, *inputs[4:]], outputs)
        return [TensorType(weights.dtype, weights.shape), *self._linear.workspace]

    def bind(self, inputs: Arrays, workspace: Arrays, outputs: Arrays, stream: Stream) -> Launch:
        (x, w, scales, zeros, *addends), (weights, *spare) = inputs, workspace
        grid = base.per_item(self.columns * ceil_div(self.op.depth, _RUN))
        unpack = _UNPACK[x.dtype, self.op.bits].bind(*grid, w, scales, zeros, weights, self.blocks)
        multiply = self._linear.kernel.bind([x, weights, *addends], spare, outputs, stream)
        return lambda: (unpack(), multiply())
