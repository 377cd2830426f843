"""The host, with NumPy arrays."""

from __future__ import annotations

import contextvars
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.backends.cpu.blas import BLAS_LIMITS
from opgraph.backends.cpu.dlpack import from_dlpack
from opgraph.backends.cpu.recycling import Recycler
from opgraph.backends.device import Array, Device, HostArray, Stream
from opgraph.backends.gpu.feeds import home_of
from opgraph.dtypes import DType
from opgraph.errors import FeedError

_PROCESSORS = os.cpu_count() or 1
_LARGE = 1 << 16  # bytes; from here on, alignment and page faults cost more than the bookkeeping

# NumPy keeps its error state in a context variable. Setting that directly takes a fifth of the time of np.errstate.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
[(_ERROR_STATE, _IGNORE_ALL)] = _quiet.items()


class CpuStream(Stream):
    """Runs kernels with NumPy's floating-point warnings off."""

    def run(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any]) -> list[Array]:
        token = _ERROR_STATE.set(_IGNORE_ALL)  # overflow and NaN are ordinary IEEE results
        try:
            return work(feeds)
        finally:
            _ERROR_STATE.reset(token)

    def __opgraph_with_libraries__(self, call: Callable[[], object]) -> Callable[[], object]:
        return functools.partial(_with_blas_limit, self.threads, call) if self.threads < _PROCESSORS else call


def _with_blas_limit(threads: int, call: Callable[[], object]) -> None:
    BLAS_LIMITS.add(threads)
    try:
        call()
    finally:
        BLAS_LIMITS.remove(threads)


class CpuDevice(Device):
    name = kind = "cpu"
    xp = np

    def __init__(self) -> None:
        self._recycler = Recycler()

    def open_stream(self, threads: int) -> Stream:
        return CpuStream(np, threads)

    def adopt(self, feed: Any) -> HostArray:
        array = feed if type(feed) is np.ndarray else _to_numpy(feed)
        flags = array.flags
        if flags.c_contiguous and flags.aligned and array.dtype.isnative:
            return array
        return np.array(array, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), order="C")

    def empty(self, shape: tuple[int, ...], dtype: DType) -> HostArray:
        size = math.prod(shape) * dtype.itemsize
        return np.empty(shape, dtype) if size < _LARGE else self._recycler.empty(size, shape, dtype)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], HostArray]:
        return functools.partial(np.empty if math.prod(shape) * dtype.itemsize < _LARGE else self.empty, shape, dtype)

    def carve(self, arena: HostArray, offset: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
        return np.ndarray(shape, dtype, arena, offset)

    def upload(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return array

    def protect(self, array: HostArray) -> HostArray:
        view = array.view()
        view.flags.writeable = False
        return view


def _to_numpy(feed: Any) -> HostArray:
    if home_of(feed):  # NumPy would read managed memory without waiting for the GPU
        raise FeedError(f"this {type(feed).__name__} is on a GPU; compile with device='gpu', or copy it to the host")
    if isinstance(feed, np.ma.MaskedArray):
        raise FeedError("a masked array would lose its mask; fill it first")
    try:
        if hasattr(feed, "__dlpack__") and not isinstance(feed, np.ndarray):
            return from_dlpack(feed)
        return np.asarray(feed)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise FeedError(f"cannot read this {type(feed).__name__} as an array on the CPU: {error}") from error
