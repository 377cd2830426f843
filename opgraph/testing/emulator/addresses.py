"""Raw addresses on the emulated device, and whether the memory there is still allocated."""

from __future__ import annotations

import weakref
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opgraph.backends.device import HostArray
from opgraph.errors import KernelError


class EmulationError(KernelError):
    """Work on the device did something whose outcome on a GPU is undefined."""


_allocations: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()  # whose addresses were taken


def allocation_of(memory: HostArray) -> HostArray:
    """Return the array that owns a view's memory."""
    owner = link = memory
    while (link := getattr(link, "base", None)) is not None:  # type: ignore[assignment]
        owner = link if isinstance(link, np.ndarray) else owner
    return owner


def address_of(memory: HostArray) -> int:
    """Return where an array starts. From now on, `memory_at` finds its memory for as long as that is allocated."""
    owner = allocation_of(memory)
    _allocations[id(owner)] = owner
    return memory.ctypes.data


def memory_at(address: int, size: int) -> HostArray:
    """Return so many bytes at a raw address. Raises EmulationError unless they lie in one allocation."""
    for reference in reversed(_allocations.valuerefs()):
        if (owner := reference()) is not None:
            start, stop = byte_bounds(owner)
            if start <= address and address + size <= stop:
                return _view({"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}, owner)
    raise EmulationError(f"the {size:,} bytes at {address:#x} have been freed, or are not all in one allocation")


class RecordedView:
    """An array as a CUDA graph remembers it: an address and a layout, which keep no memory alive."""

    def __init__(self, memory: HostArray) -> None:
        self._layout, self._dtype, self._bounds = memory.__array_interface__, memory.dtype, byte_bounds(memory)
        self._owner = weakref.ref(allocation_of(memory))

    def open(self) -> HostArray:
        """Return whatever is at the address now."""
        (start, stop), owner = self._bounds, self._owner()
        if owner is None and 0 not in self._layout["shape"]:
            owner = memory_at(start, stop - start)
        return _view(self._layout, owner).view(self._dtype)


def _view(layout: dict[str, object], owner: HostArray | None) -> HostArray:
    return np.asarray(SimpleNamespace(__array_interface__=layout, base=owner))
