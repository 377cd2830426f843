"""The interface of a device that can record launches, and replay them with one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs

Call = Callable[[], object]


class Unrecordable(Exception):
    """Says why launches cannot be replayed. `index` is that of the one to blame, or None if it is not known."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason)
        self.index = index


@attrs.frozen
class Footprint:
    """The arrays that a stretch of launches works on. They may share memory."""

    inputs: Sequence[Any]  # made before it, and perhaps overwritten by it
    outputs: Sequence[Any]  # all that it writes
    results: Sequence[Any]  # the outputs that are read after it


class Recorder(Protocol):
    """Records the launches of one plan, in pieces that are replayed in the order that they were recorded."""

    noun: str  # what `explain` calls a piece

    @property
    def nbytes(self) -> int:
        """The memory that its pieces hold."""

    def refusal(self, op: Any) -> str | None:
        """Why an operator's launch must not be recorded, if that can be told beforehand."""

    def record(self, calls: Sequence[Call]) -> Call:
        """One call that does what these would do now, on the same addresses. Nothing runs. Raises Unrecordable."""

    def verify(self, replay: Call, plain: Call, footprint: Footprint, has_users_kernels: bool) -> None:
        """Call `plain`, and raise Unrecordable unless `replay` gives the same. Either way the results are plain's."""
