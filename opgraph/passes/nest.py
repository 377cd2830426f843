"""Lets a fused chain read Slices in place, and add up its last axis without storing it."""

from __future__ import annotations

from collections import Counter
from typing import Any

import attrs

from opgraph import ops
from opgraph.ir import Node, Tensor
from opgraph.ops.fused import Fused
from opgraph.ops.nest import Box, Nest
from opgraph.passes.prune import prune
from opgraph.passes.rewriting import Rewriter


def nest_chains(graph: Rewriter) -> None:
    """This follows `fuse_elementwise`, and like it, it leaves only the rewriter's nodes up to date."""
    readers = Counter([*graph.outputs.values(), *(x for node in graph.nodes for x in node.inputs)])
    chains: dict[Tensor | None, Node] = {}
    nodes = []
    for node in graph.nodes:
        if type(node.op) is Fused and graph.target.is_tuned(Nest.op_name, node.outputs[0].type.dtype):
            chains[node.outputs[0]] = node
            node = _nested(graph, node)
        elif _sums_last_axis(graph, node) and readers[node.inputs[0]] == 1 and (chain := chains.get(node.inputs[0])):
            node = _nested(graph, chain, node)
        nodes.append(node)
    if chains:
        graph.nodes = list(prune(attrs.evolve(graph.program(), nodes=tuple(nodes))).nodes)


def _nested(graph: Rewriter, chain: Node, total: Node | None = None) -> Node:
    slices = [graph.producers.get(x) for x in chain.inputs]
    boxes = tuple(_box(graph, node) for node in slices)
    if total is None and not any(boxes):
        return chain
    op = Nest(arity=chain.op.arity, links=chain.op.links, boxes=boxes, total=total.op if total else None)
    inputs = tuple(node.inputs[0] if node and box else x for x, node, box in zip(chain.inputs, slices, boxes))
    labels = [node.label for node, box in zip(slices, boxes) if node and box] + list(chain.stands_for)
    return attrs.evolve(total or chain, op=op, inputs=inputs, stands_for=(*labels, *([total.label] if total else [])))


def _box(graph: Rewriter, node: Node | None) -> Box:
    """The cuts of a Slice that has constant bounds and steps of 1. Any other node has none."""
    if node is None or type(node.op) is not ops.Slice or not graph.may_touch(node):
        return ()
    starts, stops, axes, steps = given = [_listed(graph, x) for x in node.inputs[1:]]
    if any(x is not None and items is None for x, items in zip(node.inputs[1:], given)) or set(steps or [1]) != {1}:
        return ()
    return tuple(zip(starts, stops, axes or range(len(starts))))


def _sums_last_axis(graph: Rewriter, node: Node) -> bool:
    if type(node.op) not in (ops.ReduceSum, ops.ReduceMean) or not graph.may_touch(node):
        return False
    x, axes = node.inputs
    rank, given = len((x and x.type.shape) or ()), [] if axes is None else _listed(graph, axes)
    return given is not None and node.op.chosen_axes(given, rank) in ((-1,), (rank - 1,))


def _listed(graph: Rewriter, x: Tensor | None) -> Any:
    data = graph.constant(x)
    return None if data is None else data.ravel().tolist()
