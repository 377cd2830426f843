"""A dict that keeps only its latest entries."""

from __future__ import annotations

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Recent(dict[_Key, _Value]):
    def __init__(self, limit: int) -> None:
        self._limit = limit

    def keep(self, key: _Key, value: _Value) -> _Value:
        """Add an entry, in the place of the oldest if the dict is full, and return its value."""
        if len(self) >= self._limit and key not in self:
            del self[next(iter(self))]
        self[key] = value
        return value
