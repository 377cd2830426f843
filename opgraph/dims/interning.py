"""One object per formula, so that identity is structural equality and hashing is free."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, Self, cast

_table: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Interned:
    """An immutable object that is made once for each value of its parts."""

    __slots__ = ("__weakref__", "_parts")
    _parts: tuple[Any, ...]

    def __new__(cls, *parts: Any) -> Self:
        key = (cls, *parts)
        found: Self | None = _table.get(key)
        if found is None:
            made = super().__new__(cls)
            made._parts = parts
            made._fill(*parts)
            with _lock:
                found = cast(Self, _table.setdefault(key, made))
        return found

    def _fill(self, *parts: Any, **_: Any) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._parts
