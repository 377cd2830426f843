"""Looks for an example that fails, with Hypothesis, and makes it small."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterable, Sequence

import attrs
import hypothesis
import numpy as np
from hypothesis import strategies

from opgraph import dtypes
from opgraph.testing.examples import (
    Example,
    Recipe,
    Template,
    corners,
    cropped,
    draw_recipe,
    gentle_corners,
    long_corners,
    make,
)
from opgraph.testing.faults import Fault
from opgraph.testing.feeds import data_inputs
from opgraph.testing.spec_types import input_specs

_SHRINKS = 100  # runs spent on sizes, and as many again on values


@attrs.frozen
class Failure:
    example: Example
    fault: Fault

    @property
    def size(self) -> int:
        return sum(feed.size + sum(feed.shape) for feed in self.example.feeds.values())


def _choose(draw: strategies.DrawFn, limit: int) -> int:
    """By tossing coins. Into integers, Hypothesis mixes the constants of whichever modules are loaded, so that a
    seed would give other examples in another process; and it keeps a list of those on disk."""
    count = (limit - 1).bit_length()
    count += 2 * (limit != 1 << count)  # so that the choices are about as likely
    return sum(draw(strategies.booleans()) << place for place in reversed(range(count))) * limit >> count


class Search:
    """`check` raises a Fault for an example that fails."""

    def __init__(self, templates: Sequence[Template], check: Callable[[Example], None], seed: int) -> None:
        self._templates, self._check, self._seed = templates, check, seed
        self._verdicts: dict[Recipe, bool] = {}  # a kernel with state may not fail twice, which Hypothesis needs
        self._smallest: Failure | None = None
        self._shrinks = 0

    def run(self, examples: int, gentle: bool = False) -> Failure | None:
        """Corners come first. Hypothesis then keeps near what it has tried, so independent draws make up the rest."""
        templates, choose = self._templates, random.Random(self._seed).randrange
        self._try(gentle_corners(templates) if gentle else corners(templates), (examples + 1) // 2)
        if not self._smallest:
            self._draw(max((examples - len(self._verdicts)) * 2 // 3, 1), gentle)
        if not gentle:
            long = long_corners(templates, very_long=examples >= 200)
            self._try(long, min(examples // 10, examples - len(self._verdicts)))
        self._try((draw_recipe(templates, choose, gentle) for _ in range(examples)), examples - len(self._verdicts))
        return self._smallest and self._simplified(self._cropped(self._smallest))

    def _try(self, recipes: Iterable[Recipe], most: int) -> None:
        """So many that are new, unless one has failed."""
        for recipe in itertools.islice((recipe for recipe in recipes if recipe not in self._verdicts), max(most, 0)):
            if self._smallest or self._fails(recipe):
                return

    def _draw(self, count: int, gentle: bool) -> None:
        @strategies.composite
        def recipes(draw: strategies.DrawFn) -> Recipe:
            return draw_recipe(self._templates, functools.partial(_choose, draw), gentle)

        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=count,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(hypothesis.errors.NoSuchExample):
            hypothesis.find(recipes(), self._fails, settings=settings, random=random.Random(self._seed))

    def _fails(self, recipe: Recipe) -> bool:
        if recipe not in self._verdicts:
            self._shrinks += self._smallest is not None
            example = make(recipe, self._seed) if self._shrinks <= _SHRINKS else None
            failure = example and self._failure(example)
            self._verdicts[recipe] = failure is not None
            if failure and (not self._smallest or failure.size < self._smallest.size):
                self._smallest = failure
        return self._verdicts[recipe]

    def _failure(self, example: Example) -> Failure | None:
        try:
            self._check(example)
        except Fault as fault:
            return Failure(example, fault)
        return None

    def _fails_alike(self, example: Example | None, failure: Failure) -> Failure | None:
        found = example and self._failure(example)
        return found if found and found.fault.check == failure.fault.check else None

    def _cropped(self, failure: Failure) -> Failure:
        """Hypothesis draws new values with new sizes. This keeps the values, and cuts off what does not matter."""
        for name, low in failure.example.template.space.lows.items():
            while (size := failure.example.binding.values[name]) > low:
                cuts = {*((size - low) >> shift for shift in range(size.bit_length())), 2, size - low - 1}
                smaller = (
                    cropped(failure.example, name, size - cut, from_end)
                    for cut in sorted(cuts, reverse=True)
                    if 0 < cut <= size - low
                    for from_end in (False, True)
                )
                if not (found := next(filter(None, (self._fails_alike(x, failure) for x in smaller)), None)):
                    break
                failure = found
        return failure

    def _simplified(self, failure: Failure) -> Failure:
        """Makes ever shorter stretches of values 0, or else whole, wherever the same check still fails."""
        template, budget = failure.example.template, _SHRINKS
        for name, spec in input_specs(template.case).items():
            if spec.values is not None or spec.span or name not in data_inputs(template.graphs[-1]):
                continue
            stretches = [(0, failure.example.feeds[name].size)]
            for start, stop in stretches:
                old = failure.example.feeds[name]
                part = old.ravel()[start:stop]
                is_last = stop - start == 1 and old.dtype in dtypes.FLOATS
                for simpler in (np.zeros_like(part), np.round(part))[: 1 + is_last]:
                    if simpler.tobytes() == part.tobytes() or (budget := budget - 1) < 0:
                        break
                    new = old.copy()
                    new.flat[start:stop] = simpler
                    feeds = failure.example.feeds | {name: new}
                    if found := self._fails_alike(attrs.evolve(failure.example, feeds=feeds), failure):
                        failure = found
                        break
                else:
                    middle = (start + stop) // 2
                    stretches += [(start, middle), (middle, stop)] * (stop - start > 1)
        return failure
