"""Protobuf's lists can hold one name twice. Readers disagree on which entry then counts, so none is chosen here."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

from opgraph.errors import ModelError

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


def by_name(entries: Iterable[tuple[_Key, _Value]], owner: str, kind: str) -> dict[_Key, _Value]:
    """Return the entries as a dict. An exact copy of one is dropped, and any other of the same name is refused."""
    table: dict[_Key, _Value] = {}
    for name, value in entries:
        first = table.setdefault(name, value)
        if first is not value and first != value:
            raise ModelError(f"{owner} has two different {kind} named {name!r}")
    return table


def check_distinct(inputs: Iterable[str], owner: str) -> None:
    """Refuse a repeated name among inputs that go by position, where even a copy stands for another value."""
    by_name([(name, position) for position, name in enumerate(inputs) if name], owner, "inputs")
