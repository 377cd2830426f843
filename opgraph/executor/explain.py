"""Says which kernel runs each node, as text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgraph.backends.choice import Candidates
from opgraph.backends.kernel import Chosen
from opgraph.errors import printable
from opgraph.passes.schedule import Schedule, Segment, Step


def explain(
    schedule: Schedule,
    launched: Mapping[Segment, Sequence[Chosen | None]],
    notes: Mapping[Segment, Mapping[Step | None, str]],
) -> str:
    """A line for each node and each copy between devices. A segment that has not run shows its first candidates."""
    lines = [] if launched else ["Before the first run; a kernel may yet decline the shapes."]
    for segment in schedule.segments:
        chosen = dict(zip((launch.step for launch in segment.launches), launched.get(segment, ())))
        on_replay = notes.get(segment, {})
        for step in segment.steps:
            if step.node:
                lines.append(f"{step.node.label}: {_describe(step, chosen)}")
            elif len({buffer.device for buffer in step.buffers}) > 1:
                lines.append(str(step.kernels))
            if step in on_replay:
                lines.append(f"    not recorded: {on_replay[step]}")
        if None in on_replay:
            lines.append(on_replay[None])
    return printable("\n".join(lines))


def _describe(step: Step, launched: Mapping[Step, Chosen | None]) -> str:
    if not isinstance(step.kernels, Candidates):
        return "a view of its input" if step.action == "view" else "computed from sizes and constants, on the host"
    chosen = launched[step] if step in launched else step.kernels.first()
    if chosen is None:
        return "not launched: its outputs are empty"
    workspace = f", workspace {', '.join(map(str, chosen.workspace))}" if chosen.workspace else ""
    return "\n    ".join([f"{chosen.name} on {chosen.kernel.device.name}{workspace}", *chosen.refusals])
