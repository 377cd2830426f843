"""Bounds on a size, from the bounds on its symbols."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from opgraph.dims.expr import Atom, Expr, Monomial, Size

Bound: TypeAlias = int | float  # a float only when it is infinite
Interval: TypeAlias = tuple[Bound, Bound]
Ranges: TypeAlias = Mapping[Atom, Interval]  # what is known beyond the atoms' own definitions

EVERYTHING: Interval = (-math.inf, math.inf)
_NO_RANGES: Ranges = {}
_HUGE = 2**512  # bounds past this are dropped: Python cannot add a very large int to infinity


def bounds(size: Size, ranges: Ranges = _NO_RANGES) -> Interval:
    if not isinstance(size, Expr):
        return _loosened(size, size)
    low, high = _loosened(size.constant, size.constant)
    for monomial, k in size.terms:
        term = monomial_bounds(monomial, ranges)
        term_low, term_high = term if k == 1 else _times(term, _loosened(k, k))
        low, high = low + term_low, high + term_high
    return low, high


def monomial_bounds(monomial: Monomial, ranges: Ranges = _NO_RANGES) -> Interval:
    result = atom_bounds(monomial[0], ranges)
    for atom in monomial[1:]:
        result = _times(result, atom_bounds(atom, ranges))
    return result


def atom_bounds(atom: Atom, ranges: Ranges = _NO_RANGES) -> Interval:
    if atom.kind == "symbol":
        return ranges.get(atom) or (0, math.inf)
    args = [bounds(arg, ranges) for arg in atom.args]
    lows, highs = zip(*args)
    if atom.kind == "floordiv":
        own = _quotient(*args)
    elif atom.kind == "min":
        own = min(lows), min(highs)
    elif atom.kind == "max":
        own = max(lows), max(highs)
    else:
        own = max(lows) if min(lows) >= 1 else 0, max(0, *highs)
    return intersect(own, ranges.get(atom, EVERYTHING))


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
