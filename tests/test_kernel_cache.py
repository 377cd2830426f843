"""The disk cache of compiled loops, as fresh processes meet it."""

import ast
import errno
import io
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from opgraph.backends.cache import cache_folder, cached_build
from opgraph.backends.cpu.native import library
from opgraph.backends.cpu.native.host import host

SCRIPT = """
import os, sys
if "read-only" in sys.argv:
    os.access = lambda path, mode: not mode & os.W_OK  # root ignores permissions
if "configured off" in sys.argv:
    import numba
    numba.config.DISABLE_JIT = True
import numpy as np, opgraph as og
x = np.arange(5000, dtype="float32")
assert (og.ops.Neg()(x) == -x).all()
print("compiled" if "numba" in sys.modules else "loaded")
"""


def start(cache, *arguments, **variables):
    environment = {**os.environ, **variables, "OPGRAPH_CACHE_DIR": str(cache)}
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


@pytest.mark.parametrize(
    ("edited", "is_stale"),
    [("loops.moving", True), ("loops.rows", True), ("native.numba_types", True), ("loops.matrix", False)],
)
def test_an_edit_outdates_only_the_loops_that_import_the_module(edited, is_stale, monkeypatch):
    def symbol():
        with pytest.raises(LookupError) as asked:
            library._load("opgraph.backends.cpu.loops.moving:copy_rows", (), "")
        return asked.value.args[0]

    text_of = library._text_of
    monkeypatch.setattr(library, "_object_code", lambda symbol, _: {}[symbol])
    before = symbol()
    monkeypatch.setattr(library, "_text_of", lambda name: text_of(name) + "#" * name.endswith(f"cpu.{edited}"))
    assert (symbol() != before) == is_stale


def test_the_cache_key_sees_every_import_of_a_loop():
    folder = pathlib.Path(library.__file__).parents[1]
    for path in [*folder.glob("loops/*.py"), *folder.glob("native/*.py")]:
        source, names = path.read_text("utf-8"), set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path.name} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        ours = {name for name in names if name.startswith("opgraph") and library._text_of(name)}
        assert ours <= library._imported_by(source), path.name


def test_a_compile_shows_on_a_terminal_and_leaves_no_trace(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    source = "from opgraph.backends.cpu.native.simd import loop\n@loop\ndef idle(start, stop, worker):\n    return 0"
    monkeypatch.setattr(library, "_object_code", lambda symbol, compile: compile())
    library.address_of("generated:idle", (), source)
    shown, blank, rest = terminal.getvalue().split("\r")
    assert "compiling kernel" in shown
    assert (blank, rest) == (" " * len(shown), "")


def write_a_file(folder):
    (folder / "file").write_text("built")


def fill_the_disk(folder):
    (folder / "half").write_text("x")
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("umask", [0o022, 0o027, 0o077])
def test_an_entry_has_the_mode_that_the_umask_gives(umask, tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path))
    before = os.umask(umask)
    try:
        folder = cached_build(["key"], write_a_file)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (folder, folder / "file")] == [0o777 & ~umask, 0o666 & ~umask]


def test_a_build_that_the_cache_has_no_room_for_goes_elsewhere(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path))
    folder = cached_build([str(tmp_path)], lambda to: (fill_the_disk if to.parent == tmp_path else write_a_file)(to))
    assert (folder / "file").read_text() == "built"
    assert not list(tmp_path.iterdir())


def test_a_cache_that_is_no_folder_is_passed_over(tmp_path, monkeypatch):
    write_a_file(tmp_path)
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert (cached_build([str(tmp_path)], write_a_file) / "file").read_text() == "built"


def test_a_loop_that_no_disk_has_room_for_is_compiled_once_and_used(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(pathlib.Path, "write_bytes", lambda path, data: fill_the_disk(path.parent))
    assert library._object_code("homeless", iter([b"code"]).__next__) == b"code"
    assert not list(tmp_path.iterdir())


def test_the_variables_that_place_the_cache_in_order(monkeypatch):
    places = {"OPGRAPH_CACHE_DIR": "/a", "NUMBA_CACHE_DIR": "/b", "XDG_CACHE_HOME": "/c", "HOME": "/d"}
    for name, folder in places.items():
        monkeypatch.setenv(name, folder)
    for name, expected in zip(places, ["/a", "/b/opgraph", "/c/opgraph", "/d/.cache/opgraph"]):
        assert str(cache_folder()) == expected
        monkeypatch.delenv(name)


def test_with_numba_turned_off_the_plain_kernels_run(tmp_path):
    assert finish(start(tmp_path, NUMBA_DISABLE_JIT="1")) == "loaded"
    assert not contents(tmp_path)


@pytest.mark.slow
def test_numba_may_be_turned_off_by_its_configuration(tmp_path):
    finish(start(tmp_path, "configured off"))
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_OPT": "0", "NUMBA_BOUNDSCHECK": "1"}],
    ids=str,
)
def test_code_made_under_other_settings_of_numbas_is_kept_apart(variables, raced, tmp_path):
    cache = shutil.copytree(raced, tmp_path / "cache")
    assert [finish(start(cache, **variables)) for _ in range(2)] == ["compiled", "loaded"]


@pytest.mark.parametrize(
    ("variables", "cpu", "lanes"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, "generic", 4),
        ({"NUMBA_CPU_NAME": "haswell"}, "haswell", host().lanes),  # as in Numba, a name alone keeps the features
        ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}, "haswell", 8),
        ({"NUMBA_CPU_FEATURES": ""}, host().cpu, 4),
        ({"NUMBA_ENABLE_AVX": "0"}, host().cpu, 4),
    ],
)
def test_numbas_variables_choose_the_processor(variables, cpu, lanes, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    chosen = host.__wrapped__()
    assert (chosen.cpu, chosen.lanes) == (cpu, lanes)
