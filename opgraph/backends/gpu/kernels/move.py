"""The operators that only move elements, and Range: the launches of move.cu."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import attrs

from opgraph.backends.broadcasting import broadcast_strides, merged_axes
from opgraph.backends.gpu.flags import ErrorFlag
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, ceil_div, cuda_kernel, values_of
from opgraph.backends.gpu.launcher import CudaKernel, Instance
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import INDICES, INT64, DType

_WORDS = (1, 2, 4, 8, 16)
_COPIES_AT_ONCE = 4
_TILE = 32

_COPY = base.from_file("move.cu", "copy", _WORDS)
_TRANSPOSE = base.from_file("move.cu", "transpose", _WORDS[:-1])
_GATHER = base.from_file("move.cu", "gather", _WORDS)
_APPEND = base.from_file("move.cu", "append", _WORDS[1:])
_COUNT_FROM = base.from_file("move.cu", "count_from", INDICES)


@attrs.frozen
class View:
    """Some elements of a tensor, as strides and a start that count elements."""

    shape: Sequence[int]
    strides: Sequence[int]
    start: int = 0

    @classmethod
    def of(cls, shape: Sequence[int]) -> View:
        return cls(shape, broadcast_strides(shape))

    def permuted(self, perm: Iterable[int]) -> View:
        shape, strides = zip(*((self.shape[axis], self.strides[axis]) for axis in perm))
        return View(shape, strides, self.start)

    def cut(self, axis: int, start: int, length: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        return View(shape, strides, self.start + start * self.strides[axis])

    def pieces(self, axis: int, lengths: Sequence[int]) -> list[View]:
        return [self.cut(axis, start, length) for start, length in zip(itertools.accumulate([0, *lengths]), lengths)]


def _for_any_word(kernel: CudaKernel, dtype: DType) -> list[Instance]:
    return [kernel[size] for size in _WORDS if size >= dtype.itemsize]


class Copies:
    """The plan of some copies, each from a view to another of the same shape. Four take one launch."""

    def __init__(self, dtype: DType, pairs: Sequence[tuple[View, View]]) -> None:
        numbers = [number for number, (source, _) in enumerate(pairs) if 0 not in source.shape]
        groups = (numbers[start : start + _COPIES_AT_ONCE] for start in range(0, len(numbers), _COPIES_AT_ONCE))
        self._launches = [(group, *self._plan(dtype, [pairs[number] for number in group])) for group in groups]

    @staticmethod
    def instances(dtype: DType) -> list[Instance]:
        return _for_any_word(_COPY, dtype)

    def launches(self, sources: Arrays, targets: Arrays) -> Iterator[Launch]:
        """Yield the bound launches, given the two arrays of each copy."""
        for group, kernel, blocks, copies in self._launches:
            arrays = [array for number in group for array in (sources[number], targets[number])]
            yield kernel.bind((blocks, len(group)), base.BLOCK, *base.padded(arrays, 2 * _COPIES_AT_ONCE), copies)

    @staticmethod
    def _plan(dtype: DType, pairs: Sequence[tuple[View, View]]) -> tuple[Instance, int, object]:
        walks = [merged_axes(source.shape, [source.strides, target.strides]) for source, target in pairs]
        per_word = math.gcd(base.pack_size(dtype), *(view.start for pair in pairs for view in pair))
        for (run, *steps), *outer in walks:
            per_word = math.gcd(per_word, run if steps == [1, 1] else 1, *(step for axis in outer for step in axis[1:]))
        words = [math.prod(source.shape) // per_word for source, _ in pairs]
        each = [[count, a.start, b.start, *base.layout(axes)] for count, (a, b), axes in zip(words, pairs, walks)]
        fields = itertools.chain(*each, *each[:1] * (_COPIES_AT_ONCE - len(each)))
        blocks, _ = base.per_item(max(words))
        return _COPY[per_word * dtype.itemsize], blocks, base.struct(dtype.itemsize, per_word, *fields)


class _Copying(SlabKernel):
    """The base of the kernels whose outputs are views of their inputs, copied."""

    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        """Return the source and the target of each copy."""
        raise NotImplementedError

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        self.set_whole(*inputs, *outputs)
        self.copies = Copies(outputs[0].dtype, self.pairs(inputs, outputs))

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return Copies.instances(outputs[0].dtype)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        return self.copies.launches([inputs[0]] * len(outputs), outputs)


@cuda_kernel("Concat")
class Concat(_Copying):
    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        pieces = View.of(outputs[0].shape).pieces(self.op.axis, [x.shape[self.op.axis] for x in inputs])
        return [(View.of(piece.shape), piece) for piece in pieces]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        return self.copies.launches(inputs, [outputs[0]] * len(inputs))


@cuda_kernel("Split")
class Split(_Copying):
    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        pieces = View.of(inputs[0].shape).pieces(self.op.axis, [y.shape[self.op.axis] for y in outputs])
        return [(piece, View.of(piece.shape)) for piece in pieces]


@cuda_kernel("Slice")
class Slice(_Copying):
    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        (x, starts, _, axes, steps), [y] = inputs, outputs
        view, firsts = View.of(x.shape), values_of(starts)
        chosen = values_of(axes) if axes else range(len(firsts))
        for axis, first, step in zip(chosen, firsts, values_of(steps) if steps else itertools.repeat(1)):
            length = x.shape[axis]
            view = view.cut(axis, min(max(first + length * (first < 0), 0), length - 1), y.shape[axis], step)
        return [(view, View.of(y.shape))]


@cuda_kernel("Expand")
class Expand(_Copying):
    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        shape = outputs[0].shape
        return [(View(shape, broadcast_strides(inputs[0].shape, len(shape))), View.of(shape))]


@cuda_kernel("Tile")
class Tile(_Copying):
    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        sizes = list(zip(inputs[0].shape, outputs[0].shape))
        shape = [size for old, new in sizes for size in (new // old, old)]
        return [(View(shape, broadcast_strides([size for old, _ in sizes for size in (1, old)])), View.of(shape))]


@cuda_kernel("Transpose")
class Transpose(_Copying):
    def pairs(self, inputs: Infos, outputs: Infos) -> Sequence[tuple[View, View]]:
        x, perm = View.of(inputs[0].shape), self.op.perm
        return [(x.permuted(perm) if perm else View(x.shape[::-1], x.strides[::-1]), View.of(outputs[0].shape))]

    def resize(self, inputs: Infos, outputs: Infos) -> None:
        super().resize(inputs, outputs)
        [(source, target)] = self.pairs(inputs, outputs)
        (rows, x_pitch, _), *outer = merged_axes(source.shape, [source.strides, target.strides])
        columns, _, y_pitch = next((axis for axis in outer if axis[1] == 1), (0, 0, 0))
        self.tiles = 0
        if min(rows, columns) >= _TILE // 2:  # a thinner matrix would leave most of a tile empty
            axes = [
                [ceil_div(rows, _TILE), _TILE * x_pitch, _TILE, _TILE, 0],
                [ceil_div(columns, _TILE), _TILE, _TILE * y_pitch, 0, _TILE],
                *([*axis, 0, 0] for axis in outer if axis[1] != 1),
            ]
            self.tiles = math.prod(size for size, *_ in axes)
            self.arguments = (self.tiles, base.struct(*base.layout(axes)), rows, columns, x_pitch, y_pitch)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [*super().instances(inputs, outputs), _TRANSPOSE[outputs[0].dtype.itemsize]]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        if self.tiles:
            yield _TRANSPOSE[outputs[0].itemsize].bind(self.tiles, base.BLOCK, *inputs, *outputs, *self.arguments)
        else:
            yield from self.copies.launches(inputs, outputs)


@cuda_kernel("Gather", "GatherElements", "GatherND")
class Gather(SlabKernel):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        (x, indices), [y] = inputs, outputs
        self.set_whole(x, indices, y)
        indexed, *strides = self._walk(x, indices)
        if not x.size or len(indexed) > base.MAX_AXES:
            raise Decline(f"x is empty, or more than {base.MAX_AXES} of its axes are indexed")
        (run, *steps), *outer = axes = merged_axes(y.shape, strides)
        picks = [(x.shape[axis], math.prod(x.shape[axis + 1 :])) for axis in indexed]
        jumps = [step for _, step, *_ in (*outer, *picks)]
        per_word = math.gcd(base.pack_size(x.dtype), run if steps == [1, 0] else 1, *jumps)
        self.words, self.kernel = y.size // per_word, _GATHER[per_word * x.dtype.itemsize]
        self.gathering = base.struct(
            *(x.dtype.itemsize, per_word, self.words, indices.dtype == INT64, *base.layout(axes), len(picks)),
            *itertools.chain(*picks, [0, 0] * (base.MAX_AXES - len(picks))),
        )
        self.message = "an index " + ", and the next ".join(f"must be in [{-n}, {n - 1}]" for n, _ in picks)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return _for_any_word(_GATHER, outputs[0].dtype)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        flag = ErrorFlag(self.message, node)
        yield self.kernel.bind(*base.per_item(self.words), *inputs, *outputs, self.gathering, flag)

    def _walk(self, x: TensorInfo, indices: TensorInfo) -> tuple[range, list[int], list[int]]:
        """Return the axes of x that are indexed, and the strides of x and of the indices along the result's axes."""
        own, listed = broadcast_strides(x.shape), broadcast_strides(indices.shape)
        if self.op.op_name == "GatherND":
            first, end, listed = self.op.batch_dims, self.op.batch_dims + indices.shape[-1], listed[:-1]
            return (
                range(first, end),
                own[:first] + [0] * (len(listed) - first) + own[end:],
                listed + [0] * len(own[end:]),
            )
        axis = self.op.axis % len(own)
        before, after = own[:axis], own[axis + 1 :]
        if self.op.op_name == "GatherElements":
            return range(axis, axis + 1), [*before, 0, *after], listed
        return range(axis, axis + 1), before + [0] * len(listed) + after, [0] * axis + listed + [0] * len(after)


@cuda_kernel("_Appended")
class Appended(SlabKernel):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        (new, _, _, old), [y] = inputs, outputs
        self.set_whole(new, old, y)
        (batch, heads, slots, size), length, kept = y.shape, new.shape[1], old.shape[2] if old else 0
        per_word = math.gcd(base.pack_size(y.dtype), size)
        self.kernel, self.words, size = _APPEND[per_word * y.dtype.itemsize], y.size // per_word, size // per_word
        axes = [
            [size, 0, 0, 1, 1],
            [slots, 0, 1, 0, 0],
            [heads, 0, 0, size, kept * size],
            [batch, 1, 0, length * heads * size, heads * kept * size],
        ]
        self.arguments = (self.words, base.struct(*base.layout(axes)), length, heads * size, kept, size)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return _for_any_word(_APPEND, outputs[0].dtype)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        new, starts, _, old = inputs
        yield self.kernel.bind(*base.per_item(self.words), new, starts, old, *outputs, *self.arguments)


@cuda_kernel("Range", dtypes=INDICES)
class Range(SlabKernel):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        self.set_whole(*outputs)
        [self.start], [self.step] = values_of(inputs[0]), values_of(inputs[2])

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_COUNT_FROM[outputs[0].dtype]]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [y] = outputs
        yield _COUNT_FROM[y.dtype].bind(*base.per_item(y.size), y, y.size, self.start, self.step)
