"""Builds CUDA source for the host with g++."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from opgraph.backends.cache import cached_build
from opgraph.backends.gpu.compiler import LaunchError, Program
from opgraph.errors import DeviceError

LIBRARY = "library.so"

_HOST = Path(__file__).parent / "host"
_PRELUDE = "prelude.h"
_HEADERS = ("cuda_bf16.h", "crt/host_defines.h", "nv/target")

# Fibers switch stacks behind the compiler's back, which control-flow protection would take for an attack.
_COMMON = ("-std=c++17", "-fPIC", "-fcf-protection=none", "-fno-gnu-unique", "-pipe")
_RUNTIME = (*_COMMON, "-O2", "-fno-semantic-interposition", "-shared", "-Wl,-Bsymbolic")
_KERNEL = (
    *_COMMON,
    *("-O1", "-g1", "-fno-strict-aliasing", "-fvisibility=hidden", "-fdata-sections", "-U_FORTIFY_SOURCE"),
    *("-Werror=return-type", "-Wno-attributes", "-Wno-psabi", "-fmax-errors=5"),
    # The sanitizers' libraries are never linked: host/checker.cpp answers their calls.
    "-fsanitize=thread,alignment,bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent,float-cast-overflow",
    "-fno-sanitize-recover=all",
    *("--param=tsan-instrument-func-entry-exit=0", "--param=tsan-distinguish-volatile=1"),
)
_LINK = ("-shared", "-Wl,--wrap=memcpy,--wrap=memset")

# The one piece of CUDA that no macro can turn into C++.
_DYNAMIC_SHARED = re.compile(r"\bextern\s+__shared__\s+([^;]*?)(\w+)\s*\[\s*\]\s*;")

_EXPORTS = """
#line 1 "exports"
#pragma GCC visibility push(default)
extern "C" char* shared_anchor() {{ __shared__ char anchor; return &anchor; }}
{}
"""
_EXPORT = """
extern "C" void kernel_{0}(void** arguments) {{ emu::call(&{1}, arguments); }}
extern "C" const std::type_info* signature_{0}() {{ return &typeid(og::signature::of(&{1})); }}
"""


def build_runtime() -> Path:
    def build(folder: Path) -> None:
        _gxx("the emulator", folder, *_RUNTIME, _HOST / "scheduler.cpp", _HOST / "checker.cpp", "-o", LIBRARY)

    return cached_build([_fingerprint(), *_RUNTIME], build) / LIBRARY


def build_kernels(program: Program, drop_unused: bool = False) -> Path:
    """Build a library with `kernel_<i>` and `signature_<i>` for each instance. It needs the runtime loaded."""
    exports = "".join(_EXPORT.format(*numbered) for numbered in enumerate(program.instances))
    text = _DYNAMIC_SHARED.sub(r"\1* const \2 = emu::DynamicShared();", program.text) + _EXPORTS.format(exports)
    include_folders = _nvidia_headers()
    flags = (*_KERNEL, *(f"-isystem{folder}" for folder in include_folders), *["-ffunction-sections"] * drop_unused)
    link = (*_LINK, *["-Wl,--gc-sections"] * drop_unused)
    half_types = [path.read_text("latin-1") for path in sorted(include_folders[0].glob("cuda_[bf][fp]16.h*"))]

    def precompile(folder: Path) -> None:
        """The headers are five sixths of a small kernel's build."""
        (folder / _PRELUDE).write_text('#include "cuda_on_host.h"\n', encoding="utf-8")
        _gxx("the emulator's headers", folder, *flags, f"-I{_HOST}", "-x", "c++-header", _PRELUDE)

    def build(folder: Path) -> None:
        prelude = cached_build([_fingerprint(), *half_types, *flags], precompile) / _PRELUDE
        (folder / "kernels.cpp").write_text(text, encoding="utf-8")
        name = program.instances[0]
        _gxx(name, folder, *flags, f"-I{_HOST}", "-include", prelude, "-c", "kernels.cpp")
        _gxx(name, folder, *link, "-T", _HOST / "shared_memory.ld", "kernels.o", "-o", LIBRARY)
        (folder / "kernels.o").unlink()

    return cached_build([_fingerprint(), *half_types, *flags, *link, text], build) / LIBRARY


@functools.cache
def static_shared_bytes(library: Path) -> int:
    """The size of all the `__shared__` variables in a library, where they are thread-local."""
    table = subprocess.run(["readelf", "-sW", library], capture_output=True, text=True, errors="replace").stdout
    sizes = {name: int(size, 0) for size, name in re.findall(r"(\w+) TLS .* (\S+)$", table, re.MULTILINE)}
    return sum(size for name, size in sizes.items() if not re.search("^_ZGV|shared_anchor", name))


def source_line(library: Path, offset: int) -> str | None:
    """Where in the kernel's own source an address of the library is, as "file.cu:12"."""
    if not shutil.which("addr2line"):
        return None
    found = subprocess.run(["addr2line", "-ise", library, hex(offset)], capture_output=True, text=True)
    lines: list[str] = re.findall(r"^(.+\.cuh?:[1-9]\d*)", found.stdout, re.MULTILINE)
    return next((line for line in lines if not line.startswith("opgraph.cuh")), None)


def _gxx(what: str, folder: Path, *arguments: str | Path) -> None:
    done = subprocess.run([_find_gxx(), *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode and re.search("No space left|Disk quota|File size limit", done.stderr):
        raise OSError(done.stderr.strip())  # so that the cache tries another folder
    if done.returncode:
        raise LaunchError(f"g++ cannot compile {what}:\n{textwrap.indent(done.stderr.strip(), '  ')}")


def _find_gxx() -> str:
    found = shutil.which("g++") if sys.platform == "linux" else None
    if found is None:
        raise DeviceError("the emulated GPU needs Linux and g++ 11 or later to run CUDA source; install g++")
    return found


@functools.cache
def _fingerprint() -> str:
    """What every build depends on: the compiler, and the emulator's own C++."""
    version = subprocess.run([_find_gxx(), "-v"], capture_output=True, text=True, errors="replace").stderr
    return version + "".join(path.read_text(encoding="utf-8") for path in sorted(_HOST.iterdir()))


def _nvidia_headers() -> list[Path]:
    """The include folders of NVIDIA's wheels, or else of an installed toolkit."""
    toolkit = os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    for root in [*(Path(entry, "nvidia/cu13") for entry in sys.path), Path(toolkit)]:
        folders = [root.absolute() / "include", root.absolute() / "include/cccl"]
        if all(any((folder / header).is_file() for folder in folders) for header in _HEADERS):
            return folders
    raise DeviceError(
        f"the emulated GPU needs NVIDIA's headers ({', '.join(_HEADERS)}) to run CUDA source; "
        "pip install 'opgraph[emulator]', or set CUDA_PATH to a CUDA toolkit"
    )
