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
from opgraph.testing import recipes
from opgraph.testing.examples import Example, Recipe, Template, cropped, make
from opgraph.testing.faults import Fault
from opgraph.testing.feeds import data_inputs
from opgraph.testing.spec_types import input_specs

_THOROUGH = 200  # examples, from which on each variant gets more of its own, and some sizes are very long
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
        self._bases = [template for template in templates if not template.changes]
        self._variants = [template for template in templates if template.changes]
        self._templates = self._bases * (1 + len(self._variants) // max(len(self._bases), 1)) + self._variants
        self._check, self._seed = check, seed
        self._verdicts: dict[Recipe, bool] = {}  # a kernel with state may not fail twice, which Hypothesis needs
        self._smallest: Failure | None = None
        self._shrinks = 0

    def run(self, examples: int) -> Failure | None:
        """Corners come first, since chance must not miss them. In a thorough run, the variants' come on top."""
        is_thorough = examples >= _THOROUGH
        self._try(recipes.corners(self._bases), (examples + 1) // 2)
        rest = max(examples - len(self._verdicts) - examples // 10, 1)
        self._try(recipes.variant_corners(self._variants, is_thorough))
        self._draw(rest if is_thorough else max(rest - len(self._variants), rest // 3, 1), recipes.draw)
        self._try(recipes.long_corners(self._bases, is_thorough), examples // 10)
        self._try(recipes.long_variant_corners(self._variants) if is_thorough else ())
        return self._smallest and self._simplified(self._cropped(self._smallest))

    def run_for_gradient(self, examples: int) -> Failure | None:
        """Small examples, with no NaN: an eighth as many ordinary ones, and then those at kinks and large inputs."""
        self._try(recipes.gentle_corners(self._bases), max(examples // 16, 1))
        self._try(recipes.gentle_corners(self._variants), len(self._variants))
        self._try(recipes.harsh_corners([*self._bases, *self._variants]), max(examples // 4, 6))
        self._draw(max(examples // 16, 1), recipes.draw_gentle)
        return self._smallest and self._simplified(self._cropped(self._smallest))

    def _try(self, listed: Iterable[Recipe], most: int | None = None) -> None:
        """So many that are new, unless one has failed."""
        for recipe in itertools.islice((recipe for recipe in listed if recipe not in self._verdicts), most):
            if self._smallest or self._fails(recipe):
                return

    def _draw(self, count: int, draw_recipe: Callable[[Sequence[Template], Callable[[int], int]], Recipe]) -> None:
        """Hypothesis keeps near what it has tried, so independent draws make up a third."""

        @strategies.composite
        def drawn(draw: strategies.DrawFn) -> Recipe:
            return draw_recipe(self._templates, functools.partial(_choose, draw))

        if self._smallest:
            return
        goal, choose = len(self._verdicts) + count, random.Random(self._seed).randrange
        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=max(count * 2 // 3, 1),
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            verbosity=hypothesis.Verbosity.quiet,
        )
        with contextlib.suppress(hypothesis.errors.NoSuchExample):
            hypothesis.find(drawn(), self._fails, settings=settings, random=random.Random(self._seed))
        self._try((draw_recipe(self._templates, choose) for _ in range(3 * count)), max(goal - len(self._verdicts), 0))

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
