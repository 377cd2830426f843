"""The host, with NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.backends.cpu.dlpack import from_dlpack
from opgraph.backends.cpu.recycling import Recycler
from opgraph.backends.device import Array, Device, HostArray, Stream
from opgraph.dtypes import DType
from opgraph.errors import FeedError, KernelError

_LARGE = 1 << 16  # bytes; from here on, alignment and page faults cost more than the bookkeeping


class CpuStream(Stream):
    """Kernels on the host have finished when they return, so there is nothing to order."""

    def fail_if(self, wrong: Array, message: str, values: Array | None = None) -> None:
        if wrong.any():
            raise KernelError(message if values is None else f"{message}; got {values[wrong].flat[0]}")

    @np.errstate(all="ignore")  # overflow and NaN are ordinary IEEE results
    def run(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any]) -> list[Array]:
        return work(feeds)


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

    def carve(self, arena: HostArray, offset: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
        return np.ndarray(shape, dtype, arena, offset)

    def upload(self, array: HostArray) -> HostArray:
        return array

    def download(self, array: HostArray) -> HostArray:
        return array

    def protect(self, array: HostArray) -> HostArray:
        view = array.view()
        view.setflags(False)  # type: ignore[call-arg]  # by keyword, it takes twice as long
        return view


def _to_numpy(feed: Any) -> HostArray:
    if isinstance(feed, np.ma.MaskedArray):
        raise FeedError("a masked array would lose its mask; fill it first")
    try:
        if hasattr(feed, "__dlpack__") and not isinstance(feed, np.ndarray):
            return from_dlpack(feed)
        return np.asarray(feed)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise FeedError(f"cannot read this {type(feed).__name__} as an array on the CPU: {error}") from error
