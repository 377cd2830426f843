"""Places for boxes and paths for links, from Graphviz's `dot`.

Graphviz gets numbered rectangles and no text. So nothing of a model is ever read as DOT, and no font is needed.
"""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from opgraph.drawing.boxes import Box, Link

Point: TypeAlias = tuple[float, float]

_INCH = 72
_STRAIGHTENING = 1200  # about how many steps Graphviz may take to straighten edges; with no limit it takes minutes
_SETTINGS = """
graph [ranksep=0.28, nodesep=0.3, pad=0, mclimit=0.5];
node [shape=box, fixedsize=true, label=""];
edge [arrowsize=0.6];
"""


@attrs.frozen
class Route:
    curve: Sequence[Point]  # a start, then three points for each cubic Bezier piece
    arrowhead: Sequence[Point]


@attrs.frozen
class Layout:
    width: float
    height: float
    corners: Mapping[Box, Point]  # top left, with y downwards
    routes: Mapping[Link, Route]


def lay_out(boxes: Sequence[Box], links: Sequence[Link]) -> Layout:
    import pygraphviz

    if not boxes:
        return Layout(0, 0, {}, {})
    numbers = {box: number for number, box in enumerate(boxes)}
    statements = [f"{n} [width={box.width / _INCH:.4f}, height={box.height / _INCH:.4f}]" for box, n in numbers.items()]
    for number, link in enumerate(links):
        stem = ", weight=8, arrowhead=none" * link.is_stem
        statements.append(f"{numbers[link.tail]} -> {numbers[link.head]} [id={number}{stem}]")
    statements.append(f"nslimit={min(2, _STRAIGHTENING / (len(boxes) + len(links))):.4f}")  # steps for each box
    source = f"digraph {{{_SETTINGS}{';'.join(statements)}}}"
    # pygraphviz prints a warning about any graph of over 1,000 boxes.
    with pygraphviz.AGraph(string=source) as graph, contextlib.redirect_stderr(io.StringIO()):
        result = json.loads(graph.draw(format="json", prog="dot"))

    # The drawing operations keep their decimals; `pos` has five digits, which is too few for a tall picture.
    width, height = map(max, zip(*_points(result["_draw_"])))

    def flipped(operations: Sequence[Any]) -> list[Point]:
        return [(x, height - y) for x, y in _points(operations)]

    return Layout(
        width,
        height,
        {boxes[int(item["name"])]: min(flipped(item["_draw_"])) for item in result["objects"]},
        {
            links[int(item["id"])]: Route(flipped(item.get("_draw_", ())), flipped(item.get("_hdraw_", ())))
            for item in result["edges"]
        },
    )


def _points(operations: Sequence[Any]) -> list[Point]:
    return [point for operation in operations for point in operation.get("points", ())]
