"""Applies the operators' gradient rules, from a graph's last node to its first."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.builder.value import building_in
from opgraph.dtypes import FLOATS
from opgraph.errors import FaultyGradientError, GradientError, InferenceError, OpGraphError
from opgraph.infer.operand import RankUnknown
from opgraph.infer.primitive import defines
from opgraph.ir import Node, Tensor
from opgraph.ops.building_blocks.basics import full_like, known, sum_to


class Backward:
    """Adds to g the nodes that carry gradients from the seeded values back through `nodes`, to all that varies."""

    def __init__(self, g: Graph, nodes: Iterable[Node], varying: Set[Tensor | None]) -> None:
        self._g, self._varying, self._nodes = g, varying, list(nodes)
        self._parts: dict[Tensor, list[Value]] = defaultdict(list)  # one from each reader
        g.is_in_rule = True

    def seed(self, y: Value, dy: Value) -> None:
        self._parts[y.tensor].append(dy)

    def run(self) -> None:
        for node in reversed(self._nodes):
            if any(map(self._parts.get, node.outputs)) and not self._varying.isdisjoint(node.inputs):
                self._g.draft.prefix = f"{node.name}/grad/"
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
            raise failure_kind(error)(f"{node.label}: its gradient rule fails: {what}{where}") from error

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
        with building_in(g):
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


def failure_kind(error: Exception) -> type[GradientError]:
    """The error to raise for a rule or an expansion that failed. Needing a rank is a limit, and no fault of its own."""
    return GradientError if isinstance(error.__cause__, RankUnknown) else FaultyGradientError
