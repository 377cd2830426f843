"""The disk cache of compiled loops, as fresh processes meet it."""

import io
import os
import shutil
import subprocess
import sys

import pytest

from opgraph.backends.cpu.native import library

SCRIPT = """
import os, sys
if "read-only" in sys.argv:
    os.access = lambda path, mode: not mode & os.W_OK  # root ignores permissions
import numpy as np, opgraph as og
x = np.arange(5000, dtype="float32")
assert (og.ops.Neg()(x) == -x).all()
print("compiled" if "numba" in sys.modules else "loaded")
"""


def start(cache, *arguments):
    environment = {**os.environ, "OPGRAPH_CACHE_DIR": str(cache)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *arguments], env=environment, text=True, **pipes)


def finish(process):
    out, err = process.communicate(timeout=300)
    assert (process.returncode, err) == (0, "")  # no progress in a pipe
    return out.strip()


def contents(cache):
    return {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A cache that two processes filled at once."""
    cache = tmp_path_factory.mktemp("cache")
    assert "compiled" in [finish(process) for process in [start(cache), start(cache)]]
    return cache


def test_two_processes_at_once_leave_a_whole_cache(raced):
    assert not list(raced.glob("building-*"))
    assert finish(start(raced)) == "loaded"


@pytest.mark.slow
def test_a_read_only_cache_serves_what_it_has_and_is_never_written(raced, tmp_path):
    assert finish(start(raced, "read-only")) == "loaded"
    assert finish(start(tmp_path, "read-only")) == "compiled"
    assert not contents(tmp_path)


@pytest.mark.slow
def test_a_process_recovers_from_a_damaged_cache(raced, tmp_path):
    cache = shutil.copytree(raced, tmp_path / "cache")
    for path in cache.rglob("loop.o"):
        path.write_bytes(path.read_bytes()[:200])
    assert [finish(start(cache)) for _ in range(2)] == ["compiled", "loaded"]


@pytest.mark.parametrize("file", ["loop.o", "loop.sha256"])
@pytest.mark.parametrize("damage", [os.remove, lambda path: path.write_bytes(b""), lambda path: path.write_bytes(b"x")])
def test_damaged_code_is_rebuilt_and_never_returned(file, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path))
    compile = iter([b"first", b"second"]).__next__
    assert [library._object_code("symbol", compile) for _ in range(2)] == [b"first"] * 2
    damage(next(tmp_path.rglob(file)))
    assert [library._object_code("symbol", compile) for _ in range(2)] == [b"second"] * 2


def test_a_compile_shows_on_a_terminal_and_leaves_no_trace(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    source = "from opgraph.backends.cpu.native.simd import loop\n@loop\ndef idle(start, stop, worker):\n    return 0"
    monkeypatch.setattr(library, "_object_code", lambda symbol, compile: compile())
    library.address_of("generated:idle", (), source)
    shown, blank, rest = terminal.getvalue().split("\r")
    assert "compiling kernel" in shown
    assert (blank, rest) == (" " * len(shown), "")
