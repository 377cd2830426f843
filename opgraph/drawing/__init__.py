"""Pictures of graphs: choose the nodes, word their boxes, lay those out, and write the SVG."""

from __future__ import annotations

from opgraph.builder.draft import Draft
from opgraph.ir import Tensor


def render(draft: Draft, *, around: str | Tensor | None = None, depth: int = 0, fold: bool = True, limit: int) -> str:
    from opgraph.drawing.scene import compose  # here, so that `import opgraph` pays for none of it
    from opgraph.drawing.selection import select
    from opgraph.drawing.svg import write_svg

    return write_svg(compose(draft, select(draft, around, depth, fold, limit)))
