"""Installed packages of operators, which name their modules under the `opgraph.ops` entry point."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable
from importlib.metadata import EntryPoint, distributions

from opgraph.errors import printable

GROUP = "opgraph.ops"


class Plugins:
    """Loads the plug-ins at the first use of the registry.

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
        """Loads all that are pending. Called from inside one, it loads others only while that `lacks` an operator."""
        with self._scanning:
            if self._pending is None:
                self._pending = {entry: threading.RLock() for entry in self._scan()}
        under_way: list[EntryPoint] = vars(self._thread).setdefault("under_way", [])
        pending = self._pending.copy()
        packages = {*map(_package, pending)}
        importing = {name for name in [*sys.modules] if name.partition(".")[0] in packages and _is_importing(name)}
        is_inside = bool(under_way or importing)
        for entry, calling in pending.items():
            if entry in under_way or _module(entry) in importing or (is_inside and not lacks()):
                continue
            under_way.append(entry)
            try:
                importlib.import_module(_package(entry))  # importing a submodule would not wait for its package
                target = entry.load()
                with calling:
                    if inspect.isfunction(target) and entry in self._pending:
                        target()
                    self._pending.pop(entry, None)
            except (Exception, SystemExit) as error:
                self._clean_up(_package(entry))
                # It may need a module that is still being imported. Then it is tried again later, with the rest.
                module = getattr(getattr(error, "obj", None), "__name__", None) or getattr(error, "name", None)
                is_inside = is_inside or _is_importing(str(module))
                if not is_inside:
                    self._report(f"{entry.name} = {entry.value} of {entry.dist and entry.dist.name}", error)
                    self._pending.pop(entry, None)
            finally:
                under_way.pop()
        self.are_pending = bool(self._pending)

    def _scan(self) -> list[EntryPoint]:
        """Returns the entries in the order of their names. One malformed list does not hide the others."""
        if os.environ.get("OPGRAPH_NO_PLUGINS"):
            return []
        found: dict[str, list[EntryPoint]] = {}
        for distribution in distributions():
            try:
                if GROUP in (distribution.read_text("entry_points.txt") or ""):  # quicker than parsing every list
                    # The first on the path is the one that is imported.
                    found.setdefault(distribution.name, list(distribution.entry_points.select(group=GROUP)))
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


def _is_importing(name: str) -> bool:
    """Whether this thread is in the middle of importing the module. Waits if another thread is."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False):
        with contextlib.suppress(Exception):  # the other thread reports it
            importlib.import_module(name)
    return bool(getattr(spec, "_initializing", False))
