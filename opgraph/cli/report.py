"""What inference found in a model, as data that can be printed or written as JSON."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from opgraph import dtypes
from opgraph.builder.draft import Draft
from opgraph.builder.lost_sizes import Loss, final_type, find_losses
from opgraph.cli.text import counted
from opgraph.ir import Requirement, Tensor, TensorType


class Report:
    def __init__(self, draft: Draft, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are those that the model's nodes make, by the model's names."""
        self._draft = draft
        self._inputs = {tensor.name: tensor.type for tensor in draft.inputs}
        self._outputs = {name: final_type(draft, tensor) for name, tensor in draft.outputs.items()}
        self._tensors = {name: final_type(draft, tensor) for name, tensor in tensors.items()}
        self._losses = [_with_advice(loss) for _, loss in find_losses(draft, self._tensors.values())]

    def sections(self, everything: bool) -> dict[str, list[tuple[str, ...]]]:
        def typed(types: Mapping[str, TensorType]) -> list[tuple[str, ...]]:
            return [(name, str(type)) for name, type in types.items()]

        defaults, knowledge = self._draft.defaults, self._draft.knowledge
        named = [
            f"axis {axis} of {name!r} is {size}, as the model names it"
            for name, type in self._inputs.items()
            for axis, size in enumerate(type.shape or ())
            if (name, axis) in self._draft.labels
        ]
        assumed = [*named, *knowledge.assumptions]
        return {
            "Inputs": [(*row, "has a default" * (row[0] in defaults)) for row in typed(self._inputs)],
            "Tensors": typed(self._tensors) if everything else [],
            "Outputs": typed(self._outputs),
            "Requirements": [(str(requirement),) for requirement in knowledge.requirements],
            "Assumptions (of the formulas; a run may break them)": [(str(entry),) for entry in assumed],
            "Unknowns": [(loss.what, f"lost at {loss.place}", loss.explanation) for loss in self._losses],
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


def _with_advice(loss: Loss) -> Loss:
    return attrs.evolve(loss, why=f"{loss.why}; give one with --input") if loss.op is None else loss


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
