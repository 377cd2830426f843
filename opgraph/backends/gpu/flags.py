"""Errors that are found on the device, and reported with one read at the end of the run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import attrs
import numpy as np

from opgraph.backends.device import Array, ArrayModule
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
        self._flags: list[ErrorFlag] = []
        self._pages: list[Array] = []  # a word never moves once a kernel has its address

    def word(self, flag: ErrorFlag) -> Array:
        """Return a new one-element uint32 array that holds 0. If a kernel sets it, the run fails with `flag`."""
        offset = len(self._flags) % _PAGE_SIZE
        if offset == 0:
            self._pages.append(self._xp.zeros(_PAGE_SIZE, np.uint32))
        self._flags.append(flag)
        return self._pages[-1][offset : offset + 1]

    def check(self) -> None:
        """Raise the earliest error, since later ones may only follow from it."""
        if self._pages:
            words = self._xp.concatenate(self._pages) if len(self._pages) > 1 else self._pages[0]
            for index in np.flatnonzero(self._xp.asnumpy(words)):
                raise self._flags[index].error()


_current: ContextVar[Flags | None] = ContextVar("flags", default=None)


def inside_run() -> bool:
    return _current.get() is not None


@contextlib.contextmanager
def new_flags(xp: ArrayModule) -> Iterator[Flags]:
    """Collect the flags of a block of work, and raise the first that is set when it ends.

    That error replaces any exception of the block, since bad data may have caused the exception.
    """
    flags = Flags(xp)
    token = _current.set(flags)
    try:
        yield flags
    except Exception:
        flags.check()
        raise
    finally:
        _current.reset(token)
    flags.check()


def current_flags(xp: ArrayModule) -> contextlib.AbstractContextManager[Flags]:
    """Return a context with the flags of this thread's run. Outside a run they are new, and checked at its end."""
    flags = _current.get()
    return new_flags(xp) if flags is None else contextlib.nullcontext(flags)
