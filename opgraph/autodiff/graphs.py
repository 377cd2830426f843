"""The gradient of a graph, as another graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from opgraph.autodiff.backward import Backward
from opgraph.autodiff.forward import Forward
from opgraph.builder import Graph, Value
from opgraph.builder.copier import Copier
from opgraph.dims import symbols_of
from opgraph.dtypes import FLOATS
from opgraph.errors import GradientError, InferenceError
from opgraph.ir import Node, Requirement, Tensor
from opgraph.ops.building_blocks.basics import expand_like, full_like, typed_like
from opgraph.ops.building_blocks.capturing import capturing
from opgraph.ops.building_blocks.pullback import ancestry

Names: TypeAlias = str | Value | Iterable[str | Value]


def graph_gradient(graph: Graph, of: Names, wrt: Names, *, prefix: str = "grad_", cotangent: Any = None) -> Graph:
    """A new graph that also outputs `<prefix><name>` for each value in `wrt`. See `og.grad`."""
    targets = [_named(graph, value, "of") for value in _listed(of)]
    sources = {prefix + name: tensor for name, tensor in (_named(graph, value, "wrt") for value in _listed(wrt))}
    if not targets or not sources:
        raise GradientError(f"{'wrt' if targets else 'of'} names no value")
    for name in sources.keys() & graph.draft.outputs.keys():
        raise GradientError(f"the graph has an output named {name!r} already; choose other names with prefix=")
    cotangents = [cotangent] * len(targets) if cotangent is None or isinstance(of, str | Value) else cotangent
    if not isinstance(cotangents, list | tuple) or len(cotangents) != len(targets):
        raise GradientError(f"of is a list, so cotangent must be a list of {len(targets)}, not {cotangent!r:.80}")

    view = capturing(graph, sources.values())
    forward = Forward(view, [tensor for _, tensor in targets], list(sources.values()))
    kept, demands = set(forward.draft.nodes), forward.restated(graph.requirements)
    backward = Backward(forward.graph, forward.draft.nodes, forward.varying)
    for (name, tensor), given in zip(targets, cotangents):
        forward.draft.prefix = f"{tensor.name}/grad/"
        y = Value(forward.graph, forward[tensor])
        backward.seed(y, full_like(y, 1) if given is None else _fitted(_cotangent(graph, forward, y, given), y, name))
    backward.run()
    for name, tensor in sources.items():
        forward.draft.outputs[name] = backward.result(forward[tensor])
    return _finished(forward.graph, kept, demands)


def _listed(values: Names) -> Iterable[str | Value]:
    return [values] if isinstance(values, str | Value) or not isinstance(values, Iterable) else values


def _named(graph: Graph, value: str | Value, role: str) -> tuple[str, Tensor]:
    if not isinstance(value, str | Value):
        raise GradientError(f"{role} takes the name of a value of the graph, not {value!r:.80}")
    if isinstance(value, Value) and value.graph is not graph:
        raise GradientError(f"{role} is {value.name!r}, a value of another graph")
    name, tensor = (value, graph.draft.tensor(value)) if isinstance(value, str) else (value.name, value.tensor)
    if tensor.type.dtype not in FLOATS:
        raise GradientError(f"{role} names {name!r}, which is {tensor.type}; gradients need floats")
    return name, tensor


def _cotangent(graph: Graph, forward: Forward, y: Value, given: Any) -> Value:
    """In the forward copy: a value of the graph, a new input if `given` is a new name, or else a constant."""
    g = forward.graph
    if not isinstance(given, str | Value):
        return g.constant(given, y.dtype)
    if isinstance(given, Value) or given in graph.draft.tensors or given in graph.draft.outputs:
        return Value(g, forward[_named(graph, given, "cotangent")[1]])
    unknowns, shape = g.draft.knowledge.unknowns.keys(), y.type.shape
    return g.input(given, y.dtype, shape and [None if symbols_of(size) & unknowns else size for size in shape])


def _fitted(cotangent: Value, y: Value, name: str) -> Value:
    """The cotangent, broadcast to the shape of y."""
    refusal = GradientError(f"{name!r} is {y.type}, so its cotangent cannot be {cotangent.type}")
    if cotangent.dtype != y.dtype:
        raise refusal
    try:
        return typed_like(expand_like(cotangent, y), y)
    except InferenceError:
        raise refusal from None


def _finished(g: Graph, kept: set[Node], demands: Sequence[Requirement]) -> Graph:
    """An ordinary graph, whose formulas may rest on assumptions again.

    A rule gives a gradient for every input. Those that nobody wants are left out, with all that their nodes required.
    """
    kept = kept | ancestry(g.draft.nodes, g.draft.outputs.values())
    copier = Copier(g)
    copier.copy_inputs()
    for node in copier.nodes():
        if node in kept:
            copier.copy(node)
    copier.keep_demands(demands)
    copier.copy_outputs()
    return copier.graph
