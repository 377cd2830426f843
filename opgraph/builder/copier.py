"""Writes a graph again, node by node, so that its inputs or some of its nodes can change on the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from opgraph import dims
from opgraph.dims import Size, Truth
from opgraph.dims.condition import map_sizes
from opgraph.dims.expr import substitute
from opgraph.infer import Primitive
from opgraph.ir import Node, Requirement, Tensor

if TYPE_CHECKING:
    from opgraph.builder.graph import Graph


class Copier:
    """Copies nodes into a new graph, under their old names, and infers each again.

    The caller declares the inputs, then copies or replaces each of `nodes()`.
    """

    def __init__(self, source: Graph) -> None:
        self.graph, self._source = type(source)(), source.draft
        self.draft = self.graph.draft
        self.draft.reserved.update(self._source.tensors, self._source.outputs)
        self.now: dict[Tensor, Tensor] = {}
        self._renamed: dict[str, Size] = {}  # fresh sizes, which are numbered as they arise

    def __getitem__(self, tensor: Tensor) -> Tensor:
        """What stands for the tensor in the copy. A constant is shared."""
        return self.now.get(tensor) or self.draft.adopt(tensor)

    def copy_inputs(self) -> None:
        for tensor in self._source.inputs:
            default = self._source.defaults.get(tensor.name)
            self.now[tensor] = self.draft.add_input(tensor.name, tensor.type.dtype, tensor.type.shape, default)

    def keep_symbols(self, names: Iterable[str]) -> None:
        """Say that the copy's inputs will have these symbols, even those that were fresh sizes in the source."""
        self._renamed.update({name: dims.symbol(name) for name in names})
        self.draft.knowledge.symbols.update(names)

    def nodes(self) -> Iterator[Node]:
        """The source's nodes. The user's requirements are stated between them, as they were there."""
        stated = defaultdict(list)
        for requirement in self._source.knowledge.requirements:
            if requirement.node is None:
                stated[self._source.stated_at.get(requirement.condition, 0)].append(requirement)
        for position, node in enumerate(self._source.nodes):
            self._state(stated[position])
            yield node
        self._state(stated[len(self._source.nodes)])

    def copy(self, node: Node, op: Primitive | None = None, outputs: int = 0) -> Node:
        """Add the node to the copy: with another operator, if one is given, and with at least so many outputs."""
        inputs = [tensor and self[tensor] for tensor in node.inputs]
        names = [tensor.name for tensor in node.outputs] + [""] * (outputs - len(node.outputs))
        copy = self.draft.add_node(op or node.op, inputs, node.name, names, node.origin)
        self.replace(node, copy.outputs)
        return copy

    def replace(self, node: Node, outputs: Sequence[Tensor]) -> None:
        """Let these tensors stand for the node's outputs."""
        for old, new in zip(node.outputs, outputs):
            self.now[old] = new
            for before, after in zip(old.type.shape or (), new.type.shape or ()):
                if str(before) in node.unknowns:
                    self._renamed[str(before)] = after

    def keep_demands(self, requirements: Iterable[Requirement]) -> None:
        """Restate what the source's nodes required, in case one that was replaced asked for more than its stand-in."""
        for requirement in requirements:
            if requirement.node is not None and (condition := self._restated(requirement)) is not None:
                self.draft.knowledge.require(condition, requirement.why, requirement.node)

    def copy_outputs(self) -> None:
        self.draft.outputs.update({name: self[tensor] for name, tensor in self._source.outputs.items()})
        self.draft.declared_types |= self._source.declared_types

    def _state(self, requirements: Iterable[Requirement]) -> None:
        for requirement in requirements:
            if (condition := self._restated(requirement)) is not None:
                self.draft.require(condition, requirement.why, str(condition))

    def _restated(self, requirement: Requirement) -> Truth | None:
        """The condition in the copy's symbols, or None if it is about a size that the copy lacks."""
        symbols = requirement.condition.symbols
        fresh = {name for name in symbols if name in self._source.knowledge.unknowns}
        if not fresh <= self._renamed.keys() or not symbols - fresh <= self.draft.knowledge.symbols:
            return None
        if all(dims.same(self._renamed[name], dims.symbol(name)) for name in fresh):
            return requirement.condition
        return map_sizes(requirement.condition, lambda size: substitute(size, self._renamed))
