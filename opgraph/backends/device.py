"""What the executor needs of a device, and the table of devices."""

from __future__ import annotations

import contextlib
import copy
import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from opgraph.dtypes import DType
from opgraph.errors import DeviceError, suggest

Array: TypeAlias = Any  # a NumPy or a CuPy array
ArrayModule: TypeAlias = Any  # numpy or cupy
HostArray: TypeAlias = np.ndarray[Any, Any]


class Stream(ABC):
    """The order that the kernels of a run follow. It serves one run at a time, and many in turn."""

    def __init__(self, xp: ArrayModule, threads: int) -> None:
        self.xp = xp
        self.threads = threads
        self.node = ""

    def at(self, node: str) -> Self:
        """The same stream as one node's kernel gets it, so that a late error can name the node."""
        view = copy.copy(self)
        view.node = node
        return view

    @abstractmethod
    def fail_if(self, wrong: Array, message: str, values: Array | None = None) -> None:
        """Fail the run with a KernelError if any element of `wrong` is true.

        The error may come as late as the end of the run, so the kernel must stay in bounds regardless.
        Where it costs no wait, the message also quotes the first of `values` that is wrong.
        """

    @abstractmethod
    def run(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any]) -> list[Array]:
        """Do one whole run: return `work(feeds)`, ordered after the caller's work and before what it does next.

        `work` adopts the feeds and returns the results as the device's arrays. This method hands them over
        where the caller expects them, and raises for a failed `fail_if`.
        """


class Device(ABC):
    """A place where arrays live and kernels run."""

    name: str  # what `compile` calls it
    kind: str  # what kernels register for: "cpu" or "gpu"
    xp: ArrayModule

    @abstractmethod
    def open_stream(self, threads: int) -> Stream: ...

    @abstractmethod
    def adopt(self, feed: object) -> Array:
        """A user's tensor as a C-contiguous, aligned array here, copied only if it must be. Raises FeedError."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A new array that nothing else refers to."""

    @abstractmethod
    def carve(self, arena: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """The array that starts `offset` bytes into a uint8 array."""

    @abstractmethod
    def upload(self, array: HostArray) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """The array's contents on the host, once the work that writes it is done."""

    def in_order(self) -> contextlib.AbstractContextManager[None]:
        """A context for work outside a run, which every later run on any thread must come after."""
        return contextlib.nullcontext()

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """`empty`, for a shape that every run needs."""
        return functools.partial(self.empty, shape, dtype)

    def protect(self, array: Array) -> Array:
        """A view that kernels cannot write to, where the device has such a thing."""
        return array


# Name -> "module:class". A device's module is imported when the device is first used.
DEVICES = {"cpu": "opgraph.backends.cpu.device:CpuDevice", "gpu": "opgraph.backends.gpu.device:GpuDevice"}


def find_device(name: str) -> Device:
    if not isinstance(name, str) or name not in DEVICES:
        raise DeviceError(f"unknown device {name!r}{suggest(name, DEVICES) or '; use one of ' + ', '.join(DEVICES)}")
    return _open(name)


@functools.cache
def _open(name: str) -> Device:
    device: Device = pkgutil.resolve_name(DEVICES[name])()
    return device
