"""The interface of a device, and the table of devices."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar

import numpy as np

from opgraph import registry
from opgraph.backends.recording import Recorder
from opgraph.dtypes import DType
from opgraph.errors import DeviceError, KernelError, RegistryError, suggest

Array: TypeAlias = Any  # a NumPy or a CuPy array
ArrayModule: TypeAlias = Any  # numpy or cupy
HostArray: TypeAlias = np.ndarray[Any, Any]
_Device = TypeVar("_Device", bound="Device")


class Stream:
    """The queue that a run's kernels go through, one run at a time. This one suits kernels that finish at once."""

    def __init__(self, xp: ArrayModule, threads: int) -> None:
        self.xp = xp
        self.threads = threads
        self.node = ""

    def at(self, node: str) -> Self:
        """The same stream as one node's kernel gets it, so that a late error can name the node."""
        view = copy.copy(self)
        view.node = node
        return view

    def fail_if(self, wrong: Array, message: str, values: Array | None = None) -> None:
        """Fail the run with a KernelError if any element of `wrong` is true.

        The error may come as late as the end of the run, so the kernel must stay in bounds regardless.
        Where it costs no wait, the message also quotes the first of `values` that is wrong.
        """
        if wrong.any():
            raise KernelError(message if values is None else f"{message}; got {values[wrong].ravel()[0]}")

    def run(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any]) -> list[Array]:
        """Do one whole run: return `work(feeds)`, ordered after the caller's work and before what it does next.

        `work` adopts the feeds and returns the results as the device's arrays. This method hands them over
        where the caller expects them, and raises for a failed `fail_if`.
        """
        return work(feeds)

    def __opgraph_with_libraries__(self, call: Callable[[], object]) -> Callable[[], object]:
        """Return a kernel's call that holds the libraries which it may use to the run's threads."""
        return call

    def recorder(self) -> Recorder:
        """A new recorder. Only a device that records has one."""
        raise NotImplementedError

    def address(self, array: Array) -> int | None:
        """Where a feed starts, which is what a recording knows of it. None if it can be there again only by luck."""
        raise NotImplementedError


class Device(ABC):
    """A place where arrays live and kernels run."""

    name: str  # what `compile` calls it
    kind: str  # what kernels register for: "cpu", "gpu", or the name of a package's own device
    xp: ArrayModule
    __opgraph_records__ = False  # whether its streams have a `recorder`

    @abstractmethod
    def upload(self, array: HostArray) -> Array:
        """A NumPy array's contents as an array here."""

    @abstractmethod
    def download(self, array: Array) -> HostArray:
        """The array's contents on the host, once the work that writes it is done."""

    def held_as(self, dtype: DType) -> DType:
        """The dtype of the arrays that hold a tensor's values here: its own, unless `xp` lacks that one."""
        return dtype

    def open_stream(self, threads: int) -> Stream:
        return Stream(self.xp, threads)

    def adopt(self, feed: Any) -> Array:
        """A user's tensor as a C-contiguous, aligned array here, copied only if it must be. Raises FeedError."""
        if isinstance(feed, self.xp.ndarray):
            return self.xp.asarray(feed, order="C")
        return self.upload(find_device("cpu").adopt(feed))

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """A new array that nothing else refers to."""
        return self.xp.empty(shape, dtype)

    def carve(self, arena: Array, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """The array that starts `offset` bytes into a uint8 array, and shares its memory."""
        return arena[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def in_order(self) -> contextlib.AbstractContextManager[None]:
        """A context for work outside a run, which every later run on any thread must come after."""
        return contextlib.nullcontext()

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """`empty`, for a shape that every run needs."""
        return functools.partial(self.empty, shape, dtype)

    def protect(self, array: Array) -> Array:
        """A view that kernels cannot write to, where the device has such a thing."""
        return array


# A built-in device is named by "module:class", and its module is imported when the device is first used.
DEVICES: dict[str, str | type[Device]] = {
    "cpu": "opgraph.backends.cpu.device:CpuDevice",
    "gpu": "opgraph.backends.gpu.device:GpuDevice",
    "gpu-emulated": "opgraph.testing.emulator:EmulatedDevice",
}
_opened: dict[str, Device] = {}


def register_device(name: str) -> Callable[[type[_Device]], type[_Device]]:
    """Register a subclass of `Device` for `compile(device=name)`. It is instantiated at its first use.

    Kernels register for it under that name, unless the class has a `kind`, whose kernels it then runs.
    """
    if not isinstance(name, str):
        raise RegistryError('register_device takes the name of the device: @register_device("mine")')

    def register(device: type[_Device]) -> type[_Device]:
        if not (isinstance(device, type) and issubclass(device, Device)):
            raise RegistryError(f"a device is a subclass of og.Device, not {device!r}")
        if missing := sorted(device.__abstractmethods__):
            raise RegistryError(f"the device {name!r} must define {' and '.join(missing)}")
        old = DEVICES.get(name, device)
        if isinstance(old, str) or registry.origin_of(old) != registry.origin_of(device):
            raise RegistryError(f"there is already a device {name!r}")
        device.name, device.kind = name, getattr(device, "kind", name)
        DEVICES[name] = device
        _opened.pop(name, None)
        return device

    return register


def device_kinds() -> list[str]:
    """The words that kernels may register for."""
    return list(dict.fromkeys(["cpu", "gpu", *(d.kind for d in DEVICES.values() if not isinstance(d, str))]))


def find_device(name: str) -> Device:
    if isinstance(name, str) and name in _opened:
        return _opened[name]
    if isinstance(name, str) and name not in DEVICES and registry.plugins.are_pending:
        registry.plugins.load(lacks=lambda: name not in DEVICES)
    if not isinstance(name, str) or name not in DEVICES:
        raise DeviceError(f"unknown device {name!r}{suggest(name, DEVICES) or '; use one of ' + ', '.join(DEVICES)}")
    device = DEVICES[name]
    return _opened.setdefault(name, (pkgutil.resolve_name(device) if isinstance(device, str) else device)())
