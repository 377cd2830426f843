"""What `Graph.draw` gives. The `drawing` package comes in a later layer, so `_wiring` hands in its `render`."""

from __future__ import annotations

from collections.abc import Callable

import attrs

DEPTH = 3  # of a neighbourhood
MOST_NODES = 2000  # in a picture that was asked for
MOST_NODES_INLINE = 200  # in one that a notebook shows unasked

# (draft, around=, depth=, fold=, limit=) -> SVG
render: Callable[..., str]


@attrs.frozen
class Picture:
    """A drawing of a graph. A notebook shows it."""

    svg: str = attrs.field(repr=False)

    def _repr_svg_(self) -> str:
        return self.svg
