"""Makes subgraphs read a constant from the graph around them, so that it can become a variable there."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import attrs

from opgraph.builder import Graph
from opgraph.builder.copier import Copier
from opgraph.ir import Node, Tensor


def capturing(graph: Graph, constants: Iterable[Tensor]) -> Graph:
    """A view of the graph, with the same tensors, in which each subgraph takes those of the constants that it uses.

    The loader gives a subgraph its own constant for each outer weight that it reads; the two share their array.
    """
    named, view = list(constants), Graph()
    view.draft = copy.copy(graph.draft)
    view.draft.nodes = []
    own = _constants(graph)
    reached = dict.fromkeys(tensor for tensor in named if tensor in own)
    for original in graph.draft.nodes:
        view.draft.nodes.append(node := _passing(original, reached))
        follows = any(tensor in reached for tensor in node.inputs)  # so it may have been folded to a constant too
        reached.update((y, None) for y in node.outputs if y.data is not None and (follows or y in named))
    return view


def _passing(node: Node, constants: Iterable[Tensor]) -> Node:
    graphs = {name: value for name, value in vars(node.op).items() if isinstance(value, Graph)}
    used = (
        [tensor for tensor in constants if any(_copies(graph, tensor) for graph in graphs.values())] if graphs else []
    )
    if not used:
        return node
    changes = {name: _taking(graph, used) for name, graph in graphs.items()}
    op = attrs.evolve(node.op, captured=node.op.captured + len(used), **changes)
    return attrs.evolve(node, op=op, inputs=(*node.inputs, *used))


def _taking(graph: Graph, constants: list[Tensor]) -> Graph:
    copier = Copier(capturing(graph, [own for tensor in constants for own in _copies(graph, tensor)]))
    copier.copy_inputs()
    for tensor in constants:
        formal = copier.draft.add_input(copier.draft.unused_name(tensor.name), tensor.type.dtype, tensor.type.shape)
        copier.now.update(dict.fromkeys(_copies(graph, tensor), formal))
    for node in copier.nodes():
        copier.copy(node)
    copier.copy_outputs()
    return copier.graph


def _copies(graph: Graph, constant: Tensor) -> list[Tensor]:
    return [tensor for tensor in _constants(graph) if tensor.data is constant.data]


def _constants(graph: Graph) -> set[Tensor]:
    return {value.tensor for value in graph.constants.values()}
