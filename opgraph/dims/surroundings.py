"""What a size cannot know by itself, since equal formulas are one object whatever graph they came from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Set
from contextvars import ContextVar
from typing import Any

from opgraph.errors import GraphError

# While it is set, `bool(condition)` and `int(size)` ask it, where they would raise. og.jit answers from a real call.
oracle: ContextVar[Callable[[Any], Any] | None] = ContextVar("oracle", default=None)

_latest_graph: ContextVar[Callable[[], Any]] = ContextVar("latest_graph", default=lambda: None)


def note_graph(graph: Any) -> None:
    """Record the graph that this thread is working on: the last to make a value, or to have a value's shape read."""
    if _latest_graph.get()() is not graph:
        _latest_graph.set(weakref.ref(graph))


def graph_with(symbols: Set[str]) -> Any:
    """The graph for a node whose only symbolic operands are sizes, with these symbols."""
    graph = _latest_graph.get()()
    if graph is None or not symbols <= graph.draft.knowledge.symbols:
        raise GraphError(
            f"cannot tell which graph the size {', '.join(sorted(symbols))} belongs to; "
            "name the graph, with g.apply(op, ...) or g.constant(size)"
        )
    return graph
