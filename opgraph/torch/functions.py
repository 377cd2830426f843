"""What a custom op and its gradients compute, as functions that add nodes to a graph, and how they run on tensors.

The functions are frozen records, so that an equal one finds what was compiled for an earlier one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import attrs
import torch

from opgraph import ops, registry
from opgraph.autodiff.backward import Backward
from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.executor import Executable, compile
from opgraph.infer import Primitive
from opgraph.infer.primitive import defines
from opgraph.ir import Node, TensorType
from opgraph.ops.building_blocks.pullback import Function, pullback, repeatable, subgraph
from opgraph.torch.tensors import device_name, device_of, dtype_of, run

_Item = TypeVar("_Item")


def spread(items: Iterable[_Item], places: Iterable[bool]) -> list[_Item | None]:
    """The items in turn at the places that are true, and None at the others."""
    remaining = iter(items)
    return [next(remaining) if is_taken else None for is_taken in places]


@attrs.frozen
class Apply:
    """One node. It takes the inputs that are `present`, and gives so many `outputs`."""

    op: Primitive
    outputs: int
    present: tuple[bool, ...]

    def __call__(self, g: Graph, *values: Value) -> list[Value]:
        results = g.apply(self.op, *spread(values, self.present), outputs=self.outputs)
        return list(results) if isinstance(results, tuple) else [results]


@attrs.frozen
class Gradient:
    """Takes a function's inputs, its results and its float results' gradients, and gives those of `wanted` inputs."""

    function: Function
    outputs: int
    wanted: tuple[bool, ...]

    def __call__(self, g: Graph, *values: Value) -> list[Value]:
        count, function = len(self.wanted), self.function
        inputs, y = values[:count], values[count : count + self.outputs]
        dy = spread(values[count + self.outputs :], (result.dtype in FLOATS for result in y))
        if isinstance(function, Apply) and defines(function.op, "grad") and len(y) >= function.op.outputs_for_grad:
            return self._by_rule(g, function, inputs, y, dy)

        def of_wanted(inner: Graph, *inputs: Value) -> Sequence[Value]:
            return function(inner, *(x if wanted else ops.StopGradient()(x) for x, wanted in zip(inputs, self.wanted)))

        parts = pullback(g, repeatable(subgraph(of_wanted, *inputs)), inputs, dy)
        return [part for part, wanted in zip(parts, self.wanted) if wanted]

    def _by_rule(
        self, g: Graph, call: Apply, inputs: Sequence[Value], y: Sequence[Value], dy: Sequence[Value | None]
    ) -> list[Value]:
        """The rule reads the results that PyTorch kept, so the operator need not run again."""
        operands = tuple(spread((x.tensor for x in inputs), call.present))
        node = Node(call.op.op_name, call.op, operands, tuple(result.tensor for result in y))
        wanted = [x.tensor for x, is_wanted in zip(inputs, self.wanted) if is_wanted]
        backward = Backward(g, [node], set(wanted))
        for result, d in zip(y, dy):
            if d is not None:
                backward.seed(result, d)
        backward.run()
        return [Value(g, backward.result(tensor)) for tensor in wanted]


def evaluate(function: Function, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The function's results for real tensors. Like an operator called on arrays, it is compiled for their shapes."""
    types = tuple(TensorType(dtype_of(x), tuple(x.shape)) for x in tensors)
    return run(_compiled(function, types, device_name(device_of(tensors)), torch.get_num_threads()), tensors)


@functools.lru_cache(maxsize=256)
def _compiled(function: Function, types: tuple[TensorType, ...], device: str, threads: int) -> Executable:
    g = Graph()
    results = function(g, *(g.input(f"input{index}", type.dtype, type.shape) for index, type in enumerate(types)))
    g.output(**{f"output{index}": y for index, y in enumerate(results)})
    return compile(g, device, threads=threads)


registry.on_change.append(_compiled.cache_clear)


def higher_gradients(function: Function, ctx: Any, wanted: Sequence[bool], dy: Sequence[torch.Tensor]) -> list[Any]:
    """The gradients of a function's inputs, which `ctx` saved with its results. They are differentiable in turn."""
    gradient = Gradient(function, len(dy), tuple(wanted))
    return spread(_Differentiable.apply(gradient, *ctx.saved_tensors, *dy), wanted)


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, function: Function, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = evaluate(function, tensors)
        ctx.function = function
        ctx.save_for_backward(*tensors, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dy: torch.Tensor) -> tuple[Any, ...]:
        return None, *higher_gradients(ctx.function, ctx, ctx.needs_input_grad[1:], dy)
