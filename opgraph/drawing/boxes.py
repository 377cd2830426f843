"""Boxes of text, and their sizes. The font is monospaced, so nothing needs to be measured."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Literal, TypeAlias

import attrs

from opgraph.errors import printable

Kind: TypeAlias = Literal["node", "quiet", "lost", "input", "output", "type", "cut", "notes"]
Voice: TypeAlias = Literal["title", "plain", "faint", "type", "inexact", "required", "assumed", "lost"]

COLUMN = 0.61  # a character's width, in font sizes
_LONGEST_TOOLTIP = 2000


@attrs.frozen
class Line:
    text: str
    voice: Voice

    @property
    def font_size(self) -> int:
        return {"title": 13, "type": 12, "inexact": 12}.get(self.voice, 11)

    @property
    def height(self) -> int:
        return self.font_size + 4


def _tooltip(text: str) -> str:
    return printable(text[:_LONGEST_TOOLTIP])


@attrs.frozen(eq=False)
class Box:
    kind: Kind
    lines: Sequence[Line]
    tooltip: str = attrs.field(default="", converter=_tooltip)
    is_focus: bool = False
    is_stacked: bool = False  # it holds graphs

    @property
    def padding(self) -> tuple[int, int]:
        return {"type": (4, 1), "notes": (14, 11)}.get(self.kind, (11, 6))

    @property
    def width(self) -> int:
        widest = max(columns(line.text) * line.font_size * COLUMN for line in self.lines)
        return max(round(widest) + 2 * self.padding[0], 48)

    @property
    def height(self) -> int:
        return sum(line.height for line in self.lines) + 2 * self.padding[1]


@attrs.frozen(eq=False)
class Link:
    tail: Box
    head: Box
    operand: str = ""  # its position among the head's inputs, where there is a choice

    @property
    def is_stem(self) -> bool:
        """Whether it joins a value's maker to its type. The value's arrows start from there."""
        return self.head.kind == "type"


def columns(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def name_line(name: str, voice: Voice, width: int = 36) -> Line:
    """A long name loses its start: exporters put the part that differs last."""
    text = _visible(name[-4 * width :])
    if columns(text) > width or len(name) > 4 * width:
        end = _head(text[::-1], width - 1)[::-1]
        text = "…" + end[max(end.find("/", 0, width // 3), 0) :]
    return Line(text, voice)


def wrapped(text: str, voice: Voice, width: int = 40, most: int = 3) -> list[Line]:
    """At most so many lines."""
    rest, rows = _visible(text[: 4 * width * most]), list[str]()
    while columns(rest) > width and len(rows) < most - 1:
        row = _first_row(_head(rest, width + 1)) or _head(rest, width)
        rows.append(row.rstrip())
        rest = rest[len(row) :]
    rows.append(rest if columns(rest) <= width else _head(rest, width - 1) + "…")
    return [Line(row, voice) for row in rows]


def _first_row(text: str) -> str:
    """Up to a late space: in as few brackets as can be, and after a comma if possible."""
    depth, breaks = 0, []
    for index, character in enumerate(text):
        depth += (character in "([") - (character in ")]")
        if character == " " and index >= len(text) // 3:
            breaks.append((-depth, text[index - 1] in ",;" and index >= len(text) // 2, index))
    return text[: max(breaks)[-1] + 1] if breaks else ""


def _visible(text: str) -> str:
    """Also free of every character that XML forbids."""
    return printable(text).replace("\n", "\\n")


def _head(text: str, width: int) -> str:
    """The longest start of the text that fits."""
    used = 0
    for index, character in enumerate(text):
        used += columns(character)
        if used > width:
            return text[:index]
    return text
