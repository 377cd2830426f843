"""The examples that `check_op` tries: what to draw, and what is drawn."""

from __future__ import annotations

import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence

import attrs
import numpy as np

from opgraph.builder import Graph
from opgraph.dims import Binding, same
from opgraph.dtypes import FLOATS
from opgraph.testing.feeds import Feeds, Flavour, disturbed, draw_feeds, with_free_data
from opgraph.testing.sizes import SizeSpace
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_types import build_both, input_specs

# Added to a symbol's lowest value. The long ones lie about vector widths, CUDA blocks and small-tensor thresholds.
_SHORT = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9)
_LONG = (15, 16, 17, 31, 32, 33, 64, 65, 128, 129, 256, 257, 515, 1025, 2051, 4099)
_VERY_LONG = 16411


class Template:
    """A case, ready to be drawn from."""

    def __init__(self, case: Case) -> None:
        self.case = with_free_data(case, build_both(case)[-1])
        self.graphs = build_both(self.case)
        self.space = SizeSpace(self.graphs[0])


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

    @property
    def earlier(self) -> list[Feeds]:
        """What each kernel runs on first."""
        same_sizes = disturbed(self.template.case, self.template.graphs[-1], self.feeds)
        return [self.before[1], *same_sizes] if self.before else same_sizes


def make(recipe: Recipe, seed: int) -> Example | None:
    """None if no sizes near those asked for will do."""
    template, case = recipe.template, recipe.template.case
    key = zlib.crc32(repr((case.name, recipe.extras, int(recipe.flavour), recipe.salt, seed)).encode())
    rng = np.random.default_rng(key)
    if (binding := _fit(template, recipe.extras)) is None:
        return None
    feeds = draw_feeds(case, template.graphs[-1], binding, rng, recipe.flavour)
    if not _in_range(case, binding, feeds):
        return None
    other = _fit(template, [extra + 1 if extra < 3 else min(extra - 1, 4) for extra in recipe.extras])
    before = None
    if other and other.values != binding.values:
        other_feeds = draw_feeds(case, template.graphs[-1], other, rng, Flavour.PLAIN)
        before = (other, other_feeds) if _in_range(case, other, other_feeds) else None
    return Example(template, template.graphs[key % len(template.graphs)], binding, feeds, before)


def cropped(example: Example, symbol: str, size: int, from_end: bool) -> Example | None:
    """The example with a symbol made smaller, and with the values that still fit."""
    template, binding = example.template, Binding(example.binding.values | {symbol: size})
    if template.space.broken(binding):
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


def _fit(template: Template, extras: Sequence[int]) -> Binding | None:
    """Halves the other sizes before the longest, until the tensors are small enough."""
    space, sizes = template.space, dict(zip(template.space.names, extras))
    while True:
        binding = space.nearest(space.above_lows(sizes))
        if binding is None or not any(sizes.values()) or space.is_affordable(binding):
            return binding
        longest, *others = sorted(sizes, key=sizes.__getitem__, reverse=True)
        sizes[others[0] if others and sizes[others[0]] > 1 else longest if sizes[longest] else others[0]] //= 2


def draw_recipe(templates: Sequence[Template], choose: Callable[[int], int], gentle: bool) -> Recipe:
    """`choose(n)` is below n, and lower choices make a simpler recipe. A `gentle` one is small, and has no NaN."""
    template = templates[choose(len(templates))]
    extras = [_SHORT[choose(len(_SHORT))] for _ in template.space.names]
    if gentle:
        return _gentle(template, [min(extra, 5) for extra in extras], Flavour(choose(Flavour.WIDE + 1)), choose(16))
    for _ in range(2):
        if extras and choose(8) == 7:
            extras[choose(len(extras))] = _LONG[choose(len(_LONG))]
    return Recipe(template, tuple(extras), Flavour(choose(len(Flavour))), choose(16))


def corners(templates: Sequence[Template]) -> Iterator[Recipe]:
    """Small recipes that chance must not miss: each size at its lowest, odd and even; and each flavour."""

    def of(template: Template) -> Iterator[Recipe]:
        count = len(template.space.names)
        sizes = [(extra,) * count for extra in range(4)] + _one_apart(count, (0, 1, 3)) + _one_apart(count, (1, 0), 3)
        by_size = [Recipe(template, extras, Flavour.PLAIN, 0) for extras in dict.fromkeys(sizes)]
        by_flavour = [Recipe(template, (3,) * count, flavour, salt) for salt in (1, 2) for flavour in Flavour]
        return _in_turn([by_size, by_flavour])

    return _in_turn([list(of(template)) for template in templates])


def long_corners(templates: Sequence[Template], very_long: bool) -> Iterator[Recipe]:
    """Each size in turn past a threshold, a block and a vector. Very long ones can take seconds."""
    for extras in _one_apart(len(templates[0].space.names), (_VERY_LONG,) * very_long)[-2:]:
        yield Recipe(templates[0], extras, Flavour.PLAIN, 0)
    flavours = itertools.cycle((Flavour.PLAIN, Flavour.TIES, Flavour.NAN))
    for size, salt in itertools.product((4099, 257, 33), range(3)):
        for template in templates:
            for extras in _one_apart(len(template.space.names), (size,)):
                yield Recipe(template, extras, next(flavours), salt)
        next(flavours)


def gentle_corners(templates: Sequence[Template]) -> Iterator[Recipe]:
    """For gradients: few of one thing and many of another, so that indices repeat and operands broadcast."""

    def of(template: Template) -> list[Recipe]:
        count = len(template.space.names)
        sizes = [(3,) * count, *_one_apart(count, (5, 1)), (0,) * count]
        flavours = itertools.cycle((Flavour.PLAIN, Flavour.POSITIVE))
        first, *rest = (_gentle(template, extras, next(flavours), 0) for extras in sizes)
        return [first, *rest, *(_gentle(template, (5,) * count, Flavour.WIDE, salt) for salt in range(3))]

    return _in_turn([of(template) for template in templates])


def _gentle(template: Template, extras: Sequence[int], flavour: Flavour, salt: int) -> Recipe:
    """With an empty input, no result shows whether the others are in the operator's domain, so they are positive."""
    sizes = [size for x in template.graphs[0].inputs.values() for size in x.type.shape or ()]
    is_empty = 0 in extras or any(same(size, 0) for size in sizes)
    return Recipe(template, tuple(extras), Flavour.POSITIVE if is_empty else flavour, salt)


def _one_apart(count: int, extras: Sequence[int], others: int = 2) -> list[tuple[int, ...]]:
    return [tuple(extra if i == apart else others for i in range(count)) for extra in extras for apart in range(count)]


def _in_turn(lists: Sequence[Sequence[Recipe]]) -> Iterator[Recipe]:
    return (recipe for row in itertools.zip_longest(*lists) for recipe in row if recipe)
