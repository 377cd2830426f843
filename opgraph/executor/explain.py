"""Which kernel runs each node, as text."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.backends.choice import Chosen
from opgraph.errors import printable
from opgraph.executor.blueprint import Blueprint
from opgraph.executor.plan import Stage

_NOTES = {"view": "a view of its input", "empty": "not launched: its outputs are empty"}
_FOLDED = "computed from sizes and constants, on the host"


def explain(blueprint: Blueprint, stages: Sequence[Stage]) -> str:
    """Of the run that went through these stages; with none, of what is settled before any shapes are known."""
    chosen = {step.node: step.chosen for stage in stages for step in stage.steps}
    notes = {node: note for stage in stages for node, note in stage.notes.items()}
    copies: dict[object, list[str]] = {}  # by the node that follows them
    waiting: list[str] = []
    for step in (step for stage in stages for step in stage.steps):
        if step.node is not None:
            copies[step.node], waiting = waiting, []
        elif step.inputs[0] and step.inputs[0].memory.device is not step.outputs[0].memory.device:
            waiting.append(step.chosen.name)

    lines = [] if stages else ["Before the first run; a kernel may yet decline the shapes."]
    for node in blueprint.program.nodes:
        if not stages and node not in blueprint.folded:
            chosen[node] = blueprint.candidates(node).first()
        lines += copies.get(node, [])
        what = _describe(chosen[node]) if node in chosen else _NOTES[notes[node]] if node in notes else _FOLDED
        lines.append(f"{node.label}: {what}")
    return printable("\n".join(lines + waiting))


def _describe(chosen: Chosen) -> str:
    workspace = f", workspace {', '.join(map(str, chosen.workspace))}" if chosen.workspace else ""
    return "\n    ".join([f"{chosen.name} on {chosen.kernel.device.name}{workspace}", *chosen.refusals])
