"""What is known of the symbols so far: decides conditions, and shortens formulas."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Hashable

from opgraph.dims import interval, limits
from opgraph.dims.binding import Binding
from opgraph.dims.condition import Comparison, Condition, Junction, Truth, map_sizes, negate, parts_of
from opgraph.dims.division import exact_quotients
from opgraph.dims.expr import (
    Atom,
    Expr,
    Size,
    apply_kind,
    is_too_long,
    lone_atoms,
    of_atom,
    rebuild,
    symbol,
    symbols_of,
)
from opgraph.dims.extrema import without_opposites, without_redundant
from opgraph.dims.linear import Effort, OutOfEffort
from opgraph.dims.prover import contradictory
from opgraph.errors import TooLongError

_LONG_FORMULA = 8  # in weight
_MOST_VARIED = 8  # symbols that take turns to differ from the rest, in the search for a counterexample
_STEPS = (9, 40, 130, 500, 1100, 5000, 70_000)  # above a symbol's least value, to reach each piece of a long formula


class Facts:
    """Conditions that are taken to hold. Every answer is sound; "unknown" is always allowed."""

    def __init__(self) -> None:
        self._age: dict[str, int] = {}  # of symbols that `introduce` made known; all others are older
        self._ranges = interval.Ranges()
        self._about: dict[str, dict[Hashable, Condition]] = {}  # what the ranges of symbols cannot hold
        self._replacements: dict[Atom, Size] = {}
        self._divisors: dict[str, int] = {}
        self._chains: dict[str, int] = {}  # the longest run of replacements that ends in each symbol
        self._effort = limits.MOST_EFFORT
        self._proved: set[Condition] = set()
        self._unproved: set[Condition] = set()  # by the facts so far
        self._sizes: set[Size] = set()
        self._simplified: dict[Expr, Size] = {}

    def copy(self) -> Facts:
        """The same facts, to be added to apart from these."""
        other = Facts()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        other._ranges = interval.Ranges(self._ranges.known)
        other._about = {name: dict(about) for name, about in self._about.items()}
        return other

    def introduce(self, name: str) -> None:
        """Mark a symbol as newer than all so far: an equality then replaces it, and not an older one."""
        self._age[name] = len(self._age) + 1

    def add(self, truth: Truth) -> None:
        if not isinstance(truth, Condition):
            return
        for fact in parts_of(truth, "and"):
            self._proved.add(fact)
            self._unproved.clear()
            self._simplified.clear()
            self._store(fact)
            if isinstance(fact, Comparison) and fact.relation == "==" and fact.weight <= limits.MAX_SEARCHED_WEIGHT:
                self._learn_replacement(fact.size)
                self._learn_divisors(fact.size)
                self._simplified.clear()

    def bounds(self, size: Size) -> interval.Interval:
        return interval.bounds(size, self._ranges)

    def decide(self, truth: Truth) -> bool | None:
        """True if proved, False if refuted, and otherwise None."""
        return True if self.proves(truth) else False if self.proves(negate(truth)) else None

    def proves(self, truth: Truth) -> bool:
        if not isinstance(truth, Condition):
            return bool(truth)
        if truth not in self._proved and truth not in self._unproved:
            try:
                (self._proved if self._prove(truth) else self._unproved).add(truth)
            except (OutOfEffort, TooLongError):
                self._effort = max(self._effort // 2, limits.LEAST_EFFORT)
                self._unproved.add(truth)
        return truth in self._proved

    def proves_size(self, size: Size) -> bool:
        """`proves(size >= 0)`, with a cache of its own, since it is asked of every size of every tensor."""
        if size not in self._sizes and self.proves(size >= 0):
            self._sizes.add(size)
        return size in self._sizes

    def simplify(self, size: Size) -> Size:
        """A formula that equals `size` wherever the facts hold, and is shorter where they allow."""
        if not isinstance(size, Expr) or is_too_long(size):
            return size
        simpler = self._simplified.get(size)
        if simpler is None:
            try:
                simpler = exact_quotients(without_opposites(rebuild(size, self._simplify_atom)), self._divisors)
            except TooLongError:
                simpler = size
            simpler = self._simplified[size] = size if is_too_long(simpler) else simpler
        return simpler

    def simplify_condition(self, truth: Truth) -> Truth:
        """The condition on simplified sizes, without its parts that are decided."""
        truth = map_sizes(truth, self.simplify)
        if not isinstance(truth, Condition):
            return bool(truth)
        if (verdict := self.decide(truth)) is not None:
            return verdict
        if isinstance(truth, Junction):
            needless = truth.word == "and"
            parts = tuple(part for part in truth.parts if self.decide(part) is not needless) or truth.parts
            return Junction(truth.word, parts) if len(parts) > 1 else parts[0]
        return truth

    def _prove(self, goal: Condition) -> bool:
        if isinstance(goal, Junction) and goal.word == "and":
            return all(map(self.proves, goal.parts))
        if isinstance(goal, Junction) and any(map(self.proves, goal.parts)):
            return True
        if isinstance(goal, Comparison):
            low, high = self.bounds(goal.size)
            if {">=": low >= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[goal.relation]:
                return True
        if goal.weight > limits.MAX_SEARCHED_WEIGHT:
            return False
        facts = self._relevant(goal)
        if isinstance(goal, Comparison) and not facts and _is_linear(goal.size):
            return False  # the bounds were exact
        if self._has_counterexample(goal, facts):
            return False
        opposite = negate(goal)
        if not isinstance(opposite, Condition):
            return not opposite
        return contradictory(opposite, facts, self._ranges, Effort(self._effort))

    def _has_counterexample(self, goal: Condition, facts: list[Condition]) -> bool:
        """Whether some sizes, all alike but for one, meet the facts and break the goal.

        Most false goals are caught here, and those are the ones that the prover would search longest.
        """
        names = goal.symbols.union(*(fact.symbols for fact in facts))
        is_long = any(isinstance(c, Comparison) and c.weight >= _LONG_FORMULA for c in (goal, *facts))
        options = {}  # for each symbol, its nearest values to 0, to 1, and to a larger size
        for name in names:
            low, high = self.bounds(symbol(name))
            options[name] = [int(min(max(size, low), high)) for size in (0, 1, low + 2 if high == math.inf else high)]
            options[name] += [int(min(low + step, high)) for step in _STEPS if is_long]
        pairs = [(1, 2), (2, 1), (1, 0), (0, 1), (2, 0), *((3 + index, 1) for index in range(len(_STEPS) * is_long))]
        freest = sorted(goal.symbols, key=lambda name: (len(self._about.get(name, ())), name))
        for (usual, other), odd in itertools.product(pairs, (None, *freest[:_MOST_VARIED])):
            sizes = Binding({name: options[name][other if name == odd else usual] for name in names})
            with contextlib.suppress(ZeroDivisionError):
                if not sizes.holds(goal) and all(map(sizes.holds, facts)):
                    return True
        return False

    def _relevant(self, goal: Condition) -> list[Condition]:
        """The latest facts that share symbols with the goal, nearest first."""
        found: dict[Condition, None] = {}
        names = sorted(goal.symbols)
        for name in names:  # grows as facts bring in symbols
            for fact in itertools.islice(
                reversed(self._about.get(name, {}).values()), limits.MAX_FACTS_IN_A_PROOF // 2
            ):
                if fact not in found:
                    found[fact] = None
                    if len(found) == limits.MAX_FACTS_IN_A_PROOF:
                        return list(found)
                    names.extend(sorted(fact.symbols.difference(names)))
        return list(found)

    def _store(self, fact: Condition) -> None:
        if isinstance(fact, Comparison) and fact.relation != "!=" and len(fact.size.terms) == 1:
            for atom, sign in lone_atoms(fact.size):
                edge = -fact.size.constant * sign
                new = (edge, edge) if fact.relation == "==" else (edge, math.inf) if sign > 0 else (-math.inf, edge)
                low, high = self._ranges.narrow(atom, new)
                if atom.kind == "symbol":
                    if low == high:
                        self._replacements[atom] = int(low)
                    return
        subject = subject_of(fact)
        for name in fact.symbols if fact.weight <= limits.MAX_SEARCHED_WEIGHT else ():
            about = self._about.setdefault(name, {})
            if is_as_tight(fact, about.get(subject, fact)):
                about[subject] = fact

    def _learn_replacement(self, zero: Expr) -> None:
        """From `total == past + seq`, write later sizes without `total`."""
        size = self.simplify(zero)
        if not isinstance(size, Expr) or size.weight > limits.MAX_SEARCHED_WEIGHT:
            return
        options = []
        for atom, sign in lone_atoms(size):
            is_free = atom not in self._replacements and self._chains.get(atom.key, 0) < limits.MAX_REPLACEMENT_CHAIN
            if atom.kind == "symbol" and abs(sign) == 1 and is_free:
                value = of_atom(atom) - size * sign
                others = value.symbols if isinstance(value, Expr) else frozenset()
                age = self._age.get(atom.key, 0)
                if atom.key not in others and all(self._age.get(name, 0) <= age for name in others):
                    is_sum = not isinstance(value, Expr) or all(k > 0 for _, k in value.terms)
                    if age or (is_sum and (not isinstance(value, Expr) or _is_polynomial(value))):
                        options.append((atom, value))
        if options:
            atom, value = options[-1]
            self._replacements[atom] = value
            for name in symbols_of(value):
                self._chains[name] = max(self._chains.get(name, 0), self._chains.get(atom.key, 0) + 1)

    def _learn_divisors(self, zero: Expr) -> None:
        for atom, _ in lone_atoms(zero):
            if atom.kind == "floordiv" and len(atom.symbols) == 1 and isinstance(divisor := atom.args[1], int):
                [name] = atom.symbols
                if self.proves(symbol(name) % divisor == 0):
                    self._divisors[name] = math.lcm(divisor, self._divisors.get(name, 1))

    def _simplify_atom(self, atom: Atom) -> Size:
        if atom.kind == "symbol":
            return self.simplify(self._replacements[atom]) if atom in self._replacements else of_atom(atom)
        low, high = interval.atom_bounds(atom, self._ranges)
        if low == high:
            return int(low)
        args = [self.simplify(arg) for arg in atom.args]
        if atom.kind == "min":
            args = without_redundant(args, lambda a, b: self.proves(a <= b))
        elif atom.kind == "max":
            args = without_redundant(args, lambda a, b: self.proves(a >= b))
        elif atom.kind == "broadcast" and len(args) <= limits.MAX_COMPARED_IN_BROADCAST:
            args = without_redundant(args, lambda a, b: self.proves((b == a) | (b == 1)))
        elif atom.kind == "floordiv" and isinstance(args[1], int) and args[1] == 0:
            return of_atom(atom)
        return apply_kind(atom.kind, args)


def subject_of(condition: Condition) -> Hashable:
    """A key that is equal for bounds that differ only in their constant, so that the tighter can replace the looser."""
    return condition.size.terms if isinstance(condition, Comparison) and condition.relation == ">=" else condition


def is_as_tight(a: Condition, b: Condition) -> bool:
    """Whether a implies b, for two conditions with the same `subject_of`."""
    return not (isinstance(a, Comparison) and isinstance(b, Comparison)) or a.size.constant <= b.size.constant


def _is_polynomial(size: Expr) -> bool:
    return all(atom.kind == "symbol" for monomial, _ in size.terms for atom in monomial)


def _is_linear(size: Expr) -> bool:
    return _is_polynomial(size) and all(len(monomial) == 1 for monomial, _ in size.terms)
