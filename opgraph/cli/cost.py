"""A model's cost, as `infer` reports it."""

from __future__ import annotations

from typing import Any

from opgraph.builder import Graph
from opgraph.cli.text import counted
from opgraph.editing import cost
from opgraph.errors import OpGraphError

_FIGURES = {"flops": "FLOPs", "weight_bytes": "bytes of weights", "peak_bytes": "peak bytes"}
_LONGEST = 160  # characters of a formula that is still worth reading


def cost_rows(graph: Graph) -> list[tuple[str, str]]:
    try:
        found = cost(graph)
    except OpGraphError as error:
        return [("not counted", str(error))]
    rows = []
    for name, label in _FIGURES.items():
        text = f"{size:,}" if isinstance(size := getattr(found, name), int) else str(size)
        rows.append((label, text if len(text) <= _LONGEST else "a long formula: fix sizes with --dim, or use --json"))
    if found.uncounted:
        rows.append(("not counted", f"{counted(len(found.uncounted), 'node')}, such as {found.uncounted[0]!r}"))
    return rows


def cost_as_json(graph: Graph) -> dict[str, Any] | None:
    """None if the formulas would be too long."""
    from opgraph.onnx.types import arithmetic

    try:
        found = cost(graph)
    except OpGraphError:
        return None
    return {name: arithmetic(getattr(found, name)) for name in _FIGURES} | {"uncounted": list(found.uncounted)}
