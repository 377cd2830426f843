"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import attrs


@attrs.frozen(cache_hash=True)
class Structure:
    """A container without its leaves. A leaf's own structure has no `kind`."""

    kind: type[Any] | None = None
    keys: tuple[Any, ...] = ()  # a dict's keys, a named tuple's fields, or positions
    parts: tuple[Structure, ...] = ()

    def paths(self) -> list[tuple[Any, ...]]:
        """For each leaf, the keys that lead to it."""
        return (
            [(key, *path) for key, part in zip(self.keys, self.parts) for path in part.paths()] if self.kind else [()]
        )

    def __str__(self) -> str:
        return repr(unflatten(self, [...] * len(self.paths()))).replace("Ellipsis", "*")


LEAF = Structure()


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and the structure. None is a container with nothing in it."""
    leaves: list[Any] = []

    def visit(node: Any) -> Structure:
        if isinstance(node, dict):
            return Structure(dict, tuple(node), tuple(map(visit, node.values())))
        if isinstance(node, tuple | list):
            kind = type(node) if hasattr(node, "_fields") else tuple if isinstance(node, tuple) else list
            return Structure(kind, getattr(node, "_fields", tuple(range(len(node)))), tuple(map(visit, node)))
        if node is None:
            return Structure(type(None))
        leaves.append(node)
        return LEAF

    return leaves, visit(tree)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _rebuilt(structure, iter(leaves))


def _rebuilt(structure: Structure, leaves: Iterator[Any]) -> Any:
    kind = structure.kind
    if kind is None:
        return next(leaves)
    parts = [_rebuilt(part, leaves) for part in structure.parts]
    if kind is dict:
        return dict(zip(structure.keys, parts))
    return kind(parts) if kind in (tuple, list) else kind(*parts)


def leaves_as(structure: Structure, tree: Any) -> list[Any] | None:
    """The tree's leaves in the order of another structure, or None if it does not have that structure.

    Lists and tuples stand for each other, and a dict's keys may come in any order.
    """
    leaves, own = flatten(tree)
    by_path, paths = dict(zip(own.paths(), leaves)), structure.paths()
    return [by_path[path] for path in paths] if by_path.keys() == set(paths) else None
