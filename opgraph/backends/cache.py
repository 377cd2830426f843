"""Compiled code on disk, shared between processes."""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path


def cached_build(inputs: Iterable[str], build: Callable[[Path], None]) -> Path:
    """Returns a folder that `build` filled, now or earlier. `inputs` is everything that its contents depend on.

    If the cache cannot take the files, they go to a temporary folder, which lasts as long as the process.
    `build` must raise OSError when it cannot write.
    """
    name = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:32]
    folder = cache_folder() / name
    if os.access(folder, os.R_OK | os.X_OK):
        return folder
    with contextlib.suppress(OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
        if os.access(folder.parent, os.W_OK):
            return _build_atomically(folder, build)
    folder = _temporary_folder(os.getpid()) / name
    return folder if folder.is_dir() else _build_atomically(folder, build)


def cache_folder() -> Path:
    """Returns the folder that holds the cache. It may not exist yet."""
    caches = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("OPGRAPH_CACHE_DIR") or Path(caches, "opgraph"))).absolute()


def _build_atomically(folder: Path, build: Callable[[Path], None]) -> Path:
    """Builds beside the folder and then renames, so that no process sees half a build."""
    partial = folder.with_name(f"building-{os.urandom(8).hex()}")
    try:
        partial.mkdir()  # with the umask's mode: mkdtemp would shut out the other users of a shared cache
        build(partial)
        try:
            partial.rename(folder)
        except OSError:
            if not os.access(folder, os.R_OK | os.X_OK):  # or else another process got there first
                raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return folder


@functools.cache
def _temporary_folder(process: int) -> Path:
    """Returns a folder that is removed when that process exits, and not when a forked child does."""
    folder = tempfile.mkdtemp(prefix="opgraph-")

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
