"""min, max and broadcast in normal form."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Literal

from opgraph.dims.division import exact_terms
from opgraph.dims.expr import Expr, Size, compound, from_terms, key_of, lone_atoms, of_atom, terms_of
from opgraph.dims.interval import bounds
from opgraph.dims.limits import MAX_COMPARED_ARGUMENTS


def minimum(*sizes: Size) -> Size:
    return _extremum("min", sizes)


def maximum(*sizes: Size) -> Size:
    return _extremum("max", sizes)


def broadcast(*sizes: Size) -> Size:
    """The size that these sizes broadcast to: 0 if any is 0, and otherwise the largest."""
    args: list[Size] = []
    for size in sizes:
        atom = size.atom if isinstance(size, Expr) else None
        args.extend(atom.args if atom and atom.kind == "broadcast" else [size])
    constants = [arg for arg in args if not isinstance(arg, Expr)]
    if min(constants, default=1) <= 0:
        return 0
    largest = max(constants, default=1)
    kept = _sorted_once([arg for arg in args if isinstance(arg, Expr)] + [largest] * (largest > 1))
    return compound("broadcast", kept) if len(kept) > 1 else kept[0] if kept else 1


def without_redundant(args: list[Size], covers: Callable[[Size, Size], bool]) -> list[Size]:
    """Drop each argument that another one, which is kept, makes needless."""
    if len(args) > MAX_COMPARED_ARGUMENTS:
        return args
    kept: list[Size] = []
    for arg in args:
        if not any(covers(other, arg) for other in kept):
            kept = [other for other in kept if not covers(arg, other)] + [arg]
    return kept


def _extremum(kind: Literal["min", "max"], sizes: tuple[Size, ...]) -> Size:
    if not any(isinstance(size, Expr) for size in sizes):
        return min(sizes) if kind == "min" else max(sizes)
    sign = 1 if kind == "max" else -1
    flat = [arg for size in sizes for arg in _spread(kind, size)]
    args = _sorted_once(flat if len(flat) <= MAX_COMPARED_ARGUMENTS else sizes)
    args = without_redundant(args, lambda a, b: bounds((a - b) * sign)[0] >= 0)
    if len(args) == 1:
        return args[0]

    # What the arguments share moves outside: min(2*x + 1, 2*y + 3) is 2*min(x, y + 1) + 1.
    tables = [terms_of(arg) for arg in args]
    shared = from_terms({m: min(table.get(m, 0) for table in tables) for m in set().union(*tables)})
    args = [arg - shared for arg in args]
    scale = math.gcd(*(k for arg in args for k in terms_of(arg).values()))
    return compound(kind, _sorted_once(exact_terms(arg, scale) for arg in args)) * scale + shared


def _spread(kind: str, size: Size) -> list[Size]:
    """Sizes whose extremum is `size`: for min, `min(a, b) + 1` gives a + 1 and b + 1."""
    for atom, k in lone_atoms(size):
        if atom.kind in ("min", "max") and (atom.kind == kind) == (k > 0):
            rest = size - of_atom(atom) * k
            return [arg * k + rest for arg in atom.args]
    return [size]


def _sorted_once(sizes: Iterable[Size]) -> list[Size]:
    return sorted(dict.fromkeys(sizes), key=key_of)


def without_opposites(size: Size) -> Size:
    """Rewrite min(a, b) + max(a, b) as a + b. It comes of cutting an axis and joining the parts, as a roll does."""
    if isinstance(size, Expr) and len(size.terms) > 1:
        pairs = {
            (atom.kind, frozenset(map(key_of, atom.args)), k): atom
            for atom, k in lone_atoms(size)
            if len(atom.args) == 2
        }
        for (kind, args, k), least in pairs.items():
            if kind == "min" and (most := pairs.get(("max", args, k))):
                size = size + k * (sum(least.args) - of_atom(least) - of_atom(most))
    return size
