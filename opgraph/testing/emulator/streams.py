"""Stands in for `cupy.cuda`. Work is done at once, unless it is captured into a graph."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.testing.emulator.transfers import count, uncounted

Work = Callable[[], object]

_handles = itertools.count()
_streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()  # by handle


class Event:
    def __init__(self, *, disable_timing: bool = False) -> None:
        self.stream: Stream | None = None  # where it was last recorded

    @property
    def done(self) -> bool:
        """As on a slow card, nothing is done until the host has waited for it."""
        return self.stream is None or self not in self.stream._pending


class Graph:
    def __init__(self, work: list[Work]) -> None:
        self._work = work

    def launch(self, stream: Stream | None = None) -> None:
        (stream or get_current_stream())._refuse_capture("a graph cannot be launched")
        count(replays=1)
        with uncounted():
            for work in self._work:
                work()


class Stream:
    def __init__(self, *, non_blocking: bool = False) -> None:
        self.is_non_blocking = non_blocking
        self.unread: list[HostArray] = []  # pinned arrays whose upload nobody has waited for
        self.ptr = next(_handles)
        self._pending: weakref.WeakSet[Event] = weakref.WeakSet()
        self._captured: list[Work] | None = None
        self._is_invalidated = False
        _streams[self.ptr] = self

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

    def record(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.stream = self
        self._pending.add(event)
        return event

    def wait_event(self, event: Event) -> None:
        """The device waits, not the host, so there is nothing to count."""

    def synchronize(self) -> None:
        self._is_invalidated |= self.is_capturing()
        self._refuse_capture("the host cannot wait")
        count(synchronizations=1, waits=1)
        self._finish()

    def begin_capture(self) -> None:
        if not self.ptr:
            raise RuntimeError("the default stream cannot be captured")
        self._refuse_capture("another capture cannot begin")
        self._captured, self._is_invalidated = [], False

    def end_capture(self) -> Graph:
        work, self._captured = self._captured, None
        if work is None or self._is_invalidated:
            raise RuntimeError("the stream is not capturing, or a wait has invalidated its capture")
        return Graph(work)

    def is_capturing(self) -> bool:
        return self._captured is not None

    def _refuse_capture(self, what: str) -> None:
        if self.is_capturing():
            raise RuntimeError(f"{what} while the stream is capturing")

    def _finish(self) -> None:
        """Note that the host has waited for all the work so far."""
        self.unread.clear()
        self._pending.clear()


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
    """Holds what is allocated from it under capture, and reuses nothing. Its limit applies to each upload by itself."""

    def __init__(self, allocator: Callable[[int], object] | None = None) -> None:
        self._limit = 0
        self._held: list[HostArray] = []

    def malloc(self, size: int) -> HostArray:
        return np.empty(size, np.uint8)

    def total_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._held)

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
_pool: ContextVar[MemoryPool | None] = ContextVar("pool", default=None)


def get_current_stream() -> Stream:
    return _current.get()


def enqueue(work: Work, stream: int | None = None) -> None:
    """Launch something on the stream with this handle, or on the current one. Under capture, only record it."""
    captured = (get_current_stream() if stream is None else _streams[stream])._captured
    if captured is None:
        count(launches=1)
        work()
    else:
        captured.append(work)


def transfer(uploads: int = 0, downloads: int = 0, blocking: bool = True) -> None:
    """Note copies between the host and the device, on the current stream."""
    if uploads or downloads:
        get_current_stream()._refuse_capture("nothing can be copied to or from the host")
        count(uploads=uploads, downloads=downloads, waits=downloads * blocking)


@contextlib.contextmanager
def using_allocator(allocator: Any) -> Iterator[None]:
    """Take memory from the pool whose `malloc` this is."""
    token = _pool.set(allocator.__self__)
    try:
        yield
    finally:
        _pool.reset(token)


def allocate(memory: HostArray) -> None:
    """Note an allocation under capture. The default pool would hand it out again, so only another pool keeps it."""
    if pool := _pool.get():
        pool._held.append(memory)


def alloc_pinned_memory(size: int) -> HostArray:
    buffer = np.empty(size, np.uint8)
    _pinned[buffer.ctypes.data] = buffer
    return buffer


def is_memory_pinned(address: int) -> bool:
    return any(0 <= address - start < buffer.size for start, buffer in _pinned.copy().items())


MEMBERS: dict[str, Any] = {
    "Device": Device,
    "Event": Event,
    "Graph": Graph,
    "MemoryPool": MemoryPool,
    "Stream": Stream,
    "alloc_pinned_memory": alloc_pinned_memory,
    "get_current_stream": get_current_stream,
    "pinned_memory": SimpleNamespace(alloc_pinned_memory=alloc_pinned_memory, is_memory_pinned=is_memory_pinned),
    "using_allocator": using_allocator,
}
