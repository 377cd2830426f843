"""NumPy's means, spreads and quantiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from opgraph import dims
from opgraph.builder import Value
from opgraph.dtypes import FLOAT64, FLOATS, INT64
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import Axes, apply, as_float, as_value, axes_of, promoted, require, result_type, widened
from opgraph.numpy.reductions import count, masked, reduced, sum_
from opgraph.numpy.shapes import at_least, expand_dims, moveaxis, reshaped, size, transpose
from opgraph.numpy.sorting import sort


@implements()
def mean(a: Value, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    x = as_float(a) if dtype is None else as_value(a, dtype)
    if where is True:
        return reduced("ReduceMean", x, axis, keepdims)
    wide = widened(x)
    return as_value(sum_(wide, axis, keepdims=keepdims, where=where) / count(wide, axis, keepdims, where), x.dtype)


@implements()
def var(
    a: Value,
    axis: Axes = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float = 0,
) -> Value:
    x, lost = as_float(a) if dtype is None else as_value(a, dtype), ddof or correction
    wide = widened(x)
    deviations = wide - mean(wide, axis, keepdims=True, where=where)
    squares = deviations * deviations
    if not lost:
        return as_value(mean(squares, axis, keepdims=keepdims, where=where), x.dtype)
    freedom = apply("Relu", as_value(count(wide, axis, keepdims, where), wide.dtype) - float(lost))
    return as_value(sum_(squares, axis, keepdims=keepdims, where=where) / freedom, x.dtype)


@implements()
def std(a: Value, *arguments: Any, **keywords: Any) -> Value:
    return apply("Sqrt", var(a, *arguments, **keywords))


for _function in (mean, var, std):
    implements(f"nan{_function.__name__}")(
        lambda a, *arguments, function=_function, **keywords: function(a, *arguments, where=a == a, **keywords)
    )


@implements()
def average(
    a: Value, axis: Axes = None, weights: Value | None = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        weights = as_value(1, as_float(a).dtype)
    elif weights.ndim != a.ndim:
        axes = axes_of(axis, a.ndim)
        require(axis is not None and weights.ndim == len(axes), "weights of another rank must lie along axis=")
        weights = moveaxis(at_least(weights, a.ndim), range(-len(axes), 0), axes)
    x, w = promoted(as_float(a), weights) if a.dtype not in FLOATS else promoted(a, weights)
    scale = sum_(apply("Expand", w, apply("Shape", x)), axis, keepdims=keepdims)
    result = sum_(x * w, axis, keepdims=keepdims) / scale
    return (result, scale) if returned else result


# From the fractional place among the sorted values, to the one that a method reads.
_PLACES: dict[str, Callable[[Value], Value]] = {
    "linear": lambda place: place,
    "lower": lambda place: apply("Floor", place),
    "higher": lambda place: apply("Ceil", place),
    "nearest": lambda place: apply("Round", place),
    "midpoint": lambda place: (apply("Floor", place) + apply("Ceil", place)) / 2,
}


@implements()
def quantile(a: Value, q: Any, axis: Axes = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    require(method in _PLACES, f"the method {method!r} is not supported")
    levels, axes = as_value(q, FLOAT64), axes_of(axis, a.ndim)
    if (given := levels.tensor.data) is not None:
        require(bool(((given >= 0) & (given <= 1)).all()), "a quantile must be between 0 and 1")
    kept = [each for each in range(a.ndim) if each not in axes]
    length = size(a, axes)
    require(length >= 1, "a quantile needs an element")
    ordered = sort(reshaped(transpose(a, axes + kept), (length, *(a.shape[each] for each in kept))), 0)
    place = _PLACES[method](levels * (length - 1))
    result, high = (ordered[as_value(apply(op, place), INT64)] for op in ("Floor", "Ceil"))
    if method in ("linear", "midpoint"):
        dtype = result_type(as_float(a), q)
        low, high = as_value(result, dtype), as_value(high, dtype)
        share = as_value(expand_dims(place - apply("Floor", place), range(-len(kept), 0)), dtype)
        result = apply("Where", (share == 0) | (low == high), low, low * (1 - share) + high * share)
    if a.dtype in FLOATS:
        result = masked(result, ordered[-1] == ordered[-1], math.nan)  # NaN is sorted last
    return expand_dims(result, [levels.ndim + each for each in axes]) if keepdims else result


@implements()
def percentile(a: Value, q: Any, *arguments: Any, **keywords: Any) -> Value:
    return quantile(a, q / 100 if isinstance(q, int | float) else as_value(q) / 100, *arguments, **keywords)


@implements()
def median(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return quantile(a, 0.5, axis, keepdims=keepdims)


@implements()
def cov(m: Value, y: Value | None = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Value:
    given = [as_value(x, FLOAT64) for x in (m, y) if x is not None]
    rows = apply("Concat", *(at_least(x, 2) if rowvar or x.ndim < 2 else x.T for x in given), axis=0)
    centred = rows - mean(rows, 1, keepdims=True)
    result = centred @ centred.T / dims.maximum(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return result[0, 0] if dims.same(rows.shape[0], 1) else result


@implements()
def corrcoef(x: Value, y: Value | None = None, rowvar: bool = True) -> Value:
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = apply("Sqrt", covariance.diagonal())
    return apply("Clip", covariance / spread[:, None] / spread, -1, 1)
