"""Errors that are found on the device, and reported with one read at the end of the run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import attrs
import numpy as np

from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.backends.gpu.downloads import download_together
from opgraph.errors import KernelError

_PAGE_SIZE = 256


@attrs.frozen
class ErrorFlag:
    """The argument for a kernel's `og::ErrorFlag*`. If the kernel raises it, the run fails with this message."""

    message: str
    node: str = ""

    def error(self) -> KernelError:
        return KernelError(f"{self.node}: {self.message}" if self.node else self.message)


class Flags:
    """The flags of one run: a word on the device for each check, in the order that they were made."""

    def __init__(self, xp: ArrayModule) -> None:
        self._xp = xp
        self._pages: list[tuple[Array, list[ErrorFlag]]] = []  # a word never moves once a kernel has its address
        self._free = 0  # words of the last page

    def __bool__(self) -> bool:
        return bool(self._pages)

    def word(self, flag: ErrorFlag) -> Array:
        """Return a new one-element uint32 array that holds 0. If a kernel sets it, the run fails with `flag`."""
        if not self._free:
            self._pages.append((self._xp.zeros(_PAGE_SIZE, np.uint32), []))
            self._free = _PAGE_SIZE
        words, flags = self._pages[-1]
        flags.append(flag)
        self._free -= 1
        return words[len(flags) - 1 : len(flags)]

    def include(self, recorded: Flags) -> None:
        """Add the flags of a CUDA graph that has just been launched."""
        if recorded:
            self._pages += recorded._pages
            self._free = 0

    def check(self, results: Sequence[Array] = ()) -> list[HostArray]:
        """Raise the earliest error, since later ones may only follow from it. The same wait downloads `results`."""
        if not self._pages:
            return download_together(self._xp, results)
        pages = [words for words, _ in self._pages]
        joined = self._xp.concatenate(pages) if len(pages) > 1 else pages[0]
        raised, *fetched = download_together(self._xp, [joined, *results])
        for page, offset in np.argwhere(raised.reshape(-1, _PAGE_SIZE)):
            raise self._pages[page][1][offset].error()
        return fetched


_current: ContextVar[Flags | None] = ContextVar("flags", default=None)


@contextlib.contextmanager
def collecting(flags: Flags) -> Iterator[None]:
    """Give these flags the checks of a block of work."""
    token = _current.set(flags)
    try:
        yield
    finally:
        _current.reset(token)


def current_flags(xp: ArrayModule) -> contextlib.AbstractContextManager[Flags]:
    """Return a context with the flags of this thread's run. Outside a run they are new, and checked at its end."""
    flags = _current.get()
    return _checked_at_once(Flags(xp)) if flags is None else contextlib.nullcontext(flags)


@contextlib.contextmanager
def _checked_at_once(flags: Flags) -> Iterator[Flags]:
    yield flags
    flags.check()
