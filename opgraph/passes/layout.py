"""Runs convolutions with the channels last, and keeps that layout from one to the next.

Each converted node is followed by a Transpose back. The next one reads what that Transpose reads, so that only
those at the borders are still needed in the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opgraph import dims, ops
from opgraph.dtypes import FLOAT32
from opgraph.infer import Primitive
from opgraph.ir import Node, Program, Tensor
from opgraph.ops import tuned
from opgraph.ops.elementwise import Elementwise
from opgraph.passes.rewriting import (
    Answer,
    MayTouch,
    Rewriter,
    inputs_of,
    like,
    new_constant,
    new_node,
    permuted,
    rank_of,
    reduced_axes,
    rewrite,
    shape_of,
)

_TINY = 4096  # elements: no tuned kernel would run


def keep_channels_last(program: Program, may_touch: MayTouch) -> Program:
    if not any(type(node.op) is ops.Conv for node in program.nodes):
        return program
    return rewrite(program, may_touch, _Layout(may_touch).convert)


class _Layout:
    def __init__(self, may_touch: MayTouch) -> None:
        self._may_touch = may_touch
        self._twins: dict[Tensor, Tensor] = {}  # tensors as written -> the same with the channels last
        self._converted: set[Tensor | None] = set()  # those whose twin is what a node computes

    def convert(self, graph: Rewriter, node: Node) -> Answer:
        op, y = node.op, node.outputs[0]
        if len(node.outputs) > 1 or not node.inputs:
            return None
        if type(op) is ops.Conv:
            if not _pays(graph, node):
                return None
            return self._replace(graph, node, tuned.ChannelsLastConv(**_attributes(op)), 1)
        if self._converted.isdisjoint(node.inputs):
            return None
        if type(op) is ops.Concat:
            axis = tuned.to_channels_last(rank_of(y)).index(op.axis % rank_of(y))
            mostly = 2 * sum(x in self._twins for x in node.inputs) >= len(node.inputs)
            return self._replace(graph, node, ops.Concat(axis=axis), len(node.inputs)) if mostly else None
        if isinstance(op, Elementwise | ops.PRelu):
            operands = inputs_of(node)[: 1 if type(op) is ops.Clip else None]  # its bounds are scalars
            full = [x for x in operands if x in self._converted]
            if not full or any(rank_of(x) != rank_of(y) for x in full):
                return None
            cheap = all(self._is_cheap(graph, x, rank_of(y)) for x in operands)
            return self._replace(graph, node, op, len(operands)) if cheap else None
        return self._pool(graph, node) if y.type.dtype == FLOAT32 and node.inputs[0] in self._converted else None

    def _pool(self, graph: Rewriter, node: Node) -> Answer:
        op, x = node.op, inputs_of(node)[0]
        if type(op) is ops.MaxPoolND:
            return self._replace(graph, node, tuned.ChannelsLastMaxPool(**_attributes(op)), 1)
        if type(op) is ops.GlobalAveragePool:
            return self._replace(graph, node, tuned.ChannelsLastGlobalAveragePool(), 1)
        if type(op) is not ops.ReduceMean or reduced_axes(graph, node) != list(range(2, rank_of(x))):
            return None
        if not graph.is_exact or not graph.proves(dims.all_of(size >= 1 for size in shape_of(x)[2:])):
            return None  # a pool refuses an empty image
        if op.keepdims:
            return self._replace(graph, attrs.evolve(node, inputs=(x,)), tuned.ChannelsLastGlobalAveragePool(), 1)
        y, spatial = node.outputs[0], range(1, rank_of(x) - 1)
        pooled = like(y, (shape_of(y)[0], *[1 for _ in spatial], shape_of(y)[1]))
        return [
            new_node(node, tuned.ChannelsLastGlobalAveragePool(), [self._twins[x]], pooled),
            new_node(node, ops.Squeeze(), [pooled, new_constant("axes", spatial, np.int64)], y),
        ]

    def _is_cheap(self, graph: Rewriter, x: Tensor, rank: int) -> bool:
        """Whether an operand can be had with the channels last without moving a whole image in each run."""
        if graph.constant(x) is not None or not rank_of(x):
            return True
        return rank_of(x) == rank and (x in self._twins or all(dims.same(size, 1) for size in shape_of(x)[2:]))

    def _replace(self, graph: Rewriter, node: Node, op: Primitive, count: int) -> Sequence[Node] | None:
        """Run `op` in place of the node, with the channels last in its first `count` inputs."""
        y, nodes = node.outputs[0], []
        forth, back = tuned.to_channels_last(rank_of(y)), tuned.to_channels_first(rank_of(y))
        twins: dict[Tensor, Tensor] = {}
        inputs = list(node.inputs)
        for index, x in enumerate(inputs_of(node)[:count]):
            if (data := graph.constant(x)) is not None and data.ndim:
                inputs[index] = new_constant(x.name, data[(None,) * (len(forth) - data.ndim)].transpose(forth))
            elif rank_of(x):
                if x not in self._twins and x not in twins:
                    twins[x] = like(x, permuted(shape_of(x), forth))
                    nodes.append(new_node(node, ops.Transpose(perm=forth), [x], twins[x]))
                inputs[index] = twins.get(x) or self._twins[x]
        twins[y] = like(y, permuted(shape_of(y), forth))
        nodes += [new_node(node, op, inputs, twins[y]), new_node(node, ops.Transpose(perm=back), [twins[y]], y)]
        if not all(map(self._may_touch, nodes)):
            return None
        self._twins.update(twins)
        self._converted.add(y)
        return nodes


def _pays(graph: Rewriter, conv: Node) -> bool:
    (x, *weights), y = inputs_of(conv), conv.outputs[0]
    if y.type.dtype != FLOAT32 or rank_of(y) > 4:
        return False
    if not all(data is not None and data.size for data in map(graph.constant, weights)):
        return False
    return not all(t.type.is_static and math.prod(t.type.static_shape) < _TINY for t in (x, y, *weights))


def _attributes(op: Any) -> dict[str, Any]:
    return attrs.asdict(op, recurse=False)
