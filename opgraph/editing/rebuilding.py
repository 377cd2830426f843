"""Turns a rewritten program back into a graph."""

from __future__ import annotations

import copy
from typing import Any

import attrs

from opgraph.builder import Graph
from opgraph.builder.copier import Copier
from opgraph.errors import GraphError
from opgraph.ir import Program, Tensor
from opgraph.passes.patterns import graph_over


def program_of(graph: Any, caller: str) -> Program:
    if not isinstance(graph, Graph):
        raise GraphError(f"{caller} takes an og.Graph, not {graph!r:.80}")
    return graph.draft.program()


def rebuilt(source: Graph, program: Program) -> Graph:
    """A new graph with the program's nodes, inferred again, and with the source's inputs and requirements."""
    draft = copy.copy(source.draft)
    program = _with_unique_names(program, source)
    draft.nodes, draft.outputs = list(program.nodes), dict(program.outputs)
    # What the user required of the inputs' sizes comes first, so that it shortens every formula.
    late = (entry.condition for entry in program.requirements if entry.condition.symbols & program.unknowns.keys())
    draft.stated_at = dict.fromkeys(late, len(program.nodes))
    copier = Copier(graph_over(draft))
    copier.draft.shapes_were_read = draft.shapes_were_read
    copier.copy_inputs()
    if not program.assumptions:  # or these could rest on one
        copier.keep_demands(program.requirements)  # so that no formula grows for the lack of a node that is gone
    for node in copier.nodes():
        copier.copy(node)
    copier.keep_demands(program.requirements)
    copier.copy_outputs()
    return copier.graph


def _with_unique_names(program: Program, source: Graph) -> Program:
    """The same program, in which a new tensor whose name is taken has a number after it."""
    own = set(source.draft.tensors.values())
    used = (x for node in program.nodes for x in (*node.inputs, *node.outputs) if x is not None)
    tensors = dict.fromkeys([*program.inputs, *used, *program.outputs.values()])
    taken = {tensor.name for tensor in tensors if tensor in own}
    counts: dict[str, int] = {}
    renamed: dict[Any, Tensor] = {}
    for tensor in (tensor for tensor in tensors if tensor not in own):
        name = tensor.name
        while name in taken or program.outputs.get(name, tensor) is not tensor:
            counts[tensor.name] = counts.get(tensor.name, 0) + 1
            name = f"{tensor.name}_{counts[tensor.name]}"
        taken.add(name)
        renamed[tensor] = attrs.evolve(tensor, name=name)

    def current(old: Any) -> tuple[Any, ...]:
        return tuple(renamed.get(tensor, tensor) for tensor in old)

    nodes = (attrs.evolve(node, inputs=current(node.inputs), outputs=current(node.outputs)) for node in program.nodes)
    outputs = dict(zip(program.outputs, current(program.outputs.values())))
    return attrs.evolve(program, nodes=tuple(nodes), outputs=outputs)
