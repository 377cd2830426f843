"""The examples that `check_op` tries, and how each is made from a recipe."""

from __future__ import annotations

import functools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph.builder import Graph
from opgraph.dims import Binding
from opgraph.dtypes import FLOATS
from opgraph.errors import GraphError
from opgraph.testing.feeds import Feeds, Flavour, disturbed, draw_feeds, with_free_data
from opgraph.testing.landmarks import landmarks
from opgraph.testing.sizes import SizeSpace
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_types import build_both, input_specs

_MANY_ELEMENTS = 1000


@attrs.frozen(eq=False)
class Change:
    """One way to vary a case. `apply` gives the cases that it may become, the likeliest first."""

    check: str  # the name by which it is skipped
    subject: str  # what it changes: an attribute, or an input, or an input's dtype
    heading: str  # with the value, words for it: "axis=" and "0"
    value: str
    apply: Callable[[Case], Iterator[Case]]
    must_work: bool = True  # the operator declares it, so its rule may refuse it, but must not crash

    @property
    def label(self) -> str:
        return self.heading + self.value


class Template:
    """A case, ready to be drawn from. `changes` made it from one that was given, found or guessed."""

    def __init__(self, case: Case, reference: Any = None, changes: Sequence[Change] = ()) -> None:
        self.graphs = build_both(case)
        self.case, self.changes, self._reference = with_free_data(case, self.graphs[-1]), changes, reference
        if self.case is not case:
            self.graphs = build_both(self.case)
        self.op = self.graphs[0].draft.nodes[-1].op
        self.space = SizeSpace(self.graphs[0])

    def varied(self, case: Case, change: Change) -> Template:
        return Template(case, self._reference, (*self.changes, change))

    @functools.cached_property
    def landmarks(self) -> Sequence[float]:
        return landmarks(self.op, self._reference)


@attrs.frozen
class Recipe:
    """All that decides an example."""

    template: Template
    extras: tuple[int, ...]  # for each symbol
    flavour: Flavour
    salt: int


@attrs.frozen(eq=False)
class Example:
    template: Template
    graph: Graph
    binding: Binding
    feeds: Feeds
    before: tuple[Binding, Feeds] | None  # a run at other sizes
    flavour: Flavour

    @property
    def earlier(self) -> list[Feeds]:
        """What each kernel runs on first. Large examples are slow, so only those of one flavour get all of it."""
        is_brief = self.flavour != Flavour.TIES and sum(feed.size for feed in self.feeds.values()) > _MANY_ELEMENTS
        same_sizes = [] if is_brief else disturbed(self.template.case, self.template.graphs[-1], self.feeds)
        return [self.before[1], *same_sizes] if self.before else same_sizes


def make(recipe: Recipe, seed: int) -> Example | None:
    """None if no sizes near those asked for will do."""
    template, case = recipe.template, recipe.template.case
    key = zlib.crc32(repr((case.name, recipe.extras, int(recipe.flavour), recipe.salt, seed)).encode())
    rng = np.random.default_rng(key)
    if (binding := _fit(template, recipe.extras)) is None:
        return None
    feeds = draw_feeds(case, template.graphs[-1], binding, rng, recipe.flavour, template.landmarks)
    if not _in_range(case, binding, feeds):
        return None
    other = _fit(template, [extra + 1 if extra < 3 else min(extra - 1, 4) for extra in recipe.extras])
    before = None
    if other and other.values != binding.values:
        other_feeds = draw_feeds(case, template.graphs[-1], other, rng, Flavour.PLAIN)
        before = (other, other_feeds) if _in_range(case, other, other_feeds) else None
    return Example(template, template.graphs[key % len(template.graphs)], binding, feeds, before, recipe.flavour)


def cropped(example: Example, symbol: str, size: int, from_end: bool) -> Example | None:
    """The example with a symbol made smaller, and with the values that still fit."""
    template, binding = example.template, Binding(example.binding.values | {symbol: size})
    if template.space.broken(binding) or not _holds_values(template.case, binding):
        return None
    g, specs = template.graphs[-1], input_specs(template.case)
    feeds = draw_feeds(template.case, g, binding, np.random.default_rng(0))
    for name, old in example.feeds.items():
        shape = feeds[name].shape
        if g[name].type.shape is None:
            feeds[name] = old
        elif name in specs and specs[name].values is None and all(map(operator.le, shape, old.shape)):
            kept = old[tuple(slice(was - now, was) if from_end else slice(now) for now, was in zip(shape, old.shape))]
            is_valid = _in_range(template.case, binding, {name: kept})
            feeds[name] = np.array(kept) if is_valid else feeds[name]
    return attrs.evolve(example, binding=binding, feeds=feeds) if _in_range(template.case, binding, feeds) else None


def _in_range(case: Case, binding: Binding, feeds: Feeds) -> bool:
    """A range may be empty, as `0..N` is where N is 0."""
    for name, spec in input_specs(case).items():
        if name in feeds and feeds[name].size and (bounds := spec.bounds(binding)):
            low, high = np.array(bounds, float).astype(spec.dtype) if spec.dtype in FLOATS else bounds
            least, most = feeds[name].min().item(), feeds[name].max().item()
            if not (low <= least and (most <= high if spec.dtype in FLOATS else most < high)):
                return False
    return True


def _holds_values(case: Case, binding: Binding) -> bool:
    """A value that is a formula may outgrow its dtype, as N does an int8."""
    try:
        for spec in input_specs(case).values():
            if spec.has_formulas:
                spec.array(binding)
    except GraphError:
        return False
    return True


def _fit(template: Template, extras: Sequence[int]) -> Binding | None:
    """Halves the other sizes before the longest, until the tensors are small enough and hold their values."""
    space, sizes = template.space, dict(zip(template.space.names, extras))
    while (binding := space.nearest(space.above_lows(sizes))) is not None:
        is_smallest = not any(sizes.values())
        if (is_smallest or space.is_affordable(binding)) and _holds_values(template.case, binding):
            return binding
        if is_smallest:
            break
        longest, *others = sorted(sizes, key=sizes.__getitem__, reverse=True)
        sizes[others[0] if others and sizes[others[0]] > 1 else longest if sizes[longest] else others[0]] //= 2
    return None
