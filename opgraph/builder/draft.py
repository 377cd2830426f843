"""Collects a graph's inputs and nodes. It keeps their names unique, and infers each node as it is added."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph.builder.twins import Twins
from opgraph.dims import Binding, Expr, Truth
from opgraph.dtypes import DTypeLike
from opgraph.errors import GraphError, suggest
from opgraph.infer import Primitive
from opgraph.infer.attributes import frozen_array
from opgraph.infer.engine import infer_node
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Program, Shape, Tensor, TensorType
from opgraph.ir.types import ShapeLike, read_shape


class Draft:
    """What a `Graph` holds. Importers and passes use it directly."""

    def __init__(self, knowledge: Knowledge | None = None, prefix: str = "") -> None:
        self.knowledge = knowledge or Knowledge()
        self.inputs: list[Tensor] = []
        self.nodes: list[Node] = []
        self.outputs: dict[str, Tensor] = {}
        self.defaults: dict[str, np.ndarray[Any, Any]] = {}
        self.labels: set[tuple[str, int]] = set()  # see `Program`
        self.tensors: dict[str, Tensor] = {}
        self.sources: dict[Expr, tuple[Tensor, int]] = {}  # for each size, the first tensor and axis to have it
        self.reserved: set[str] = set()  # names that `unused_name` must leave for later
        self.stated_at: dict[Truth, int] = {}  # how many nodes came before each requirement of the user's
        self.declared_types: dict[str, Any] = {}  # what a loaded file says of the outputs that inference cannot type
        self.shapes_were_read = False  # through `Value.shape`, so the nodes may rest on the inputs' declared shapes
        self.prefix = prefix  # of the names that are generated
        self._shapes: set[Shape] = set()  # whose sizes are in `sources`
        self._counts: dict[str, int] = {}
        self._twins = Twins()

    def program(self) -> Program:
        knowledge = self.knowledge
        return Program(
            tuple(self.inputs),
            tuple(self.nodes),
            dict(self.outputs),
            tuple(knowledge.requirements),
            tuple(knowledge.assumptions),
            dict(knowledge.unknowns),
            dict(self.defaults),
            frozenset(self.labels),
        )

    def tensor(self, name: str) -> Tensor:
        if not isinstance(name, str):
            raise GraphError(f"a value is looked up by its name, not by {name!r:.80}; g.nodes lists the nodes")
        found = self.outputs.get(name) or self.tensors.get(name)
        if found is None:
            raise GraphError(f"the graph has no value named {name!r}{suggest(name, [*self.outputs, *self.tensors])}")
        return found

    def unused_name(self, stem: str) -> str:
        while True:
            count = self._counts[stem] = self._counts.get(stem, -1) + 1
            name = f"{self.prefix}{stem}_{count}"
            if name not in self.tensors and f"{name}.0" not in self.tensors and name not in self.reserved:
                return name

    def symbol_for_axis(self, input: str, axis: int) -> Expr:
        """A new symbol, named after an axis of an input."""
        return self.knowledge.new_symbol(re.sub(r"\W|^(?=\d)", "_", f"{input}_{axis}", flags=re.ASCII))

    def add_input(self, name: str, dtype: DTypeLike, shape: ShapeLike, default: Any = None) -> Tensor:
        self._check_name(name)
        knowledge = self.knowledge
        try:
            knowledge.symbols |= TensorType(dtype, read_shape(shape, lambda axis: 0)).symbols
            tensor = Tensor(name, TensorType(dtype, read_shape(shape, lambda axis: self.symbol_for_axis(name, axis))))
        except GraphError as error:
            raise GraphError(f"input {name!r}: {error}") from None
        if taken := sorted(tensor.type.symbols & knowledge.unknowns.keys()):
            raise GraphError(
                f"input {name!r}: the size {taken[0]} belongs to node {knowledge.unknowns[taken[0]].node!r}"
            )
        if default is not None:
            self.defaults[name] = _checked_default(tensor, frozen_array(default))
        self.inputs.append(tensor)
        return self.adopt(tensor)

    def add_constant(self, data: np.ndarray[Any, Any], name: str | None = None) -> Tensor:
        if name is not None:
            self._check_name(name)
        return self.adopt(Tensor.constant(name or self.unused_name("constant"), frozen_array(data)))

    def add_node(
        self,
        op: Primitive,
        inputs: Sequence[Tensor | None],
        name: str | None = None,
        outputs: int | Sequence[str] | None = None,
        origin: str = "",
    ) -> Node:
        """Infer a node and append it. `outputs` is how many are wanted, or their names, of which "" is generated."""
        count, names = (outputs, ()) if outputs is None or isinstance(outputs, int) else (len(outputs), outputs)
        mark = self.knowledge.mark()
        call = op, inputs, name or self.unused_name(op.op_name), count, origin
        node = self._twins.repeat(*call) or infer_node(self.knowledge, *call)
        for tensor, given in zip(node.outputs, names):
            tensor.name = given or self.unused_name("unused")
        try:
            for tensor in node.outputs:
                self._check_name(tensor.name)
        except GraphError:
            self.knowledge.rewind(mark)
            raise
        self.nodes.append(node)
        self._twins.remember(node, count)
        for tensor in node.outputs:
            self.adopt(tensor)
        return node

    def require(self, condition: Truth, why: str, text: str) -> None:
        """Add a requirement of the user's, who wrote it as `text`."""
        symbols = self.knowledge.symbols
        for name in sorted(getattr(condition, "symbols", frozenset()) - symbols):
            hint = suggest(name, symbols) or "; declare the input that has it first"
            raise GraphError(f"cannot require {text}: the graph has no size named {name!r}{hint}")
        if not self.knowledge.require(condition, why, None):
            listed = "; ".join(map(str, self.knowledge.requirements[-8:]))
            raise GraphError(f"cannot require {text}: it never holds" + (f", given {listed}" if listed else ""))
        self.stated_at.setdefault(condition, len(self.nodes))

    def adopt(self, tensor: Tensor) -> Tensor:
        """Make a tensor, and its sizes, available to later nodes."""
        self.tensors[tensor.name] = tensor
        if (shape := tensor.type.shape) and shape not in self._shapes:
            self._shapes.add(shape)
            for axis, size in enumerate(shape):
                if isinstance(size, Expr):
                    self.sources.setdefault(size, (tensor, axis))
        return tensor

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a name must be a string that is not empty, not {name!r}")
        if name in self.tensors:
            raise GraphError(f"the graph has a value named {name!r} already")


def _checked_default(tensor: Tensor, array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    shape, binding = tensor.type.shape, Binding()
    binding.solve(zip(shape or (), array.shape))
    sizes_fit = all(binding.size(s) == n for s, n in zip(shape or (), array.shape) if binding.covers(s))
    if array.dtype != tensor.type.dtype or not sizes_fit or (shape is not None and len(shape) != array.ndim):
        raise GraphError(f"input {tensor.name!r} is {tensor.type}, but its default is {array.dtype}{list(array.shape)}")
    return array
