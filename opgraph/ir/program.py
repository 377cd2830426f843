"""Tensors, the nodes that make them, and a whole program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, final

import attrs
import numpy as np

from opgraph.dims import Condition, Truth
from opgraph.ir.elements import Element, Elements
from opgraph.ir.types import TensorType


@final
@attrs.define(eq=False, repr=False)
class Tensor:
    name: str
    type: TensorType
    data: np.ndarray[Any, Any] | None = None  # when it is a constant
    elements: Elements | None = None  # when it is small and at least partly known from sizes
    is_known: bool = False  # it has data or all its elements, so nothing needs to run to make it
    fill: Element = None  # the number that all its elements are, at any size

    @classmethod
    def constant(cls, name: str, data: np.ndarray[Any, Any]) -> Tensor:
        return cls(name, TensorType(data.dtype, data.shape), data, is_known=True)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type}"


@attrs.frozen(eq=False)
class Body:
    """The nodes that an operator's expansion came to, which read only the node's inputs and constants."""

    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]


@attrs.define(eq=False)
class Node:
    name: str
    op: Any  # a Primitive
    inputs: tuple[Tensor | None, ...]  # None for an optional input that was left out
    outputs: tuple[Tensor, ...]
    origin: str = ""  # the user's file and line
    unknowns: tuple[str, ...] = ()  # the fresh symbols that this node owns
    wanted: tuple[int, ...] = ()  # the inputs whose values the rule asked for, and which only a run can tell
    is_settled: bool = True  # formulas give all its shapes, so its rule need not run again on concrete ones
    is_past_limit: bool = False  # a stated limit of inference kept some of its shapes from being formulas
    body: Body | None = None
    stands_for: tuple[str, ...] = ()  # the labels of the nodes that a pass joined into this one

    @property
    def label(self) -> str:
        return " + ".join(self.stands_for) or f"{self.op.op_name} {self.name!r}"


def computed_by(nodes: Iterable[Node]) -> set[Tensor]:
    """Their outputs. Any other tensor that they read is an input or a constant."""
    return {tensor for node in nodes for tensor in node.outputs}


@attrs.frozen(eq=False, repr=False)
class Requirement:
    """A condition on sizes, and who needs it. Assumptions have the same form."""

    condition: Condition
    why: str
    node: str | None  # None when it was stated: by the user, or by whoever `why` names, as "needed by ...: "

    @property
    def reason(self) -> str:
        """Who needs it, and why."""
        if self.node is None and self.why.startswith("needed by "):
            return self.why
        who = "stated by the user" if self.node is None else f"needed by node {self.node!r}"
        return f"{who}: {self.why}" if self.why else who

    def __repr__(self) -> str:
        return f"{self.condition}, {self.reason}"


@attrs.frozen(eq=False)
class Unknown:
    """A fresh symbol: a size that no formula of the input sizes gives."""

    symbol: str
    node: str
    why: str
    bounds: Truth = True


@attrs.frozen(eq=False)
class Program:
    """A finished graph. Each node comes after the nodes that it reads; a constant has no node."""

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Tensor]
    requirements: tuple[Requirement, ...] = ()
    assumptions: tuple[Requirement, ...] = ()
    unknowns: Mapping[str, Unknown] = attrs.Factory(dict)
    defaults: Mapping[str, np.ndarray[Any, Any]] = attrs.Factory(dict)  # of inputs that need not be fed
    labels: frozenset[tuple[str, int]] = frozenset()  # inputs' axes whose formulas a file gave only as names
