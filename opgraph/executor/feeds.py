"""Puts a run's feeds in the order of the inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from opgraph.builder.literals import exactly, plain_array
from opgraph.errors import FeedError, GraphError, suggest
from opgraph.ir import Program


def ordered_feeds(program: Program, feeds: Mapping[str, Any]) -> list[Any]:
    """Defaults fill the gaps, and Python numbers and lists take their input's dtype. Arrays are never converted."""
    names = [tensor.name for tensor in program.inputs]
    if not isinstance(feeds, Mapping):
        raise FeedError(f"run takes a dict from input names {names} to arrays, not a {type(feeds).__name__}")
    for name in feeds.keys() - set(names):
        raise FeedError(f"the graph has no input {name!r}{suggest(name, names) or f'; its inputs are {names}'}")
    ordered = []
    for tensor in program.inputs:
        feed = feeds.get(tensor.name, program.defaults.get(tensor.name))
        if feed is None:
            raise FeedError(f"the feed for input {tensor.name!r}, {tensor.type}, is missing")
        if type(feed) in (bool, int, float, list, tuple):
            try:
                feed = exactly(plain_array(feed), tensor.type.dtype)
            except GraphError as error:
                raise FeedError(f"input {tensor.name!r}: {error}") from None
        ordered.append(feed)
    return ordered
