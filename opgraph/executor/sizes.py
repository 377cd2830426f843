"""The values of a run's symbols, and the checks that feeds, requirements and kernels must pass to give them."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph.backends.kernel import WrongResult
from opgraph.dims import Binding, Size, Truth
from opgraph.dtypes import DType
from opgraph.errors import FeedError, RequirementError
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Requirement, Tensor, TensorType
from opgraph.ir.elements import as_elements, evaluate_element

Dims = tuple[int, ...]


@attrs.define(eq=False)
class Sizes:
    """What a run knows of its sizes so far. Later runs reuse it, so it is copied before anything is added."""

    binding: Binding
    assumptions: Sequence[Requirement]  # these two lists have only what is not checked yet
    requirements: Sequence[Requirement]
    formulas_hold: bool = True  # if they do not, the operators' rules give every shape
    concrete: dict[Tensor, Tensor] = attrs.Factory(dict)  # what is known of a tensor from its rule, or from the run

    def copy(self, without: Container[Tensor] = ()) -> Sizes:
        concrete = {tensor: real for tensor, real in self.concrete.items() if tensor not in without}
        return Sizes(Binding(self.binding.values), self.assumptions, self.requirements, self.formulas_hold, concrete)

    def tensor(self, tensor: Tensor) -> Tensor:
        """The tensor with a concrete shape, and with as many of its values as are known."""
        if tensor in self.concrete or tensor.data is not None:
            return self.concrete.get(tensor, tensor)
        type = TensorType(tensor.type.dtype, self.binding.shape(tensor.type.shape or ()))
        if tensor.elements is None:
            return Tensor(tensor.name, type, fill=tensor.fill)
        items = [evaluate_element(element, self.binding) for element in tensor.elements.flat]
        if tensor.is_known:
            return Tensor.constant(tensor.name, np.array(items, type.dtype).reshape(type.static_shape))
        return Tensor(tensor.name, type, elements=as_elements(items, type.static_shape))

    def take_feeds(self, inputs: Sequence[Tensor], dtypes: Sequence[DType], shapes: Sequence[Dims]) -> None:
        """Bind the inputs' symbols. Raises FeedError, with the reason, for a feed that is not of its input's type."""

        def refuse(index: int, why: str) -> FeedError:
            x, feed = inputs[index], f"{dtypes[index]}{list(shapes[index])}"
            return FeedError(f"input {x.name!r} is {x.type}, but the feed is {feed}: {why}")

        for index, x in enumerate(inputs):
            if dtypes[index] != x.type.dtype:
                raise refuse(index, f"convert it with .astype({x.type.dtype.name!r})")
            if x.type.shape is not None and len(shapes[index]) != len(x.type.shape):
                raise refuse(index, f"it must have rank {len(x.type.shape)}")
        self._solve(inputs, list(map(with_shape, inputs, shapes)))
        unsolved: dict[Size, int] = {}  # such as A*B, which gives neither symbol a value
        for index, x in enumerate(inputs):
            for axis, (size, actual) in enumerate(zip(x.type.shape or (), shapes[index])):
                if not self.binding.covers(size):
                    self.formulas_hold = False
                    if unsolved.setdefault(size, actual) != actual:
                        raise refuse(index, f"axis {axis} must be {size}, which is {unsolved[size]} elsewhere")
                elif not self._equals(size, actual):
                    raise refuse(index, f"axis {axis} must be {size}{self._where(size, inputs)}")

    def take_outputs(self, node: Node, outputs: Sequence[Tensor]) -> None:
        """Bind the symbols that a node owns to its outputs' real shapes, and check what waited for them."""
        claims = self._solve(node.outputs, outputs)
        if not (self.binding.values.keys() >= set(node.unknowns) and all(self._equals(*claim) for claim in claims)):
            self.formulas_hold = False
        if node.unknowns:
            self.check()

    def check(self) -> None:
        """Check the assumptions and requirements whose symbols all have values by now."""
        bound = self.binding.values.keys()
        for assumption in self.assumptions:
            if bound >= assumption.condition.symbols and not self.holds(assumption.condition):
                self.formulas_hold = False
        for need in self.requirements:
            # Once the formulas fail, the nodes' rules see the real shapes and make their own demands.
            applies = self.formulas_hold or need.node is None
            if applies and bound >= need.condition.symbols and not self.holds(need.condition):
                raise RequirementError(f"this run breaks the requirement {need}{self._where(need.condition)}")
        self.assumptions = [entry for entry in self.assumptions if not bound >= entry.condition.symbols]
        self.requirements = [entry for entry in self.requirements if not bound >= entry.condition.symbols]

    def holds(self, condition: Truth) -> bool:
        try:
            return self.binding.holds(condition)
        except ZeroDivisionError:
            return False

    def _equals(self, size: Size, actual: int) -> bool:
        try:
            return self.binding.size(size) == actual
        except (KeyError, ZeroDivisionError):
            return False

    def _solve(self, tensors: Sequence[Tensor], real: Sequence[Tensor]) -> list[tuple[Size, int]]:
        """Record the real tensors, and bind symbols by them. Returns each formula with the size it must have."""
        self.concrete.update(zip(tensors, real))
        claims = [claim for x, y in zip(tensors, real) for claim in zip(x.type.shape or (), y.type.static_shape)]
        self.binding.solve(claims)
        return claims

    def _where(self, formula: Any, inputs: Sequence[Tensor] = ()) -> str:
        def describe(name: str) -> str:
            source = next((f" in {tensor.name!r}" for tensor in inputs if name in tensor.type.symbols), "")
            return f"{name} is {self.binding.values[name]}{source}"

        names = sorted(getattr(formula, "symbols", ()))
        return f" ({', '.join(map(describe, names))})" if names else ""


def with_shape(tensor: Tensor, shape: Dims) -> Tensor:
    return Tensor(tensor.name, TensorType(tensor.type.dtype, shape))


def verify_shapes(node: Node, knowledge: Knowledge, shapes: Sequence[Dims]) -> None:
    """Raise WrongResult unless a kernel's outputs have the shapes, and keep the bounds, that its rule gave."""
    types, binding = [tensor.type for tensor in node.outputs], Binding()
    binding.solve(pair for type, shape in zip(types, shapes) for pair in zip(type.shape or (), shape))
    bounds = [unknown.bounds for unknown in knowledge.unknowns.values() if unknown.bounds is not True]
    within = all(binding.holds(bound) for bound in bounds if binding.covers(bound))
    for index, (type, shape) in enumerate(zip(types, shapes)):
        said = shape if type.shape is None else type.shape
        fits = all(binding.size(size) == actual for size, actual in zip(said, shape) if binding.covers(size))
        if len(said) != len(shape) or not fits or (not within and type.symbols):
            claim = f"{type}" + (f" with {' and '.join(map(str, bounds))}" if bounds else "")
            raise WrongResult(f"gave output {index} the shape {list(shape)}, but the operator's rule says {claim}")
