"""NumPy's reductions and running totals."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.builder import Value
from opgraph.builder.value import NUMPY
from opgraph.dtypes import BOOL, FLOATS, INT64, UNSIGNED, DType
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import Axes, apply, as_value, axes_of, require
from opgraph.numpy.shapes import along, broadcast_to, size


def reduced(op: str, x: Value, axis: Axes, keepdims: bool) -> Value:
    if axis is None:
        return apply(op, x, keepdims=bool(keepdims))
    is_ranked = x.type.shape is not None
    axes = sorted(axes_of(axis, x.ndim)) if is_ranked else list(axis) if isinstance(axis, Sequence) else [axis]
    return apply(op, x, axes, keepdims=bool(keepdims), noop_with_empty_axes=not axes)


def masked(x: Value, where: Any, otherwise: Any) -> Value:
    """x with a neutral element in the places that a `where=` argument leaves out."""
    if where is True:
        return x
    return apply("Where", broadcast_to(as_value(where, BOOL), x.known_shape), x, as_value(otherwise, x.dtype))


def _total_dtype(x: Value, dtype: Any) -> DType:
    """Sums and products of small integers are kept in 64 bits."""
    natural = x.dtype if x.dtype in FLOATS else np.dtype("uint64") if x.dtype in UNSIGNED else INT64
    return natural if dtype is None else np.dtype(dtype)


def _total(op: str, ufunc: str, neutral: int) -> Callable[..., Value]:
    def total(
        a: Value,
        axis: Axes = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Value:
        wanted = _total_dtype(a, dtype)
        terms = masked(as_value(as_value(a, wanted), INT64 if wanted == BOOL else None), where, neutral)
        result = reduced(op, terms, axis, keepdims)
        return as_value(result if initial is None else NUMPY[ufunc](result, as_value(initial, wanted)), wanted)

    return total


def _extremum(op: str, ufunc: str) -> Callable[..., Value]:
    def extremum(
        a: Value, axis: Axes = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Value:
        if initial is not None:
            result = reduced(op, masked(a, where, initial), axis, keepdims)
            return as_value(NUMPY[ufunc](result, as_value(initial, a.dtype)))
        require(where is True, "where= needs initial=")
        for each in axes_of(axis, a.ndim) if a.type.shape is not None else ():
            require(a.shape[each] >= 1, f"the {ufunc} over axis {each} needs an element")
        return reduced(op, a, axis, keepdims)

    return extremum


def _truth(op: str, neutral: bool) -> Callable[..., Value]:
    def truth(a: Value, axis: Axes = None, *, keepdims: bool = False, where: Any = True) -> Value:
        return reduced(op, masked(as_value(a, BOOL), where, neutral), axis, keepdims)

    return truth


sum_ = implements("sum")(_total("ReduceSum", "add", 0))
prod = implements("prod")(_total("ReduceProd", "multiply", 1))
max_ = implements("max", "amax")(_extremum("ReduceMax", "maximum"))
min_ = implements("min", "amin")(_extremum("ReduceMin", "minimum"))
any_ = implements("any")(_truth("ReduceMax", False))
all_ = implements("all")(_truth("ReduceMin", True))


@implements()
def count_nonzero(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return sum_(as_value(a, BOOL), axis, keepdims=keepdims)


@implements()
def ptp(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


def count(x: Value, axis: Axes, keepdims: bool, where: Any) -> Any:
    """How many elements go into each result: a size, or with a mask, a value in the dtype of x."""
    if where is True:
        return size(x, axis)
    return as_value(sum_(broadcast_to(as_value(where, BOOL), x.shape), axis, keepdims=keepdims), x.dtype)


def _running(op: str, neutral: int) -> Callable[..., Value]:
    def running(a: Value, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False) -> Value:
        x, axis = along(as_value(a, _total_dtype(a, dtype)), axis)
        totals = apply(op, x, axis)
        return apply("Pad", totals, [1, 0], neutral, [axis]) if include_initial else totals

    return running


cumsum = implements("cumsum", "cumulative_sum")(_running("CumSum", 0))
cumprod = implements("cumprod", "cumulative_prod")(_running("CumProd", 1))


def _from_first_axis(function: Callable[..., Value], array: Any, axis: Axes = 0, **keywords: Any) -> Value:
    return function(as_value(array), axis, **keywords)


for _name, _function in {
    "add.reduce": sum_,
    "multiply.reduce": prod,
    "maximum.reduce": max_,
    "minimum.reduce": min_,
    "logical_or.reduce": any_,
    "logical_and.reduce": all_,
    "logaddexp.reduce": lambda x, axis, keepdims=False: reduced("ReduceLogSumExp", x + 0.0, axis, keepdims),
    "add.accumulate": cumsum,
    "multiply.accumulate": cumprod,
}.items():
    implements(_name)(functools.partial(_from_first_axis, _function))


def _skipping_nan(function: Callable[..., Value], neutral: float) -> Callable[..., Value]:
    def skipping(a: Value, *arguments: Any, **keywords: Any) -> Value:
        return function(masked(a, a == a, neutral) if a.dtype in FLOATS else a, *arguments, **keywords)

    return skipping


def _nan_extremum(function: Callable[..., Value], end: int) -> Callable[..., Value]:
    def extremum(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        result = _skipping_nan(function, dtypes.limits(a.dtype)[end])(a, axis, keepdims=keepdims)
        return masked(result, any_(a == a, axis, keepdims=keepdims), np.nan) if a.dtype in FLOATS else result

    return extremum


implements("nansum")(_skipping_nan(sum_, 0))
implements("nanprod")(_skipping_nan(prod, 1))
implements("nancumsum")(_skipping_nan(cumsum, 0))
implements("nancumprod")(_skipping_nan(cumprod, 1))
implements("nanmax")(_nan_extremum(max_, 0))
implements("nanmin")(_nan_extremum(min_, 1))
