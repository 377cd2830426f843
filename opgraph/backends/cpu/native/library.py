"""The machine code of loops: from memory, from the disk cache, or newly compiled."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import threading
from pathlib import Path
from typing import Any

from opgraph.backends.cache import cached_build
from opgraph.backends.cpu.native.host import host

_lock = threading.RLock()
_addresses: dict[tuple[Any, ...], int] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def address_of(name: str, kinds: tuple[str | int, ...]) -> int:
    """Where the loop "module:function" is, compiled for these kinds of argument. It serves all sizes."""
    found = _addresses.get((name, kinds))
    if found is None:
        with _lock:
            found = _addresses[name, kinds] = _addresses.get((name, kinds)) or _load(name, kinds)
    return found


def _load(name: str, kinds: tuple[str | int, ...]) -> int:
    import llvmlite.binding as llvm

    symbol = "loop_" + hashlib.sha256(repr((name, kinds, _fingerprint())).encode()).hexdigest()[:32]

    def build(folder: Path) -> None:
        from opgraph.backends.cpu.native.compiler import compile_loop

        (folder / "loop.o").write_bytes(compile_loop(name, kinds, symbol, _machine()))

    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data((cached_build([symbol], build) / "loop.o").read_bytes()))
    engine.finalize_object()
    address: int = engine.get_function_address(symbol)
    return address


@functools.cache
def _fingerprint() -> str:
    """Covers the source of every loop and helper, so that no edit is ever served stale code."""
    digest = hashlib.sha256(repr((host(), *map(importlib.metadata.version, ("numba", "llvmlite")))).encode())
    for folder in ("native", "loops"):
        for path in sorted((Path(__file__).parents[1] / folder).glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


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
