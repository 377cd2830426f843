"""The copy of a graph on which its gradient is built."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opgraph import ops
from opgraph.autodiff.backward import failure_kind
from opgraph.autodiff.cautious import CautiousDraft
from opgraph.builder import Graph
from opgraph.builder.copier import Copier
from opgraph.builder.graph import build_expansion
from opgraph.dtypes import FLOATS
from opgraph.errors import OpGraphError
from opgraph.infer import Primitive
from opgraph.infer.primitive import defines
from opgraph.ir import Node, Requirement, Tensor
from opgraph.ir.program import computed_by
from opgraph.ops.building_blocks.basics import zero_gradient
from opgraph.ops.building_blocks.pullback import ancestry


class Forward(Copier):
    """A copy of a graph, ready to be differentiated with respect to `sources`.

    Each constant among them is an input, and an operator whose gradient comes from its expansion is replaced by that.
    """

    def __init__(self, graph: Graph, targets: Iterable[Tensor], sources: Sequence[Tensor]) -> None:
        super().__init__(graph)
        reserved = self.draft.reserved
        self.draft = self.graph.draft = self._cautious = CautiousDraft()
        self.draft.reserved = reserved
        self.varying: set[Tensor | None] = set()  # the floats that depend on a source
        self.copy_inputs()
        computed = computed_by(graph.draft.nodes)
        for tensor in sources:
            if tensor not in computed:
                if tensor not in self.now:
                    type = tensor.type
                    self.now[tensor] = self.draft.add_input(tensor.name, type.dtype, type.shape, tensor.data)
                self.varying.add(self[tensor])
        upstream, named = ancestry(graph.draft.nodes, targets), set(sources)
        for node in self.nodes():
            if node in upstream:
                self._follow(node)
            else:
                self.copy(node)
            for tensor in named.intersection(node.outputs):
                self._make_variable(self[tensor])
        self.copy_outputs()

    def restated(self, requirements: Iterable[Requirement]) -> list[Requirement]:
        """Those of the nodes' requirements that this copy lacks, in its symbols.

        It does not learn them, since they may rest on assumptions.
        """
        knowledge = self.draft.knowledge
        mark, own = knowledge.mark(), set(knowledge.requirements)
        self.keep_demands(requirements)
        lacking = [requirement for requirement in knowledge.requirements if requirement not in own]
        knowledge.rewind(mark)
        return lacking

    def copy(self, node: Node, op: Primitive | None = None, outputs: int = 0) -> Node:
        copy = super().copy(node, op, outputs)
        # A loop that may not assume an iteration gives its stacked values no rank, which many rules need.
        if isinstance(node.op, ops.Loop | ops.Scan):
            for old, new in zip(node.outputs, copy.outputs):
                if new.type.shape is None and old.type.shape is not None:
                    self._cautious.give_rank(copy, new, len(old.type.shape))
            self.replace(node, copy.outputs)
        return copy

    def _make_variable(self, tensor: Tensor) -> None:
        """Rules give a constant no gradient, so a source that was computed from constants must not look like one."""
        tensor.data, tensor.elements, tensor.fill, tensor.is_known = None, None, None, False
        self.varying.add(tensor)

    def _follow(self, node: Node) -> None:
        inputs = [tensor and self[tensor] for tensor in node.inputs]
        if self.varying.isdisjoint(inputs) or type(node.op).grad is zero_gradient:
            self.copy(node)
        elif defines(node.op, "expand") and not defines(node.op, "grad"):
            self._expand(node, inputs)
        else:
            outputs = self.copy(node, outputs=node.op.outputs_for_grad).outputs
            self.varying.update(tensor for tensor in outputs if tensor.type.dtype in FLOATS)

    def _expand(self, node: Node, inputs: Sequence[Tensor | None]) -> None:
        try:
            body = build_expansion(self.draft.knowledge.branch(), node.op, inputs, node.outputs[0].name)
        except OpGraphError as error:
            why = f"{node.label}: its expansion, which gives its gradient, fails: {error}"
            raise failure_kind(error)(why) from error
        self.now.update((tensor, tensor) for tensor in inputs if tensor)
        for inner in body.nodes:
            self._follow(inner)
        aliases = []
        for tensor, result in zip(node.outputs, body.outputs):
            [alias] = self.draft.add_node(ops.Identity(), [self[result]], tensor.name, origin=node.origin).outputs
            aliases.append(alias)
            if self[result] in self.varying:
                self.varying.add(alias)
        self.replace(node, aliases)
