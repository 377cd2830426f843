"""Which of a graph's nodes a picture shows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from opgraph.builder.draft import Draft
from opgraph.errors import GraphError, suggest
from opgraph.ir import Node, Tensor

_EDGES_PER_NODE = 3  # on average; the layout's time goes by edges, and one Concat can have thousands


@attrs.frozen
class Flow:
    """How values pass between the nodes that are not folded. A constant, or a folded node's value, has no edge."""

    nodes: Sequence[Node]
    makers: Mapping[Tensor, Node | None]  # None for an input
    readers: Mapping[Tensor, Sequence[Node]]

    @classmethod
    def of(cls, draft: Draft, nodes: Sequence[Node]) -> Flow:
        makers: dict[Tensor, Node | None] = dict.fromkeys(draft.inputs)
        readers: dict[Tensor, list[Node]] = {}
        for node in nodes:
            makers.update(dict.fromkeys(node.outputs, node))
            for tensor in dict.fromkeys(filter(None, node.inputs)):
                readers.setdefault(tensor, []).append(node)
        return cls(nodes, makers, readers)

    def operands(self, node: Node) -> list[Tensor]:
        return [tensor for tensor in dict.fromkeys(node.inputs) if tensor and tensor in self.makers]


@attrs.frozen
class Selection:
    flow: Flow
    nodes: Sequence[Node]  # in the graph's order
    values: Sequence[Tensor]  # those that get an edge
    focus: Node | Tensor | None
    focus_name: str | None  # as it was asked for: an output may have another name than its value
    is_truncated: bool  # by the limit

    @property
    def is_whole(self) -> bool:
        return self.focus is None and not self.is_truncated


def select(draft: Draft, around: str | Tensor | None, depth: int, fold: bool, limit: int) -> Selection:
    if not isinstance(depth, int) or depth < 0:
        raise GraphError(f"depth is a number of nodes, at least 0, not {depth!r}")
    focus = around if isinstance(around, Tensor | None) else _find(draft, around)
    folded = _foldable(draft) if fold else set()
    if any(focus is node or focus in node.outputs for node in folded):
        folded = set()
    flow = Flow.of(draft, [node for node in draft.nodes if node not in folded])
    wanted = flow.nodes if focus is None else _neighbours(flow, focus, depth)

    edges = itertools.accumulate(len(flow.operands(node)) + len(node.outputs) for node in wanted[:limit])
    kept = {node for node, total in zip(wanted, edges) if total <= _EDGES_PER_NODE * limit}
    nodes = [node for node in flow.nodes if node in kept]
    values = dict.fromkeys(tensor for node in nodes for tensor in (*flow.operands(node), *node.outputs))
    is_truncated = len(nodes) < len(wanted)

    # What no drawn node touches: an unused input, or an output that is a constant.
    ends = (*draft.inputs, *draft.outputs.values()) if focus is None and not is_truncated else (focus,)
    loose = [end for end in ends if isinstance(end, Tensor) and end not in values]
    values.update(dict.fromkeys(loose[:limit]))
    name = around.name if isinstance(around, Tensor) else around
    return Selection(flow, nodes, list(values), focus, name, is_truncated or len(loose) > limit)


def _find(draft: Draft, name: str) -> Node | Tensor:
    named: dict[str, Node | Tensor] = {**draft.tensors, **draft.outputs}
    named.update((node.name, node) for node in reversed(draft.nodes))
    if not isinstance(name, str) or name not in named:
        raise GraphError(f"the graph has no node or value named {name!r:.200}{suggest(name, named)}")
    return named[name]


def _foldable(draft: Draft) -> set[Node]:
    """Nodes whose values inference knows, as in arithmetic on shapes, unless such a value is the graph's result."""
    results, foldable = set(draft.outputs.values()), set()
    for node in reversed(draft.nodes):
        if all(tensor.is_known for tensor in node.outputs) and not node.unknowns:
            if results.isdisjoint(node.outputs):
                foldable.add(node)
            else:
                results.update(filter(None, node.inputs))
    return foldable


def _neighbours(flow: Flow, focus: Node | Tensor, depth: int) -> list[Node]:
    """What leads to the focus and what follows from it, nearest first."""

    def before(item: Node | Tensor) -> Iterable[Node]:
        return filter(None, map(flow.makers.get, flow.operands(item) if isinstance(item, Node) else [item]))

    def after(item: Node | Tensor) -> Iterable[Node]:
        tensors = item.outputs if isinstance(item, Node) else [item]
        return (reader for tensor in tensors for reader in flow.readers.get(tensor, ()))

    distances = {focus: 0} if isinstance(focus, Node) else {}

    def walk(step: Callable[[Node | Tensor], Iterable[Node]]) -> None:
        frontier: Sequence[Node | Tensor] = [focus]
        for distance in range(1, min(depth, len(flow.nodes)) + 1):
            found = {node: distance for item in frontier for node in step(item) if node not in distances}
            distances.update(found)
            frontier = list(found)

    walk(before)
    walk(after)
    return sorted(distances, key=distances.__getitem__)
