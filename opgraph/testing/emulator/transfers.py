"""Counts of what the host asks of the emulated device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import attrs


@attrs.define(slots=False)
class Transfers:
    uploads: int = 0
    downloads: int = 0  # be it a whole array, or the count behind `nonzero`
    synchronizations: int = 0  # waits that bring no data back

    # These are counted too, but are no transfers, so a comparison leaves them out.
    waits = 0  # the synchronizations, and each download that blocks
    launches = 0  # of CUDA source and of NVIDIA's libraries, outside a CUDA graph
    replays = 0  # launches of a CUDA graph


_counters: ContextVar[tuple[Transfers, ...]] = ContextVar("counters", default=())


@contextlib.contextmanager
def count_transfers() -> Iterator[Transfers]:
    """Count the copies, waits and launches that this thread causes inside the block."""
    counter = Transfers()
    token = _counters.set((*_counters.get(), counter))
    try:
        yield counter
    finally:
        _counters.reset(token)


def count(**amounts: int) -> None:
    for counter in _counters.get():
        for name, amount in amounts.items():
            setattr(counter, name, getattr(counter, name) + amount)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    token = _counters.set(())
    try:
        yield
    finally:
        _counters.reset(token)
