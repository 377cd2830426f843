"""Softmax, and the normalisations with or without a residual: the launches of normalize.cu."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator

from opgraph.backends.array.argmax import split_at_axis
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, ceil_div, cuda_kernel
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import Decline
from opgraph.dtypes import FLOAT64, FLOATS, accumulator

_SOFTMAX = base.from_file("normalize.cu", "softmax", FLOATS)
_NORMALIZE = base.from_file("normalize.cu", "normalize", FLOATS)
_GROUPS = base.from_file("normalize.cu", "normalize_groups", FLOATS)


@cuda_kernel("Softmax")
class Softmax(SlabKernel):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        [x] = inputs
        outer, self.length, self.inner = split_at_axis(x.shape, self.op.axis)
        self.set_rows(outer, self.length * self.inner)
        self.by_inner = base.struct(*base.divisor(self.inner))
        if self.inner == 1:
            self.team = base.team_size(ceil_div(self.length, base.pack_size(x.dtype)))
        else:  # loads coalesce best with a thread to a column, so teams grow only until the card is full
            self.team = base.team_size(min(self.length, 4 * ceil_div(base.FULL_CARD, self.slab * self.inner)))

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_SOFTMAX[inputs[0].dtype]]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [x], [y], count = inputs, outputs, rows * self.inner
        yield _SOFTMAX[x.dtype].bind(
            *base.per_row(count, self.team), x, y, count, self.length, self.by_inner, self.team
        )


@cuda_kernel("LayerNormalization", "RMSNormalization")
class Normalize(SlabKernel):
    row_inputs: Container[int] = (0,)

    def init(self, inputs: Infos, outputs: Infos) -> None:
        x, scale = inputs[:2]
        if scale.dtype != x.dtype:
            raise Decline("scale has another dtype than x")
        must_stash = len(outputs) > 1 or self.op.stash_type == FLOAT64
        if must_stash and self.op.stash_type != accumulator(x.dtype):
            raise Decline(f"its statistics are in {accumulator(x.dtype)}")
        self.centres = self.op.op_name == "LayerNormalization"

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        x, *weights = (given for given in inputs if given is not None)
        row = x.shape[self.op.axis :]
        self.length = math.prod(row)
        if not self.length:
            raise Decline("the rows are empty")
        if any(math.prod(w.shape[-len(row) :]) != self.length or w.size != self.length for w in weights):
            raise Decline("scale and bias must each be one whole row")
        self.set_rows(x.size // self.length, self.length)
        self.team = base.team_size(self.length // base.packing(x.dtype, self.length))

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_NORMALIZE[inputs[0].dtype]]

    def operands(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        """Return the kernel's arrays, in the order of its parameters."""
        return [inputs[0], None, *base.padded(inputs[1:], 2), outputs[0], None, *base.padded(outputs[1:], 2)]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        arrays = self.operands(inputs, outputs)
        yield _NORMALIZE[inputs[0].dtype].bind(
            *base.per_row(rows, self.team), *arrays, rows, self.length, self.team, float(self.op.epsilon), self.centres
        )


@cuda_kernel("_ResidualNorm")
class ResidualNorm(Normalize):
    row_inputs = (0, 1)

    def init(self, inputs: Infos, outputs: Infos) -> None:
        self.centres = self.op.centres

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        if inputs[0].shape != inputs[1].shape:
            raise Decline("the sum broadcasts")
        super().resize(inputs[1:], outputs)

    def operands(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return [*inputs, *outputs, None, None]


@cuda_kernel("GroupNormalization", "InstanceNormalization")
class NormalizeGroups(SlabKernel):
    row_inputs = (0,)

    def init(self, inputs: Infos, outputs: Infos) -> None:
        widens = getattr(self.op, "stash_type", None) is FLOAT64 and inputs[0].dtype != FLOAT64
        if widens or len({x.dtype for x in inputs}) > 1:
            raise Decline("scale, bias or the statistics have another dtype than x")

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        x = inputs[0]
        self.require_worth(x.size)
        batch, channels, *spatial = x.shape
        self.set_rows(batch, x.size // batch)
        self.groups = getattr(self.op, "num_groups", channels)
        self.length = x.size // batch // self.groups
        self.team = base.team_size(ceil_div(self.length, base.pack_size(x.dtype)))
        self.divisors = [base.struct(*base.divisor(count)) for count in (math.prod(spatial), channels)]

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_GROUPS[inputs[0].dtype]]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        sizes = rows * self.groups, self.length, self.team
        yield _GROUPS[inputs[0].dtype].bind(
            *base.per_row(sizes[0], self.team), *inputs, *outputs, *sizes, float(self.op.epsilon), *self.divisors
        )
