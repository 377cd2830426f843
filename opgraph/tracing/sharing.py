"""A traced graph in which the sizes that are equal in a call have one symbol.

Under `jit` each axis of each argument has a symbol of its own, so `x * scale` has the size `broadcast(x_1, scale_0)`.
The passes can fuse and recognise far more once they know that the two are the same.
"""

from __future__ import annotations

from typing import TypeAlias

from opgraph.builder import Graph
from opgraph.dims import Binding, Condition
from opgraph.dims.condition import Comparison, parts_of
from opgraph.tracing.subgraphs import inline

Sharing: TypeAlias = frozenset[tuple[str, str]]  # a symbol, and the one that takes its place


def compared_symbols(g: Graph) -> list[list[str]]:
    """The groups of the inputs' symbols that a requirement compares for equality, as broadcasting does."""
    parts = (part for entry in g.requirements for part in parts_of(entry.condition, "or"))
    fresh = g.draft.knowledge.unknowns.keys()
    return [sorted(part.symbols - fresh) for part in parts if _is_equation(part)]


def _is_equation(condition: Condition) -> bool:
    return isinstance(condition, Comparison) and condition.relation == "==" and len(condition.symbols) > 1


def shared_in(groups: list[list[str]], binding: Binding) -> Sharing:
    """Which symbols of a group have the same value in a call."""
    leaders: dict[str, str] = {}

    def leader(symbol: str) -> str:
        while symbol in leaders:
            symbol = leaders[symbol]
        return symbol

    for group in groups:
        first: dict[int, str] = {}
        for symbol in group:
            kept, dropped = sorted((leader(first.setdefault(binding.values[symbol], symbol)), leader(symbol)))
            if kept != dropped:
                leaders[dropped] = kept
    return frozenset((symbol, leader(symbol)) for symbol in leaders)


def with_shared(g: Graph, sharing: Sharing) -> Graph:
    if not sharing:
        return g
    copy, leaders = Graph(), dict(sharing)
    inputs = [
        copy.input(name, x.dtype, [leaders.get(str(size), size) for size in x.shape]) for name, x in g.inputs.items()
    ]
    copy.output(**dict(zip(g.outputs, inline(g, inputs))))
    return copy
