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
    """The folder that `build` filled, now or earlier. `inputs` is everything that its contents depend on."""
    root, name = _root(), hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:32]
    if not os.path.isdir(root / name) and not _is_writable(root):  # a read-only cache still serves what it has
        root = _temporary_root()
    folder = root / name
    if not folder.is_dir():
        scratch = Path(tempfile.mkdtemp(prefix="building-", dir=root))
        try:
            build(scratch)
            # The rename is atomic, so nobody sees half a build. It fails if another process got there first.
            with contextlib.suppress(OSError):
                scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return folder


def _root() -> Path:
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("OPGRAPH_CACHE_DIR") or Path(user_caches, "opgraph")).absolute()


def _is_writable(root: Path) -> bool:
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(root) and os.access(root, os.W_OK)


@functools.cache
def _temporary_root() -> Path:
    root = tempfile.mkdtemp(prefix="opgraph-")
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return Path(root)
