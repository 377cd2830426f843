"""What a picture says of requirements, assumptions and lost sizes: briefly on their nodes, and in full beside."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import attrs

from opgraph.builder.draft import Draft
from opgraph.builder.lost_sizes import final_type, find_losses
from opgraph.drawing.boxes import Box, Line, Voice, name_line, wrapped
from opgraph.drawing.selection import Selection
from opgraph.ir import Node, Requirement, Tensor

_HEADINGS: dict[Voice, str] = {"required": "Requirements", "assumed": "Assumptions", "lost": "Unknowns"}
_WIDTH = 52  # of the notes, in columns
_MOST_LISTED = 100  # under one heading


@attrs.frozen
class Remark:
    voice: Voice
    owner: Node | Tensor | None
    brief: str  # on the owner's box
    subject: str  # in the notes, above the detail
    detail: str
    symbols: frozenset[str] = frozenset()  # it is listed wherever one of these shows


def find_remarks(draft: Draft) -> list[Remark]:
    # A requirement knows its node by name only, and an ONNX model may repeat a name.
    named = [(name, node) for node in draft.nodes for name in _names_within(node)]
    counts = Counter(name for name, _ in named)
    owners: dict[str | None, Node] = {name: node for name, node in named if counts[name] == 1}

    def of_condition(entry: Requirement, voice: Voice, verb: str) -> Remark:
        condition, detail = str(entry.condition), entry.reason
        if entry.node is not None:
            detail = name_line(entry.node, "faint").text + (f": {entry.why}" if entry.why else "")
        return Remark(voice, owners.get(entry.node), f"{verb} {condition}", condition, detail, entry.condition.symbols)

    remarks = [of_condition(entry, "required", "requires") for entry in draft.knowledge.requirements]
    remarks += [of_condition(entry, "assumed", "assumes") for entry in draft.knowledge.assumptions]
    for owner, loss in find_losses(draft, (final_type(draft, t) for node in draft.nodes for t in node.outputs)):
        brief, subject = f"{loss.what} is lost: {loss.cause}", f"{loss.what}, lost at {loss.place}"
        remarks.append(Remark("lost", owner, brief, subject, loss.explanation, frozenset([loss.what])))
    return remarks


def notes_box(draft: Draft, selection: Selection, remarks: Sequence[Remark]) -> Box | None:
    """A part of a graph lists what concerns its own nodes and sizes, and counts the rest."""
    drawn = {*selection.nodes, *selection.values}
    symbols = {symbol for tensor in selection.values for symbol in tensor.type.symbols}
    symbols.update("rank" for tensor in selection.values if tensor.type.shape is None)
    sections = [list(_scope(draft, selection))]
    for voice, heading in _HEADINGS.items():
        if found := [remark for remark in remarks if remark.voice == voice]:
            listed = [r for r in found if selection.is_whole or r.owner in drawn or r.symbols & symbols][:_MOST_LISTED]
            lines = [Line(heading, "title")]
            for remark in listed:
                lines += [*wrapped(remark.subject, voice, _WIDTH, 8), *_indented(remark.detail)]
            if len(listed) < len(found):
                lines.append(Line(f"{len(found) - len(listed):,} not shown; `opgraph infer` lists all", "faint"))
            sections.append(lines)
    lines = [line for section in sections if section for line in (Line("", "faint"), *section)][1:]
    return Box("notes", lines) if lines else None


def _scope(draft: Draft, selection: Selection) -> Iterable[Line]:
    """What the picture leaves out, and how to see it."""
    total, folded = len(selection.flow.nodes), len(draft.nodes) - len(selection.flow.nodes)
    if not selection.is_whole:
        yield Line(f"{len(selection.nodes):,} of {total:,} nodes", "title")
    if selection.focus is not None:
        yield from wrapped(f"around {selection.focus_name}", "plain", _WIDTH)
    if selection.is_truncated:
        yield Line("The rest is too much for one picture.", "plain")
        yield Line("To see another part, use g.draw(around=NAME)", "plain")
        yield Line("or opgraph show MODEL --around NAME.", "plain")
    if folded:
        yield Line(f"Nodes folded into constants and sizes: {folded:,}", "faint")
    if not (draft.nodes or selection.values):
        yield Line("The graph is empty.", "plain")


def _indented(text: str) -> list[Line]:
    return [Line(f"  {line.text}", "faint") for line in wrapped(text, "faint", _WIDTH - 2, 8)]


def _names_within(node: Node) -> Iterator[str]:
    """Its own, and those of the nodes of its expansion."""
    yield node.name
    for inner in node.body.nodes if node.body else ():
        yield from _names_within(inner)
