"""Gradients by differentiating a piece of graph: an expansion, a branch, or the body of a loop."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.errors import GradientError
from opgraph.infer import hooks
from opgraph.ir import Node, Tensor, TensorType
from opgraph.ops.building_blocks.basics import full_like, typed_like

# Takes a graph, then values of it, and gives others. It must reach no value but through its arguments.
Function: TypeAlias = Callable[..., Sequence[Value]]


def may_vary(x: Value | None) -> bool:
    """Whether x can have a gradient: it is a float, and no constant."""
    return x is not None and x.dtype in FLOATS and x.tensor.data is None


def given(values: Iterable[Value | None]) -> list[Value]:
    """The values, less each None."""
    return [x for x in values if x is not None]


def ancestry(nodes: Sequence[Node], tensors: Iterable[Tensor]) -> set[Node]:
    """The nodes that are needed to compute the tensors."""
    needed: set[Tensor | None] = set(tensors)
    found = set()
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            found.add(node)
            needed.update(node.inputs)
    return found


def subgraph(function: Function, *operands: Value | TensorType | None) -> Graph:
    """The function as a graph that stands alone, with an input for each operand but None. Constants stay constants."""
    g = Graph()
    g.is_in_rule = True

    def argument(index: int, x: Value | TensorType) -> Value:
        type = x.type if isinstance(x, Value) else x
        formal = g.input(f"input_{index}", type.dtype, type.shape)
        return g.constant(x.tensor.data) if isinstance(x, Value) and x.tensor.data is not None else formal

    results = function(g, *[x if x is None else argument(index, x) for index, x in enumerate(operands)])
    g.output(**{f"output_{index}": y for index, y in enumerate(results)})
    return g


def inline(graph: Graph, g: Graph, *inputs: Value) -> list[Value]:
    """Adds to g the nodes that the outputs of another graph need. With that graph bound, this is a `Function`."""
    draft = graph.draft
    now = {formal: x.tensor for formal, x in zip(draft.inputs, inputs, strict=True)}

    def here(tensor: Tensor) -> Tensor:
        if tensor not in now:
            now[tensor] = g.constant(tensor.data).tensor
        return now[tensor]

    for node in filter(ancestry(draft.nodes, draft.outputs.values()).__contains__, draft.nodes):
        copy = g.draft.add_node(node.op, [x and here(x) for x in node.inputs], None, len(node.outputs), node.origin)
        now.update(zip(node.outputs, copy.outputs))
    return [Value(g, here(tensor)) for tensor in draft.outputs.values()]


def pullback(g: Graph, function: Function, inputs: Sequence[Value | None], dy: Sequence[Value | None]) -> list[Any]:
    """The gradient of each input of the function that may vary, else None, from the gradients `dy` of its results.

    The function is computed again.
    """

    def seeded(inner: Graph, *values: Any) -> list[Value]:
        pairs = zip(function(inner, *values[: len(inputs)]), values[len(inputs) :])
        return [each for y, d in pairs if d is not None for each in (y, typed_like(d, y))]

    varying = {index: x for index, x in enumerate(inputs) if x is not None and may_vary(x)}
    if varying and given(dy):
        forward = subgraph(seeded, *inputs, *dy)
        names = list(forward.outputs)
        backward = hooks.grad(forward, names[::2], [f"input_{index}" for index in varying], cotangent=names[1::2])
        for name in names:
            del backward.draft.outputs[name]
        gradients = map(typed_like, inline(backward, g, *given([*inputs, *dy])), varying.values())
    else:
        gradients = map(full_like, varying.values(), itertools.repeat(0))
    return list(map(dict(zip(varying, gradients)).get, range(len(inputs))))


def repeatable(graph: Graph) -> Function:
    """The graph as a function, if running it again is sure to give the same values."""
    for node in all_nodes(graph.draft.nodes):
        if not (node.op.foldable or getattr(node.op, "seed", None) is not None or _is_idle_dropout(node)):
            raise GradientError(f"its gradient runs {node.label} again, which may give other values; give it a seed")
    return functools.partial(inline, graph)


def _is_idle_dropout(node: Node) -> bool:
    modes = [x.data for x in node.inputs[2:] if x is not None]
    return node.op.op_name == "Dropout" and all(mode is not None and not mode for mode in modes)


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for part in (node.body, *(value.draft for value in vars(node.op).values() if isinstance(value, Graph))):
            yield from all_nodes(part.nodes if part else ())
