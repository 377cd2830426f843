"""ArgMax, ArgMin, the reductions and global pooling: the launches of reduce.cu."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from opgraph.backends.array.argmax import split_at_axis
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, ceil_div, cuda_kernel
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import Decline
from opgraph.dtypes import FLOATS, INT64, NUMBERS, DType
from opgraph.ir import TensorType

_STATES = [*((dtype, False) for dtype in NUMBERS), *((dtype, True) for dtype in FLOATS)]
_ROWS = base.from_file("reduce.cu", "reduce_rows", _STATES)
_COLUMNS = base.from_file(
    "reduce.cu", "reduce_columns", [(*each, n) for each in _STATES for n in (1, base.pack_size(each[0]))]
)
_MERGE = base.from_file("reduce.cu", "merge_parts", _STATES)

_LOADS_PER_PART = 8  # the least for each thread; with fewer, a split would not pay for its second launch
_STATE_WORDS = 2  # int64s that hold the largest partial result


class _Reduction(SlabKernel):
    """The base of the kernels that find the extreme or the mean along the middle axis of (outer, length, inner)."""

    row_inputs = (0,)
    least = False
    last_nan_wins = False
    averages = False
    wide_indices = True
    divisor = 1.0
    power = 0
    takes_root = False

    def plan(self, dtype: DType, outer: int, length: int, inner: int) -> list[TensorType]:
        """Choose the strategy, and return the workspace that it needs."""
        self.set_rows(outer, length * inner)
        self.dtype, self.inner, self.packing = dtype, inner, base.packing(dtype, inner)
        loads = ceil_div(length, base.pack_size(dtype)) if inner == 1 else length
        self.team = base.team_size(loads) if inner == 1 else 1
        threads = self.slab * self.team * inner // self.packing
        parts = max(min(base.FULL_CARD // threads, loads // (self.team * _LOADS_PER_PART)), 1)
        part_length = ceil_div(length, parts)
        self.parts = ceil_div(length, part_length)  # so that none is empty
        self.reduction = base.struct(
            length,
            *base.divisor(inner // self.packing),
            *base.divisor(self.parts),
            part_length,
            self.team,
            self.least,
            self.last_nan_wins,
            self.wide_indices,
            self.power,
            self.takes_root,
        )
        return [TensorType(INT64, (self.slab * inner, self.parts, _STATE_WORDS))] * (self.parts > 1)

    def values_and_indices(self, outputs: Arrays) -> Arrays:
        return base.padded(outputs, 2)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        state = inputs[0].dtype, self.averages
        return [_ROWS[state], _MERGE[state], *(_COLUMNS[*state, n] for n in (1, base.pack_size(state[0])))]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        results, (partials,) = self.values_and_indices(outputs), base.padded(workspace, 1)
        count = rows * self.parts * self.inner // self.packing
        arguments = (inputs[0], *results, partials, count, self.reduction, self.divisor)
        if self.inner == 1:
            yield _ROWS[self.dtype, self.averages].bind(*base.per_row(count, self.team), *arguments)
        else:
            yield _COLUMNS[self.dtype, self.averages, self.packing].bind(*base.per_item(count), *arguments)
        if partials is not None:
            count, team = rows * self.inner, base.team_size(self.parts)
            yield _MERGE[self.dtype, self.averages].bind(
                *base.per_row(count, team), partials, *results, count, team, self.reduction, self.divisor
            )


@cuda_kernel("ArgMaxWithValue", "ArgMinWithValue", "ArgMax", "ArgMin")
class Search(_Reduction):
    def init(self, inputs: Infos, outputs: Infos) -> None:
        if getattr(self.op, "select_last_index", False):
            raise Decline("it gives the first of equals, not the last")
        self.least = not self.op.largest
        self.wide_indices = outputs[0].dtype == INT64

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        return self.plan(inputs[0].dtype, *split_at_axis(inputs[0].shape, self.op.axis))

    def values_and_indices(self, outputs: Arrays) -> Arrays:
        return base.padded(outputs, 2)[::-1]


@cuda_kernel("GlobalPool", "GlobalAveragePool", "GlobalMaxPool")
class GlobalPool(_Reduction):
    last_nan_wins = True
    wide_indices = False

    def init(self, inputs: Infos, outputs: Infos) -> None:
        self.averages = hasattr(self.op, "divisor") and getattr(self.op, "mode", None) != "max"

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        spatial = inputs[0].shape[2:]
        if self.averages:
            self.divisor = float(self.op.divisor(spatial))
        return self.plan(inputs[0].dtype, outputs[0].size, math.prod(spatial), 1)


@cuda_kernel("_GlobalAveragePool")
class ChannelsLastGlobalPool(_Reduction):
    averages = True

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        batch, *spatial, channels = inputs[0].shape
        self.divisor = float(self.op.divisor(spatial))
        return self.plan(inputs[0].dtype, batch, math.prod(spatial), channels)


@cuda_kernel("ReduceMax", "ReduceMin", dtypes=NUMBERS)
@cuda_kernel("ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "SumTo", dtypes=FLOATS)
class Reduce(_Reduction):
    def init(self, inputs: Infos, outputs: Infos) -> None:
        name = self.op.op_name
        self.averages, self.least = name not in ("ReduceMax", "ReduceMin"), name == "ReduceMin"
        self.power = {"ReduceL1": 1, "ReduceL2": 2, "ReduceSumSquare": 2}.get(name, 0)
        self.takes_root = name == "ReduceL2"

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        (x, axes), [y] = inputs, outputs
        self.require_worth(x.size)
        if self.op.op_name == "SumTo":
            chosen = [axis for axis in range(-len(x.shape), 0) if -axis > len(y.shape) or y.shape[axis] == 1]
        else:
            chosen = self.op.chosen_axes(base.values_of(axes) if axes else [], len(x.shape))
        reduced = [axis % len(x.shape) for axis in chosen if x.shape[axis] != 1]
        first, end = min(reduced, default=0), max(reduced, default=-1) + 1
        outer, length, inner = (math.prod(x.shape[a:b]) for a, b in itertools.pairwise((0, first, end, None)))
        if length < 2 or outer * inner != y.size:
            raise Decline("it reduces one run of neighbouring axes, with at least two elements")
        self.divisor = float(length if self.op.op_name == "ReduceMean" else 1)
        return self.plan(x.dtype, outer, length, inner)
