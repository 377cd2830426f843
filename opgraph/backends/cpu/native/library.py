"""Loads the machine code of loops: from memory, from the disk cache, or by compiling it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from opgraph.backends.cache import cached_build
from opgraph.backends.cpu.native.host import host
from opgraph.backends.kernel import Decline

_SOURCES = Path(__file__).parents[4]  # the folder that holds the package
# Parsing would add tens of milliseconds to a warm start. A test holds this to what the parser finds.
_IMPORT = re.compile(r"^ *(?:from|import) (opgraph[\w.]*)(?: import (\([^)]*|.*))?", re.MULTILINE)
# Numba's variables that change the code it makes, other than those that `host` reads.
_CODE_VARIABLES = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO", "ENABLE_PROFILING")

_lock = threading.RLock()
_addresses: dict[tuple[Any, ...], int] = {}
_compiles = itertools.count(1)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(name: str, kinds: tuple[str | int, ...], source: str = "") -> int:
    """Returns the address of the loop "module:function", compiled for these kinds of argument and for any size.

    Generated `source` stands in for the module. Raises Decline if the user has turned Numba's compiler off.
    """
    found = _addresses.get(key := (name, kinds, source))
    if found is None:
        with _lock:
            found = _addresses[key] = _addresses.get(key) or _load(*key)
    return found


def _load(name: str, kinds: tuple[str | int, ...], source: str) -> int:
    import llvmlite.binding as llvm

    if os.environ.get("NUMBA_DISABLE_JIT", "").strip("0 "):  # with a warm cache too, which never imports Numba
        raise Decline("NUMBA_DISABLE_JIT is set")
    modules = _with_imports(_imported_by(source) if source else {name.partition(":")[0]})
    key = [name, repr(kinds), source, _toolchain(), *map(_text_of, sorted(modules))]
    symbol = "loop_" + hashlib.sha256("\0".join(key).encode()).hexdigest()[:32]

    def compile() -> bytes:
        with _progress(name.rpartition(".")[2]):
            from opgraph.backends.cpu.native.compiler import compile_loop

            return compile_loop(name, kinds, symbol, _machine(), source)

    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(symbol, compile)))
    engine.finalize_object()
    address: int = engine.get_function_address(symbol)
    return address


def _object_code(symbol: str, compile: Callable[[], bytes]) -> bytes:
    """Returns the code from the cache, or else compiles it, and saves it if the disk allows.

    Damaged code would crash the process, so saved bytes are used only if they match the digest beside them.
    """
    compiled = functools.cache(compile)

    def digest(code: bytes) -> bytes:
        return hashlib.sha256(symbol.encode() + code).digest()

    def save(folder: Path) -> None:
        (folder / "loop.o").write_bytes(compiled())
        (folder / "loop.sha256").write_bytes(digest(compiled()))

    with contextlib.suppress(OSError):
        folder = cached_build([symbol], save)
        with contextlib.suppress(FileNotFoundError):
            code = (folder / "loop.o").read_bytes()
            if digest(code) == (folder / "loop.sha256").read_bytes():
                return code
        save(folder)  # a process that reads half of this repair compiles for itself
    return compiled()


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    """Shows a line on a terminal while a loop compiles, and erases it afterwards."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    line = f"opgraph: compiling kernel {next(_compiles)}, for this and later runs: {name}"[:79]
    if on_terminal:
        print(line, end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if on_terminal:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


@functools.cache
def _toolchain() -> str:
    """Returns a digest of the processor, the compiler, its settings, and the code here that drives it."""
    versions = [importlib.metadata.version(package) for package in ("numba", "llvmlite")]
    settings = [os.environ.get(f"NUMBA_{name}") for name in _CODE_VARIABLES]
    drivers = [_text_of(f"{__package__}.{module}") for module in ("library", "compiler", "numba_types")]
    return hashlib.sha256(repr((host(), versions, settings, drivers)).encode()).hexdigest()


@functools.cache
def _text_of(module: str) -> str:
    """Returns the source of one of opgraph's modules, without importing it; "" if the name is no module."""
    path = _SOURCES.joinpath(*module.split("."))
    files = (path.with_suffix(".py"), path / "__init__.py")
    return next((file.read_text("utf-8") for file in files if file.is_file()), "")


@functools.cache
def _imported_by(source: str) -> frozenset[str]:
    found = set()
    for module, members in _IMPORT.findall(source):
        found.add(module)
        if _SOURCES.joinpath(*module.split(".")).is_dir():  # a package's members may be modules
            found.update(f"{module}.{member}" for member in re.findall(r"\w+", members))
    return frozenset(filter(_text_of, found))


def _with_imports(modules: Iterable[str]) -> set[str]:
    """Returns these modules, and all of opgraph's that they import, directly or not."""
    found, pending = set[str](), set(modules)
    while pending:
        found |= pending
        pending = {name for module in pending for name in _imported_by(_text_of(module))} - found
    return found


def _machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    relocation = "static" if host().is_x86 else "default"
    target = llvm.Target.from_triple(host().triple)
    return target.create_target_machine(host().cpu, host().features, 3, relocation, "jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # a worker may still be in this code as Python exits
    return engine
