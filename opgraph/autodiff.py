"""Reverse-mode differentiation, from a graph to an ordinary graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.builder.copier import Copier
from opgraph.builder.graph import expand_formula
from opgraph.dtypes import FLOATS
from opgraph.errors import FaultyGradientError, GradientError, GraphError, InferenceError, OpGraphError
from opgraph.infer.primitive import defines
from opgraph.ir import Node, Requirement, Tensor
from opgraph.ir.program import computed_by
from opgraph.ops import Identity
from opgraph.ops.building_blocks.basics import full_like, known, sum_to
from opgraph.ops.building_blocks.capturing import capturing
from opgraph.ops.building_blocks.pullback import ancestry

_NO_ARRAYS = (
    "\n  A rule gets values of a graph, not arrays: write ops.Cos()(x) for np.cos(x), and ops.ReduceSum for x.sum."
)


def grad(graph: Graph, of: str | Value, wrt: str | Value | Iterable[str | Value], *, prefix: str = "grad_") -> Graph:
    """A new graph that also outputs `grad_<name>` for each value in `wrt`: the gradient of the sum of `of`.

    A constant in `wrt`, such as a weight of a loaded model, becomes an input with that constant as its default.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"grad takes an og.Graph, not {graph!r:.80}")
    _, target = _named(graph, of, "of")
    listed = [wrt] if isinstance(wrt, str | Value) or not isinstance(wrt, Iterable) else wrt
    sources = {prefix + name: tensor for name, tensor in (_named(graph, value, "wrt") for value in listed)}
    if not sources:
        raise GradientError("wrt names no value")
    for name in sources.keys() & graph.draft.outputs.keys():
        raise GradientError(f"the graph has an output named {name!r} already; choose other names with prefix=")

    forward = _Forward(capturing(graph, sources.values()), target, list(sources.values()))
    kept, demands = set(forward.draft.nodes), forward.graph.requirements
    backward = _Backward(forward.graph, forward.varying)
    backward.run(forward[target])
    for name, tensor in sources.items():
        forward.draft.outputs[name] = backward.result(forward[tensor])
    return _without_unused(forward.graph, kept, demands)


def _named(graph: Graph, value: str | Value, role: str) -> tuple[str, Tensor]:
    if not isinstance(value, str | Value):
        raise GradientError(f"{role} takes the name of a value of the graph, not {value!r:.80}")
    if isinstance(value, Value) and value.graph is not graph:
        raise GradientError(f"{role} is {value.name!r}, a value of another graph")
    name, tensor = (value, graph.draft.tensor(value)) if isinstance(value, str) else (value.name, value.tensor)
    if tensor.type.dtype not in FLOATS:
        raise GradientError(f"{role} names {name!r}, which is {tensor.type}; gradients need floats")
    return name, tensor


class _Forward(Copier):
    """The graph with the named constants as inputs, and with formulas spelled out where their gradient is needed."""

    def __init__(self, graph: Graph, target: Tensor, sources: Sequence[Tensor]) -> None:
        super().__init__(graph)
        self.varying: set[Tensor | None] = set()  # the floats that depend on a source
        self.copy_inputs()
        computed = computed_by(graph.draft.nodes)
        for tensor in sources:
            if tensor not in computed:
                if tensor not in self.now:
                    type = tensor.type
                    self.now[tensor] = self.draft.add_input(tensor.name, type.dtype, type.shape, tensor.data)
                self.varying.add(self[tensor])
        upstream, named = ancestry(graph.draft.nodes, [target]), set(sources)
        for node in self.nodes():
            if node in upstream:
                self._follow(node)
            else:
                self.copy(node)
            self.varying.update(self[tensor] for tensor in named.intersection(node.outputs))
        self.keep_demands(graph.requirements)
        self.copy_outputs()

    def _follow(self, node: Node) -> None:
        inputs = [tensor and self[tensor] for tensor in node.inputs]
        if self.varying.isdisjoint(inputs):
            self.copy(node)
        elif defines(node.op, "expand") and not defines(node.op, "grad"):
            self._spell_out(node, inputs)
        else:
            outputs = self.copy(node, outputs=node.op.outputs_for_grad).outputs
            self.varying.update(tensor for tensor in outputs if tensor.type.dtype in FLOATS)

    def _spell_out(self, node: Node, inputs: Sequence[Tensor | None]) -> None:
        try:
            body = expand_formula(self.draft.knowledge.branch(), node.op, inputs, node.outputs[0].name)
        except OpGraphError as error:
            raise FaultyGradientError(f"{node.label}: its formula, which gives its gradient, fails: {error}") from error
        self.now.update((tensor, tensor) for tensor in inputs if tensor)
        for inner in body.nodes:
            self._follow(inner)
        aliases = []
        for tensor, result in zip(node.outputs, body.outputs):
            [alias] = self.draft.add_node(Identity(), [self[result]], tensor.name, origin=node.origin).outputs
            aliases.append(alias)
            if self[result] in self.varying:
                self.varying.add(alias)
        self.replace(node, aliases)


class _Backward:
    """Adds the nodes that carry a gradient from a target back to all that varies."""

    def __init__(self, g: Graph, varying: set[Tensor | None]) -> None:
        self._g, self._varying = g, varying
        self._parts: dict[Tensor, list[Value]] = defaultdict(list)  # one from each reader
        g.is_formula = True

    def run(self, target: Tensor) -> None:
        g, nodes = self._g, list(self._g.draft.nodes)
        g.draft.prefix = f"{target.name}/grad/"
        self._parts[target].append(full_like(Value(g, target), 1))
        for node in reversed(nodes):
            if any(map(self._parts.get, node.outputs)) and not self._varying.isdisjoint(node.inputs):
                g.draft.prefix = f"{node.name}/grad/"
                self._through(node)

    def result(self, source: Tensor) -> Tensor:
        self._g.draft.prefix = f"{source.name}/grad/"
        return self._total(source).tensor

    def _total(self, tensor: Tensor) -> Value:
        parts = self._parts[tensor]
        parts[:] = [functools.reduce(operator.add, parts) if parts else full_like(Value(self._g, tensor), 0)]
        return parts[0]

    def _through(self, node: Node) -> None:
        op, where = node.op, f"\n  at {node.origin}" * bool(node.origin)
        if not defines(op, "grad"):
            raise GradientError(f"{node.label}: {op.op_name} has no gradient; give its class a grad method{where}")
        try:
            for index, (tensor, part) in enumerate(zip(node.inputs, self._apply_rule(node))):
                if tensor is not None and tensor in self._varying and part is not None:
                    self._parts[tensor].append(self._fitted(part, tensor, op.signature.input_at(index).name))
        except GradientError as error:
            raise type(error)(f"{node.label}: {error}{where}") from error.__cause__
        except Exception as error:
            what = str(error) if isinstance(error, OpGraphError) else f"{type(error).__name__}: {error}"
            hint = _NO_ARRAYS * isinstance(error, TypeError | AttributeError)
            raise FaultyGradientError(f"{node.label}: its gradient rule fails: {what}{hint}{where}") from error

    def _apply_rule(self, node: Node) -> Sequence[object]:
        g, op = self._g, node.op
        y = tuple(Value(g, tensor) for tensor in node.outputs)
        dy = tuple(self._total(tensor) if tensor.type.dtype in FLOATS else None for tensor in node.outputs)
        inputs = [tensor and Value(g, tensor) for tensor in node.inputs]
        try:
            inspect.signature(op.grad).bind(g, dy, y, *inputs)
        except TypeError:
            raise FaultyGradientError(f"grad must take (self, g, dy, y, {op.signature})") from None
        several = len(y) > 1 or op.optional_outputs or op.variadic_outputs
        answer = op.grad(g, dy, y, *inputs) if several else op.grad(g, dy[0], y[0], *inputs)
        if answer is None or answer is NotImplemented:
            return [answer] * len(inputs)
        parts = list(answer) if isinstance(answer, tuple | list) else [answer]
        if len(parts) > len(inputs) or any(tensor in self._varying for tensor in node.inputs[len(parts) :]):
            raise FaultyGradientError(
                f"grad must give a gradient or None for each of ({op.signature}), but gave {len(parts)}"
            )
        return parts

    def _fitted(self, part: object, tensor: Tensor, name: str) -> Value:
        if part is NotImplemented:
            raise GradientError(f"it has no gradient for its input {name}")
        if not isinstance(part, Value) or part.graph is not self._g:
            raise FaultyGradientError(f"the gradient for {name} must be a value built in g, or None, not {part!r:.80}")
        if part.dtype != tensor.type.dtype:
            raise FaultyGradientError(f"the gradient for {name} is {part.type}, but {name} is {tensor.type}")
        sizes = zip((part.type.shape or ())[::-1], (tensor.type.shape or ())[::-1])
        if not any(dims.same(size, 1) and not known(part, wanted == 1) for size, wanted in sizes):
            with contextlib.suppress(InferenceError):
                return sum_to(part, Value(self._g, tensor))
        raise FaultyGradientError(f"the gradient for {name} is {part.type}, but {name} is {tensor.type}")


def _without_unused(g: Graph, kept: set[Node], demands: Sequence[Requirement]) -> Graph:
    """A rule gives a gradient for every input. Those that nobody wants go, with all that their nodes required."""
    kept = kept | ancestry(g.draft.nodes, g.draft.outputs.values())
    copier = Copier(g)
    copier.copy_inputs()
    for node in copier.nodes():
        if node in kept:
            copier.copy(node)
    copier.keep_demands(demands)
    copier.copy_outputs()
    return copier.graph
