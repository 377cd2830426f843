"""Stands in for `cupy.cuda`. Work is done at once, so a stream only knows whether it is current."""

from __future__ import annotations

from contextvars import ContextVar
from types import SimpleNamespace
from typing import Self

from opgraph.testing.emulator.transfers import record


class Event:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream


class Stream:
    def __init__(self, *, non_blocking: bool = False) -> None:
        self.is_non_blocking = non_blocking

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _entered.set(_entered.get()[:-1])

    def record(self) -> Event:
        return Event(self)

    def wait_event(self, event: Event) -> None:
        """The device waits, not the host, so there is nothing to count."""

    def synchronize(self) -> None:
        record(synchronizations=1)


class Device:
    def __init__(self, device: int = 0) -> None:
        self.id = device

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """There is one card, so there is none to go back to."""

    def synchronize(self) -> None:
        record(synchronizations=1)


_entered: ContextVar[tuple[Stream, ...]] = ContextVar("entered", default=(Stream(),))

cuda = SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=lambda: _entered.get()[-1])
