"""A graph that Dynamo captured, as a function from tensors to tensors, which is all that ONNX can hold."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import attrs
import torch
from torch.fx import GraphModule
from torch.multiprocessing.reductions import StorageWeakRef

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@attrs.frozen
class _Float:
    """Dynamo passes a Python float as a tensor, and reads it with `item()`."""

    value: float

    def item(self) -> float:
        return self.value


class Captured:
    """Dynamo's arguments are tensors, ints and floats, and its results may be numbers too.

    An int that is a size of one of the tensors is read from there. Any other travels as the size of an empty tensor,
    so that it stays a symbol. Floats and negative ints are fixed: operators take them as attributes.
    """

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        placeholders = module.graph.find_nodes(op="placeholder")
        self._examples = [node.meta["example_value"] for node in placeholders]
        self._results = [getattr(y, "meta", {}).get("example_value", y) for y in module.graph.output_node().args[0]]
        self._floats = [i for i, node in enumerate(placeholders) if node.meta["grapharg"].pass_arg_as_tensor]
        self.tensors = [
            i for i, x in enumerate(self._examples) if isinstance(x, torch.Tensor) and i not in self._floats
        ]
        self._sizes = {
            size.node.expr: (position, axis)
            for position, index in enumerate(self.tensors)
            for axis, size in enumerate(self._examples[index].shape)
            if isinstance(size, torch.SymInt)
        }
        self._ints = [
            index
            for index, (node, x) in enumerate(zip(placeholders, self._examples))
            if isinstance(x, torch.SymInt) and node.users and x.node.expr not in self._sizes
        ]

    @property
    def shares_memory(self) -> bool:
        """Whether a result is a view of an argument or of another result, so that a later write must reach both."""

        def storages(values: Sequence[Any]) -> list[StorageWeakRef]:
            return [StorageWeakRef(x.untyped_storage()) for x in values if isinstance(x, torch.Tensor)]

        results = storages(self._results)
        return len(set(results) - set(storages(self._examples))) < len(results)

    def feeds(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The tensors that stand for a call's arguments."""
        return [arguments[i] for i in self.tensors] + [torch.empty(max(arguments[i], 0), 0) for i in self._ints]

    def fixed(self, arguments: Sequence[Any]) -> Hashable:
        """What of a call's arguments the feeds do not carry."""
        return *[arguments[i].item().hex() for i in self._floats], *[min(arguments[i], 0) for i in self._ints]

    def dynamic_axes(self) -> list[list[int]]:
        """For each feed, the axes whose sizes Dynamo left open."""
        shapes = [self._examples[index].shape for index in self.tensors]
        open_axes = [[axis for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)] for shape in shapes]
        return open_axes + [[0]] * len(self._ints)

    def on_feeds(self, arguments: Sequence[Any]) -> torch.nn.Module:
        """A module that takes a list of feeds, for calls whose fixed part is that of this one."""
        numbers = [_Float(x.item()) if index in self._floats else x for index, x in enumerate(arguments)]

        def forward(feeds: list[torch.Tensor]) -> list[torch.Tensor]:
            given = dict(zip(self.tensors, feeds))
            lengths = {i: x.shape[0] for i, x in zip(self._ints, feeds[len(given) :]) if arguments[i] >= 0}
            for index, x in enumerate(self._examples):
                if isinstance(x, torch.SymInt) and x.node.expr in self._sizes:
                    position, axis = self._sizes[x.node.expr]
                    lengths[index] = feeds[position].shape[axis]
            results = self.module(*(given.get(index, lengths.get(index, x)) for index, x in enumerate(numbers)))
            return [_as_tensor(y) for y, example in zip(results, self._results) if example is not None]

        module = torch.nn.Module()
        module.forward = forward
        return module.eval()

    def results(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """What Dynamo expects back, from the tensors that the module gave."""
        remaining = iter(tensors)
        return [None if example is None else _like(example, next(remaining)) for example in self._results]

    def have_gradients(self) -> list[bool]:
        """For each tensor that the module gives, whether autograd would follow it."""
        return [getattr(y, "requires_grad", False) for y in self._results if y is not None]


def _as_tensor(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    kind = getattr(result, "node", None) and result.node.pytype
    return torch.scalar_tensor(result, dtype=_DTYPES[kind or type(result)])


def _like(example: Any, result: torch.Tensor) -> Any:
    """ONNX has neither plain numbers nor devices."""
    return result.to(example.device) if isinstance(example, torch.Tensor) else result.item()
