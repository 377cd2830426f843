"""Conditions on sizes. One that its own form decides is a plain bool."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import numpy as np

from opgraph.dims.division import exact_terms
from opgraph.dims.expr import Expr, Size, check_length, content, lone_atoms, of_atom
from opgraph.dims.interning import Interned
from opgraph.dims.interval import atom_bounds, bounds
from opgraph.dims.surroundings import oracle
from opgraph.errors import UndecidedError

Relation: TypeAlias = Literal[">=", "==", "!="]


class Condition(Interned):
    """A statement about symbolic sizes. Combine conditions with `&`, `|` and `negate`."""

    __slots__ = ("depth", "symbols", "weight")
    __array_priority__ = 100
    symbols: frozenset[str]
    weight: int
    depth: int

    def __and__(self, other: Truth) -> Truth:
        return all_of([self, other]) if isinstance(other, _TRUTHS) else NotImplemented

    def __or__(self, other: Truth) -> Truth:
        return any_of([self, other]) if isinstance(other, _TRUTHS) else NotImplemented

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Truth:
        return negate(self)

    def __bool__(self) -> bool:
        from opgraph.dims.facts import Facts

        verdict = Facts().decide(self)
        if verdict is None:
            if ask := oracle.get():
                return bool(ask(self))
            raise UndecidedError(
                f"whether {self} depends on the sizes of a run, so Python cannot branch on it; "
                "use ctx.require(condition, why) to demand it, or ctx.known(condition) to ask whether it is proved "
                "(join conditions with & and |)"
            )
        return verdict

    def __repr__(self) -> str:
        from opgraph.dims.printer import format_condition

        return format_condition(self)


Truth: TypeAlias = bool | Condition
_TRUTHS = (bool, np.bool_, Condition)


class Comparison(Condition):
    """`size relation 0`"""

    __slots__ = ("relation", "size")

    def _fill(self, size: Expr, relation: Relation) -> None:
        self.size, self.relation, self.symbols = size, relation, size.symbols
        self.weight, self.depth = size.weight, size.depth


class Junction(Condition):
    """Two or more conditions, all joined by "and" or all by "or"."""

    __slots__ = ("parts", "word")

    def _fill(self, word: Literal["and", "or"], parts: tuple[Condition, ...]) -> None:
        self.word, self.parts = word, parts
        self.weight, self.depth = sum(part.weight for part in parts), 1 + max(part.depth for part in parts)
        check_length(self.weight, self.depth)
        self.symbols = frozenset().union(*(part.symbols for part in parts))


class SymbolicShape(tuple[Size, ...]):
    """A tuple of sizes for which `==` gives one condition. A plain tuple would ask for the truth of each pair."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, tuple):
            return NotImplemented
        return len(self) == len(other) and all_of(a is b or a == b for a, b in zip(self, other))

    def __ne__(self, other: object) -> Any:
        return negate(self == other) if isinstance(other, tuple) else NotImplemented

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return SymbolicShape(found) if type(found) is tuple else found

    def __add__(self, other: Any) -> Any:
        return SymbolicShape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return SymbolicShape((*other, *self)) if isinstance(other, tuple) else NotImplemented


def all_of(truths: Iterable[Truth]) -> Truth:
    return _join("and", truths)


def any_of(truths: Iterable[Truth]) -> Truth:
    return _join("or", truths)


def parts_of(condition: Condition, word: str) -> tuple[Condition, ...]:
    return condition.parts if isinstance(condition, Junction) and condition.word == word else (condition,)


def _join(word: Literal["and", "or"], truths: Iterable[Truth]) -> Truth:
    decisive = word == "or"
    parts: dict[Condition, None] = {}
    for truth in truths:
        if isinstance(truth, Condition):
            parts.update(dict.fromkeys(parts_of(truth, word)))
        elif not isinstance(truth, bool | np.bool_):
            raise TypeError(f"{truth!r} is not a condition")
        elif truth == decisive:
            return decisive
    return Junction(word, tuple(parts)) if len(parts) > 1 else next(iter(parts), not decisive)


def negate(truth: Truth) -> Truth:
    """The opposite. Unlike `~`, it is right for a plain bool too."""
    if isinstance(truth, Junction):
        return _join("or" if truth.word == "and" else "and", map(negate, truth.parts))
    if not isinstance(truth, Comparison):
        return not truth
    if truth.relation == ">=":
        return nonnegative(-truth.size - 1)
    if truth.relation == "!=":
        return Comparison(truth.size, "==")
    return nonnegative(truth.size - 1) if bounds(truth.size)[0] == 0 else Comparison(truth.size, "!=")


def map_sizes(truth: Truth, change: Callable[[Expr], Size]) -> Truth:
    """The same condition on other sizes."""
    if isinstance(truth, Junction):
        return _join(truth.word, (map_sizes(part, change) for part in truth.parts))
    if not isinstance(truth, Comparison):
        return truth
    size = change(truth.size)
    if size is truth.size:
        return truth
    return nonnegative(size) if truth.relation == ">=" else zero(size) if truth.relation == "==" else size != 0


def nonnegative(size: Size) -> Truth:
    """size >= 0, restated over the arguments of an atom where that is simpler."""
    if not isinstance(size, Expr):
        return size >= 0
    low, high = bounds(size)
    if low >= 0 or high < 0:
        return low >= 0
    if (scale := content(size)) > 1:
        return nonnegative(exact_terms(size, scale))

    if len(size.terms) == 1:
        [(monomial, sign)], constant = size.terms, size.constant
        atom = monomial[0]
        if len(monomial) == 1 and atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int):
            return atom.args[0] >= -constant * divisor if sign > 0 else atom.args[0] < (constant + 1) * divisor
        if sign > 0 and constant == -1:
            if len(monomial) > 1 and all(atom_bounds(factor)[0] >= 0 for factor in monomial):
                return all_of(of_atom(factor) >= 1 for factor in monomial)
            if len(monomial) == 1 and atom.kind == "broadcast":
                return all_of(arg >= 1 for arg in atom.args)

    extrema = [(atom, k) for atom, k in lone_atoms(size) if atom.kind in ("min", "max")]
    if len(extrema) == 1:
        [(atom, k)] = extrema
        rest = size - of_atom(atom) * k
        join = all_of if (atom.kind == "min") == (k > 0) else any_of
        return join(nonnegative(arg * k + rest) for arg in atom.args)
    return Comparison(size, ">=")


def zero(size: Size) -> Truth:
    """size == 0"""
    if not isinstance(size, Expr):
        return size == 0
    low, high = bounds(size)
    scale = content(size) * (1 if size.terms[0][1] > 0 else -1)
    if low > 0 or high < 0 or size.constant % scale:
        return False
    if scale != 1:
        return zero(exact_terms(size, scale))

    for atom, k in lone_atoms(size):
        if atom.kind in ("min", "max"):  # min(x, 512) == x says only that x <= 512
            at_least, at_most = nonnegative(size), nonnegative(-size)
            if isinstance(at_least, bool) or isinstance(at_most, bool):
                return at_least & at_most
        elif atom.kind == "floordiv" and isinstance(divisor := atom.args[1], int) and k == -divisor:
            # x == 2*((x + 1)//2) says only that x % 2 == 0
            numerator = atom.args[0]
            remainder = numerator - (size - of_atom(atom) * k)
            if isinstance(remainder, int) and isinstance(numerator, Expr):
                if not 0 <= remainder < divisor:
                    return False
                if offset := numerator.constant:
                    return (numerator - offset) % divisor == (remainder - offset) % divisor
    return Comparison(size, "==")
