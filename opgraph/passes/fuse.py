"""Joins elementwise nodes into chains, each of which can run as one generated kernel.

Every device takes the forms in `EXPRESSIONS`, on large tensors of one float dtype. The class of its tuned kernel may
offer more: `forms` are those that it computes on any mix of its dtypes, and `smallest` is the least size worth a chain.
"""

from __future__ import annotations

import itertools
import math

import attrs

from opgraph import dims
from opgraph.backends.expressions import EXPRESSIONS, INTEGER_EXPRESSIONS, UNTYPED, form_of
from opgraph.backends.kernel import SMALL_TENSOR
from opgraph.infer.folding import small_shape
from opgraph.ir import Node, Shape, Tensor
from opgraph.ir.types import same_shape
from opgraph.ops.fused import Fused, Link
from opgraph.passes.rewriting import Rewriter

# These bound the time of one compile, and the registers that its loop needs.
MAX_LINKS = 24
MAX_INPUTS = 12

_CHEAP = {*UNTYPED, *INTEGER_EXPRESSIONS}  # what masks are made of


@attrs.define(eq=False)
class _Chain:
    shape: Shape
    members: list[tuple[Node, str]] = attrs.Factory(list)  # with their forms, from the last to the first
    inputs: set[Tensor] = attrs.Factory(set)

    def inputs_with(self, node: Node) -> set[Tensor]:
        return self.inputs.difference(node.outputs).union(filter(None, node.inputs))

    def takes(self, node: Node, form: str) -> bool:
        """Whether a node may join. One with a smaller result is computed again wherever that is broadcast to."""
        has_room = len(self.members) < MAX_LINKS and len(self.inputs_with(node)) <= MAX_INPUTS
        return has_room and (form in _CHEAP or same_shape(_extent(node), self.shape))

    def as_node(self) -> Node:
        nodes = [node for node, _ in reversed(self.members)]
        inputs = tuple(dict.fromkeys(tensor for node in nodes for tensor in node.inputs if tensor in self.inputs))
        values: list[Tensor | None] = [*inputs, *(node.outputs[0] for node in nodes)]
        numbers = {tensor: number for number, tensor in enumerate(values)}
        links = [
            Link(node.name, node.op, tuple(map(numbers.get, node.inputs)), form)
            for node, form in reversed(self.members)
        ]
        op, labels = Fused(arity=len(inputs), links=tuple(links)), tuple(node.label for node in nodes)
        return attrs.evolve(nodes[-1], op=op, inputs=inputs, body=None, stands_for=labels)


def fuse_elementwise(graph: Rewriter) -> None:
    """Going backwards, let each node join the chain that alone reads it, or else start its own. No pass may follow."""
    readers: dict[Tensor | None, _Chain | None] = dict.fromkeys(graph.outputs.values())  # None: not just one chain
    kept: list[Node | _Chain] = []
    from_sizes = _from_sizes(graph)
    for node in reversed(graph.nodes):
        chain = None
        if (form := form_of(node, graph.number)) and node.outputs[0] not in from_sizes and _fuses(graph, node, form):
            chain = readers.get(node.outputs[0])
            if chain is None or not chain.takes(node, form):
                kept.append(chain := _Chain(_extent(node)))
            chain.members.append((node, form))
            chain.inputs = chain.inputs_with(node)
        else:
            kept.append(node)
        for tensor in node.inputs:
            if readers.setdefault(tensor, chain) is not chain:
                readers[tensor] = None
    graph.nodes = [item.as_node() if isinstance(item, _Chain) else item for item in reversed(kept)]


def _from_sizes(graph: Rewriter) -> set[Tensor]:
    """The small values that follow from sizes and constants. A run computes them on the host, unless they are fused."""
    found: set[Tensor] = set()
    for node in graph.nodes:
        if all(x is None or x.is_known or x in found for x in node.inputs):
            found.update(y for y in node.outputs if small_shape(y.type) is not None)
    return found


def _fuses(graph: Rewriter, node: Node, form: str) -> bool:
    """Whether the target can run the node in a chain, and its result may be large enough for that."""
    [y] = node.outputs
    if not graph.may_touch(node) or y.is_known or y.elements is not None:
        return False
    kernels = [graph.target.tuned_kernel(Fused.op_name, x.type.dtype) for x in (y, *node.inputs) if x]
    is_plain = form in EXPRESSIONS and all(x is None or x.type.dtype == y.type.dtype for x in node.inputs)
    if not is_plain and not all(form in getattr(kernel, "forms", ()) for kernel in kernels):
        return False
    is_small = y.type.is_static and math.prod(y.type.static_shape) < getattr(kernels[0], "smallest", SMALL_TENSOR)
    return not is_small and graph.target.can_run(Fused.op_name, y.type.dtype)


def _extent(node: Node) -> Shape:
    """The shape of a node's result, without leading axes of 1."""
    return tuple(itertools.dropwhile(lambda size: dims.same(size, 1), node.outputs[0].type.shape or ()))
