"""Joins float32 elementwise nodes into chains, each of which runs as one generated kernel."""

from __future__ import annotations

import itertools
import math

import attrs

from opgraph import dims
from opgraph.ir import Node, Program, Shape, Tensor
from opgraph.ir.program import computed_by
from opgraph.ir.types import same_shape
from opgraph.ops.fused import SMALL, Fused, Link, formula_of
from opgraph.passes.rewriting import MayTouch

# These bound the time of one compile, and the registers that its loop needs.
MAX_LINKS = 24
MAX_INPUTS = 12


@attrs.define(eq=False)
class _Chain:
    shape: Shape
    members: list[tuple[Node, str]] = attrs.Factory(list)  # with their formulas, from the last to the first
    inputs: set[Tensor] = attrs.Factory(set)

    def inputs_with(self, node: Node) -> set[Tensor]:
        return self.inputs.difference(node.outputs).union(filter(None, node.inputs))

    def takes(self, node: Node) -> bool:
        """A smaller result stays outside, or it would be computed again for each place that it is broadcast to."""
        has_room = len(self.members) < MAX_LINKS and len(self.inputs_with(node)) <= MAX_INPUTS
        return has_room and same_shape(_extent(node), self.shape)

    def as_node(self) -> Node:
        nodes = [node for node, _ in reversed(self.members)]
        inputs = tuple(dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor in self.inputs))
        values: list[Tensor | None] = [*inputs, *(node.outputs[0] for node in nodes)]
        numbers = {tensor: number for number, tensor in enumerate(values)}
        links = [
            Link(node.name, node.op, tuple(map(numbers.get, node.inputs)), formula)
            for node, formula in reversed(self.members)
        ]
        op, labels = Fused(arity=len(inputs), links=tuple(links)), tuple(node.label for node in nodes)
        return attrs.evolve(nodes[-1], op=op, inputs=inputs, body=None, stands_for=labels)


def fuse_elementwise(program: Program, may_touch: MayTouch) -> Program:
    """From the last node to the first: a node joins the chain that alone reads it, or else starts its own."""
    readers: dict[Tensor | None, _Chain | None] = dict.fromkeys(program.outputs.values())  # None: not just one chain
    kept: list[Node | _Chain] = []
    computed = computed_by(program.nodes)
    for node in reversed(program.nodes):
        chain = None
        if (formula := formula_of(node, computed)) and _may_be_large(node) and may_touch(node):
            chain = readers.get(node.outputs[0])
            if chain is None or not chain.takes(node):
                kept.append(chain := _Chain(_extent(node)))
            chain.members.append((node, formula))
            chain.inputs = chain.inputs_with(node)
        else:
            kept.append(node)
        for tensor in node.inputs:
            if readers.setdefault(tensor, chain) is not chain:
                readers[tensor] = None
    nodes = (item.as_node() if isinstance(item, _Chain) else item for item in reversed(kept))
    return attrs.evolve(program, nodes=tuple(nodes))


def _may_be_large(node: Node) -> bool:
    [result] = node.outputs
    if not node.is_settled or result.is_known or result.elements is not None:
        return False
    return not result.type.is_static or math.prod(result.type.static_shape) >= SMALL


def _extent(node: Node) -> Shape:
    """Its result's shape, without leading axes of 1."""
    return tuple(itertools.dropwhile(lambda size: dims.same(size, 1), node.outputs[0].type.shape or ()))
