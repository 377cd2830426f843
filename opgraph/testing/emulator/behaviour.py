"""Where CuPy's answer is not NumPy's. These work on the memory of device arrays, which are NumPy arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.testing.emulator import streams
from opgraph.testing.emulator.array import (
    DeviceArray,
    assign,
    cast,
    fill,
    fill_with_junk,
    memory,
    scatter,
    upload,
    wrap_around,
)

Function = Callable[..., Any]

_DIFFERENT: dict[str, Function] = {}


def implementation(name: str) -> Function:
    """What computes a function or a method of CuPy. Raises AttributeError if this NumPy has no such thing."""
    plain = name.removeprefix("ndarray.")
    if function := _DIFFERENT.get(name) or _DIFFERENT.get(plain):
        return function
    found: Function = operator.attrgetter(plain if plain != name and not hasattr(np.ndarray, plain) else name)(np)
    return found


def _replaces(*names: str) -> Callable[[Function], Function]:
    """Register a function that gets NumPy's own as its first argument."""

    def register(function: Function) -> Function:
        _DIFFERENT.update({name: functools.partial(function, operator.attrgetter(name)(np)) for name in names})
        return function

    return register


def _deliver(result: Any, out: HostArray | None) -> Any:
    if out is None:
        return result
    if out.shape != np.shape(result):
        raise ValueError(f"out has shape {out.shape}, but the result has shape {np.shape(result)}")
    fill(out, np.asarray(result))
    return out


@_replaces("array", "asarray", "asanyarray")
def _array(numpy: Function, source: Any, blocking: bool = False, **options: Any) -> Any:
    if isinstance(source, DeviceArray):
        data = memory(source, "asarray")
        if options.get("dtype") is not None and data.dtype != options["dtype"]:
            data = cast(data, options["dtype"])
        result = numpy(data, **options)
        return source if result is source._memory else result
    if isinstance(source, list | tuple) and any(isinstance(item, DeviceArray) for item in source):
        return numpy([memory(item, "asarray") for item in source], **options)
    if hasattr(source, "__cuda_array_interface__"):
        return numpy(SimpleNamespace(__array_interface__=source.__cuda_array_interface__, owner=source), **options)
    uploaded = upload(source, options.get("dtype"))
    streams.memory_pool.check(uploaded.nbytes)
    if isinstance(source, np.ndarray) and streams.is_memory_pinned(source.ctypes.data):
        streams.get_current_stream().unread.append(source)
    if blocking:
        streams.get_current_stream().synchronize()
    return numpy(uploaded, **options)


@_replaces("from_dlpack")
def _from_dlpack(_: Function, tensor: Any, device: object = None, copy: bool = False) -> HostArray:
    data = memory(tensor.__dlpack__(), "from_dlpack")
    return data.copy() if copy else data[...]


@_replaces("empty", "empty_like")
def _empty(numpy: Function, like: Any, **options: Any) -> HostArray:
    junk: HostArray = numpy(like, **options)
    fill_with_junk(junk)
    return junk


@_replaces("astype", "ndarray.astype")
def _astype(numpy: Function, a: HostArray, dtype: Any, **options: Any) -> Any:
    return numpy(a if a.dtype == dtype else cast(a, dtype), dtype, **options)


@_replaces("ndarray.fill")
def _fill(_: Function, a: HostArray, value: Any) -> None:
    if np.ndim(value):
        raise ValueError(f"fill needs a scalar, not an array of shape {value.shape}")
    assign(a, value[()] if isinstance(value, np.ndarray) else value)


@_replaces("copyto")
def _copyto(numpy: Function, dst: HostArray, src: Any, where: Any = None, **options: Any) -> None:
    if options.get("casting") == "unsafe" and isinstance(src, np.ndarray):
        src = cast(src, dst.dtype)
    numpy(dst, src, where=True if where is None else where, **options)


@_replaces("where")
def _where(numpy: Function, condition: HostArray, **choices: Any) -> Any:
    streams.transfer(downloads=not choices)
    return numpy(condition, *choices.values())


@_replaces("repeat")
def _repeat(numpy: Function, a: HostArray, repeats: Any, **options: Any) -> Any:
    if isinstance(repeats, DeviceArray | np.ndarray):
        repeats = memory(repeats, "repeat(repeats)")
        streams.transfer(downloads=1)  # the size of the result
    return numpy(a, repeats, **options)


@_replaces("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(numpy: Function, x: HostArray, window_shape: Any, **options: Any) -> Any:
    streams.transfer(uploads=1, downloads=np.size(window_shape))  # CuPy checks each size's sign on the device
    return numpy(x, window_shape, **options)


@_replaces("take")
def _take(numpy: Function, a: HostArray, indices: Any, axis: int | None = None, out: HostArray | None = None) -> Any:
    if out is not None and out.dtype != a.dtype:
        raise TypeError(f"take: CuPy needs out to be {a.dtype}, not {out.dtype}")
    return _deliver(numpy(a, wrap_around(np.asarray(indices), np.size(a, axis)), axis), out)


@_replaces("take_along_axis")
def _take_along_axis(numpy: Function, a: HostArray, indices: HostArray, axis: int | None) -> Any:
    return numpy(a, wrap_around(indices, np.size(a, axis)), axis)


@_replaces("put")
def _put(_: Function, a: HostArray, indices: Any, values: Any, mode: str = "wrap") -> None:
    if mode != "wrap":
        raise ValueError(f"put: CuPy has only mode='wrap', not {mode!r}")
    positions = wrap_around(np.ravel(indices), a.size)
    scatter(a, np.unravel_index(positions, a.shape), np.resize(values, positions.shape))


@_replaces("put_along_axis")
def _put_along_axis(numpy: Function, a: HostArray, indices: HostArray, values: Any, axis: int | None) -> None:
    positions = _take_along_axis(np.take_along_axis, np.arange(a.size).reshape(a.shape), indices, axis)
    _put(numpy, a, positions, np.broadcast_to(values, positions.shape))


@_replaces("argsort")
def _argsort(numpy: Function, a: HostArray, axis: int | None = -1, kind: str | None = None) -> Any:
    """Always stable. One row of floats is sorted by its bits, so a NaN with its sign set comes first."""
    if kind not in (None, "stable"):
        raise ValueError(f"CuPy's sorts take kind=None or 'stable', not {kind!r}")
    if a.dtype in dtypes.FLOATS and (a.ndim == 1 or axis is None):
        return np.lexsort([a.ravel(), ~(np.isnan(a) & np.signbit(a)).ravel()])
    return numpy(a, axis, kind="stable")


@_replaces("sort")
def _sort(_: Function, a: HostArray, axis: int | None = -1, kind: str | None = None) -> Any:
    return np.take_along_axis(a, _argsort(np.argsort, a, axis, kind), axis)


@_replaces("ndarray.sort")
def _sort_in_place(_: Function, a: HostArray, **options: Any) -> None:
    a[...] = _sort(np.sort, a, **options)


@_replaces("argmax", "argmin")
def _argmax(
    numpy: Function, a: HostArray, axis: Any = None, dtype: Any = np.intp, out: Any = None, keepdims: bool = False
) -> Any:
    """Any of several NaNs may win on a GPU; here, unlike NumPy, the last."""
    nan = a != a
    last_nan = np.size(a, axis) - 1 - np.flip(nan, axis).argmax(axis, keepdims=keepdims)
    found = np.where(nan.any(axis, keepdims=keepdims), last_nan, numpy(a, axis, keepdims=keepdims))
    return _deliver(found.astype(dtype), out)


@_replaces("nanargmax", "nanargmin")
def _nanargmax(numpy: Function, a: HostArray, dtype: Any = np.intp, out: Any = None, **options: Any) -> Any:
    return _deliver(numpy(a, **options).astype(dtype), out)


@_replaces("i0", "sinc")
def _special(numpy: Function, x: Any, out: HostArray | None = None) -> Any:
    """These are ufuncs in CuPy, so they take `out` and keep a float's dtype."""
    y = numpy(x)
    return _deliver(y.astype(x.dtype) if getattr(x, "dtype", None) in dtypes.HALVES else y, out)


@_replaces("allclose", "array_equal", "array_equiv", "count_nonzero")
def _as_array(numpy: Function, *arrays: HostArray, **options: Any) -> HostArray:
    return np.asarray(numpy(*arrays, **options))


@_replaces("sum", "prod", "mean", "var", "std")
def _reduce(numpy: Function, a: HostArray, dtype: Any = None, out: HostArray | None = None, **options: Any) -> Any:
    """Totals of halves are kept in float32, except where CUB sums contiguous float16 in float16."""
    wanted = a.dtype if dtype is None else np.dtype(dtype)
    if (
        numpy is np.sum
        and a.dtype == wanted == dtypes.FLOAT16
        and (rows := _cub_rows(a, options.get("axis"))) is not None
    ):
        while rows.shape[-1] > 1:
            rows = np.add.reduceat(rows, range(0, rows.shape[-1], 2), axis=-1)
        return _deliver(rows.reshape(np.shape(numpy(a, **options))), out)
    if wanted not in dtypes.HALVES:
        return _deliver(numpy(a, dtype=dtype, **options), out)
    return _deliver(numpy(a.astype(np.float32), **options).astype(wanted), out)


def _cub_rows(a: HostArray, axis: Any) -> HostArray | None:
    """The array with one row for each total, if CuPy would hand its reduction to CUB."""
    axes = range(a.ndim) if axis is None else sorted(np.lib.array_utils.normalize_axis_tuple(axis, a.ndim))
    kept = a.ndim - len(axes)
    is_trailing = a.flags.c_contiguous and list(axes) == list(range(kept, a.ndim))
    return a.reshape(*a.shape[:kept], -1) if a.size and is_trailing else None


@_replaces("matmul", "dot", "tensordot")
def _product(numpy: Function, a: HostArray, b: HostArray, out: HostArray | None = None, **options: Any) -> Any:
    if numpy is np.matmul and max(a.ndim, b.ndim) > 2 and a.dtype == b.dtype == dtypes.BFLOAT16:
        raise TypeError("matmul: CuPy has no batched product of bfloat16; convert to float32 first")
    if out is not None and numpy is np.dot and not out.flags.c_contiguous:
        raise ValueError("dot: CuPy needs out to be C-contiguous")
    if a.dtype == b.dtype and a.dtype in dtypes.HALVES:
        return _deliver(numpy(a.astype(np.float32), b.astype(np.float32), **options).astype(a.dtype), out)
    return numpy(a, b, **options) if out is None else numpy(a, b, out=out, **options)


@_replaces("fmod")
def _fmod(numpy: Function, a: Any, b: Any, **options: Any) -> Any:
    """CuPy takes integers through float64, which rounds the large ones."""
    dtype = np.result_type(a, b)
    if dtype not in dtypes.INTEGERS:
        return numpy(a, b, **options)
    rest = numpy(np.asarray(a, np.float64), np.asarray(b, np.float64))
    return np.positive(cast(np.asarray(rest), dtype), **options)


@_replaces("floor_divide", "remainder")
def _floored(numpy: Function, a: Any, b: Any, **options: Any) -> Any:
    """For floats, CuPy starts from the rounded quotient."""
    if np.result_type(a, b) not in dtypes.FLOATS:
        return numpy(a, b, **options)
    quotient = np.floor(np.divide(a, b))
    return np.positive(quotient if numpy is np.floor_divide else a - quotient * b, **options)
