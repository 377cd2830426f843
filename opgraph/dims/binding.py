"""Values for symbols, and the values of formulas and conditions under them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from opgraph.dims.condition import Comparison, Condition, Junction, Truth
from opgraph.dims.expr import Atom, Expr, Size, lone_atoms, substitute


class Binding:
    """Evaluating raises KeyError for a symbol that has no value, and ZeroDivisionError for `x//0`."""

    def __init__(self, values: Mapping[str, int] | None = None) -> None:
        self.values = dict(values or {})
        self._evaluated: dict[Expr, int] = {}

    def size(self, size: Size) -> int:
        if not isinstance(size, Expr):
            return size
        total = self._evaluated.get(size)
        if total is None:
            total = size.constant
            for monomial, term in size.terms:
                for atom in monomial:
                    term *= self._atom(atom)
                total += term
            self._evaluated[size] = total
        return total

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple([self.size(size) if isinstance(size, Expr) else size for size in sizes])

    def holds(self, truth: Truth) -> bool:
        if isinstance(truth, Junction):
            return (all if truth.word == "and" else any)(map(self.holds, truth.parts))
        if isinstance(truth, Comparison):
            value = self.size(truth.size)
            return value >= 0 if truth.relation == ">=" else (value == 0) == (truth.relation == "==")
        return bool(truth)

    def covers(self, formula: Size | Truth) -> bool:
        """Whether every symbol of the formula has a value."""
        return not isinstance(formula, Expr | Condition) or self.values.keys() >= formula.symbols

    def solve(self, equations: Iterable[tuple[Size, int]]) -> None:
        """Give values to the symbols that `formula == value` settles. The caller checks that the equations hold."""
        pending = []
        for size, value in equations:
            if isinstance(size, Expr):
                if (atom := size.atom) and atom.kind == "symbol":
                    self.values.setdefault(atom.key, value)
                else:
                    pending.append((size, value))
        while pending:
            unsolved = [equation for equation in pending if not self._solve_one(*equation)]
            if len(unsolved) == len(pending):
                return
            pending = unsolved

    def _solve_one(self, size: Expr, value: int) -> bool:
        if self.covers(size):
            return True
        rest = substitute(size, self.values)
        match lone_atoms(rest):
            case [(Atom(kind="symbol") as atom, k)] if isinstance(rest, Expr) and len(rest.terms) == 1:
                self.values[atom.key] = max((value - rest.constant) // k, 0)
                return True
        return False

    def _atom(self, atom: Atom) -> int:
        if atom.kind == "symbol":
            return self.values[atom.key]
        args = [self.size(arg) for arg in atom.args]
        if atom.kind == "floordiv":
            return args[0] // args[1]
        if atom.kind == "min":
            return min(args)
        return max(args) if atom.kind == "max" or min(args) > 0 else 0
