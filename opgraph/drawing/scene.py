"""The boxes and links of a picture, and what each says. A value is one label, from which its arrows start."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

import attrs

from opgraph import dtypes
from opgraph.builder import Graph
from opgraph.builder.draft import Draft
from opgraph.builder.lost_sizes import final_type
from opgraph.drawing.boxes import Box, Kind, Line, Link, name_line, wrapped
from opgraph.drawing.remarks import Remark, find_remarks, notes_box
from opgraph.drawing.selection import Selection
from opgraph.ir import Node, Tensor

_MOST_ELEMENTS = 8  # of a constant that is shown by its values
_MOST_DETAILS = 12  # lines of attributes and constants on a node
_MOST_REMARKS = 6  # on a node; the notes have the rest
_SPAN_BUDGET = 1000  # the rows that arrows may pass, plus two a node. Each costs the layout as much as a node


@attrs.frozen
class Scene:
    boxes: Sequence[Box]
    links: Sequence[Link]
    notes: Box | None


def compose(draft: Draft, selection: Selection) -> Scene:
    return _Composer(draft, selection).scene()


class _Composer:
    def __init__(self, draft: Draft, selection: Selection) -> None:
        self._draft, self._selection, self._flow = draft, selection, selection.flow
        self._quiet, self._far = _from_sizes_alone(draft), _far_reads(selection)
        self._remarks = find_remarks(draft)
        self._remarks_on: dict[Node | Tensor | None, list[Remark]] = defaultdict(list)
        for remark in self._remarks:
            self._remarks_on[remark.owner].append(remark)

    def scene(self) -> Scene:
        selection = self._selection
        nodes = {node: self._node_box(node) for node in selection.nodes}
        names_out: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in self._draft.outputs.items():
            names_out[tensor].append(name)
        links = []
        for tensor in selection.values:
            label, maker = self._type_box(tensor), self._flow.makers.get(tensor)
            links.append(Link(nodes[maker] if maker in nodes else self._source_box(tensor, maker), label))
            elsewhere = []
            for reader in self._flow.readers.get(tensor, ()):
                if reader not in nodes or (tensor, reader) in self._far:
                    elsewhere.append(reader)
                else:
                    links.append(Link(label, nodes[reader], self._positions(reader, tensor)))
            if elsewhere:
                links.append(Link(label, _cut_box("to", *elsewhere)))
            links += [Link(label, Box("output", [name_line(n, "title")], f"output {n}")) for n in names_out[tensor]]
        boxes = dict.fromkeys([*nodes.values(), *(box for link in links for box in (link.tail, link.head))])
        return Scene(list(boxes), links, notes_box(self._draft, selection, self._remarks))

    def _node_box(self, node: Node) -> Box:
        graphs = {name: value for name, value in vars(node.op).items() if isinstance(value, Graph)}
        texts = [*self._settings(node, graphs), *(_summary(name, graph) for name, graph in graphs.items())]
        details = [line for text in texts[:_MOST_DETAILS] for line in wrapped(text, "plain")]
        if len(texts) > _MOST_DETAILS:
            details.append(Line(f"and {len(texts) - _MOST_DETAILS:,} more", "faint"))
        kind: Kind = "quiet" if node in self._quiet else "node"
        return Box(
            "lost" if any(remark.voice == "lost" for remark in self._remarks_on[node]) else kind,
            [name_line(node.op.op_name, "title"), name_line(node.name, "faint"), *details, *self._marks(node)],
            "\n".join([f"{node.op.op_name} {node.name}", *texts]),
            is_focus=node is self._selection.focus,
            is_stacked=bool(graphs),
        )

    def _source_box(self, tensor: Tensor, maker: Node | None) -> Box:
        """Where a value comes from, when that is no drawn node."""
        if maker:
            return _cut_box("from", maker)
        title = name_line(tensor.name, "title")
        if tensor not in self._flow.makers:
            return Box("quiet", [title, *wrapped(_values(tensor) or "constant", "plain")], tensor.name)
        default = [Line("has a default", "faint")] * (tensor.name in self._draft.defaults)
        return Box("input", [title, *default, *self._marks(tensor)], f"input {tensor.name}")

    def _type_box(self, tensor: Tensor) -> Box:
        type = final_type(self._draft, tensor)
        is_lost = type.shape is None or any(name in self._draft.knowledge.unknowns for name in type.symbols)
        values = _values(tensor) if self._flow.makers.get(tensor) else None
        text = f"{type} = {values}" if values else str(type)
        lines = wrapped(text, "inexact" if is_lost else "type", width=52, most=6)
        return Box("type", lines, f"{tensor.name}: {text}", is_focus=tensor is self._selection.focus)

    def _marks(self, owner: Node | Tensor) -> list[Line]:
        remarks = sorted(self._remarks_on[owner], key=lambda remark: remark.voice != "lost")
        return [line for remark in remarks[:_MOST_REMARKS] for line in wrapped(remark.brief, remark.voice)]

    def _settings(self, node: Node, graphs: Collection[str]) -> list[str]:
        """Its attributes; then the operands that have no arrow, by their values, their types or their makers."""
        attributes, small, large = [], [], []
        for text in node.op.format_attributes():
            name = text.partition("=")[0].strip()
            if isinstance(value := getattr(node.op, name, None), float):
                attributes.append(f"{name}={_rounded(value)}")
            elif name not in graphs:
                attributes.append(text)
        for index, tensor in enumerate(node.inputs):
            input = node.op.signature.input_at(index)
            name = f"input {index}" if input.variadic else input.name
            if tensor and (tensor, node) in self._far:
                large.append(f"{name} from {name_line((self._flow.makers[tensor] or tensor).name, 'plain', 28).text}")
            elif tensor and tensor not in self._flow.makers:
                if values := _values(tensor):
                    small.append(f"{name}={values}")
                else:
                    large.append(f"{name}: {tensor.type}")
        return [", ".join(texts) for texts in (attributes, small) if texts] + large

    def _positions(self, node: Node, tensor: Tensor) -> str:
        if sum(operand in self._flow.makers for operand in node.inputs) == 1:
            return ""
        positions = [str(index) for index, operand in enumerate(node.inputs) if operand is tensor]
        return ",".join(positions[:3]) + "…" * (len(positions) > 3)


def _values(tensor: Tensor) -> str | None:
    """The elements of a small known tensor, unless they are long floats, as those of a bias are."""
    array = tensor.data if tensor.data is not None else tensor.elements if tensor.is_known else None
    if array is None or array.size > _MOST_ELEMENTS or (not array.size and array.ndim > 1):
        return None
    if array.dtype not in dtypes.FLOATS:
        return _nested(array.tolist())
    if array.size > 1 and any(len(_rounded(float(item))) > 6 for item in array.flat):
        return None
    return _nested(array.astype(float).tolist())


def _nested(item: object) -> str:
    if isinstance(item, list):
        return f"[{', '.join(map(_nested, item))}]"
    return _rounded(item) if isinstance(item, float) else str(item)


def _rounded(number: float) -> str:
    """To float32's digits: ONNX stores 1e-05 as 9.999999747378752e-06."""
    return str(float(f"{number:.7g}"))


def _from_sizes_alone(draft: Draft) -> set[Node]:
    """The nodes that no input's data reaches: positions, masks, work on weights."""
    varying, nodes = set(draft.inputs), set()
    for node in draft.nodes:
        if all(tensor.is_known for tensor in node.outputs) or (node.op.foldable and varying.isdisjoint(node.inputs)):
            nodes.add(node)
        else:
            varying.update(node.outputs)
    return nodes


def _summary(name: str, graph: Graph) -> str:
    return f"{name}: {_census(graph.draft.nodes) or 'no nodes'}"


def _census(nodes: Sequence[Node]) -> str:
    counts = Counter(node.op.op_name for node in nodes)
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.most_common())


def _cut_box(word: str, *ends: Node) -> Box:
    """Stands for the far end of an edge that is not drawn to there."""
    lines = wrapped(f"{word} {_census(ends)}", "plain", most=2)
    names = [name_line(end.name, "faint") for end in ends] if len(ends) <= 3 else []
    return Box("cut", [*lines, *names], "\n".join(end.name for end in ends))


def _far_reads(selection: Selection) -> set[tuple[Tensor, Node]]:
    """The longest arrows of a graph that has too many, as when every layer reads one mask. They become text."""
    flow, rows, spans = selection.flow, dict[Node | None, int](), {}
    for node in selection.nodes:
        above = {tensor: rows.get(flow.makers[tensor], 0) for tensor in flow.operands(node)}
        row = rows[node] = max(above.values(), default=0) + 1
        for tensor, start in above.items():
            if start or flow.readers[tensor][0] is not node:  # a source goes just above its first reader
                spans[tensor, node] = row - start - 1
    total, far = 0, set()
    for read in sorted(spans, key=spans.__getitem__):
        total += spans[read]
        if total > _SPAN_BUDGET + 2 * len(rows):
            far.add(read)
    return far
