"""The concrete shapes of one run: from the formulas while they hold, and otherwise from the rules again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from opgraph.backends.device import HostArray
from opgraph.dims import Binding, Truth
from opgraph.dtypes import DType
from opgraph.errors import FeedError, RequirementError
from opgraph.infer.engine import infer_node
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Program, Requirement, Shape, Tensor, TensorType
from opgraph.ir.elements import evaluate_elements

Dims = tuple[int, ...]


class Shapes:
    """Also holds the values that resize knows: those computed from sizes, and those read from a run."""

    def __init__(self, program: Program) -> None:
        self._binding = Binding()
        self._shapes: dict[Tensor, Dims] = {}  # where no formula gives them
        self._evaluated: dict[Shape, Dims] = {}
        self._values: dict[Tensor, HostArray] = {}
        self._assumptions: Sequence[Requirement] = program.assumptions  # those not yet checked
        self._requirements: Sequence[Requirement] = program.requirements
        self.formulas_hold = True

    def copy(self) -> Shapes:
        other = object.__new__(Shapes)
        vars(other).update(vars(self), _evaluated={}, _shapes=dict(self._shapes), _values=dict(self._values))
        other._binding = Binding(self._binding.values)
        return other

    def shape(self, tensor: Tensor) -> Dims:
        shape = self._shapes.get(tensor)
        if shape is None:
            formulas = tensor.type.shape or ()
            shape = self._evaluated.get(formulas)
            if shape is None:
                shape = self._evaluated[formulas] = self._binding.shape(formulas)
        return shape

    def has_value(self, tensor: Tensor) -> bool:
        return tensor in self._values or (tensor.is_known and tensor not in self._shapes)

    def value(self, tensor: Tensor) -> HostArray | None:
        if tensor in self._values or not tensor.is_known or tensor in self._shapes:
            return self._values.get(tensor)
        if tensor.elements is None:
            return tensor.data
        self.set_value(tensor, evaluate_elements(tensor.elements, tensor.type.dtype, self._binding))
        return self._values[tensor]

    def set_value(self, tensor: Tensor, value: HostArray) -> None:
        value.flags.writeable = False
        self._values[tensor] = value

    def bind_feeds(self, inputs: Sequence[Tensor], given: Sequence[tuple[DType, Dims]]) -> None:
        """Refuse feeds that are not of the inputs' types, or that break a requirement."""

        def refuse(tensor: Tensor, dtype: DType, shape: Dims, why: str) -> FeedError:
            return FeedError(f"input {tensor.name!r} is {tensor.type}, but the feed is {dtype}{list(shape)}: {why}")

        for tensor, (dtype, shape) in zip(inputs, given):
            if dtype != tensor.type.dtype:
                raise refuse(tensor, dtype, shape, f"convert it with .astype({tensor.type.dtype.name!r})")
            if tensor.type.shape is not None and len(shape) != len(tensor.type.shape):
                raise refuse(tensor, dtype, shape, f"it must have rank {len(tensor.type.shape)}")
        self._solve({tensor: shape for tensor, (_, shape) in zip(inputs, given)})
        for tensor, (dtype, shape) in zip(inputs, given):
            for axis, (size, actual) in enumerate(zip(tensor.type.shape or (), shape)):
                if not self._binding.covers(size):
                    self.formulas_hold = False
                elif not self._holds((size, actual)):
                    raise refuse(tensor, dtype, shape, f"axis {axis} must be {size}{self._where(size, inputs)}")
        self._check()

    def infer_again(self, node: Node) -> tuple[Node, Knowledge]:
        """The node as its rule sees it on concrete shapes, and on the values that are known."""
        inputs = [tensor and self._concrete(tensor) for tensor in node.inputs]
        knowledge = Knowledge()
        again = infer_node(knowledge, node.op, inputs, node.name, len(node.outputs), node.origin)
        return again, knowledge

    def settle(self, node: Node, shapes: Sequence[Dims]) -> None:
        """Record the real shapes of a node's outputs, bind the sizes that it owns, and check what waited for them."""
        self._solve(dict(zip(node.outputs, shapes)))
        claims = [pair for tensor, shape in zip(node.outputs, shapes) for pair in zip(tensor.type.shape or (), shape)]
        bound = all(name in self._binding.values for name in node.unknowns)
        if not (bound and all(self._binding.covers(claim[0]) and self._holds(claim) for claim in claims)):
            self.formulas_hold = False
        if node.unknowns:
            self._check()

    def _concrete(self, tensor: Tensor) -> Tensor:
        value = self.value(tensor)
        if value is None:
            return Tensor(tensor.name, TensorType(tensor.type.dtype, self.shape(tensor)))
        return Tensor.constant(tensor.name, value)

    def _solve(self, shapes: Mapping[Tensor, Dims]) -> None:
        self._shapes.update(shapes)
        self._binding.solve(pair for tensor, shape in shapes.items() for pair in zip(tensor.type.shape or (), shape))

    def _holds(self, claim: Truth | tuple[Any, int]) -> bool:
        """A condition, or a size and the value that it should have."""
        try:
            return self._binding.size(claim[0]) == claim[1] if isinstance(claim, tuple) else self._binding.holds(claim)
        except ZeroDivisionError:
            return False

    def _check(self) -> None:
        covers = self._binding.covers
        if not all(self._holds(a.condition) for a in self._assumptions if covers(a.condition)):
            self.formulas_hold = False
        for requirement in self._requirements:
            # Once the formulas fail, the rules see the real shapes, and make their own demands.
            applies = self.formulas_hold or requirement.node is None
            if applies and covers(requirement.condition) and not self._holds(requirement.condition):
                raise RequirementError(
                    f"this run breaks the requirement {requirement}{self._where(requirement.condition)}"
                )
        self._assumptions = [a for a in self._assumptions if not covers(a.condition)]
        self._requirements = [r for r in self._requirements if not covers(r.condition)]

    def _where(self, formula: Any, inputs: Sequence[Tensor] = ()) -> str:
        def describe(name: str) -> str:
            source = next((f" in {tensor.name!r}" for tensor in inputs if name in tensor.type.symbols), "")
            return f"{name} is {self._binding.values[name]}{source}"

        names = sorted(getattr(formula, "symbols", ()))
        return f" ({', '.join(map(describe, names))})" if names else ""
