"""Floats computed from sizes, such as `N ** 0.5`, and what NumPy's ufuncs do with sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn, cast

import attrs
import numpy as np

from opgraph.dims.division import ceil_div
from opgraph.dims.expr import Expr
from opgraph.dims.extrema import maximum, minimum
from opgraph.dims.surroundings import graph_with

_COMPARISONS = {
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}
_WHOLE: dict[np.ufunc, Callable[..., Any]] = {  # on whole numbers, these give whole numbers
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: abs,
    np.square: lambda size: size * size,
    np.maximum: maximum,
    np.minimum: minimum,
}


def float_operator(ufunc: np.ufunc, *operands: Any) -> Any:
    """One of Python's operators on numbers and sizes, with a float among them or as the result."""
    if not all(isinstance(x, int | float | np.integer | np.floating | Expr | Real) for x in operands):
        return NotImplemented
    if ufunc in _COMPARISONS:
        return _compared(_COMPARISONS[ufunc], *operands)
    is_weak = all(x.is_weak if isinstance(x, Real) else not isinstance(x, np.generic) for x in operands)
    return Real(ufunc, operands, is_weak)


def apply_ufunc(_: object, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """`__array_ufunc__` of sizes and their floats. With an array among the inputs, the result is a graph's value."""
    if method == "reduce" and ufunc in _WHOLE and all(option is None for option in options.values()):
        return inputs[0]  # as in np.prod(size), of a scalar
    if method != "__call__" or options:
        return NotImplemented
    inputs = tuple(x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs)
    if any(isinstance(x, np.ndarray) for x in inputs):
        graph = graph_with(_symbols(inputs))
        return ufunc(*(graph.constant(x) if isinstance(x, np.ndarray) else x for x in inputs))
    if all(isinstance(x, int | np.integer | Expr) for x in inputs) and (whole := (_WHOLE | _COMPARISONS).get(ufunc)):
        return whole(*(x if isinstance(x, Expr) else int(x) for x in inputs))
    if ufunc not in _COMPARISONS and f"{'d' * ufunc.nin}->d" not in ufunc.types:
        return NotImplemented
    result = float_operator(ufunc, *inputs)
    return attrs.evolve(result, is_weak=False) if isinstance(result, Real) else result


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: float_operator(ufunc, *operands)


def _reflected(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: float_operator(ufunc, other, self)


@attrs.frozen(eq=False, repr=False)
class Real:
    """A float that depends on sizes: `ufunc(*args)`. It is never a size, but it can be an operand of a node."""

    ufunc: np.ufunc
    args: tuple[Any, ...]  # numbers, sizes and other Reals
    is_weak: bool = True  # it stands for a Python float. NumPy's functions give a float64, which widens a float32

    __array_ufunc__ = apply_ufunc
    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _operator(np.power), _reflected(np.power)
    __neg__, __pos__, __abs__ = _operator(np.negative), _operator(np.positive), _operator(np.absolute)
    __lt__, __le__, __eq__ = _operator(np.less), _operator(np.less_equal), _operator(np.equal)
    __gt__, __ge__, __ne__ = _operator(np.greater), _operator(np.greater_equal), _operator(np.not_equal)
    __hash__ = object.__hash__

    @property
    def symbols(self) -> frozenset[str]:
        return _symbols(self.args)

    def __float__(self) -> float:
        return float(self.ufunc(*map(float, self.args)))

    def __int__(self) -> int:
        return int(float(self))

    def __index__(self) -> NoReturn:
        raise TypeError(f"{self} is a float, and a whole number is needed here; divide sizes with //")

    def __bool__(self) -> bool:
        return bool(float(self))

    def __floor__(self) -> Any:
        return operator.floordiv(*self.args) if self._is_quotient_of_sizes() else float(self).__floor__()

    def __ceil__(self) -> Any:
        return ceil_div(*self.args) if self._is_quotient_of_sizes() else float(self).__ceil__()

    def __round__(self, digits: int | None = None) -> Any:
        return round(float(self), digits)

    def __repr__(self) -> str:
        return f"{self.ufunc.__name__}({', '.join(map(str, self.args))})"

    def _is_quotient_of_sizes(self) -> bool:
        return self.ufunc is np.divide and all(isinstance(arg, int | Expr) for arg in self.args)


def _symbols(operands: tuple[Any, ...]) -> frozenset[str]:
    return frozenset().union(*(x.symbols for x in operands if isinstance(x, Expr | Real)))


def _compared(compare: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A condition, if a size is compared with a number. A Real has to be evaluated."""
    if isinstance(a, Real) or isinstance(b, Real):
        return compare(float(a), float(b))
    number = float(b if isinstance(a, Expr) else a)
    top, bottom = number.as_integer_ratio() if np.isfinite(number) else (cast(int, number), 0)
    return compare(a * bottom, top) if isinstance(a, Expr) else compare(top, b * bottom)
