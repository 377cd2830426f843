"""ONNX's nodes as plain records, in an order that can run."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

import attrs
from onnx import AttributeProto, GraphProto, NodeProto

from opgraph.errors import ModelError, suggest
from opgraph.onnx.limits import MAX_NESTING
from opgraph.onnx.naming import plain_domain
from opgraph.onnx.repeats import check_distinct

_GRAPH_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


@attrs.define(eq=False)
class Step:
    """The fields of a NodeProto, each read once: protobuf makes a new object at every access."""

    proto: NodeProto
    domain: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: list[AttributeProto]
    captures: Sequence[str] = ()  # the outer values that its subgraphs read

    @property
    def label(self) -> str:
        return f"{self.op_type} {self.proto.name or next(iter(self.outputs), '')!r}"


def read_steps(nodes: Iterable[NodeProto], depth: int = 0) -> list[Step]:
    check_nesting(depth)
    steps = []
    for node in nodes:
        attributes = node.attribute[:]
        step = Step(node, plain_domain(node.domain), node.op_type, node.input[:], node.output[:], attributes)
        for attribute in attributes:
            if attribute.type in _GRAPH_KINDS:
                read = [name for graph in subgraphs(attribute) for name in _free_names(graph, depth + 1)]
                step.captures = list(dict.fromkeys([*step.captures, *read]))
        steps.append(step)
    return steps


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(
            f"the model's functions and subgraphs are nested too deeply: the limit is {MAX_NESTING} levels"
        )


def subgraphs(attribute: AttributeProto) -> Sequence[GraphProto]:
    return [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs


def own_names(graph: GraphProto) -> set[str]:
    """The names that a graph defines, which hide those of outer graphs."""
    names = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    return names.union([sparse.values.name for sparse in graph.sparse_initializer], *(n.output for n in graph.node))


def check_body_names(graph: GraphProto, outer: Container[str]) -> None:
    """Refuse a subgraph in which a name could mean either of two values."""
    check_distinct([value.name for value in graph.input], f"the graph {graph.name!r}")
    hidden = {name for node in graph.node for name in node.output if name in outer}
    for node in graph.node if hidden else ():
        for name in hidden.intersection(node.input):
            raise ModelError(
                f"the graph {graph.name!r} reads {name!r} before it defines that name, which an outer graph has too"
            )
        hidden.difference_update(node.output)


def _free_names(graph: GraphProto, depth: int) -> list[str]:
    own = own_names(graph)
    read = [name for step in read_steps(graph.node, depth) for name in (*step.inputs, *step.captures)]
    return [name for name in (*read, *(value.name for value in graph.output)) if name and name not in own]


def in_order(steps: list[Step], given: Iterable[str]) -> list[Step]:
    """Each step after those that it reads, and otherwise in the file's order."""
    ready = {"", *given}
    makers: dict[str, Step] = {}
    for step in steps:
        for name in step.outputs:
            if name and (name in makers or name in ready):
                raise ModelError(f"{step.label}: its output {name!r} is defined twice")
            makers[name] = step
    ordered: dict[Step, None] = {}
    for step in steps:
        if step in ordered:
            continue
        is_ready = ready.issuperset(step.inputs) and ready.issuperset(step.captures)
        for due in (step,) if is_ready else _ancestors_first(step, makers, ready):
            ordered[due] = None
            ready.update(due.outputs)
    return list(ordered)


def _ancestors_first(last: Step, makers: dict[str, Step], ready: set[str]) -> Iterator[Step]:
    """A depth-first walk with a stack of its own, since a chain may be longer than Python's."""
    path = {last: iter((*last.inputs, *last.captures))}
    while path:
        step = next(reversed(path))
        name = next((name for name in path[step] if name not in ready), None)
        if name is None:
            yield path.popitem()[0]
            continue
        maker = makers.get(name)
        if maker is None:
            hint = suggest(name, [other for other in (*makers, *ready) if abs(len(other) - len(name)) <= 2][:200])
            raise ModelError(f"{step.label} reads {name!r}, which nothing defines{hint}")
        if maker in path:
            cycle = [member.label for member in list(path)[list(path).index(maker) :]]
            shown = cycle if len(cycle) <= 8 else [*cycle[:7], f"{len(cycle) - 7} more"]
            raise ModelError(f"the graph has a cycle: {', which reads '.join([*shown, cycle[0]])}")
        path[maker] = iter((*maker.inputs, *maker.captures))
