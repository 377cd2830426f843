"""Which examples to try: the corners that chance must not miss, and random draws."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from opgraph.dims import same
from opgraph.testing.examples import Recipe, Template
from opgraph.testing.feeds import AT_KINKS, Flavour

# Added to a symbol's lowest value. The long ones lie about vector widths, CUDA blocks and small-tensor thresholds.
_SHORT = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 9)
_LONG = (15, 16, 17, 31, 32, 33, 64, 65, 128, 129, 256, 257, 515, 1025, 2051, 4099)
_VERY_LONG = 16411
_GENTLE = (Flavour.TIES, Flavour.PLAIN, Flavour.POSITIVE, Flavour.WIDE)
_Item = TypeVar("_Item")


def draw(templates: Sequence[Template], choose: Callable[[int], int]) -> Recipe:
    """`choose(n)` is below n, and lower choices make a simpler recipe."""
    template = templates[choose(len(templates))]
    extras = [_SHORT[choose(len(_SHORT))] for _ in template.space.names]
    for _ in range(2):
        if extras and choose(8) == 7:
            extras[choose(len(extras))] = _LONG[choose(len(_LONG))]
    return Recipe(template, tuple(extras), Flavour(choose(len(Flavour))), choose(16))


def draw_gentle(templates: Sequence[Template], choose: Callable[[int], int]) -> Recipe:
    """A small recipe with ordinary values, for a gradient."""
    template = templates[choose(len(templates))]
    extras = [min(_SHORT[choose(len(_SHORT))], 5) for _ in template.space.names]
    return _gentle(template, extras, _GENTLE[choose(len(_GENTLE))], choose(16))


def corners(templates: Sequence[Template]) -> Iterator[Recipe]:
    """Each size at its lowest, odd and even; and each flavour, from another one on for each template."""

    def of(position: int, template: Template) -> Iterator[Recipe]:
        count = len(template.space.names)
        sizes = [(extra,) * count for extra in range(4)] + _one_apart(count, (0, 1, 3)) + _one_apart(count, (1, 0), 3)
        by_size = [Recipe(template, extras, Flavour.PLAIN, 0) for extras in dict.fromkeys(sizes)]
        flavours = _rotated(list(Flavour), 4 * position)
        by_flavour = [Recipe(template, unequal_sizes(template), flavour, 1) for flavour in flavours]
        by_flavour += [Recipe(template, _roomy_sizes(template), flavour, 2) for flavour in flavours]
        return _in_turn([by_size, by_flavour])

    return _in_turn(itertools.starmap(of, enumerate(templates)))


def variant_corners(variants: Sequence[Template], is_thorough: bool) -> Iterator[Recipe]:
    """A few for each: sizes that all differ, landmarks, and then awkward values and the lowest sizes."""

    def of(template: Template) -> list[Recipe]:
        roomy, count = _roomy_sizes(template), len(template.space.names)
        listed = [(unequal_sizes(template), Flavour.WIDE), (roomy, Flavour.LANDMARKS), (roomy, Flavour.SPECIAL)]
        listed += [(roomy, Flavour.LARGE), ((1,) * count, Flavour.PLAIN), ((0,) * count, Flavour.PLAIN)]
        return [Recipe(template, extras, flavour, 0) for extras, flavour in listed[: None if is_thorough else 2]]

    return _in_turn(map(of, variants))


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


def long_variant_corners(variants: Sequence[Template]) -> Iterator[Recipe]:
    """For each narrow dtype, a long first axis and a long last one, along which a sum may stall or overflow."""
    for template in variants:
        if [change.check for change in template.changes] == ["other dtypes"]:
            apart = _one_apart(len(template.space.names), (_LONG[-1],), others=1)
            is_narrow = any(x.dtype.itemsize <= 2 for x in template.graphs[-1].inputs.values())
            yield from (Recipe(template, extras, Flavour.POSITIVE, 0) for extras in apart[:1] + apart[-1:] if is_narrow)


def gentle_corners(templates: Sequence[Template]) -> Iterator[Recipe]:
    """For gradients: few of one thing and many of another, so that indices repeat and operands broadcast."""

    def of(template: Template) -> list[Recipe]:
        count = len(template.space.names)
        sizes = [*_one_apart(count, (5, 1)), (0,) * count]
        flavours = itertools.cycle((Flavour.POSITIVE, Flavour.PLAIN))
        first = [_gentle(template, unequal_sizes(template), Flavour.PLAIN, 0)]
        wide = [_gentle(template, _roomy_sizes(template), Flavour.WIDE, salt) for salt in range(3)]
        rest = [_gentle(template, extras, next(flavours), 0) for extras in sizes]
        return [*first, *wide[:1], *rest, *wide[1:]]

    return _in_turn(map(of, templates))


def harsh_corners(templates: Sequence[Template]) -> Iterator[Recipe]:
    """For gradients: exactly at kinks, and at inputs so large that a careless rule overflows.

    The flavours go round, so that all come up early. A narrow dtype starts with large inputs.
    """

    def of(position: int, template: Template) -> Iterator[Recipe]:
        kinks, large = _rotated(AT_KINKS, position // 2), _rotated((Flavour.LARGE, Flavour.HUGE), position // 2)
        is_narrow = any(x.dtype.itemsize == 2 for x in template.graphs[-1].inputs.values())
        flavours = list(_in_turn([large, kinks] if is_narrow or position % 2 else [kinks, large]))
        for salt, sizes in enumerate((_roomy_sizes(template), (2,) * len(template.space.names))):
            yield from (_gentle(template, sizes, flavour, salt) for flavour in flavours)

    first = [_gentle(templates[0], _roomy_sizes(templates[0]), flavour, 0) for flavour in (*AT_KINKS, Flavour.HUGE)]
    return itertools.chain(first, _in_turn(itertools.starmap(of, enumerate(templates))))


def unequal_sizes(template: Template) -> tuple[int, ...]:
    """Small sizes that differ from their neighbours, so that one axis cannot pass for another."""
    return tuple((3, 4, 2)[position % 3] for position in range(len(template.space.names)))


def _roomy_sizes(template: Template) -> tuple[int, ...]:
    """Enough elements to hold each landmark."""
    return {1: (20,), 2: (4, 5)}.get(len(template.space.names)) or unequal_sizes(template)


def _gentle(template: Template, extras: Sequence[int], flavour: Flavour, salt: int) -> Recipe:
    """With an empty input, no result shows whether the others are in the operator's domain, so they are positive."""
    sizes = [size for x in template.graphs[0].inputs.values() for size in x.type.shape or ()]
    is_empty = 0 in extras or any(same(size, 0) for size in sizes)
    return Recipe(template, tuple(extras), Flavour.POSITIVE if is_empty else flavour, salt)


def _one_apart(count: int, extras: Sequence[int], others: int = 2) -> list[tuple[int, ...]]:
    return [tuple(extra if i == apart else others for i in range(count)) for extra in extras for apart in range(count)]


def _rotated(items: Sequence[_Item], places: int) -> list[_Item]:
    return [*items[places % len(items) :], *items[: places % len(items)]]


def _in_turn(lists: Iterable[Iterable[_Item]]) -> Iterator[_Item]:
    return (item for row in itertools.zip_longest(*lists) for item in row if item is not None)
