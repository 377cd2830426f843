"""A scene as SVG. It has a background of its own, and no style sheet, script or id to disturb the page around it."""

from __future__ import annotations

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from opgraph.drawing.boxes import Box, Kind, Link, Voice
from opgraph.drawing.layout import Point, Route, lay_out
from opgraph.drawing.scene import Scene

_FONTS = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', 'Liberation Mono', monospace"
_PAPER, _RULE, _WIRE, _FOCUS = "#fbfcfd", "#d5dbe3", "#7c8797", "#2563eb"
_MARGIN = 20
_WIDEST_BESIDE_NOTES = 800  # the notes go above a wider graph, where they are seen without scrolling

_PAINT: dict[Kind, tuple[str, str]] = {  # fill and outline
    "node": ("#ffffff", "#566173"),
    "quiet": ("#f1f3f6", _RULE),
    "lost": ("#fff1f2", "#be123c"),
    "input": ("#e0edff", "#5b8fdb"),
    "output": ("#dcf7e6", "#3fa268"),
    "type": (_PAPER, "none"),
    "cut": (_PAPER, _WIRE),
    "notes": ("#f1f3f6", "none"),
}
_INK: dict[Voice, str] = {
    "title": "#141b26",
    "plain": "#364152",
    "faint": "#646f80",
    "type": "#1d4fb8",
    "inexact": "#be123c",
    "required": "#a14a06",
    "assumed": "#7133c9",
    "lost": "#be123c",
}


def write_svg(scene: Scene) -> str:
    layout, notes = lay_out(scene.boxes, scene.links), scene.notes
    top, width, height = 0.0, layout.width, layout.height
    notes_left = width + _MARGIN if 0 < width <= _WIDEST_BESIDE_NOTES else 0
    if notes:
        top = notes.height + _MARGIN if width > _WIDEST_BESIDE_NOTES else 0
        width, height = max(width, notes_left + notes.width), max(top + height, notes.height)
    width, height = round(width) + 2 * _MARGIN, round(height) + 2 * _MARGIN

    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {width} {height}"})
    _set(root, width=width, height=height, font_family=_FONTS)
    _add(root, "rect", x=0.5, y=0.5, width=width - 1, height=height - 1, rx=10, fill=_PAPER, stroke=_RULE)
    graph = _add(root, "g", transform=f"translate({_MARGIN} {_MARGIN + top})")
    for link in scene.links:
        _add_link(graph, link, layout.routes[link])
    for box in scene.boxes:
        _add_box(graph, box, layout.corners[box])
    if notes:
        _add_box(root, notes, (_MARGIN + notes_left, _MARGIN))
    indent(root, " ")
    return tostring(root, encoding="unicode") + "\n"


def _add_link(parent: Element, link: Link, route: Route) -> None:
    if not route.curve:
        return
    group = _add(parent, "g", class_="link", fill=_WIRE)
    path = _add(group, "path", d=f"M{_path(route.curve[:1])}C{_path(route.curve[1:])}", fill="none", stroke=_WIRE)
    if "cut" in (link.tail.kind, link.head.kind):
        _set(path, stroke_dasharray="4 3")
    if route.arrowhead:
        _add(group, "polygon", points=_path(route.arrowhead), stroke=_WIRE)
    if link.operand:  # a badge, on the line just before the arrowhead
        end, tip = complex(*route.curve[-1]), complex(*route.arrowhead[1])
        centre, width = end - 6 * (tip - end) / (abs(tip - end) or 1), 6 + 5 * len(link.operand)
        badge = _add(group, "rect", x=centre.real - width / 2, y=centre.imag - 5.5, width=width, height=11, rx=5.5)
        _set(badge, fill=_RULE)
        text = _add(group, "text", x=centre.real, y=centre.imag + 3, font_size=8, text_anchor="middle")
        _set(text, fill=_INK["title"]).text = link.operand


def _add_box(parent: Element, box: Box, corner: Point) -> None:
    group = _add(parent, "g", class_=box.kind, transform=f"translate({_path([corner])})")
    if box.tooltip:
        _add(group, "title").text = box.tooltip
    fill, outline = _PAINT[box.kind]
    radius = 14 if box.kind in ("input", "output") else 6
    for shift in (4, 0) if box.is_stacked else (0,):
        frame = _add(group, "rect", x=shift, y=shift, width=box.width, height=box.height, rx=radius)
        _set(frame, fill=fill, stroke=outline)
    if box.kind == "cut":
        _set(frame, stroke_dasharray="4 3")
    if box.is_focus:
        _set(frame, stroke=_FOCUS, stroke_width=2.5)
    left, y = box.padding
    for line in box.lines:
        y += line.height
        if line.text:
            text = _add(group, "text", y=y - 4, font_size=line.font_size, fill=_INK[line.voice])
            text.text = line.text.lstrip(" ")
            if box.kind == "notes":
                _set(text, x=left + 12 * line.text.startswith(" "))
            else:
                _set(text, x=box.width / 2, text_anchor="middle")
            if line.voice == "title":
                _set(text, font_weight="bold")


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    return _set(SubElement(parent, tag), **attributes)


def _set(element: Element, **attributes: str | float) -> Element:
    for name, value in attributes.items():
        element.set(name.rstrip("_").replace("_", "-"), value if isinstance(value, str) else _number(value))
    return element


def _path(points: Iterable[Point]) -> str:
    return " ".join(f"{_number(x)},{_number(y)}" for x, y in points)


def _number(value: float) -> str:
    return f"{value:.1f}".removesuffix(".0")
