"""Installed packages of operators, which name their modules under the `opgraph.ops` entry point."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

from opgraph.errors import printable

if TYPE_CHECKING:
    from importlib.metadata import Distribution, EntryPoint

GROUP = "opgraph.ops"


class Plugins:
    """Loads them at the first use of the registry.

    No lock is held around an import, where it could deadlock with Python's own. Instead, every thread that finds
    a plug-in pending imports it, and so waits for the thread that began.
    """

    def __init__(self, clean_up: Callable[[str], None]) -> None:
        self.are_pending = False  # and so they stay while opgraph itself is being imported
        self.failures: dict[str, str] = {}  # the plug-in, and what went wrong
        self._clean_up = clean_up  # gets the package whose import failed
        self._pending: dict[EntryPoint, threading.RLock] | None = None
        self._scanning = threading.RLock()
        self._thread = threading.local()

    def enable(self) -> None:
        self.are_pending = True

    def load(self, lacks: Callable[[], bool] = lambda: False) -> None:
        """Load all. But from inside one, which is half made, load others only while it `lacks` something."""
        with self._scanning:
            if self._pending is None:
                self._pending = {entry: threading.RLock() for entry in self._scan()}
        importing = _modules_being_imported()
        under_way: list[EntryPoint] = vars(self._thread).setdefault("under_way", [])
        pending = self._pending.copy()
        unfinished = {*map(_package, under_way), *(module.partition(".")[0] for module in importing)}
        is_inside = any(_package(entry) in unfinished for entry in pending)
        for entry, calling in pending.items():
            if entry in under_way or _module(entry) in importing or (is_inside and not lacks()):
                continue
            under_way.append(entry)
            try:
                self._load(entry, calling)
            except (Exception, SystemExit) as error:
                self._clean_up(_package(entry))
                # It may need what is still being imported. Then it is tried again later, as are those that follow.
                is_inside = is_inside or (bool(importing) and "partially initialized" in str(error))
                if not is_inside:
                    self._report(f"{entry.name} = {entry.value} of {entry.dist and entry.dist.name}", error)
                    self._pending.pop(entry, None)
            finally:
                under_way.pop()
        self.are_pending = bool(self._pending)

    def _load(self, entry: EntryPoint, calling: threading.RLock) -> None:
        assert self._pending is not None
        if entry in self._pending:
            importlib.import_module(_package(entry))  # importing a submodule would not wait for its package
            target = entry.load()
            with calling:
                if inspect.isfunction(target) and entry in self._pending:
                    target()
                self._pending.pop(entry, None)

    def _scan(self) -> list[EntryPoint]:
        found: dict[str, list[EntryPoint]] = {}
        for distribution in () if os.environ.get("OPGRAPH_NO_PLUGINS") else _likely_distributions():
            try:
                if entries := list(distribution.entry_points.select(group=GROUP)):
                    found.setdefault(distribution.name, entries)  # the first on the path is the one imported
            except Exception as error:
                self._report(f"list of {distribution.name}", error)
        return sorted((entry for entries in found.values() for entry in entries), key=lambda e: (e.name, e.value))

    def _report(self, plugin: str, error: BaseException) -> None:
        import logging  # not a warning, which a filter could turn into a failure of all the rest

        message = printable(f"the plug-in {plugin} failed to load: {type(error).__name__}: {error}")
        if self.failures.setdefault(plugin, message) is message:
            logging.getLogger("opgraph").warning("opgraph: %s", message)


def _module(entry: EntryPoint) -> str:
    return entry.value.partition(":")[0].partition("[")[0].strip()  # `entry.module` raises if it is malformed


def _package(entry: EntryPoint) -> str:
    return _module(entry).partition(".")[0]


def _modules_being_imported() -> set[str]:
    """By this thread."""
    found = set()
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>":
            found.add(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return found - {"__main__", "__mp_main__"}


def _likely_distributions() -> Iterator[Distribution]:
    """`importlib.metadata` takes long to import and parses every distribution's list, so it gets only the likely."""
    archives = [place for place in sys.path if os.path.isfile(place)]
    folders = [folder for place in sys.path for folder in _metadata_folders(place) if _mentions_group(folder)]
    if folders or archives:
        from importlib import metadata

        yield from map(metadata.Distribution.at, folders)
        yield from metadata.distributions(path=archives)


def _metadata_folders(place: str) -> list[str]:
    with contextlib.suppress(OSError):
        names = os.listdir(place or ".")
        return [os.path.join(place, name) for name in names if name.lower().endswith(("dist-info", "egg-info"))]
    return []


def _mentions_group(folder: str) -> bool:
    with contextlib.suppress(OSError), open(os.path.join(folder, "entry_points.txt"), "rb", buffering=0) as file:
        return GROUP.encode() in file.read()
    return False
