"""Graphs of functions that close over the values of another graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opgraph.builder import Graph, Value
from opgraph.builder.draft import Draft
from opgraph.builder.value import building_in
from opgraph.dims import Expr, Size
from opgraph.dims.condition import map_sizes
from opgraph.dims.expr import substitute
from opgraph.ir import Node, Requirement, Tensor, TensorType
from opgraph.ir.program import computed_by
from opgraph.numpy.operands import as_value


@attrs.frozen
class Recording:
    """What a function added to a graph, cut out of it."""

    parameters: list[Tensor]
    nodes: list[Node]
    results: list[Tensor]
    requirements: list[Requirement]  # those that were stated, and do not follow from the nodes

    @property
    def captured(self) -> list[Tensor]:
        """The tensors that it reads from the graph around it. A constant needs no passing."""
        own = computed_by(self.nodes).union(self.parameters)
        read = dict.fromkeys([*(tensor for node in self.nodes for tensor in node.inputs), *self.results])
        return [tensor for tensor in read if tensor is not None and tensor not in own and tensor.data is None]

    def as_graph(self, captured: Sequence[Tensor]) -> Graph:
        """A graph that takes the parameters, and then these tensors."""
        g = Graph()
        given = [*self.parameters, *captured]
        inputs = [g.input(f"input_{i}", tensor.type.dtype, tensor.type.shape) for i, tensor in enumerate(given)]
        results = self.replayed(g, dict(zip(given, inputs)))
        g.output(**{f"output_{i}": result for i, result in enumerate(results)})
        return g

    def replayed(self, g: Graph, given: dict[Tensor, Value]) -> list[Value]:
        """The results, computed in g with these values in place of those tensors."""
        now: dict[Tensor, Tensor] = {}
        sizes: dict[str, Size] = {}
        waiting = list(self.requirements)

        def rename(old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
            """A requirement is stated as soon as its sizes exist, so that it shortens the same formulas."""
            for before, after in zip(old, new):
                now[before] = after
                for size, replacement in zip(before.type.shape or (), after.type.shape or ()):
                    if isinstance(size, Expr) and size.atom and size.atom.kind == "symbol":
                        sizes.setdefault(size.atom.key, replacement)
            for stated in [each for each in waiting if each.condition.symbols <= sizes.keys()]:
                waiting.remove(stated)
                g.require(map_sizes(stated.condition, lambda size: substitute(size, sizes)), stated.why)

        def here(tensor: Tensor) -> Tensor:
            if tensor not in now:
                assert tensor.data is not None
                now[tensor] = g.draft.add_constant(tensor.data)
            return now[tensor]

        rename(list(given), [x.tensor for x in given.values()])
        for node in self.nodes:
            inputs = [tensor and here(tensor) for tensor in node.inputs]
            rename(node.outputs, g.draft.add_node(node.op, inputs, None, len(node.outputs), node.origin).outputs)
        return [Value(g, here(tensor)) for tensor in self.results]


def record(g: Graph, function: Callable[..., Sequence[Any]], types: Sequence[TensorType]) -> Recording:
    """Call the function on new values of these types. It may use the values of g, but g is left as it was."""
    outer = g.draft
    inner = g.draft = Draft()
    vars(inner).update({name: copy.copy(part) for name, part in vars(outer).items()})
    inner.knowledge, inner.nodes = outer.knowledge.branch(), []
    try:
        parameters = [inner.adopt(Tensor(inner.unused_name("parameter"), type)) for type in types]
        with building_in(g):
            results = [as_value(x).tensor for x in function(*(Value(g, tensor) for tensor in parameters))]
    finally:
        g.draft = outer
    earlier = set(outer.knowledge.requirements)
    stated = [each for each in inner.knowledge.requirements if each.node is None and each not in earlier]
    return Recording(parameters, inner.nodes, results, stated)


def enclose(g: Graph, function: Callable[..., Sequence[Any]], arguments: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """The function as a graph that stands alone, and the values of g that this takes after the arguments."""
    recording = record(g, function, [x.type for x in arguments])
    captured = recording.captured
    return recording.as_graph(captured), [Value(g, tensor) for tensor in captured]


def inline(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a graph, computed from these values in their own graph."""
    source, stated = graph.draft, [each for each in graph.requirements if each.node is None]
    whole = Recording(source.inputs, source.nodes, list(source.outputs.values()), stated)
    return whole.replayed(inputs[0].graph, dict(zip(source.inputs, inputs)))
