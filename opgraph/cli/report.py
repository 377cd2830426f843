"""What inference found in a model, as data that can be printed or written as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import attrs

from opgraph import dtypes
from opgraph.builder.draft import Draft
from opgraph.cli.text import counted
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Requirement, Tensor, TensorType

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
    def row(self) -> tuple[str, ...]:
        where = f"input {self.node!r}" if self.op is None else f"node {self.node!r} ({self.op})"
        why = self.cause if self.why == "it depends on data" else f"{self.cause}: {self.why}"
        return self.what, f"lost at {where}", why + (f"; {self.bounds}" if self.bounds else "")


def final_type(draft: Draft, tensor: Tensor) -> TensorType:
    """Simplified under all the requirements, those of later nodes too."""
    shape = tensor.type.shape
    return attrs.evolve(tensor.type, shape=shape and tuple(map(draft.knowledge.facts.simplify, shape)))


class Report:
    def __init__(self, draft: Draft, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are those that the model's nodes make, by the model's names."""
        self._draft = draft
        self._inputs = {tensor.name: tensor.type for tensor in draft.inputs}
        self._outputs = {name: final_type(draft, tensor) for name, tensor in draft.outputs.items()}
        self._tensors = {name: final_type(draft, tensor) for name, tensor in tensors.items()}
        used = set[str]().union(
            *(type.symbols for type in self._tensors.values()),
            *(entry.condition.symbols for entry in (*draft.knowledge.requirements, *draft.knowledge.assumptions)),
        )
        self._losses = [loss for loss in _losses(draft) if loss.what == "rank" or loss.what in used]

    def sections(self, everything: bool) -> dict[str, list[tuple[str, ...]]]:
        def typed(types: Mapping[str, TensorType]) -> list[tuple[str, ...]]:
            return [(name, str(type)) for name, type in types.items()]

        defaults, knowledge = self._draft.defaults, self._draft.knowledge
        return {
            "Inputs": [(*row, "has a default" * (row[0] in defaults)) for row in typed(self._inputs)],
            "Tensors": typed(self._tensors) if everything else [],
            "Outputs": typed(self._outputs),
            "Requirements": [(str(requirement),) for requirement in knowledge.requirements],
            "Assumptions (of the formulas; a run may break them)": [(str(entry),) for entry in knowledge.assumptions],
            "Unknowns": [loss.row for loss in self._losses],
            "Summary": [(self._summary(),)],
        }

    def as_json(self, everything: bool) -> dict[str, Any]:
        knowledge = self._draft.knowledge
        return {
            "inputs": _types_as_json(self._inputs),
            **({"tensors": _types_as_json(self._tensors)} if everything else {}),
            "outputs": _types_as_json(self._outputs),
            "requirements": _conditions_as_json(knowledge.requirements),
            "assumptions": _conditions_as_json(knowledge.assumptions),
            "unknowns": [attrs.asdict(loss) for loss in self._losses],
            "counts": self._counts(),
        }

    def _counts(self) -> dict[str, int]:
        types, fresh = self._tensors.values(), self._draft.knowledge.unknowns
        typed = [type for type in types if type.shape is not None and type.dtype is not dtypes.UNKNOWN]
        exact = sum(not any(name in fresh for name in type.symbols) for type in typed)
        return {"tensors": len(types), "exact": exact, "fresh": len(typed) - exact, "unknown": len(types) - len(typed)}

    def _summary(self) -> str:
        counts = self._counts()
        if counts["exact"] == counts["tensors"]:
            return f"{counted(counts['tensors'], 'tensor')}, all exact"
        words = {"exact": "exact", "fresh": "with an unknown size", "unknown": "of unknown rank or dtype"}
        parts = [f"{counts[key]:,} {text}" for key, text in words.items() if counts[key]]
        return f"{counted(counts['tensors'], 'tensor')}: {', '.join(parts)}"


def _losses(draft: Draft) -> Iterator[Loss]:
    """Only where each begins: a rank that is unknown because an input's is has no entry."""
    why = "the model gives it no shape; give one with --input"
    rankless = {t: Loss("rank", t.name, None, "undeclared", why) for t in draft.inputs if t.type.shape is None}
    yield from rankless.values()
    fresh = dict(draft.knowledge.unknowns)
    for node in draft.nodes:
        earlier = next((rankless[tensor] for tensor in node.inputs if tensor in rankless), None)
        for unknown in [fresh.pop(symbol) for symbol in node.unknowns if symbol in fresh]:  # alike nodes share one
            bounds = None if unknown.bounds is True else str(unknown.bounds)
            loss = Loss(unknown.symbol, node.name, node.op.op_name, "data-dependent", unknown.why, bounds)
            if earlier:
                loss = attrs.evolve(loss, cause=earlier.cause, why=f"a rank was lost at {earlier.node!r}")
            yield loss
        if lost := [tensor for tensor in node.outputs if tensor.type.shape is None]:
            if earlier is None or isinstance(node.op, Foreign):
                earlier = _lost_rank(node)
                yield earlier
            rankless.update(dict.fromkeys(lost, earlier))


def _lost_rank(node: Node) -> Loss:
    if isinstance(node.op, Foreign):
        return Loss("rank", node.name, node.op.op_name, "unknown op", node.op.why)
    wanted = " and ".join(repr(tensor.name) for index in node.wanted if (tensor := node.inputs[index]))
    why = f"it depends on the values of {wanted}" if wanted else "it may differ from run to run"
    return Loss("rank", node.name, node.op.op_name, "data-dependent", why)


def _types_as_json(types: Mapping[str, TensorType]) -> dict[str, Any]:
    from opgraph.onnx.types import arithmetic

    return {
        name: {
            "dtype": None if type.dtype is dtypes.UNKNOWN else type.dtype.name,
            "shape": None if type.shape is None else list(map(arithmetic, type.shape)),
        }
        for name, type in types.items()
    }


def _conditions_as_json(entries: Iterable[Requirement]) -> list[dict[str, Any]]:
    return [{"condition": str(entry.condition), "node": entry.node, "why": entry.why} for entry in entries]
