"""Lists the places in a finished graph where inference lost track of a size or a rank, and gives its final types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from opgraph.builder.draft import Draft
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Tensor, TensorType

Cause = Literal["data-dependent", "unknown op", "undeclared"]


@attrs.frozen
class Loss:
    """Where a size or a rank stopped being a formula of the input sizes."""

    what: str  # a fresh symbol, or "rank"
    node: str
    op: str | None  # None for an input
    cause: Cause
    why: str
    bounds: str | None = None

    @property
    def place(self) -> str:
        return f"input {self.node!r}" if self.op is None else f"node {self.node!r} ({self.op})"

    @property
    def explanation(self) -> str:
        why = self.cause if self.why == "it depends on data" else f"{self.cause}: {self.why}"
        return why + (f"; {self.bounds}" if self.bounds else "")


def final_type(draft: Draft, tensor: Tensor) -> TensorType:
    """A tensor's type, simplified under all the requirements, those of later nodes too."""
    shape = tensor.type.shape
    return attrs.evolve(tensor.type, shape=shape and tuple(map(draft.knowledge.facts.simplify, shape)))


def find_losses(draft: Draft, types: Iterable[TensorType]) -> list[tuple[Node | Tensor, Loss]]:
    """The losses, each with its node or input. A fresh size counts only if a type or a condition still has it."""
    used = set[str]().union(
        *(type.symbols for type in types),
        *(entry.condition.symbols for entry in (*draft.knowledge.requirements, *draft.knowledge.assumptions)),
    )
    return [(owner, loss) for owner, loss in _losses(draft) if loss.what == "rank" or loss.what in used]


def _losses(draft: Draft) -> Iterator[tuple[Node | Tensor, Loss]]:
    """Every loss, at the place where it begins. An unknown rank that a node only passes on has no entry."""
    why = "the model gives it no shape"
    rankless = {t: Loss("rank", t.name, None, "undeclared", why) for t in draft.inputs if t.type.shape is None}
    yield from rankless.items()
    fresh = dict(draft.knowledge.unknowns)
    for node in draft.nodes:
        earlier = next((rankless[tensor] for tensor in node.inputs if tensor in rankless), None)
        for unknown in [fresh.pop(symbol) for symbol in node.unknowns if symbol in fresh]:  # alike nodes share one
            bounds = None if unknown.bounds is True else str(unknown.bounds)
            loss = Loss(unknown.symbol, node.name, node.op.op_name, "data-dependent", unknown.why, bounds)
            if earlier:
                loss = attrs.evolve(loss, cause=earlier.cause, why=f"a rank was lost at {earlier.node!r}")
            yield node, loss
        if lost := [tensor for tensor in node.outputs if tensor.type.shape is None]:
            if earlier is None or isinstance(node.op, Foreign):
                earlier = _lost_rank(node)
                yield node, earlier
            rankless.update(dict.fromkeys(lost, earlier))


def _lost_rank(node: Node) -> Loss:
    if isinstance(node.op, Foreign):
        return Loss("rank", node.name, node.op.op_name, "unknown op", node.op.why)
    wanted = " and ".join(repr(tensor.name) for index in node.wanted if (tensor := node.inputs[index]))
    why = f"it depends on the values of {wanted}" if wanted else "it may differ from run to run"
    return Loss("rank", node.name, node.op.op_name, "data-dependent", why)
