"""Where CuPy's answer is not NumPy's. These work on the memory of device arrays, which are NumPy arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.testing.emulator.array import DeviceArray, cast, fill, memory, scatter, upload, wrap_around
from opgraph.testing.emulator.transfers import record

Function = Callable[..., Any]

_DIFFERENT: dict[str, Function] = {}


def implementation(name: str) -> Function:
    function: Function = _DIFFERENT.get(name) or operator.attrgetter(name)(np)
    return function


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


@_replaces("array", "asarray")
def _array(numpy: Function, source: Any, blocking: bool = False, **options: Any) -> Any:
    if isinstance(source, DeviceArray):
        data = memory(source, "asarray")
        if options.get("dtype") is not None and data.dtype != options["dtype"]:
            data = cast(data, options["dtype"])
        result = numpy(data, **options)
        return source if result is source._memory else result
    if isinstance(source, list | tuple) and any(isinstance(item, DeviceArray) for item in source):
        return numpy([memory(item, "asarray") for item in source], **options)
    record(synchronizations=blocking)
    return numpy(upload(source, options.get("dtype")), **options)


@_replaces("from_dlpack")
def _from_dlpack(_: Function, tensor: Any) -> HostArray:
    return memory(tensor.__dlpack__(), "from_dlpack")[...]


@_replaces("empty", "empty_like")
def _empty(numpy: Function, like: Any, **options: Any) -> HostArray:
    """Fresh memory holds NaN, -1 or true, so that a result never passes for zero by luck."""
    junk: HostArray = numpy(like, **options)
    junk.ravel("K").view(np.uint8).fill(1 if junk.dtype == np.bool_ else 0xFF)
    return junk


@_replaces("ndarray.astype")
def _astype(numpy: Function, a: HostArray, dtype: Any, **options: Any) -> Any:
    return numpy(a if a.dtype == dtype else cast(a, dtype), dtype, **options)


@_replaces("ndarray.fill")
def _fill(_: Function, a: HostArray, value: Any) -> None:
    if np.ndim(value):
        raise ValueError(f"fill needs a scalar, not an array of shape {value.shape}")
    fill(a, value)


@_replaces("copyto")
def _copyto(numpy: Function, dst: HostArray, src: Any, where: Any = None, **options: Any) -> None:
    if options.get("casting") == "unsafe" and isinstance(src, np.ndarray):
        src = cast(src, dst.dtype)
    numpy(dst, src, where=True if where is None else where, **options)


@_replaces("where")
def _where(numpy: Function, condition: HostArray, **choices: Any) -> Any:
    record(downloads=not choices)
    return numpy(condition, *choices.values())


@_replaces("repeat")
def _repeat(numpy: Function, a: HostArray, repeats: Any, **options: Any) -> Any:
    if isinstance(repeats, DeviceArray | np.ndarray):
        repeats = memory(repeats, "repeat(repeats)")
        record(downloads=1)  # the size of the result
    return numpy(a, repeats, **options)


@_replaces("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(numpy: Function, x: HostArray, window_shape: Any, **options: Any) -> Any:
    record(uploads=1, downloads=np.size(window_shape))  # CuPy checks each size's sign on the device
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
def _put(_: Function, a: HostArray, indices: Any, values: Any) -> None:
    positions = wrap_around(np.ravel(indices), a.size)
    scatter(a, np.unravel_index(positions, a.shape), np.resize(values, positions.shape))


@_replaces("put_along_axis")
def _put_along_axis(numpy: Function, a: HostArray, indices: HostArray, values: Any, axis: int | None) -> None:
    positions = _take_along_axis(np.take_along_axis, np.arange(a.size).reshape(a.shape), indices, axis)
    _put(numpy, a, positions, np.broadcast_to(values, positions.shape))


@_replaces("sort", "argsort", "ndarray.sort")
def _sort(numpy: Function, a: HostArray, kind: str | None = None, **options: Any) -> Any:
    if kind not in (None, "stable"):
        raise ValueError(f"CuPy's sorts take kind=None or 'stable', not {kind!r}")
    return numpy(a, kind="stable", **options)


@_replaces("argmax", "argmin")
def _argmax(
    numpy: Function, a: HostArray, axis: int | None = None, out: HostArray | None = None, keepdims: bool = False
) -> Any:
    """Any of several NaNs may win on a GPU; here, unlike NumPy, the last."""
    nan = a != a
    last_nan = np.size(a, axis) - 1 - np.flip(nan, axis).argmax(axis, keepdims=keepdims)
    return _deliver(np.where(nan.any(axis, keepdims=keepdims), last_nan, numpy(a, axis, keepdims=keepdims)), out)


@_replaces("count_nonzero")
def _count_nonzero(numpy: Function, a: HostArray, **options: Any) -> HostArray:
    return np.asarray(numpy(a, **options))


@_replaces("sum", "prod", "mean", "var", "std")
def _reduce(numpy: Function, a: HostArray, dtype: Any = None, out: HostArray | None = None, **options: Any) -> Any:
    """Half-precision totals are kept in float32."""
    wanted = a.dtype if dtype is None else np.dtype(dtype)
    if wanted not in dtypes.HALVES:
        return _deliver(numpy(a, dtype=dtype, **options), out)
    return _deliver(numpy(a.astype(np.float32), **options).astype(wanted), out)


@_replaces("matmul", "dot", "tensordot")
def _product(numpy: Function, a: HostArray, b: HostArray, out: HostArray | None = None, **options: Any) -> Any:
    if numpy is np.matmul and max(a.ndim, b.ndim) > 2 and a.dtype == b.dtype == dtypes.BFLOAT16:
        raise TypeError("matmul: CuPy has no batched product of bfloat16; convert to float32 first")
    if out is not None and numpy is np.dot and not out.flags.c_contiguous:
        raise ValueError("dot: CuPy needs out to be C-contiguous")
    if a.dtype == b.dtype and a.dtype in dtypes.HALVES:
        return _deliver(numpy(a.astype(np.float32), b.astype(np.float32), **options).astype(a.dtype), out)
    return numpy(a, b, **options) if out is None else numpy(a, b, out=out)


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
