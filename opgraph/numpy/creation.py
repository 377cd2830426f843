"""NumPy's functions that make an array, or give one another dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph import dims
from opgraph.builder import Value
from opgraph.dtypes import FLOAT64, INT64, INTEGERS
from opgraph.errors import InferenceError
from opgraph.numpy.dispatch import implements
from opgraph.numpy.operands import apply, as_dtype, as_size, as_sizes, as_value, result_type
from opgraph.numpy.shapes import at_least, broadcast_arrays, broadcast_to, expand_dims, moveaxis, ravel

implements()(result_type)


def _is_kept(a: Any, dtype: Any = None, *, copy: bool | None = None) -> bool:
    return isinstance(a, Value) and not copy and (dtype is None or a.dtype == dtype)


@implements("asarray", "asanyarray", "ascontiguousarray", view=_is_kept)
def asarray(a: Any, dtype: Any = None, *, copy: bool | None = None) -> Value:
    return as_value(a, dtype)


@implements("array", "copy")
def array(a: Any, dtype: Any = None, *, ndmin: int = 0) -> Value:
    return at_least(as_value(a, dtype), ndmin) if ndmin else as_value(a, dtype)


@implements()
def from_dlpack(x: Any) -> Value:
    return as_value(x if isinstance(x, Value) else np.from_dlpack(x))


@implements()
def astype(x: Value, dtype: Any) -> Value:
    return as_value(x, as_dtype(dtype))


@implements("_view", view=True)
def view(x: Value, dtype: Any = None) -> Value:
    return x if dtype is None else apply("BitCast", x, to=as_dtype(dtype))


@implements()
def full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    return broadcast_to(as_value(fill_value, dtype), shape)


@implements()
def full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    fill = as_value(fill_value, a.dtype if dtype is None else dtype)
    if shape is None and a.type.shape is None:
        return apply("Expand", fill, apply("Shape", a))
    return broadcast_to(fill, a.shape if shape is None else shape)


def _filled_with(number: int) -> tuple[Callable[..., Value], Callable[..., Value]]:
    def new(shape: Any, dtype: Any = None) -> Value:
        return full(shape, number, FLOAT64 if dtype is None else dtype)

    def like(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
        return full_like(a, number, dtype, shape=shape)

    return new, like


for _name, _number in (("zeros", 0), ("ones", 1), ("empty", 0)):
    for _suffix, _function in zip(("", "_like"), _filled_with(_number)):
        implements(_name + _suffix)(_function)


@implements()
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Value:
    bounds = (0, start) if stop is None else (0 if start is None else start, stop)
    operands = (*bounds, 1 if step is None else step)
    wide = INT64 if result_type(*operands) in INTEGERS else FLOAT64
    return as_value(apply("Range", *(as_value(x, wide) for x in operands)), dtype)


@implements()
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    count, natural = as_size(num), result_type(start, stop, 1.0)
    first, last = broadcast_arrays(as_value(start, natural), as_value(stop, natural))
    gaps = count - 1 if endpoint else count
    step = (last - first) / dims.maximum(gaps, 1)
    places = expand_dims(arange(count), range(1, 1 + first.ndim))
    points = as_value(places, natural) * step + first
    if endpoint:
        points = apply("Where", (places == gaps) & (places > 0), last, points)
    points = moveaxis(points, 0, axis)
    points = as_value(apply("Floor", points) if dtype is not None and as_dtype(dtype) in INTEGERS else points, dtype)
    return (points, step) if retstep else points


def _diagonal_numbers(rows: Any, columns: Any) -> Value:
    """For each place in a matrix, how far it is above the main diagonal."""
    return arange(as_size(rows if columns is None else columns)) - expand_dims(arange(as_size(rows)), 1)


@implements()
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Value:
    return as_value(_diagonal_numbers(N, M) == k, FLOAT64 if dtype is None else dtype)


implements("identity")(lambda n, dtype=None: eye(n, dtype=dtype))


@implements()
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Value:
    return as_value(_diagonal_numbers(N, M) <= k, FLOAT64 if dtype is None else dtype)


@implements()
def tril(m: Value, k: Any = 0) -> Value:
    return apply("Trilu", m, as_value(k, INT64), upper=False)


@implements()
def triu(m: Value, k: Any = 0) -> Value:
    return apply("Trilu", m, as_value(k, INT64))


@implements()
def meshgrid(*vectors: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    if indexing not in ("xy", "ij"):
        raise InferenceError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [expand_dims(ravel(as_value(x)), [a for a in axes if a != own]) for x, own in zip(vectors, axes)]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@implements()
def indices(dimensions: Any, dtype: Any = None) -> Value:
    return as_value(meshgrid(*map(arange, as_sizes(dimensions)), indexing="ij"), dtype)
