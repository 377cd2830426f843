"""The sizes that a case's symbols may take."""

from __future__ import annotations

import math
from collections.abc import Mapping

from opgraph.builder import Graph
from opgraph.dims import Binding, Condition, Truth, symbol
from opgraph.ir import Shape

_MOST_ELEMENTS = 40_000
_MOST_SIZES = 6  # in an input that decides a shape, which may be their product
_NEARBY = [0, *(sign * step for step in range(1, 130) for sign in (1, -1))]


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
        return [condition for condition in self._conditions if not _holds(binding, condition)]

    def nearest(self, binding: Binding) -> Binding | None:
        """Moves one symbol at a time to the closest value that breaks fewer conditions."""
        while broken := self.broken(binding):
            now, names = (
                binding.values,
                sorted({name for c in broken if isinstance(c, Condition) for name in c.symbols}),
            )
            moves = [(name, now[name] + step) for step in _NEARBY for name in names]
            moves += [(name, now[other]) for name in names for other in names]
            trials = (Binding(now | {name: size}) for name, size in moves if size >= self.lows[name])
            better = (
                trial
                for trial in trials
                if any(_holds(trial, condition) for condition in broken) and len(self.broken(trial)) < len(broken)
            )
            if (found := next(better, None)) is None:
                return None
            binding = found
        return binding

    def is_affordable(self, binding: Binding) -> bool:
        def count(shape: Shape) -> int:
            """As if no size were 0: a kernel may loop over the others."""
            return math.prod(max(binding.size(size), 1) for size in shape if binding.covers(size))

        return all(count(shape) <= most for shape, most in self._limits)


def _holds(binding: Binding, condition: Truth) -> bool:
    try:
        return not binding.covers(condition) or binding.holds(condition)
    except ZeroDivisionError:
        return False
