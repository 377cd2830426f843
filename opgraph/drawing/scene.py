"""The boxes and links of a picture, and what each says. A value is one label, from which its arrows start."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.builder import Graph
from opgraph.builder.draft import Draft
from opgraph.builder.losses import final_type
from opgraph.drawing.boxes import Box, Kind, Line, Link, name_line, wrapped
from opgraph.drawing.remarks import Remark, find_remarks, notes_box
from opgraph.drawing.selection import Selection
from opgraph.ir import Node, Tensor

_MOST_ELEMENTS = 8  # of a constant that is shown by its values
_MOST_DETAILS = 12  # lines of attributes and constants on a node
_MOST_REMARKS = 6  # on a node; the notes have the rest
_SPAN_BUDGET = 2000  # the rows that arrows may pass in all. Each costs the layout about as much as a node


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
        self._remarks = find_remarks(draft)
        self._remarks_on: dict[Node | Tensor | None, list[Remark]] = defaultdict(list)
        for remark in self._remarks:
            self._remarks_on[remark.owner].append(remark)

    def scene(self) -> Scene:
        selection, far = self._selection, _far_reads(self._selection)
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
                if reader not in nodes:
                    elsewhere.append(reader)
                elif (tensor, reader) in far:
                    elsewhere.append(reader)
                    again = self._type_box(tensor)
                    links.append(Link(_cut_box("from", maker or tensor), again))
                    links.append(Link(again, nodes[reader], self._operand_names(reader, tensor)))
                else:
                    links.append(Link(label, nodes[reader], self._operand_names(reader, tensor)))
            if elsewhere:
                links.append(Link(label, _cut_box("to", *elsewhere)))
            links += [Link(label, Box("output", [name_line(n, "title")], f"output {n}")) for n in names_out[tensor]]
        boxes = dict.fromkeys([*nodes.values(), *(box for link in links for box in (link.tail, link.head))])
        return Scene(list(boxes), links, notes_box(self._draft, selection, self._remarks))

    def _node_box(self, node: Node) -> Box:
        graphs = {name: value for name, value in vars(node.op).items() if isinstance(value, Graph)}
        attributes = [text for text in node.op.format_attributes() if text.partition("=")[0].strip() not in graphs]
        texts = [", ".join(attributes)] if attributes else []
        texts += [*self._folded_operands(node), *(_summary(name, graph) for name, graph in graphs.items())]
        details = [line for text in texts[:_MOST_DETAILS] for line in wrapped(text, "plain")]
        if len(texts) > _MOST_DETAILS:
            details.append(Line(f"and {len(texts) - _MOST_DETAILS:,} more", "faint"))
        kind: Kind = "quiet" if all(tensor.is_known for tensor in node.outputs) else "node"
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
            return Box("quiet", [title, *wrapped(self._values(tensor) or "constant", "plain")], tensor.name)
        default = [Line("has a default", "faint")] * (tensor.name in self._draft.defaults)
        return Box("input", [title, *default, *self._marks(tensor)], f"input {tensor.name}")

    def _type_box(self, tensor: Tensor) -> Box:
        type = final_type(self._draft, tensor)
        is_lost = type.shape is None or any(name in self._draft.knowledge.unknowns for name in type.symbols)
        values = self._values(tensor) if self._flow.makers.get(tensor) else None
        text = f"{type} = {values}" if values else str(type)
        lines = wrapped(text, "inexact" if is_lost else "type", width=52, most=6)
        return Box("type", lines, f"{tensor.name}: {text}", is_focus=tensor is self._selection.focus)

    def _marks(self, owner: Node | Tensor) -> list[Line]:
        remarks = sorted(self._remarks_on[owner], key=lambda remark: remark.voice != "lost")
        return [line for remark in remarks[:_MOST_REMARKS] for line in wrapped(remark.brief, remark.voice)]

    def _folded_operands(self, node: Node) -> Iterator[str]:
        for index, tensor in enumerate(node.inputs):
            if tensor and tensor not in self._flow.makers:
                name, values = _operand_name(node, index), self._values(tensor)
                yield f"{name} = {values}" if values else f"{name}: {tensor.type}"

    def _values(self, tensor: Tensor) -> str | None:
        """The elements of a small tensor, if they say more than its type: those of a bias do not."""
        array = tensor.data if tensor.data is not None else tensor.elements if tensor.is_known else None
        if array is None or array.size > _MOST_ELEMENTS or (not array.size and array.ndim > 1):
            return None
        if tensor.data is not None and array.dtype in dtypes.FLOATS:
            if any(float(f"{float(item):.4g}") != float(item) for item in array.flat) and array.size > 1:
                return None
            return _nested(np.array([f"{float(item):.6g}" for item in array.flat]).reshape(array.shape).tolist())
        return _nested(array.tolist())

    def _operand_names(self, node: Node, tensor: Tensor) -> str:
        if sum(operand in self._flow.makers for operand in node.inputs) == 1:
            return ""
        names = [_operand_name(node, index) for index, operand in enumerate(node.inputs) if operand is tensor]
        return wrapped(",".join(name.rstrip("]").rpartition("[")[2] for name in names), "faint", 10, 1)[0].text


def _operand_name(node: Node, index: int) -> str:
    input = node.op.signature.input_at(index)
    return f"{input.name}[{index - len(node.op.signature.inputs) + 1}]" if input.variadic else str(input.name)


def _nested(items: object) -> str:
    return f"[{', '.join(map(_nested, items))}]" if isinstance(items, list) else str(items)


def _summary(name: str, graph: Graph) -> str:
    return f"{name}: {_census(graph.draft.nodes) or 'no nodes'}"


def _census(nodes: Sequence[Node]) -> str:
    counts = Counter(node.op.op_name for node in nodes)
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in counts.most_common())


def _cut_box(word: str, *ends: Node | Tensor) -> Box:
    """Stands for the far end of an edge that is not drawn to there."""
    nodes = [end for end in ends if isinstance(end, Node)]
    lines = wrapped(f"{word} {_census(nodes) or 'input'}", "plain", most=2)
    names = [name_line(end.name, "faint") for end in ends] if len(ends) <= 3 else []
    return Box("cut", [*lines, *names], "\n".join(end.name for end in ends))


def _far_reads(selection: Selection) -> set[tuple[Tensor, Node]]:
    """The longest arrows of a graph that has too many, as when every layer reads one mask."""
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
        if total > _SPAN_BUDGET:
            far.add(read)
    return far
