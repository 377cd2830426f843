"""Compiles CUDA source with NVRTC. That needs no driver, so a test without a GPU builds what a launch would load."""

from __future__ import annotations

import functools
import json
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from opgraph.backends.cache import cached_build
from opgraph.backends.gpu.compiler import (
    Compiled,
    Dim3,
    LaunchError,
    Program,
    UnsupportedCardError,
    check_shared_memory,
)
from opgraph.backends.gpu.parameters import Parameter, parse_parameters
from opgraph.errors import DeviceError

# Subnormals are flushed as in CuPy's own kernels, so that all of a graph's nodes agree.
_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v")
_CUBIN = "kernels.cubin"
_INSTALL = "pip install 'cupy-cuda13x[ctk]' (or cupy-cuda12x[ctk]), or install the CUDA toolkit"


@attrs.frozen
class Report:
    """What one instance of a kernel uses on one architecture."""

    instance: str
    architecture: int
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    parameters: tuple[Parameter, ...] = attrs.field(repr=False)
    symbol: str = attrs.field(repr=False)
    cubin: Path = attrs.field(repr=False)


def build(program: Program, architecture: int) -> list[Report]:
    """Compile every instance of a program, for sm_90 say, or find that done in the cache."""
    nvrtc, version, headers = _toolchain()
    options = (*_OPTIONS, f"-arch=sm_{architecture}", f"-I{headers}")
    folder = cached_build(
        [_CUBIN, version, *options, program.text, *program.instances],
        functools.partial(_compile, nvrtc, program, options),
    )
    log = (folder / "log.txt").read_text(encoding="utf-8")
    reports = []
    for instance, (symbol, signature) in json.loads((folder / "symbols.json").read_text()).items():
        usage = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compiling entry function")[0]
        reports.append(
            Report(
                instance,
                architecture,
                registers=_total(usage, "registers"),
                spill_bytes=_total(usage, "bytes spill stores"),
                stack_bytes=_total(usage, "bytes stack frame"),
                shared_bytes=_total(usage, "bytes smem"),
                parameters=parse_parameters(signature),
                symbol=symbol,
                cubin=folder / _CUBIN,
            )
        )
    return reports


def compile_for_gpu(program: Program, instance: str) -> Compiled:
    """Compile one instance for the current card, and load it there."""
    import cupy

    (report,) = build(Program(program.text, (instance,)), _architecture_for(int(cupy.cuda.Device().compute_capability)))
    function = cupy.RawModule(path=str(report.cubin)).get_function(report.symbol)

    def launch(grid: Dim3, block: Dim3, shared_bytes: int, arguments: Sequence[Any]) -> None:
        check_shared_memory(instance, report.shared_bytes, shared_bytes)
        function(grid, block, tuple(arguments), shared_mem=shared_bytes)

    return Compiled(report.parameters, launch)


def nvrtc_version() -> str:
    return _toolchain()[1]


def _architecture_for(card: int) -> int:
    """Return the newest architecture that NVRTC knows and the card runs: one of its own generation, and no later."""
    nvrtc, version, _ = _toolchain()
    known: Sequence[int] = nvrtc.getSupportedArchs()
    if usable := [architecture for architecture in known if card // 10 * 10 <= architecture <= card]:
        return max(usable)
    raise UnsupportedCardError(
        f"NVRTC {version} cannot compile for this card, which is sm_{card}: it knows sm_{min(known)} to "
        f"sm_{max(known)}; install {'an older' if card < min(known) else 'a newer'} CUDA toolkit"
    )


@functools.cache
def _toolchain() -> tuple[Any, str, str]:
    """Return CuPy's NVRTC module, its version, and the folder of CUDA's headers."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory
        from cupy.cuda import nvrtc

        version, headers = "{}.{}".format(*nvrtc.getVersion()), find_nvidia_header_directory("cudart")
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"compiling CUDA source needs CuPy and NVRTC ({error}); {_INSTALL}") from error
    if headers is None:
        raise DeviceError(f"compiling CUDA source needs cuda_fp16.h, which was not found; {_INSTALL}")
    return nvrtc, version, headers


def _compile(nvrtc: Any, program: Program, options: Sequence[str], folder: Path) -> None:
    expressions = {
        instance: (instance, f"og::signature::spell<decltype(og::signature::of(&{instance}))>")
        for instance in program.instances
    }
    handle = nvrtc.createProgram(program.text, "kernel.cu", [], [])
    try:
        for pair in expressions.values():
            for expression in pair:
                nvrtc.addNameExpression(handle, expression)
        nvrtc.compileProgram(handle, list(options))
        symbols = {name: [nvrtc.getLoweredName(handle, part) for part in pair] for name, pair in expressions.items()}
        (folder / "symbols.json").write_text(json.dumps(symbols))
        # CuPy drops the last byte, a 0, as if the cubin were text. Without it, the file is no valid ELF.
        (folder / _CUBIN).write_bytes(nvrtc.getCUBIN(handle) + b"\0")
        (folder / "log.txt").write_text(nvrtc.getProgramLog(handle), encoding="utf-8")
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(handle).strip() or str(error)
        raise LaunchError(f"NVRTC cannot compile {program.instances[0]}:\n{textwrap.indent(log, '  ')}") from None
    finally:
        nvrtc.destroyProgram(handle)


def _total(usage: str, unit: str) -> int:
    return sum(map(int, re.findall(rf"(\d+) {unit}", usage)))
