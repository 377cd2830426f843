"""The sizes that a case's symbols may take."""

from __future__ import annotations

import math
from collections.abc import Mapping

from opgraph.builder import Graph
from opgraph.dims import Binding, Truth, symbol
from opgraph.dims.search import is_met, nearest_sizes
from opgraph.ir import Shape

_MOST_ELEMENTS = 40_000
_MOST_SIZES = 6  # in an input that decides a shape, which may be their product


class SizeSpace:
    """The values of a graph's symbols that meet its requirements and its assumptions."""

    def __init__(self, g: Graph) -> None:
        self.names = sorted({name for value in g.inputs.values() for name in value.type.symbols})
        self.lows = {name: int(g.draft.knowledge.facts.bounds(symbol(name))[0]) for name in self.names}
        node = g.draft.nodes[-1]
        self._limits = [(value.type.shape or (), _MOST_ELEMENTS) for value in (*g.inputs.values(), *g.outputs.values())]
        self._limits += [(x.type.shape or (), _MOST_SIZES) for index in node.wanted if (x := node.inputs[index])]
        self._conditions: list[Truth] = [entry.condition for entry in (*g.requirements, *g.assumptions)]
        self._conditions += [size >= 0 for value in g.inputs.values() for size in value.type.shape or ()]

    def above_lows(self, extras: Mapping[str, int]) -> Binding:
        return Binding({name: low + extras[name] for name, low in self.lows.items()})

    def broken(self, binding: Binding) -> list[Truth]:
        return [condition for condition in self._conditions if not is_met(condition, binding)]

    def nearest(self, binding: Binding) -> Binding | None:
        """The binding itself if it breaks nothing, or else one close to it; None if none is found."""
        if not self.broken(binding):
            return binding
        sizes = nearest_sizes(self._conditions, binding.values)
        return None if sizes is None else Binding(sizes)

    def is_affordable(self, binding: Binding) -> bool:
        def count(shape: Shape) -> int:
            """As if no size were 0: a kernel may loop over the others."""
            return math.prod(max(binding.size(size), 1) for size in shape if binding.covers(size))

        return all(count(shape) <= most for shape, most in self._limits)
