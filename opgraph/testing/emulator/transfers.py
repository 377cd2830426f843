"""Counts of what crosses between the host and the emulated device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import attrs


@attrs.define
class Transfers:
    uploads: int = 0
    downloads: int = 0  # each waits for the device, be it a whole array or the count behind `nonzero`
    synchronizations: int = 0  # waits that bring no data back


_counters: ContextVar[tuple[Transfers, ...]] = ContextVar("counters", default=())


@contextlib.contextmanager
def count_transfers() -> Iterator[Transfers]:
    """Count the copies and waits that this thread causes inside the block."""
    counter = Transfers()
    token = _counters.set((*_counters.get(), counter))
    try:
        yield counter
    finally:
        _counters.reset(token)


def record(uploads: int = 0, downloads: int = 0, synchronizations: int = 0) -> None:
    for counter in _counters.get():
        counter.uploads += uploads
        counter.downloads += downloads
        counter.synchronizations += synchronizations
