"""Checks a program's requirements against real shapes, even those that give some symbols no value."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opgraph import dims
from opgraph.dims import Binding, Expr, Facts, Size, Truth
from opgraph.errors import RequirementError
from opgraph.ir import Program


def check_requirements(program: Program, shapes: Sequence[Sequence[int] | None]) -> None:
    """Raise RequirementError if inputs of these shapes break a requirement, whatever values their symbols have.

    Shapes that are not of the declared types pass, since the requirements say nothing of those.
    """
    pairs = [
        (x.type.shape, real) for x, real in zip(program.inputs, shapes) if x.type.shape is not None and real is not None
    ]
    sizes = _RealSizes(claim for declared, real in pairs for claim in zip(declared, real))
    if any(len(declared) != len(real) for declared, real in pairs) or not sizes.are_possible:
        return
    formulas_hold = all(sizes.decide(entry.condition) for entry in program.assumptions)
    for need in program.requirements:
        if (formulas_hold or need.node is None) and not sizes.take(need.condition):
            raise RequirementError(f"this run breaks the requirement {need} ({sizes.describe(need.condition.symbols)})")


class _RealSizes:
    """Formulas with their values. What those leave open, as `A + B` does its symbols, goes to the prover."""

    def __init__(self, claims: Iterable[tuple[Size, int]]) -> None:
        self._claims = list(claims)
        self._symbols = dims.symbols_of(*(size for size, _ in self._claims))
        self._binding, self._facts = Binding(), Facts()
        self._binding.solve(self._claims)
        if not self._binding.values.keys() >= self._symbols:
            for name, value in self._binding.values.items():
                self._facts.add(dims.symbol(name) == value)
        self.are_possible = all(self.take(size == value) for size, value in self._claims)

    def decide(self, truth: Truth) -> bool | None:
        if not self._binding.covers(truth):
            return self._facts.decide(truth) if self._symbols >= getattr(truth, "symbols", set()) else None
        try:
            return self._binding.holds(truth)
        except ZeroDivisionError:
            return False

    def take(self, truth: Truth) -> bool:
        """False if the condition cannot hold. Otherwise it is taken to hold from now on."""
        if (verdict := self.decide(truth)) is None:
            self._facts.add(truth)
        return verdict is not False

    def describe(self, symbols: frozenset[str]) -> str:
        about = [(size, value) for size, value in self._claims if isinstance(size, Expr) and size.symbols & symbols]
        return ", ".join(dict.fromkeys(f"{size} is {value}" for size, value in about))
