"""Shows that linear constraints have no integer solution, by Fourier-Motzkin elimination."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

Row: TypeAlias = dict[int, int]  # variable -> coefficient; variable 0 is the constant 1


class OutOfEffort(Exception):
    pass


class Effort:
    """How many more rows a search may make."""

    def __init__(self, rows: int) -> None:
        self._left = rows

    def spend(self, rows: int) -> None:
        self._left -= rows
        if self._left < 0:
            raise OutOfEffort


class _Contradiction(Exception):
    pass


def infeasible(zero: list[Row], nonnegative: list[Row], effort: Effort) -> bool:
    """True only if no integers make the first rows 0 and the second at least 0."""
    try:
        effort.spend(len(zero) + len(nonnegative))
        rows = _tightened(_without_equalities(zero, nonnegative))
        while rows:
            rows = _eliminate_one(rows, effort)
    except _Contradiction:
        return True
    return False


def _combine(a: Row, j: int, b: Row, k: int) -> Row:
    total = {variable: j * coefficient for variable, coefficient in a.items()}
    for variable, coefficient in b.items():
        total[variable] = total.get(variable, 0) + k * coefficient
    return {variable: coefficient for variable, coefficient in total.items() if coefficient}


def _content(row: Row) -> int:
    return math.gcd(*(coefficient for variable, coefficient in row.items() if variable))


def _without_equalities(zero: list[Row], nonnegative: list[Row]) -> list[Row]:
    zero = list(zero)
    while zero:
        row = zero.pop()
        scale, constant = _content(row), row.get(0, 0)
        if constant % scale if scale else constant:
            raise _Contradiction
        if not scale:
            continue
        pivot = min((variable for variable in row if variable), key=lambda variable: abs(row[variable]))
        k = row[pivot]
        zero, nonnegative = (
            [_combine(r, abs(k), row, -r[pivot] if k > 0 else r[pivot]) if pivot in r else r for r in rows]
            for rows in (zero, nonnegative)
        )
    return nonnegative


def _tightened(rows: Iterable[Row]) -> list[Row]:
    """Round each row as integers allow (2*x >= 1 becomes x >= 1), and keep the strongest of parallel rows."""
    strongest: dict[frozenset[tuple[int, int]], int] = {}
    for row in rows:
        scale, constant = _content(row), row.get(0, 0)
        if scale:
            direction = frozenset((variable, k // scale) for variable, k in row.items() if variable)
            strongest[direction] = min(constant // scale, strongest.get(direction, constant // scale))
        elif constant < 0:
            raise _Contradiction
    return [dict((*direction, (0, constant))) for direction, constant in strongest.items()]


def _eliminate_one(rows: list[Row], effort: Effort) -> list[Row]:
    below: Counter[int] = Counter()
    above: Counter[int] = Counter()
    scaled = set()
    for row in rows:
        for variable, k in row.items():
            (below if k > 0 else above)[variable] += 1
            if abs(k) > 1:
                scaled.add(variable)

    def cost(v: int) -> tuple[bool, int, int]:  # a variable whose coefficients are all 1 or -1 leaves without loss
        pairs = below[v] * above[v]
        return v in scaled and pairs > 0, pairs, v

    pivot = min((below.keys() | above.keys()) - {0}, key=cost)
    lower = [row for row in rows if row.get(pivot, 0) > 0]
    upper = [row for row in rows if row.get(pivot, 0) < 0]
    others = [row for row in rows if pivot not in row]
    effort.spend(len(others) + len(lower) * len(upper))
    if not lower or not upper:
        return others
    return _tightened(others + [_combine(a, -b[pivot], b, a[pivot]) for a in lower for b in upper])
