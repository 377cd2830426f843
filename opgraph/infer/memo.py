"""Remembers what a rule answered: a model puts the same question to it in layer after layer."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from opgraph.ir import Node, Tensor
from opgraph.ir.elements import MAX_ELEMENTS


class Memo:
    """Nodes by their operator and input types, so that an equal node need not run its rule.

    Only settled nodes are kept. What they required or assumed is on record already, so a repeat adds nothing.
    """

    def __init__(self) -> None:
        self._answers: dict[Hashable, Node | None] = {}  # None: the answer depends on the inputs' values too

    def question(self, op: Any, inputs: Sequence[Tensor | None], outputs: int | None) -> Hashable:
        return op.identity, outputs, *[tensor and (tensor.type.dtype, tensor.type.shape) for tensor in inputs]

    def recall(self, question: Hashable, inputs: Sequence[Tensor | None]) -> Node | None:
        if question not in self._answers:
            return None
        return self._answers[question] or self._answers.get((question, *map(_values, inputs)))

    def keep(self, question: Hashable, inputs: Sequence[Tensor | None], node: Node, by_values: bool) -> None:
        if by_values:
            self._answers[question] = None
            question = (question, *map(_values, inputs))
        self._answers[question] = node

    def clear(self) -> None:
        self._answers.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()


def _values(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    if tensor.data is not None:
        return tensor.data.tobytes() if tensor.data.size <= MAX_ELEMENTS else tensor
    # A float goes by its text, since 0.0 equals -0.0.
    if tensor.elements is None:
        return None if tensor.fill is None else repr(tensor.fill)
    return tuple([repr(e) if type(e) is float else e for e in tensor.elements.ravel().tolist()])
