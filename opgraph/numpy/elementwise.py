"""NumPy's functions that work element by element, but are no ufuncs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes

from opgraph import dims, dtypes
from opgraph.builder import Value
from opgraph.builder.value import NUMPY
from opgraph.dtypes import BOOL, FLOAT64, FLOATS, INTEGERS
from opgraph.numpy.creation import full_like
from opgraph.numpy.dispatch import implements
from opgraph.numpy.indexing import nonzero
from opgraph.numpy.operands import apply, as_float, as_value, promoted, require, result_type

implements("real", view=True)(lambda val: as_value(val))
implements("imag")(lambda val: full_like(as_value(val), 0))
implements("isposinf")(lambda x: x == math.inf)
implements("isneginf")(lambda x: x == -math.inf)
implements("isrealobj")(lambda x: True)
implements("iscomplexobj")(lambda x: False)


@implements()
def where(condition: Value, x: Any = None, y: Any = None) -> Any:
    if x is None and y is None:
        return nonzero(condition)
    return apply("Where", as_value(condition, BOOL), *promoted(x, y))


@implements()
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Value:
    result, *choices = promoted(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = apply("Where", as_value(condition), choice, result)
    return result


@implements()
def clip(a: Value, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype in INTEGERS:  # a Python int beyond the dtype's range clips nothing
        least, most = dtypes.limits(a.dtype)
        low = None if type(low) is int and low <= least else low
        high = None if type(high) is int and high >= most else high
    dtype = result_type(a, *(bound for bound in (low, high) if bound is not None))
    x, bounds = as_value(a, dtype), [None if bound is None else as_value(bound, dtype) for bound in (low, high)]
    if dtype != BOOL and all(bound is None or bound.type.shape == () for bound in bounds):
        return apply("Clip", x, *bounds)
    for name, bound in zip(("maximum", "minimum"), bounds):
        x = x if bound is None else NUMPY[name](x, bound)
    return x


@implements("round", "around")
def round_(a: Value, decimals: int = 0) -> Value:
    if a.dtype not in FLOATS and decimals >= 0:
        return a
    x, scale = as_float(a), 10.0 ** abs(decimals)
    if not decimals:
        return apply("Round", x)
    return as_value(apply("Round", x * scale) / scale if decimals > 0 else apply("Round", x / scale) * scale, a.dtype)


@implements()
def nan_to_num(x: Value, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Value:
    if x.dtype not in FLOATS:
        return x
    most = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    choices = [nan, most if posinf is None else posinf, -most if neginf is None else neginf]
    return select([x != x, x == math.inf, x == -math.inf], [as_value(each, x.dtype) for each in choices], x)


@implements()
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    x, y = (as_value(each, result_type(a, b, 1.0)) for each in (a, b))
    close: Value = ((abs(x - y) <= atol + rtol * abs(y)) & (abs(y) < math.inf)) | (x == y)
    return close | ((x != x) & (y != y)) if equal_nan else close


implements("allclose")(lambda *arguments, **keywords: isclose(*arguments, **keywords).all())


@implements()
def array_equal(a1: Value, a2: Value, equal_nan: bool = False) -> Value:
    """Whether the shapes agree decides which nodes can be built, so this branches on the sizes."""
    if a1.ndim != a2.ndim or not dims.all_of(m == n for m, n in zip(a1.shape, a2.shape)):
        return as_value(False)
    return ((a1 == a2) | ((a1 != a1) & (a2 != a2)) if equal_nan else a1 == a2).all()


@implements()
def sinc(x: Value) -> Value:
    angle = math.pi * as_float(x)
    is_zero = angle == 0
    return apply("Where", is_zero, 1, apply("Sin", angle) / apply("Where", is_zero, 1, angle))


@implements()
def polyval(p: Value, x: Value) -> Value:
    result = full_like(x, 0)
    for coefficient in p:
        result = result * x + coefficient
    return result


@implements()
def interp(x: Value, xp: Value, fp: Value, left: Any = None, right: Any = None) -> Value:
    x, xp, fp = (as_value(each, FLOAT64) for each in (x, xp, fp))
    require(xp.ndim == fp.ndim == 1 and xp.shape[0] == fp.shape[0], "xp and fp must be vectors of one length")
    start = apply("Relu", xp.searchsorted(x, "right") - 1)
    end = apply("Min", start + 1, xp.shape[0] - 1)
    width = xp[end] - xp[start]
    inside = fp[start] + (fp[end] - fp[start]) / apply("Where", width == 0, 1, width) * (x - xp[start])
    return select(
        [x < xp[0], x > xp[-1]], [fp[0] if left is None else left, fp[-1] if right is None else right], inside
    )
