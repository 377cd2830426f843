"""Sizes and conditions as short Python expressions."""

from __future__ import annotations

from collections.abc import Iterator

from opgraph.dims.condition import Comparison, Condition, Junction
from opgraph.dims.expr import Atom, Expr, Monomial, Size, from_terms, lone_atoms, of_atom, terms_of

# Trying other spellings costs time that is exponential in the nesting.
_MAX_WEIGHT_TO_POLISH = 24
_MAX_DEPTH_TO_POLISH = 4


def format_size(size: Size, *, arithmetic: bool = False) -> str:
    """With `arithmetic`, a broadcast is spelled out, so that only `+ - * // % min max` appear."""
    return _Printer(arithmetic).size(size)


def format_condition(condition: Condition) -> str:
    if isinstance(condition, Junction):
        parts = (f"({part})" if isinstance(part, Junction) else str(part) for part in condition.parts)
        return f" {condition.word} ".join(parts)
    assert isinstance(condition, Comparison)
    size, relation = condition.size, condition.relation
    for sign, remainder, rest in _remainders(size) if _is_short(size) else ():
        if isinstance(rest, int):
            return f"{remainder} {'<=' if sign < 0 and relation == '>=' else relation} {-rest * sign}"
    left = from_terms({monomial: k for monomial, k in size.terms if k > 0})
    if isinstance(left, int):
        return f"{size.constant - size} <= {size.constant}"
    return f"{left} {relation} {left - size}"


def _is_short(size: Expr) -> bool:
    return size.weight <= _MAX_WEIGHT_TO_POLISH and size.depth <= _MAX_DEPTH_TO_POLISH


def _remainders(size: Size) -> Iterator[tuple[int, str, Size]]:
    """Ways to write the size as `sign*(a % b) + rest`."""
    printer = _Printer(arithmetic=False)
    for monomial, k in terms_of(size).items():
        for atom in monomial:
            if atom.kind == "floordiv":
                numerator, divisor = atom.args
                for sign in (1, -1):
                    if terms_of(divisor * of_atom(atom) * -sign).get(monomial) == k:
                        text = f"{printer.operand(numerator)} % {printer.operand(divisor)}"
                        yield sign, text, size - (numerator - divisor * of_atom(atom)) * sign


class _Printer:
    def __init__(self, arithmetic: bool) -> None:
        self._arithmetic = arithmetic
        self._texts: dict[Expr, str] = {}

    def size(self, size: Size) -> str:
        if not isinstance(size, Expr):
            return str(size)
        if size not in self._texts:
            others = self._other_spellings(size) if _is_short(size) and not size.atom else ()
            self._texts[size] = min([*others, self._polynomial(size)], key=len)
        return self._texts[size]

    def operand(self, size: Size) -> str:
        atom = size.atom if isinstance(size, Expr) else None
        bare = self._is_bare(atom) if atom else isinstance(size, int) and size >= 0
        return self.size(size) if bare else f"({self.size(size)})"

    def _other_spellings(self, size: Expr) -> Iterator[str]:
        """The normal form moves offsets out of an atom, but `(H - 1)//2` reads better than `(H + 1)//2 - 1`."""
        compounds = [(atom, k) for atom, k in lone_atoms(size) if atom.kind in ("floordiv", "min", "max")]
        if len(compounds) == 1:
            [(atom, k)] = compounds
            rest = size - of_atom(atom) * k
            if atom.kind != "floordiv":
                kind = atom.kind if k > 0 else {"min": "max", "max": "min"}[atom.kind]
                args = sorted((arg * k + rest for arg in atom.args), key=lambda arg: isinstance(arg, int))
                yield self._call(kind, tuple(args))
            elif abs(k) == 1 and isinstance(divisor := atom.args[1], int):
                numerator = atom.args[0] if k == 1 else divisor - 1 - atom.args[0]
                yield f"{self.operand(numerator + rest * divisor)}//{divisor}"
        if not self._arithmetic:
            yield from (
                text for sign, text, rest in _remainders(size) if sign == 1 and isinstance(rest, int) and not rest
            )

    def _polynomial(self, size: Expr) -> str:
        terms = [term for term in terms_of(size).items() if term[1]]
        first = next((term for term in terms if term[1] > 0), terms[0])
        terms.remove(first)
        text = self._term(*first) if first[1] > 0 else "-" + self._term(first[0], -first[1], bracket=True)
        return text + "".join(f" {'+' if k > 0 else '-'} {self._term(m, abs(k))}" for m, k in terms)

    def _term(self, monomial: Monomial, k: int, bracket: bool = False) -> str:
        if k == 1 and len(monomial) == 1 and not bracket:
            return self._atom(monomial[0])
        factors = [self.operand(of_atom(atom)) for atom in monomial]
        return "*".join(factors if k == 1 and factors else [str(k), *factors])

    def _is_bare(self, atom: Atom) -> bool:
        return atom.kind != "floordiv" and not (atom.kind == "broadcast" and self._arithmetic)

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            return atom.key
        if atom.kind == "floordiv":
            return "//".join(map(self.operand, atom.args))
        if atom.kind == "broadcast" and self._arithmetic:
            return f"{self._call('max', atom.args)}*{self._call('min', (*atom.args, 1))}"
        return self._call(atom.kind, atom.args)

    def _call(self, function: str, args: tuple[Size, ...]) -> str:
        return f"{function}({', '.join(map(self.size, args))})"
