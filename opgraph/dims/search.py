"""Finds values for symbols that meet conditions: sizes to test an operator at, or to try a model with."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from opgraph.dims.binding import Binding
from opgraph.dims.condition import Comparison, Condition, Truth, map_sizes, parts_of
from opgraph.dims.expr import substitute, symbol
from opgraph.dims.facts import Facts

_TRIES = 30_000  # of one search
_REACH = 1024  # further from the preferred value than this, only the numbers in the conditions are tried


def is_met(truth: Truth, binding: Binding) -> bool:
    """Whether a condition holds. One that divides by 0 does not; one with a symbol that has no value is let pass."""
    try:
        return not binding.covers(truth) or binding.holds(truth)
    except ZeroDivisionError:
        return False


def nearest_sizes(
    truths: Iterable[Truth], preferred: Mapping[str, int], fixed: Mapping[str, int] | None = None
) -> dict[str, int] | None:
    """Values near the preferred ones that meet the conditions, or None if it finds none. Earlier symbols move last.

    The `fixed` symbols never move. A condition with a symbol that is in neither table is ignored.
    """
    sizes = {**preferred, **(fixed or {})}
    about: dict[str, list[Condition]] = defaultdict(list)
    for truth in (_given(truth, fixed or {}) for truth in truths):
        if truth is False:
            return None
        if isinstance(truth, Condition) and truth.symbols <= sizes.keys():
            for name in truth.symbols:
                about[name].append(truth)
    search, start = _Search(about, preferred), Binding(sizes)
    for group in _groups(about, {name: place for place, name in enumerate(preferred)}):
        if not all(is_met(condition, start) for name in group for condition in about[name]):
            if (found := search.solve(group)) is None:
                return None
            sizes |= found
    return sizes


class _Search:
    """Backtracking: each symbol in turn takes the nearest value that the earlier ones leave open."""

    def __init__(self, about: Mapping[str, list[Condition]], preferred: Mapping[str, int]) -> None:
        self._about, self._preferred, self._tries = about, preferred, _TRIES

    def solve(self, names: list[str]) -> dict[str, int] | None:
        chosen: dict[str, int] = {}
        options = [self._options(names[0], chosen)]
        while options:
            name = names[len(options) - 1]
            chosen.pop(name, None)
            if (size := next(options[-1], None)) is None:
                options.pop()
                continue
            chosen[name] = size
            if len(options) == len(names):
                return chosen
            options.append(self._options(names[len(options)], chosen))
        return None

    def _options(self, name: str, chosen: Mapping[str, int]) -> Iterator[int]:
        truths = [_given(condition, chosen) for condition in self._about[name]]
        if any(truth is False for truth in truths):
            return
        own = [truth for truth in truths if isinstance(truth, Condition) and truth.symbols == {name}]
        self._tries -= 20  # the substitutions above cost as much as so many evaluations
        for size in _candidates(name, self._preferred[name], own, truths):
            self._tries -= 1
            if self._tries < 0:
                return
            binding = Binding({name: size})
            if all(is_met(condition, binding) for condition in own):
                yield size


def _candidates(name: str, preferred: int, own: list[Condition], truths: list[Truth]) -> Iterator[int]:
    """The values within a symbol's own bounds, nearest first. An empty size comes last, unless it is preferred."""
    facts = Facts()
    for part in (part for condition in own for part in parts_of(condition, "and")):
        is_equality = isinstance(part, Comparison) and part.relation == "=="
        facts.add((part.size >= 0) & (part.size <= 0) if is_equality else part)  # type: ignore[attr-defined]
    low, high = facts.bounds(symbol(name))
    if low > high:
        return
    start = int(min(max(preferred, low), high))
    yield start
    above, below = range(start + 1, int(min(high, start + _REACH)) + 1), range(start - 1, 0, -1)[:_REACH]
    nearby = itertools.chain.from_iterable(itertools.zip_longest(above, below[: int(start - low)]))
    yield from filter(None, nearby)
    numbers = sorted({int(number) for truth in truths for number in re.findall(r"\b\d+", str(truth))})
    yield from (size for number in numbers for size in (number, number + 1) if abs(size - start) > _REACH)
    if start:
        yield 0


def _groups(about: Mapping[str, list[Condition]], places: Mapping[str, int]) -> Iterator[list[str]]:
    """The sets of symbols that conditions tie together, each of which can be solved alone."""
    seen: set[str] = set()
    for first in places:
        if first in about and first not in seen:
            seen.add(first)
            group = [first]
            for name in group:  # it grows
                tied = set[str]().union(*(condition.symbols for condition in about[name])) - seen
                seen |= tied
                group += tied
            yield sorted(group, key=places.__getitem__)


def _given(truth: Truth, sizes: Mapping[str, int]) -> Truth:
    if not isinstance(truth, Condition) or not any(name in sizes for name in truth.symbols):
        return truth
    try:
        return map_sizes(truth, lambda size: substitute(size, sizes))
    except ZeroDivisionError:
        return False
