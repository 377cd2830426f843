"""Sizes as integer polynomials over atoms, in one normal form."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from opgraph.dims import limits
from opgraph.dims.interning import Interned
from opgraph.dims.surroundings import oracle
from opgraph.errors import TooLongError, UndecidedError

if TYPE_CHECKING:
    from opgraph.dims.condition import Truth

Kind: TypeAlias = Literal["symbol", "floordiv", "min", "max", "broadcast"]
Monomial: TypeAlias = tuple["Atom", ...]  # sorted, with an atom once for each power; () is the constant term

_RESULTS_KEPT = 256  # for each of the operators: the layers of a model repeat the same arithmetic
_by_key = operator.attrgetter("key")


class Atom(Interned):
    """A factor that a polynomial does not look into. Build one with `symbol`, `//`, `minimum` and so on."""

    __slots__ = ("args", "depth", "key", "kind", "own_bounds", "symbols", "weight")

    def _fill(self, kind: Kind, name: str, args: tuple[Size, ...]) -> None:
        self.kind, self.args = kind, args
        self.weight: int = 1 + sum(map(weight_of, args))
        if kind == "broadcast":  # in plain arithmetic it names each argument twice, which nesting would compound
            self.weight += sum(arg.weight for arg in args if isinstance(arg, Expr) and arg.depth)
        self.depth: int = 1 + max((arg.depth for arg in args if isinstance(arg, Expr)), default=-1)
        check_length(self.weight, self.depth)
        self.key: str = name or f"~{kind}({','.join(map(key_of, args))})"  # a symbol's name; sorts symbols first
        self.symbols: frozenset[str] = frozenset([name]) if name else symbols_of(*args)
        self.own_bounds: Any = None  # `interval` keeps here the bounds that hold whatever is known


def _operator(ufunc: np.ufunc, apply: Callable[[Size, Size], Any], reflected: bool = False) -> Callable[..., Any]:
    """A method that gives `apply(left, right)` for whole numbers, and hands floats to `real`."""
    apply = functools.lru_cache(_RESULTS_KEPT)(apply)

    def method(self: Expr, other: Size) -> Any:
        if type(other) is not int and type(other) is not Expr:
            if not isinstance(other, int | np.integer):
                return real.float_operator(ufunc, *((other, self) if reflected else (self, other)))
            other = int(other)
        return apply(other, self) if reflected else apply(self, other)

    return method


class Expr(Interned):
    """A size that is not a constant. It takes `+ - * // %`, and comparing it gives a condition."""

    __slots__ = ("_text", "constant", "depth", "key", "symbols", "terms", "weight")

    def _fill(self, terms: tuple[tuple[Monomial, int], ...], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self._text = ""
        atoms = [atom for monomial, _ in terms for atom in monomial]
        digits = sum([k.bit_length() // 8 for _, k in terms]) + constant.bit_length() // 128
        self.weight: int = sum([atom.weight for atom in atoms]) + digits
        self.depth: int = max([atom.depth for atom in atoms])
        check_length(self.weight, self.depth)
        self.symbols: frozenset[str] = frozenset().union(*[atom.symbols for atom in atoms])
        self.key: str = (
            "+".join(f"{'*'.join(map(_by_key, m))} {_digits(k)}" for m, k in terms) + f" {_digits(constant)}"
        )

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        (monomial, coefficient), *others = self.terms
        return monomial[0] if len(monomial) == 1 and coefficient == 1 and not others and not self.constant else None

    if TYPE_CHECKING:

        def __add__(self, other: Size) -> Size: ...
        def __radd__(self, other: Size) -> Size: ...
        def __sub__(self, other: Size) -> Size: ...
        def __rsub__(self, other: Size) -> Size: ...
        def __mul__(self, other: Size) -> Size: ...
        def __rmul__(self, other: Size) -> Size: ...
        def __floordiv__(self, other: Size) -> Size: ...
        def __rfloordiv__(self, other: Size) -> Size: ...
        def __mod__(self, other: Size) -> Size: ...
        def __rmod__(self, other: Size) -> Size: ...
        def __ge__(self, other: Size) -> Truth: ...
        def __gt__(self, other: Size) -> Truth: ...
        def __le__(self, other: Size) -> Truth: ...
        def __lt__(self, other: Size) -> Truth: ...
        def __eq__(self, other: object) -> Truth: ...  # type: ignore[override]
        def __ne__(self, other: object) -> Truth: ...  # type: ignore[override]
    else:
        __add__ = __radd__ = _operator(np.add, lambda a, b: add(a, b))
        __sub__ = _operator(np.subtract, lambda a, b: add(a, b, -1))
        __rsub__ = _operator(np.subtract, lambda a, b: add(a, b, -1), reflected=True)
        __mul__ = __rmul__ = _operator(np.multiply, lambda a, b: multiply(a, b))
        __floordiv__ = _operator(np.floor_divide, lambda a, b: division.floor_div(a, b))
        __rfloordiv__ = _operator(np.floor_divide, lambda a, b: division.floor_div(a, b), reflected=True)
        __mod__ = _operator(np.remainder, lambda a, b: a - b * (a // b))
        __rmod__ = _operator(np.remainder, lambda a, b: a - b * (a // b), reflected=True)
        __ge__ = _operator(np.greater_equal, lambda a, b: condition.nonnegative(a - b))
        __gt__ = _operator(np.greater, lambda a, b: condition.nonnegative(a - b - 1))
        __le__ = _operator(np.less_equal, lambda a, b: condition.nonnegative(b - a))
        __lt__ = _operator(np.less, lambda a, b: condition.nonnegative(b - a - 1))
        __eq__ = _operator(np.equal, lambda a, b: condition.zero(a - b))
        __ne__ = _operator(np.not_equal, lambda a, b: condition.negate(condition.zero(a - b)))

    __hash__ = object.__hash__

    def __array_ufunc__(self, *call: Any, **options: Any) -> Any:
        return real.apply_ufunc(self, *call, **options)

    def __neg__(self) -> Size:
        return multiply(self, -1)

    def __pos__(self) -> Size:
        return self

    def __abs__(self) -> Size:
        return extrema.maximum(self, -self)

    def __round__(self) -> Size:
        return self

    def __divmod__(self, other: Size) -> tuple[Size, Size]:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return real.float_operator(np.divide, self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return real.float_operator(np.divide, other, self)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, int | np.integer | Expr) and exponent >= 0:
            return product(itertools.repeat(self, operator.index(exponent)))
        return real.float_operator(np.power, self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return base ** operator.index(self) if isinstance(base, int) else real.float_operator(np.power, base, self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        if ask := oracle.get():
            return int(ask(self))
        raise UndecidedError(
            f"the size {self} is symbolic, and Python needs a plain int here; "
            "compute with + - * / // % **, og.dims.minimum, og.dims.maximum and NumPy's functions, such as np.sqrt"
        )

    def __repr__(self) -> str:
        self._text = self._text or printer.format_size(self)
        return self._text


Size: TypeAlias = int | Expr


def symbol(name: str) -> Expr:
    """A named size, which is at least 0."""
    return of_atom(Atom("symbol", name, ()))


def compound(kind: Kind, args: Iterable[Size]) -> Expr:
    """An atom over arguments that are in normal form already."""
    return of_atom(Atom(kind, "", tuple(args)))


def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),), 0)


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are the same formula. False does not mean that their values differ."""
    return a is b or (isinstance(a, int) and isinstance(b, int) and a == b)


def symbols_of(*sizes: Size) -> frozenset[str]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def weight_of(size: Size) -> int:
    """Roughly, how long the formula is."""
    return size.weight if isinstance(size, Expr) else 0


def is_too_long(formula: Size | Truth) -> bool:
    """Whether a size or a condition is past the limits for one that a tensor keeps."""
    if not isinstance(formula, Interned):
        return False
    return formula.weight > limits.MAX_WEIGHT or formula.depth > limits.MAX_DEPTH


def check_length(weight: int, depth: int = 0) -> None:
    if weight > limits.MAX_WORKING_WEIGHT or depth > limits.MAX_WORKING_DEPTH:
        raise TooLongError(
            f"a formula of sizes has more than {limits.MAX_WORKING_WEIGHT} symbols and operations, "
            f"or is nested more than {limits.MAX_WORKING_DEPTH} deep"
        )


def _digits(number: int) -> str:
    return str(number) if number.bit_length() <= 1024 else hex(number)  # Python refuses to print a very long decimal


def key_of(size: Size) -> str:
    """Orders the arguments of an atom: formulas first, then constants."""
    return size.key if isinstance(size, Expr) else f"~~{_digits(size)}"


def terms_of(size: Size) -> dict[Monomial, int]:
    if isinstance(size, Expr):
        return dict((*size.terms, ((), size.constant)))
    return {(): size}


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    kept = [(monomial, k) for monomial, k in terms.items() if k and monomial]
    if len(kept) > 1:
        kept.sort(key=lambda term: monomial_order(term[0]))
    return Expr(tuple(kept), terms.get((), 0)) if kept else terms.get((), 0)


def monomial_order(monomial: Monomial) -> tuple[int, list[str]]:
    """Higher degrees first. Multiplication keeps this order, which long division relies on."""
    return -len(monomial), [atom.key for atom in monomial]


def content(size: Expr) -> int:
    """The greatest common divisor of the coefficients, the constant aside."""
    return math.gcd(*(k for _, k in size.terms))


def add(a: Size, b: Size, times: int = 1) -> Size:
    """a + times*b"""
    if isinstance(a, Expr) and isinstance(b, int):
        return Expr(a.terms, a.constant + times * b) if b else a
    terms = terms_of(a)
    for monomial, k in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + times * k
    return from_terms(terms)


def multiply(a: Size, b: Size) -> Size:
    if isinstance(a, Expr) and isinstance(b, int):
        return a if b == 1 else Expr(tuple((m, k * b) for m, k in a.terms), a.constant * b) if b else 0
    terms: dict[Monomial, int] = {}
    left, right = terms_of(a).items(), terms_of(b).items()
    if (len(left) - 1) * (len(right) - 1) > limits.MAX_PRODUCT_TERMS:
        raise TooLongError(f"a product of sizes has more than {limits.MAX_PRODUCT_TERMS} terms")
    for m, j in left:
        for n, k in right:
            monomial = tuple(sorted(m + n, key=_by_key)) if m and n else m or n
            terms[monomial] = terms.get(monomial, 0) + j * k
    return from_terms(terms)


def sum_of(sizes: Iterable[Size]) -> Size:
    """As the built-in `sum`, which for many different formulas takes time with the square of their number."""
    terms: dict[Monomial, int] = {}
    for size in sizes:
        for monomial, k in terms_of(size).items():
            terms[monomial] = terms.get(monomial, 0) + k
    return from_terms(terms)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def lone_atoms(size: Size) -> list[tuple[Atom, int]]:
    """The terms that are a multiple of a single atom."""
    return [(m[0], k) for m, k in size.terms if len(m) == 1] if isinstance(size, Expr) else []


def rebuild(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """The polynomial with each of its atoms replaced."""
    if not isinstance(size, Expr):
        return size
    replaced = {atom: replace(atom) for atom in dict.fromkeys(atom for monomial, _ in size.terms for atom in monomial)}
    if all(isinstance(new, Expr) and new.atom is atom for atom, new in replaced.items()):
        return size
    return sum_of([size.constant, *(product(map(replaced.__getitem__, monomial)) * k for monomial, k in size.terms)])


def apply_kind(kind: Kind, args: Iterable[Size]) -> Size:
    """What an atom of this kind over these arguments is, in normal form."""
    if kind == "floordiv":
        return division.floor_div(*args)
    return {"min": extrema.minimum, "max": extrema.maximum, "broadcast": extrema.broadcast}[kind](*args)


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """The size with some of its symbols replaced."""

    def replace(atom: Atom) -> Size:
        if not any(name in values for name in atom.symbols):
            return of_atom(atom)
        if atom.kind == "symbol":
            return values[atom.key]
        return apply_kind(atom.kind, [rebuild(arg, replace) for arg in atom.args])

    return rebuild(size, replace)


# The operators of Expr hand over to these modules, which in turn build on everything above.
from opgraph.dims import condition, division, extrema, printer, real  # noqa: E402
