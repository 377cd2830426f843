"""NumPy's functions of neighbouring elements: differences, integrals and convolutions."""

from __future__ import annotations

from typing import Any

from opgraph import dims
from opgraph.builder import Value
from opgraph.dtypes import BOOL
from opgraph.numpy.creation import arange
from opgraph.numpy.dispatch import implements
from opgraph.numpy.joining import concatenate
from opgraph.numpy.operands import Axes, apply, as_float, as_value, axes_of, axis_of, promoted, require
from opgraph.numpy.shapes import at_least, broadcast_to, cut, expand_dims, moveaxis


@implements()
def diff(a: Value, n: int = 1, axis: int = -1, prepend: Value | None = None, append: Value | None = None) -> Value:
    require(n >= 0, f"n cannot be negative, but is {n}")
    axis = axis_of(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = concatenate([x if x.ndim else broadcast_to(x, edge) for x in (prepend, a, append) if x is not None], axis)
    for _ in range(n):
        later, earlier = cut(a, axis, 1), cut(a, axis, 0, -1)
        a = later != earlier if a.dtype == BOOL else later - earlier
    return a


@implements()
def gradient(f: Value, *spacing: Any, axis: Axes = None) -> Any:
    f, axes, slopes = as_float(f), axes_of(axis, f.ndim), []
    for each, step in zip(axes, spacing if len(spacing) > 1 else (spacing or (1.0,)) * len(axes), strict=True):
        require(as_value(step).ndim == 0, "coordinates as the spacing are not supported")
        length = f.shape[each]
        require(length >= 2, f"a gradient along axis {each} needs two elements")
        ahead, behind = apply("Min", arange(length) + 1, length - 1), apply("Relu", arange(length) - 1)
        span = expand_dims(as_value((ahead - behind) * step, f.dtype), range(1, f.ndim - each))
        slopes.append((f.take(ahead, each) - f.take(behind, each)) / span)
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@implements()
def trapezoid(y: Value, x: Value | None = None, dx: Any = 1.0, axis: int = -1) -> Value:
    if x is not None:
        dx = moveaxis(at_least(diff(x), y.ndim), -1, axis) if x.ndim == 1 else diff(x, axis=axis)
    areas: Value = (cut(y, axis, 1) + cut(y, axis, 0, -1)) * dx / 2.0
    return areas.sum(axis)


def _slid(a: Value, v: Value, mode: str, extra: Any) -> Value:
    """The dot products of v with the windows of a. `extra` moves the "same" part, when that cannot be centred."""
    require(mode in ("full", "same", "valid"), f"mode is 'full', 'same' or 'valid', not {mode!r}")
    require(a.ndim == v.ndim == 1, "takes two vectors")
    (n,), (m,) = a.shape, v.shape
    require((n >= 1) & (m >= 1), "a vector cannot be empty")
    short, long = dims.minimum(n, m), dims.maximum(n, m)
    if mode == "same":
        starts = arange(long) + (short - 1 + as_value(extra)) // 2
    else:
        starts = arange(n + m - 1) if mode == "full" else arange(long - short + 1) + (short - 1)
    a, v = promoted(a, v)
    return apply("Pad", a, [m - 1, m - 1])[expand_dims(starts, 1) + arange(m)] @ v


@implements()
def correlate(a: Value, v: Value, mode: str = "valid") -> Value:
    return _slid(a, v, mode, v.size > a.size)


@implements()
def convolve(a: Value, v: Value, mode: str = "full") -> Value:
    return _slid(at_least(a, 1), at_least(v, 1)[::-1], mode, 0)
