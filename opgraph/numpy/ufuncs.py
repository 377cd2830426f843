"""NumPy's ufuncs. NumPy itself says which dtypes a call computes in; the tables here say which nodes it adds."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opgraph import dtypes
from opgraph.builder import Value
from opgraph.builder.value import NUMPY
from opgraph.dims import Expr
from opgraph.dtypes import BOOL, FLOATS, INT64, INTEGERS, UNKNOWN, UNSIGNED
from opgraph.errors import InferenceError
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import apply, as_dtype, as_number, as_value, kind_of, loop_dtypes, widened

_Body: TypeAlias = Callable[..., Any]  # from values of the loop's dtypes to the result

_ONE_NODE = {
    **{name: name.capitalize() for name in "sqrt exp expm1 log log1p sin cos tan sinh cosh tanh sign".split()},  # noqa: SIM905
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "subtract": "Sub",
    "divide": "Div",
    "rint": "Round",
    "fabs": "Abs",
    "equal": "Equal",
}
_FOR_NUMBERS_AND_BOOLS = {
    "add": ("Add", "Or"),
    "multiply": ("Mul", "And"),
    "maximum": ("Max", "Or"),
    "minimum": ("Min", "And"),
    "absolute": ("Abs", "Identity"),
    "bitwise_and": ("BitwiseAnd", "And"),
    "bitwise_or": ("BitwiseOr", "Or"),
    "bitwise_xor": ("BitwiseXor", "Xor"),
    "invert": ("BitwiseNot", "Not"),
}
_LOGIC = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not"}
_ORDER = {"less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual"}
_COMPARISONS = (*_ORDER, "equal", "not_equal")


def define(name: str, body: _Body, like: np.ufunc | None = None) -> None:
    """Register a ufunc. `like` gives the promotion of one that NumPy lacks."""
    ufunc = like or getattr(np, name)

    def call(*operands: Any, dtype: Any = None) -> Any:
        if len(operands) != ufunc.nin:
            raise InferenceError(f"takes {ufunc.nin} operands, and no output; got {len(operands)}")
        if dtype is not None and name not in _COMPARISONS:
            operands = tuple(as_value(x, dtype) for x in operands)
        kinds = [kind_of(x) for x in operands]
        if any(kind is UNKNOWN for kind in kinds):  # from an operator that nobody registered
            return body(*(x if isinstance(x, Value) else as_value(x) for x in operands))
        if name in _COMPARISONS and any(kind in INTEGERS for kind in kinds if not isinstance(kind, type)):
            operands = _comparable(*operands)
            kinds = [kind_of(x) for x in operands]
        loop = loop_dtypes(ufunc, kinds)
        result = body(*map(as_value, operands, loop))
        return result if ufunc.nout > 1 else as_value(result, loop[-1])

    implements(name)(call)


def _ufunc(body: _Body) -> _Body:
    define(body.__name__.strip("_"), body)
    return body


def _comparable(a: Any, b: Any) -> tuple[Any, ...]:
    """NumPy compares integers exactly, whatever their dtypes. These two compare alike, and have a dtype in common."""
    for x, other, order in ((a, b, 1), (b, a, -1)):
        dtype = kind_of(other)
        if isinstance(dtype, type) or dtype not in INTEGERS:
            continue
        low, high = dtypes.limits(dtype)
        if type(x) is int and not low <= x <= high:
            return (math.inf if x > high else -math.inf, other)[::order]
        if isinstance(x, Expr):
            return _comparable(*(as_value(x), other)[::order])
        if dtype == np.uint64 and not isinstance(kind := kind_of(x), type) and kind in dtypes.SIGNED:
            is_negative = as_value(x) < 0
            return (where(is_negative, 0, as_value(x, dtype)), where(is_negative, 1, as_value(other)))[::order]
    return a, b


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    return apply("Where", condition, a, b)


def _constant_like(x: Value, number: bool) -> Value:
    return apply("Expand", as_value(number), apply("Shape", x))


def _by_kind(for_numbers: str, for_bools: str, *operands: Value) -> Value:
    return apply(for_bools if operands[0].dtype == BOOL else for_numbers, *operands)


def _converted(op: str, convert: Callable[[Value], Value], *operands: Value) -> Value:
    return apply(op, *map(convert, operands))


def _for_floats(op: str, otherwise: Callable[[Value], Value]) -> _Body:
    return lambda x: apply(op, x) if x.dtype in FLOATS else otherwise(x)


is_nan = _for_floats("IsNaN", lambda x: _constant_like(x, False))
is_inf = _for_floats("IsInf", lambda x: _constant_like(x, False))

_SHORT: dict[str, _Body] = {
    **{name: functools.partial(apply, op) for name, op in _ONE_NODE.items()},
    **{name: functools.partial(_by_kind, *pair) for name, pair in _FOR_NUMBERS_AND_BOOLS.items()},
    **{name: functools.partial(_converted, op, lambda x: as_value(x, BOOL)) for name, op in _LOGIC.items()},
    **{name: functools.partial(_converted, op, as_number) for name, op in _ORDER.items()},
    "not_equal": lambda a, b: ~apply("Equal", a, b),
    "positive": lambda x: x,
    "conjugate": lambda x: x,
    "negative": lambda x: apply("Sub", 0, x) if x.dtype in UNSIGNED else apply("Neg", x),
    "square": lambda x: x * x,
    "reciprocal": _for_floats("Reciprocal", lambda x: where(abs(x) == 1, x, 0)),
    "floor": _for_floats("Floor", lambda x: x),
    "ceil": _for_floats("Ceil", lambda x: x),
    "trunc": lambda x: where(x < 0, apply("Ceil", x), apply("Floor", x)) if x.dtype in FLOATS else x,
    "isnan": is_nan,
    "isinf": is_inf,
    "isfinite": lambda x: abs(x) < math.inf if x.dtype in FLOATS else _constant_like(x, True),
    "left_shift": lambda a, b: apply("BitShift", a, b, direction="LEFT"),
    "right_shift": lambda a, b: apply("BitShift", a, b, direction="RIGHT"),
    "exp2": lambda x: 2**x,
    "float_power": lambda a, b: a**b,
    "cbrt": lambda x: _copysign(abs(widened(x)) ** (1 / 3), x),
    "deg2rad": lambda x: widened(x) * (math.pi / 180),
    "radians": lambda x: widened(x) * (math.pi / 180),
    "rad2deg": lambda x: widened(x) * (180 / math.pi),
    "degrees": lambda x: widened(x) * (180 / math.pi),
    "log2": lambda x: _logarithm(widened(x), 2),
    "log10": lambda x: _logarithm(widened(x), 10),
    "logaddexp2": lambda a, b: _logaddexp(widened(a) * math.log(2), widened(b) * math.log(2)) / math.log(2),
    "fmax": lambda a, b: where(is_nan(b) | (a >= b), a, b),
    "fmin": lambda a, b: where(is_nan(b) | (a <= b), a, b),
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, apply("Relu", apply("Sign", x))),
    "remainder": lambda a, b: apply("Mod", a, _divisor(b)),
    "fmod": lambda a, b: apply("Mod", a, _divisor(b), fmod=True),
    "divmod": lambda a, b: (a // b, a % b),
    "modf": lambda x: (_copysign(where(is_inf(x), 0, x - NUMPY["trunc"](x)), x), NUMPY["trunc"](x)),
}
for _name, _body in _SHORT.items():
    define(_name, _body)


def _divisor(b: Value) -> Value:
    """An integer divided by 0 is 0 in NumPy, and an error for the operators. Python's meaning holds for sizes."""
    is_safe = b.tensor.data.all() if b.tensor.data is not None else b.tensor.is_known
    return b if is_safe or b.dtype not in INTEGERS else where(b == 0, 1, b)


@_ufunc
def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype in FLOATS:  # floor(a / b) would round 1 // 0.1 up to 10
        a, b = widened(a), widened(b)
        rest = apply("Mod", a, b, fmod=True)
        return apply("Round", where(b == 0, a, a - rest) / b) - ((rest != 0) & ((rest < 0) != (b < 0)))
    divisor = _divisor(b)
    quotient = apply("Div", a, divisor)
    if a.dtype not in UNSIGNED:
        quotient = quotient - (apply("Mod", a, divisor) != a - quotient * divisor)
    return quotient if divisor is b else where(b == 0, 0, quotient)


@_ufunc
def _power(a: Value, b: Value) -> Value:
    if a.dtype in INTEGERS and b.tensor.data is not None and (b.tensor.data < 0).any():
        raise InferenceError("an integer cannot be raised to a negative power; make one of the two a float")
    return apply("Pow", as_value(a, INT64) if a.dtype in INTEGERS and a.dtype not in dtypes.INDICES else a, b)


@_ufunc
def _matmul(a: Value, b: Value) -> Value:
    return apply("MatMul", *(as_value(x, INT64) if x.dtype == BOOL else x for x in (a, b)))


def _bits(x: Value) -> Value:
    return apply("BitCast", x, to=as_dtype(f"int{8 * x.itemsize}"))


@_ufunc
def _signbit(x: Value) -> Value:
    return _bits(x) < 0


@_ufunc
def _copysign(size: Value, sign: Value) -> Value:
    return where(_signbit(sign), -abs(size), abs(size))


@_ufunc
def _nextafter(x: Value, goal: Value) -> Value:
    """Floats of one sign are in the order of their bits."""
    bits = _bits(where(x == 0, _copysign(x, goal), x))
    moved = apply("BitCast", where((x == 0) | ((goal > x) == (x > 0)), bits + 1, bits - 1), to=x.dtype)
    return where(is_nan(x) | is_nan(goal), math.nan, where(x == goal, goal, moved))


@_ufunc
def _hypot(a: Value, b: Value) -> Value:
    a, b = abs(widened(a)), abs(widened(b))
    large, small = apply("Max", a, b), apply("Min", a, b)
    return where(is_inf(a) | is_inf(b), math.inf, large * apply("Sqrt", 1 + (small / where(large == 0, 1, large)) ** 2))


@_ufunc
def _logaddexp(a: Value, b: Value) -> Value:
    a, b = widened(a), widened(b)
    return apply("Max", a, b) + apply("Log1p", apply("Exp", -abs(where(a == b, 0, a - b))))  # inf - inf is NaN


@_ufunc
def _arctan2(y: Value, x: Value) -> Value:
    """From the smaller over the larger, so that neither the angle nor its gradient divides by 0."""
    y, x = widened(y), widened(x)
    are_infinite = is_inf(y) & is_inf(x)
    y, x = (where(are_infinite, apply("Sign", each), each) for each in (y, x))
    is_steep, half_turn = abs(y) > abs(x), _copysign(as_value(math.pi, y.dtype), y)
    angle = apply("Atan", where(is_steep, x, y) / where(is_steep, y, where(x == 0, 1, x)))
    return where(is_steep, half_turn / 2 - angle, where(_signbit(x), half_turn + angle, angle))


def _logarithm(x: Value, base: int) -> Value:
    """The whole part is taken out first, so that a power of the base gives a whole number."""
    limit = math.floor(-math.log(np.finfo(x.dtype).tiny, base))
    whole = apply("Round", apply("Clip", apply("Log", x) / math.log(base), -limit, limit))
    return whole + apply("Log", x / base**whole) / math.log(base)
