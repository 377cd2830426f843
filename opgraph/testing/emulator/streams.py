"""Stands in for `cupy.cuda`. Work is done at once, so a stream only notes what a real one might not have done yet."""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.testing.emulator.transfers import record


class Event:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream


class Stream:
    def __init__(self, *, non_blocking: bool = False) -> None:
        self.is_non_blocking = non_blocking
        self.unread: list[HostArray] = []  # pinned arrays whose upload nobody has waited for

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self.use()

    def __exit__(self, *error: object) -> None:
        """As in CuPy, this goes back to the enclosing `with`, and forgets a stream that `use` had set."""
        _entered.set(_entered.get()[:-1])
        _entered.get()[-1].use()

    def use(self) -> Self:
        _current.set(self)
        return self

    def record(self) -> Event:
        return Event(self)

    def wait_event(self, event: Event) -> None:
        """The device waits, not the host, so there is nothing to count."""

    def synchronize(self) -> None:
        record(synchronizations=1)
        self._finish()

    def _finish(self) -> None:
        """Note that the host has waited for all the work so far."""
        self.unread.clear()


class Device:
    def __init__(self, device: int = 0) -> None:
        self.id = device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """There is one card, so there is none to go back to."""

    def synchronize(self) -> None:
        get_current_stream().synchronize()


class MemoryPool:
    """Holds nothing. Its limit applies to each upload by itself."""

    _limit = 0

    def set_limit(self, size: int = 0) -> None:
        self._limit = size

    def check(self, size: int) -> None:
        if 0 < self._limit < size:
            raise MemoryError(f"Out of memory allocating {size:,} bytes (limit set to: {self._limit:,} bytes).")


memory_pool = MemoryPool()
_default = Stream()
_entered: ContextVar[tuple[Stream, ...]] = ContextVar("entered", default=(_default,))
_current: ContextVar[Stream] = ContextVar("current", default=_default)
_pinned: weakref.WeakValueDictionary[int, HostArray] = weakref.WeakValueDictionary()  # by address


def get_current_stream() -> Stream:
    return _current.get()


def alloc_pinned_memory(size: int) -> HostArray:
    buffer = np.empty(size, np.uint8)
    _pinned[buffer.ctypes.data] = buffer
    return buffer


def is_memory_pinned(address: int) -> bool:
    return any(0 <= address - start < buffer.size for start, buffer in _pinned.items())


MEMBERS: dict[str, Any] = {
    "Device": Device,
    "Stream": Stream,
    "alloc_pinned_memory": alloc_pinned_memory,
    "get_current_stream": get_current_stream,
    "pinned_memory": SimpleNamespace(alloc_pinned_memory=alloc_pinned_memory, is_memory_pinned=is_memory_pinned),
}
