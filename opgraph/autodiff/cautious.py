"""A draft whose formulas hold in every run, because it makes no assumption.

Gradient rules choose their nodes by the sizes that they see, such as which axes to sum. Those nodes must be right in a
run that breaks an assumption too, so the rules are applied here, where a size that would rest on one is an unknown.
Such a draft is never run: its nodes are copied to an ordinary graph, which infers them again.
"""

from __future__ import annotations

from typing import Any

from opgraph.builder.draft import Draft
from opgraph.dims import Condition, Expr, Size, Truth
from opgraph.infer import Context
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Shape, Tensor, TensorType, Unknown


class _CautiousKnowledge(Knowledge):
    def __init__(self) -> None:
        super().__init__()
        self.doubtful: set[str] = set()  # the unknowns that arose once an assumption had been refused
        self._has_refused = False

    def assume(self, truth: Truth, why: str, node: str) -> bool:
        is_proved = self.facts.proves(truth)
        self._has_refused |= not is_proved
        return is_proved

    def add_unknown(self, unknown: Unknown) -> None:
        super().add_unknown(unknown)
        if self._has_refused:
            self.doubtful.add(unknown.symbol)

    def require(self, truth: Truth, why: str, node: str | None) -> bool:
        """What nodes need of doubtful sizes is not learned: in a deep model, it would make every proof slow."""
        if node is not None and isinstance(truth, Condition) and not self.doubtful.isdisjoint(truth.symbols):
            return True
        return super().require(truth, why, node)


class CautiousDraft(Draft):
    """A formula of doubtful sizes becomes one new unknown, so that it does not grow from layer to layer."""

    def __init__(self) -> None:
        knowledge = _CautiousKnowledge()
        super().__init__(knowledge)
        self._doubtful = knowledge.doubtful
        self._stand_ins: dict[str, Size] = {}

    def add_node(self, *arguments: Any, **keywords: Any) -> Node:
        node = super().add_node(*arguments, **keywords)
        for tensor in node.outputs if self._doubtful else ():
            if tensor.type.shape:
                self._retype(tensor, tuple(self._shortened(node, size) for size in tensor.type.shape))
        return node

    def give_rank(self, node: Node, tensor: Tensor, rank: int) -> None:
        """State the rank of one of the node's outputs, whose sizes stay unknown."""
        self._retype(tensor, tuple(self._fresh_size(node) for _ in range(rank)))

    def _shortened(self, node: Node, size: Size) -> Size:
        if not isinstance(size, Expr) or self._doubtful.isdisjoint(size.symbols) or str(size) in self._doubtful:
            return size
        if str(size) not in self._stand_ins:
            self._stand_ins[str(size)] = self._fresh_size(node)
        return self._stand_ins[str(size)]

    def _fresh_size(self, node: Node) -> Size:
        size = Context(self.knowledge, node.name, None).fresh_size()
        node.unknowns += (str(size),)
        return size

    def _retype(self, tensor: Tensor, shape: Shape) -> None:
        tensor.type = TensorType(tensor.type.dtype, shape)
        self.adopt(tensor)
