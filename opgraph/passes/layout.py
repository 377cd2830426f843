"""Runs convolutions with the channels last, and keeps that layout from one to the next.

Each converted node is followed by a Transpose back. The next one reads what that Transpose reads, so that only
those at the borders are still needed in the end.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import attrs
import numpy as np

from opgraph import dims, ops
from opgraph.backends.kernel import SMALL_TENSOR
from opgraph.builder import Value
from opgraph.dtypes import accumulator
from opgraph.infer import Primitive
from opgraph.ir import Tensor, TensorType
from opgraph.ops import tuned
from opgraph.ops.elementwise import Elementwise
from opgraph.passes.moves import permuted
from opgraph.passes.norms import reduced_axes
from opgraph.passes.patterns import CONSTANT, OPTIONAL, Matched
from opgraph.passes.rewriting import Rewriter, rule, shaped

_PUBLIC = [kind for kind in vars(ops).values() if isinstance(kind, type) and issubclass(kind, Elementwise)]
_WITH_SCALARS = (ops.Clip, ops.QuantizeLinear, ops.DequantizeLinear)  # an image, and then its bounds or its scaling
_ELEMENTWISE = (ops.PRelu, *_WITH_SCALARS, *_PUBLIC, *map(type, tuned.GATED.values()))
_WINDOWED = {ops.MaxPoolND: tuned.ChannelsLastMaxPool, ops.AveragePool: tuned.ChannelsLastAveragePool}
_POOLS = (*_WINDOWED, ops.GlobalAveragePool, ops.ReduceMean)
_ENLARGING = (ops.Pad, ops.Resize)


def keep_channels_last(graph: Rewriter) -> None:
    if ops.Conv in graph.kinds:
        graph.apply(_zeros_before_conv)
        layout = _Layout(graph)
        replacements = layout.conv, layout.join, layout.each, layout.pool, layout.enlarge
        graph.apply(*[rule(pattern)(replacement) for pattern, replacement in zip(_PATTERNS, replacements)])


_PATTERNS = [(lambda node=kinds: node(...)) for kinds in (ops.Conv, ops.Concat, _ELEMENTWISE, _POOLS, _ENLARGING)]


@rule(
    lambda x, pads=CONSTANT, value=OPTIONAL, axes=OPTIONAL, pad=ops.Pad, conv=ops.Conv: conv(
        pad(x, pads, value, axes), ...
    )
)
def _zeros_before_conv(graph: Rewriter, x: Value, pads: Value, value: Value | None, pad: Matched, conv: Matched) -> Any:
    """Exporters write TensorFlow's uneven padding as a node of its own."""
    rank, axes = len(x.shape), _padded_axes(graph, pad)
    if axes is None or pad.op.mode != "constant" or conv.op.auto_pad.startswith("SAME"):
        return None
    widths = np.zeros((2, rank), np.int64)
    widths[:, axes] = np.reshape(graph.constant(pads), (2, -1))  # type: ignore[arg-type]
    if widths[:, :2].any() or widths.min() < 0 or (value is not None and graph.number(value) != 0):
        return None
    own = conv.op.pads if conv.op.auto_pad == "NOTSET" and conv.op.pads else 0
    return conv(x, *conv.inputs[1:], auto_pad="NOTSET", pads=tuple((widths[:, 2:].ravel() + own).tolist()))


def _padded_axes(graph: Rewriter, pad: Matched) -> list[int] | None:
    """None unless they are constants."""
    x, *_, axes = pad.inputs
    numbers = np.arange(len(x.shape)) if axes is None else graph.constant(axes)
    return None if numbers is None else numbers.ravel().tolist()


def _read_by_convolutions(graph: Rewriter) -> set[Tensor | None]:
    """The tensors that a convolution reads, directly or through nodes that may keep the layout."""
    found: set[Tensor | None] = set()
    for node in reversed(graph.nodes):
        passes_on = node.outputs[0] in found and type(node.op) in (ops.Concat, *_ELEMENTWISE, *_POOLS, *_ENLARGING)
        if passes_on or type(node.op) is ops.Conv:
            found.update(node.inputs)
    return found


class _Layout:
    def __init__(self, graph: Rewriter) -> None:
        self._graph = graph
        self._twins: dict[Tensor, Value] = {}  # tensors as written -> the same with the channels last
        self._converted: set[Tensor] = set()  # those whose twin is what a converted node computes
        self._convolved = _read_by_convolutions(graph)

    def conv(self, node: Matched, y: Value) -> Value | None:
        x, *weights = (each for each in node.inputs if each is not None)
        if len(y.shape) > 4 or not all(self._graph.is_weight(w) and 0 not in w.shape for w in weights):
            return None
        if all(t.type.is_static and math.prod(t.type.static_shape) < SMALL_TENSOR for t in (x, y, *weights)):
            return None
        return self._convert(_recast(node.op, tuned.ChannelsLastConv), node.inputs, 1, y)

    def join(self, node: Matched, y: Value) -> Value | None:
        inputs = node.inputs
        if not any(map(self._is_converted, inputs)) or 2 * sum(map(self._has_twin, inputs)) < len(inputs):
            return None
        axis = tuned.to_channels_last(len(y.shape)).index(node.op.axis % len(y.shape))
        return self._convert(ops.Concat(axis=axis), inputs, len(inputs), y)

    def each(self, node: Matched, y: Value) -> Value | None:
        operands = node.inputs[: 1 if type(node.op) in _WITH_SCALARS else None]
        full = list(filter(self._is_converted, operands))
        if any(x is not None and x.type.shape not in ((), (1,)) for x in node.inputs[len(operands) :]):
            return None
        if not full or any(len(x.shape) != len(y.shape) for x in full):
            return None
        cheap = all(self._is_cheap(x, len(y.shape)) for x in operands)
        return self._convert(node.op, node.inputs, len(operands), y) if cheap else None

    def pool(self, node: Matched, y: Value) -> Any:
        graph, op, x = self._graph, node.op, node.inputs[0]
        if not self._is_converted(x):
            return None
        if type(op) in _WINDOWED:  # its plain kernel is far slower than a tuned one and two Transposes
            pool = _recast(op, _WINDOWED[type(op)])
            is_tuned = any(graph.target.is_tuned(pool.op_name, dtype) for dtype in (x.dtype, accumulator(x.dtype)))
            loses = graph.target.is_tuned(op.op_name, x.dtype) and not is_tuned  # half floats are widened later
            return None if loses else self._convert(pool, [x], 1, y)
        if type(op) is ops.ReduceMean:
            is_global = graph.is_exact and reduced_axes(graph, node) == list(range(2, len(x.shape)))
            if not is_global or not graph.proves(dims.all_of(size >= 1 for size in x.shape[2:])):
                return None  # a pool refuses an empty image
            if not op.keepdims:
                pooled = tuned.ChannelsLastGlobalAveragePool()(self._twins[x.tensor])
                return ops.Squeeze()(pooled, list(range(1, len(x.shape) - 1)))
        return self._convert(tuned.ChannelsLastGlobalAveragePool(), [x], 1, y)

    def enlarge(self, node: Matched, y: Value) -> Value | None:
        """Both operators can name their axes. If no convolution follows, it is cheaper to transpose the smaller x."""
        op, inputs, rank = node.op, node.inputs, len(y.shape)
        axes = _padded_axes(self._graph, node) if type(op) is ops.Pad else op.axes or range(rank)
        if axes is None or not self._is_converted(inputs[0]) or y.tensor not in self._convolved:
            return None
        places = permuted(tuned.to_channels_first(rank), axes)
        if type(op) is ops.Pad:
            return self._convert(op, [*inputs[:3], np.array(places, np.int64)], 1, y)
        return self._convert(attrs.evolve(op, axes=places), inputs, 1, y)

    def _has_twin(self, x: Value) -> bool:
        """False too if the rewrite that made the twin was not applied."""
        return x.tensor in self._twins and self._twins[x.tensor].tensor in self._graph.producers

    def _is_converted(self, x: Value) -> bool:
        return x.tensor in self._converted and self._has_twin(x)

    def _is_cheap(self, x: Value, rank: int) -> bool:
        """Whether an operand can be had with the channels last without moving a whole image in each run."""
        if self._graph.constant(x) is not None or not x.shape:
            return True
        return len(x.shape) == rank and (self._has_twin(x) or all(dims.same(size, 1) for size in x.shape[2:]))

    def _convert(self, op: Primitive, inputs: list[Any], count: int, y: Value) -> Value:
        """Compute y by `op`, with the channels last in its first `count` inputs."""
        forth, twins = tuned.to_channels_last(len(y.shape)), dict[Tensor, Value]()
        for x in inputs[:count]:
            if not x.shape or x.tensor in twins:
                twins.setdefault(x.tensor, x)
            elif (data := self._graph.constant(x)) is not None:
                twins[x.tensor] = x.graph.constant(np.transpose(data[(None,) * (len(forth) - data.ndim)], forth))
            else:
                if not self._has_twin(x):
                    self._twins[x.tensor] = shaped(_transpose(perm=forth)(x), permuted(x.shape, forth))
                twins[x.tensor] = self._twins[x.tensor]
        twin = self._twins[y.tensor] = op(*[twins[x.tensor] for x in inputs[:count]], *inputs[count:])
        twin.tensor.type = TensorType(y.dtype, permuted(y.shape, forth))
        self._converted.add(y.tensor)
        return _transpose(perm=tuned.to_channels_first(len(forth)))(twin)  # type: ignore[no-any-return]


_transpose = functools.cache(ops.Transpose)


@functools.lru_cache(maxsize=1024)
def _recast(op: Any, kind: type[Primitive]) -> Primitive:
    """An operator of another class, with the same attributes."""
    return kind(**attrs.asdict(op, recurse=False))
