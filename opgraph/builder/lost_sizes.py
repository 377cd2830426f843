"""Lists the places in a finished graph where inference lost track of a size or a rank, and gives its final types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal

import attrs

from opgraph.builder.draft import Draft
from opgraph.infer.engine import TOO_LONG
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Tensor, TensorType

Cause = Literal["data-dependent", "past a limit", "no formula", "unknown op", "undeclared"]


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
    from_data: set[Tensor | str | None] = set(draft.inputs)  # the values and the fresh sizes that data can change
    for node in draft.nodes:
        earlier = next((rankless[tensor] for tensor in node.inputs if tensor in rankless), None)
        cause = _cause_at(node, from_data)
        for unknown in [fresh.pop(symbol) for symbol in node.unknowns if symbol in fresh]:  # alike nodes share one
            bounds = None if unknown.bounds is True else str(unknown.bounds)
            own: Cause = "past a limit" if unknown.why == TOO_LONG else cause
            loss = Loss(unknown.symbol, node.name, node.op.op_name, own, unknown.why, bounds)
            if earlier:
                loss = attrs.evolve(loss, cause=earlier.cause, why=f"a rank was lost at {earlier.node!r}")
            if loss.cause == "data-dependent":
                from_data.add(unknown.symbol)
            yield node, loss
        if lost := [tensor for tensor in node.outputs if tensor.type.shape is None]:
            if earlier is None or isinstance(node.op, Foreign):
                earlier = _lost_rank(node, cause)
                yield node, earlier
            rankless.update(dict.fromkeys(lost, earlier))
        for y in node.outputs:
            elements = () if y.elements is None else [getattr(x, "numerator", x) for x in y.elements.flat]
            sources = {name for x in elements for name in getattr(x, "symbols", ())} if y.is_known else node.inputs
            if not from_data.isdisjoint(sources) or not node.op.foldable:
                from_data.add(y)


def _cause_at(node: Node, from_data: set[Tensor | str | None]) -> Cause:
    """Constants and sizes are no data, even where inference cannot follow what is computed from them."""
    deciding = [node.inputs[index] for index in node.wanted] or node.inputs
    return "no formula" if from_data.isdisjoint(deciding) and node.op.foldable else "data-dependent"


def _lost_rank(node: Node, cause: Cause) -> Loss:
    if isinstance(node.op, Foreign):
        return Loss("rank", node.name, node.op.op_name, "unknown op", node.op.why)
    if node.is_past_limit:
        return Loss("rank", node.name, node.op.op_name, "past a limit", "its shapes are too much work to infer")
    wanted = " and ".join(repr(tensor.name) for index in node.wanted if (tensor := node.inputs[index]))
    why = f"it depends on the values of {wanted}" if wanted else "it may differ from run to run"
    return Loss("rank", node.name, node.op.op_name, cause, why)
