"""Refutes conditions: each monomial becomes a variable, tied to its meaning by linear rows and case splits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import attrs

from opgraph.dims.condition import Comparison, Condition, Junction
from opgraph.dims.expr import Atom, Monomial, Size, from_terms, of_atom, terms_of
from opgraph.dims.interval import Ranges, bounds, monomial_bounds
from opgraph.dims.limits import MAX_CASES, MAX_VARIABLES
from opgraph.dims.linear import Effort, Row, infeasible

_Choice: TypeAlias = "list[_System]"  # at least one of these holds


@attrs.frozen
class _System:
    zero: list[Row] = attrs.Factory(list)
    nonnegative: list[Row] = attrs.Factory(list)
    choices: list[_Choice] = attrs.Factory(list)


def contradictory(goal: Condition, facts: Iterable[Condition], ranges: Ranges, effort: Effort) -> bool:
    """True only if no sizes within `ranges` meet the goal and the facts. It may raise OutOfEffort."""
    problem = _Problem(ranges, effort)
    for condition in (goal, *facts):  # the goal comes first, so that its cases are split first
        problem.state(condition, problem.root)
        problem.define_new_variables()
    return problem.refute(problem.root)


class _Problem:
    def __init__(self, ranges: Ranges, effort: Effort) -> None:
        self.root = _System()
        self._ranges, self._effort = ranges, effort
        self._variables: dict[Monomial, int] = {(): 0}
        self._undefined: list[Monomial] = []
        self._cases_left = MAX_CASES

    def refute(self, system: _System) -> bool:
        self._cases_left -= 1
        if self._cases_left < 0:
            return False
        if infeasible(system.zero, system.nonnegative, self._effort):
            return True
        if not system.choices:
            return False
        first, *rest = system.choices
        return all(
            self.refute(_System(system.zero + case.zero, system.nonnegative + case.nonnegative, case.choices + rest))
            for case in first
        )

    def state(self, condition: Condition, system: _System) -> _System:
        match condition:
            case Junction(word="and"):
                for part in condition.parts:
                    self.state(part, system)
            case Junction():
                system.choices.append([self.state(part, _System()) for part in condition.parts])
            case Comparison(relation="!="):
                system.choices.append([self._case(condition.size - 1), self._case(-condition.size - 1)])
            case Comparison():
                (system.zero if condition.relation == "==" else system.nonnegative).append(self._row(condition.size))
        return system

    def define_new_variables(self) -> None:
        while self._undefined and len(self._variables) <= MAX_VARIABLES:
            monomial = self._undefined.pop(0)
            variable = from_terms({monomial: 1})
            low, high = monomial_bounds(monomial, self._ranges)
            if isinstance(low, int):
                self._always(variable - low)
            if isinstance(high, int):
                self._always(high - variable)
            if len(monomial) > 1:
                self._define_product(monomial)
            elif monomial[0].kind != "symbol":
                self._define_atom(monomial[0])

    def _define_atom(self, atom: Atom) -> None:
        value, args = of_atom(atom), atom.args
        if atom.kind == "floordiv":
            numerator, divisor = args
            if bounds(divisor, self._ranges)[0] >= 1:
                remainder = numerator - divisor * value
                self._always(remainder, divisor - 1 - remainder)
        elif atom.kind == "broadcast":
            empty = [self._case(-value, -arg) for arg in args]
            at_least = [gap for arg in args for gap in (arg - 1, value - arg)]
            self.root.choices.append(empty + [self._case(arg - value, *at_least) for arg in args])
        else:
            gaps = [arg - value if atom.kind == "min" else value - arg for arg in args]
            self._always(*gaps)
            self.root.choices.append([self._case(-gap) for gap in gaps])

    def _define_product(self, monomial: Monomial) -> None:
        for index, atom in enumerate(monomial):
            a, b = of_atom(atom), from_terms({monomial[:index] + monomial[index + 1 :]: 1})
            (a_low, a_high), (b_low, _) = bounds(a, self._ranges), bounds(b, self._ranges)
            if not isinstance(b_low, int):
                continue
            if isinstance(a_low, int):
                self._always((a - a_low) * (b - b_low))
            if isinstance(a_high, int):
                self._always((a_high - a) * (b - b_low))
            if index == 0 and min(a_low, b_low) == 0:
                cases = self._case(-a, -a * b), self._case(-b, -a * b), self._case(a - 1, b - 1, (a - 1) * (b - 1))
                self.root.choices.append(list(cases))

    def _always(self, *nonnegative: Size) -> None:
        self.root.nonnegative.extend(map(self._row, nonnegative))

    def _case(self, *nonnegative: Size) -> _System:
        return _System(nonnegative=list(map(self._row, nonnegative)))

    def _row(self, size: Size) -> Row:
        self._effort.spend(4)  # the arithmetic that led here costs several rows of elimination
        row = {}
        for monomial, k in terms_of(size).items():
            if monomial not in self._variables:
                self._variables[monomial] = len(self._variables)
                self._undefined.append(monomial)
            row[self._variables[monomial]] = k
        return row
