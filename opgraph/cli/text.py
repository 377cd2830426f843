"""Plain aligned text: a line is never wrapped or cut, so it reads the same in a pipe."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from opgraph.errors import printable

_WIDEST_COLUMN = 60  # one long name should not push every other line to the right


def print_sections(sections: Mapping[str, Iterable[Sequence[str]]]) -> None:
    """Print each heading that has rows, and those rows in columns."""
    bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    blocks = [
        "\n".join([f"\x1b[1m{heading}\x1b[0m" if bold else heading, *lines])
        for heading, rows in sections.items()
        if (lines := _aligned(rows))
    ]
    print("\n\n".join(blocks))


def print_error(message: str) -> None:
    """Print an error. Its own further lines are indented, so any other line break is part of a name, and is escaped."""
    print("error:", re.sub(r"\n(?!\n*  )", r"\\n", printable(message)), file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the model's fixed sizes"


def _aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN), default=0) for column in zip(*cells)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
