"""Bounds on a size, from the bounds on its symbols."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from opgraph.dims.expr import Atom, Expr, Monomial, Size

Bound: TypeAlias = int | float  # a float only when it is infinite
Interval: TypeAlias = tuple[Bound, Bound]

EVERYTHING: Interval = (-math.inf, math.inf)
_HUGE = 2**512  # bounds past this are dropped: Python cannot add a very large int to infinity


class Ranges:
    """What is known of some atoms beyond their own definitions."""

    def __init__(self, known: Mapping[Atom, Interval] | None = None) -> None:
        self.known = dict(known or {})
        self.derived: dict[Atom, Interval] = {}  # the bounds worked out so far: a formula may repeat an atom often

    def narrow(self, atom: Atom, to: Interval) -> Interval:
        self.known[atom] = intersect(to, atom_bounds(atom, self))
        self.derived.clear()
        return self.known[atom]


def bounds(size: Size, ranges: Ranges | None = None) -> Interval:
    if not isinstance(size, Expr):
        return _loosened(size, size)
    low, high = _loosened(size.constant, size.constant)
    for monomial, k in size.terms:
        term = monomial_bounds(monomial, ranges)
        term_low, term_high = term if k == 1 else _times(term, _loosened(k, k))
        low, high = low + term_low, high + term_high
    return low, high


def monomial_bounds(monomial: Monomial, ranges: Ranges | None = None) -> Interval:
    result = atom_bounds(monomial[0], ranges)
    for atom in monomial[1:]:
        result = _times(result, atom_bounds(atom, ranges))
    return result


def atom_bounds(atom: Atom, ranges: Ranges | None = None) -> Interval:
    if ranges is None:
        own: Interval = atom.own_bounds or _by_definition(atom, None)
        atom.own_bounds = own
        return own
    found = ranges.derived.get(atom)
    if found is None:
        found = ranges.derived[atom] = intersect(_by_definition(atom, ranges), ranges.known.get(atom, EVERYTHING))
    return found


def _by_definition(atom: Atom, ranges: Ranges | None) -> Interval:
    if atom.kind == "symbol":
        return 0, math.inf
    args = [bounds(arg, ranges) for arg in atom.args]
    lows, highs = zip(*args)
    if atom.kind == "floordiv":
        return _quotient(*args)
    if atom.kind == "min":
        return min(lows), min(highs)
    if atom.kind == "max":
        return max(lows), max(highs)
    return max(lows) if min(lows) >= 1 else 0, max(0, *highs)


def intersect(a: Interval, b: Interval) -> Interval:
    return max(a[0], b[0]), min(a[1], b[1])


def _loosened(low: Bound, high: Bound) -> Interval:
    return -math.inf if low < -_HUGE else min(low, _HUGE), math.inf if high > _HUGE else max(high, -_HUGE)


def _times(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return _loosened(min(corners), max(corners))


def _quotient(numerator: Interval, divisor: Interval) -> Interval:
    if divisor[0] < 0:
        return EVERYTHING
    least, most = max(divisor[0], 1), max(divisor[1], 1)  # where the divisor is 0, the quotient has no value

    def divide(n: Bound, d: Bound) -> Bound:
        if isinstance(n, float):
            return n
        return n // d if isinstance(d, int) else -(n < 0)

    low, high = numerator
    return min(divide(low, least), divide(low, most)), max(divide(high, least), divide(high, most))
