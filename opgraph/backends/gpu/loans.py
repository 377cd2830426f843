"""Feeds that the card reads in place, perhaps after the run has returned. Their owners must not reuse them sooner."""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from typing import Any

import attrs

from opgraph.backends.device import Array

_IMMUTABLE_LIBRARIES = ("jax", "jaxlib")


@attrs.frozen
class Loan:
    """A pinned host array, or another library's tensor on the card, with the array that it was adopted as."""

    feed: Any
    array: Array


class Loans:
    """Settles the loans of the runs on one CUDA stream."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._held: list[tuple[Any, list[Array]]] = []  # arrays, with the event after which nothing reads them
        self._lock = threading.Lock()

    def settle(self, loans: Sequence[Loan]) -> None:
        """Make it safe to return to the lenders while the work is still queued. The host waits only if it must."""
        torch: Any = sys.modules.get("torch")
        torchs = [loan for loan in loans if torch and isinstance(loan.feed, torch.Tensor) and loan.feed.is_cuda]
        immutable = [loan.array for loan in loans if type(loan.feed).__module__.split(".")[0] in _IMMUTABLE_LIBRARIES]
        if len(torchs) + len(immutable) < len(loans):
            self._queue.synchronize()  # nothing tells which stream, or the host, will touch such memory next
        elif torchs:
            card = torchs[0].feed.device
            torch.cuda.current_stream(card).wait_stream(torch.cuda.ExternalStream(self._queue.ptr, card))
        if immutable or self._held:  # nobody writes to those, so it is enough that they are not freed
            with self._lock:
                self._held = [(event, arrays) for event, arrays in self._held if not event.done]
                self._held += [(self._queue.record(), immutable)] if immutable else []
