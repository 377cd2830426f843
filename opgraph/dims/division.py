"""Floor division in normal form."""

from __future__ import annotations

import math
from collections.abc import Mapping

from opgraph.dims.expr import (
    Atom,
    Expr,
    Monomial,
    Size,
    apply_kind,
    compound,
    content,
    from_terms,
    lone_atoms,
    of_atom,
    substitute,
    sum_of,
    symbol,
    symbols_of,
    terms_of,
)
from opgraph.dims.interval import bounds

_MAX_DIVISION_STEPS = 64


def ceil_div(a: Size, b: Size) -> Size:
    return -(-a // b)


def floor_div(a: Size, b: Size) -> Size:
    """a // b. It has no value where b is 0, so the caller must require that b is not."""
    if isinstance(b, Expr):
        return _by_formula(a, b)
    if not isinstance(a, Expr):
        return a // b
    if b == 0:
        raise ZeroDivisionError(f"({a})//0")
    return a if b == 1 else _by_constant(a, b) if b > 0 else floor_div(-a, -b)


def exact_quotients(size: Size, divisors: Mapping[str, int]) -> Size:
    """Shorten a size, given that some symbols are multiples: if 32 divides H, 2*((H + 31)//32) is H//16."""
    relevant = {name: divisors[name] for name in symbols_of(size) if name in divisors}
    if not relevant:
        return size

    def restore(scaled: Size) -> Size:  # each symbol in `scaled` stands for its quotient
        terms = []
        for monomial, k in terms_of(scaled).items():
            term: Size = 1
            for atom in monomial:
                if atom.kind == "symbol" and atom.key in relevant:
                    common = math.gcd(k, relevant[atom.key])
                    term, k = term * (of_atom(atom) // (relevant[atom.key] // common)), k // common
                else:
                    term = term * restore_atom(atom)
            terms.append(term * k)
        return sum_of(terms)

    def restore_atom(atom: Atom) -> Size:
        return of_atom(atom) if atom.kind == "symbol" else apply_kind(atom.kind, map(restore, atom.args))

    return restore(substitute(size, {name: symbol(name) * divisor for name, divisor in relevant.items()}))


def _by_constant(a: Expr, divisor: int) -> Size:
    # Whole multiples of the divisor leave the division: (5*x + 7)//4 is x + 1 + (x + 3)//4.
    whole = from_terms({m: k // divisor if k >= 0 or not m else -(-k // divisor) for m, k in terms_of(a).items()})
    rest = a - whole * divisor
    if not isinstance(rest, Expr):
        return whole

    common = math.gcd(content(rest), divisor)
    if common > 1:
        return whole + exact_terms(rest, common) // (divisor // common)

    # A floor inside a floor merges with it: (x//2 + y)//3 is (x + 2*y)//6.
    for atom, k in lone_atoms(rest):
        if atom.kind == "floordiv" and abs(k) == 1 and isinstance(inner := atom.args[1], int):
            numerator = atom.args[0] if k == 1 else inner - 1 - atom.args[0]
            return whole + (numerator + (rest - of_atom(atom) * k) * inner) // (inner * divisor)

    if rest.terms[0][1] < 0:
        return whole - (divisor - 1 - rest) // divisor
    return whole + _atom_or_constant(rest, divisor)


def exact_terms(size: Size, divisor: int) -> Size:
    """size // divisor, where the divisor divides every coefficient but perhaps the constant."""
    return from_terms({monomial: k // divisor for monomial, k in terms_of(size).items()})


def _by_formula(a: Size, b: Expr) -> Size:
    if b.terms[0][1] < 0:
        return floor_div(-a, -b)
    # a/b is often a plain polynomial over a constant: (6*N*T)//(4*N) is (3*T)//2.
    scale = math.gcd(content(b), b.constant)
    quotient = _exact_quotient(a, exact_terms(b, scale))
    if quotient is not None:
        return quotient // scale
    common = _common_factor([*terms_of(a).items(), *terms_of(b).items()])
    if isinstance(common, Expr) or common > 1:
        numerator, divisor = _exact_quotient(a, common), _exact_quotient(b, common)
        if numerator is not None and divisor is not None:
            return numerator // divisor
    return _atom_or_constant(a, b)


def _atom_or_constant(a: Size, b: Size) -> Size:
    quotient = compound("floordiv", (a, b))
    low, high = bounds(quotient)
    return int(low) if low == high else quotient


def _common_factor(terms: list[tuple[Monomial, int]]) -> Size:
    terms = [term for term in terms if term[1]]
    shared = terms[0][0]
    for monomial, _ in terms:
        shared = _without(shared, _without(shared, monomial))
    return from_terms({shared: math.gcd(*(k for _, k in terms))})


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for atom in factors:
        if atom in rest:
            rest.remove(atom)
    return tuple(rest)


def _exact_quotient(a: Size, b: Size) -> Size | None:
    """The polynomial q with q*b == a, by long division, if there is one."""
    leading, coefficient = _leading(b)
    quotient: Size = 0
    for _ in range(_MAX_DIVISION_STEPS):
        monomial, k = _leading(a)
        if k == 0:
            return quotient
        factor = _without(monomial, leading)
        if k % coefficient or len(factor) != len(monomial) - len(leading):
            return None
        step = from_terms({factor: k // coefficient})
        quotient, a = quotient + step, a - step * b
    return None


def _leading(size: Size) -> tuple[Monomial, int]:
    return size.terms[0] if isinstance(size, Expr) else ((), size)
