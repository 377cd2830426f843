"""`CudaKernel`: compiles CUDA source, checks the arguments of each launch, and launches."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import Device
from opgraph.backends.gpu import nvrtc
from opgraph.backends.gpu.compiler import (
    MAX_SHARED_BYTES,
    Compiled,
    Dim3,
    LaunchError,
    Program,
    Target,
    find_target,
    target_of,
)
from opgraph.backends.gpu.flags import ErrorFlag, current_flags
from opgraph.backends.gpu.parameters import Mismatch, Parameter
from opgraph.backends.gpu.source import translation_unit
from opgraph.dtypes import DTypeLike

Extent: TypeAlias = int | tuple[int, ...]
TemplateArguments: TypeAlias = DTypeLike | int | tuple[DTypeLike | int, ...]

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024

_C_TYPES = {
    **{dtype: f"og::{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.NUMBERS},
    dtypes.BFLOAT16: "og::bf16",
    dtypes.BOOL: "bool",
}

_grid_cap: ContextVar[int] = ContextVar("grid_cap", default=MAX_GRID[0])


@contextlib.contextmanager
def cap_grid(blocks: int) -> Iterator[None]:
    """Give this thread's `grid_stride` kernels at most so many blocks along x, so that their loops go round."""
    if not isinstance(blocks, int) or not 1 <= blocks <= MAX_GRID[0]:
        raise LaunchError(f"the cap on the grid must be from 1 to {MAX_GRID[0]} blocks, not {blocks!r}")
    token = _grid_cap.set(blocks)
    try:
        yield
    finally:
        _grid_cap.reset(token)


class CudaKernel:
    """A `__global__` function, compiled at its first launch for the device that its arrays are on.

        scale = CudaKernel(Path("scale.cu"), "scale", instances=["float16", "float32"], grid_stride=True)
        scale[x.dtype](blocks, 256, x, 2.0, out, x.size)

    `source` is CUDA text or the path of a file. `instances` lists a template's arguments: each is a dtype, an int or
    a bool, or a tuple of those. `grid_stride` promises that the kernel is right for any number of blocks along x.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str,
        instances: Iterable[TemplateArguments] = ((),),
        *,
        grid_stride: bool = False,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise LaunchError(f"a CudaKernel's source must be CUDA text or a path, not {type(source).__name__}")
        if not isinstance(name, str) or not re.fullmatch(r"\w+(::\w+)*", name):
            raise LaunchError(f"a CudaKernel's name must be that of a __global__ function, not {name!r}")
        is_text = isinstance(source, str) and not re.fullmatch(r"[^\n{]*\.cuh?", source)
        self.name = name
        self.grid_stride = grid_stride
        self._source = str(source) if is_text else Path(source).absolute()
        listed = list(instances) if isinstance(instances, Iterable) and not isinstance(instances, str) else []
        if not listed:
            raise LaunchError(f"{name}: instances must be a list of template arguments, not {instances!r}")
        self._instances = {spelled: Instance(self, spelled) for spelled in map(self._spell, listed)}

    def __getitem__(self, arguments: TemplateArguments) -> Instance:
        spelled = self._spell(arguments)
        if spelled not in self._instances:
            raise LaunchError(f"{spelled} is not among the kernel's instances: {', '.join(self._instances)}")
        return self._instances[spelled]

    def __call__(self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0) -> None:
        """Launch a kernel that is no template."""
        self[()](grid, block, *arguments, shared_bytes=shared_bytes)

    def warm_up(self, device: Device) -> None:
        """Compile every instance for a GPU device now, so that no launch need."""
        for instance in self._instances.values():
            instance.warm_up(device)

    def check(self, architectures: Iterable[int] = (80, 90)) -> list[nvrtc.Report]:
        """Compile every instance with NVRTC, which needs no GPU. Raises KernelError if one fails or spills."""
        reports = [report for architecture in architectures for report in nvrtc.build(self.program, architecture)]
        spills = [f"{r.instance} spills {r.spill_bytes} bytes on sm_{r.architecture}" for r in reports if r.spill_bytes]
        if spills:
            raise LaunchError("; ".join(spills))
        return reports

    @functools.cached_property
    def program(self) -> Program:
        return Program(translation_unit(self._source, self.name), tuple(self._instances))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "program": self.program}  # the text itself, since the files may not be there

    def _spell(self, arguments: TemplateArguments) -> str:
        words = [
            str(argument).lower() if isinstance(argument, int | np.integer) else _C_TYPES[dtypes.as_dtype(argument)]
            for argument in (arguments if isinstance(arguments, tuple) else (arguments,))
        ]
        return f"{self.name}<{', '.join(words)}>" if words else self.name


class Instance:
    """A CudaKernel with its template arguments chosen."""

    def __init__(self, kernel: CudaKernel, name: str) -> None:
        self.kernel = kernel
        self.name = name
        self._compiled: dict[Target, Compiled] = {}

    def __call__(self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0) -> None:
        """Launch on the current stream. A grid of no blocks does nothing."""
        self.bind(grid, block, *arguments, shared_bytes=shared_bytes)()

    def bind(self, grid: Extent, block: Extent, *arguments: Any, shared_bytes: int = 0) -> Callable[[], None]:
        """Make the checks now, and return a function that launches."""
        blocks, threads = self._geometry(grid, block, shared_bytes)
        target = find_target(arguments)
        if target is None:
            came = ", ".join(map(_describe, arguments))
            raise LaunchError(f"{self.name} needs a device array among its arguments, to know where to run: ({came})")
        if 0 in blocks:
            return lambda: None  # CuPy would run one block
        compiled = self._compile(target)
        accepted = self._accept(compiled.parameters, arguments, target.xp.ndarray)

        def launch(values: Sequence[Any] = accepted) -> None:
            width = min(blocks[0], _grid_cap.get()) if self.kernel.grid_stride else blocks[0]
            compiled.launch((width, *blocks[1:]), threads, shared_bytes, values)

        def launch_with_flags() -> None:
            with current_flags(target.xp) as flags:
                launch([flags.word(value) if isinstance(value, ErrorFlag) else value for value in accepted])

        return launch_with_flags if any(isinstance(value, ErrorFlag) for value in accepted) else launch

    def warm_up(self, device: Device) -> None:
        """Compile for a GPU device now, so that the first launch need not."""
        self._compile(target_of(device))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_compiled": {}}

    def _compile(self, target: Target) -> Compiled:
        if target not in self._compiled:
            self._compiled[target] = target.compile(self.kernel.program, self.name)
        return self._compiled[target]

    def _geometry(self, grid: Extent, block: Extent, shared_bytes: int) -> tuple[Dim3, Dim3]:
        widest = math.inf if self.kernel.grid_stride else MAX_GRID[0]
        blocks = self._dim3("grid", grid, 0, (widest, *MAX_GRID[1:]))
        threads = self._dim3("block", block, 1, MAX_BLOCK)
        if math.prod(threads) > MAX_THREADS:
            raise LaunchError(f"{self.name}: a block has at most {MAX_THREADS} threads, not {math.prod(threads)}")
        if not isinstance(shared_bytes, int | np.integer) or not 0 <= shared_bytes <= MAX_SHARED_BYTES:
            raise LaunchError(f"{self.name}: shared_bytes must be from 0 to {MAX_SHARED_BYTES}, not {shared_bytes!r}")
        return blocks, threads

    def _dim3(self, what: str, extent: Extent, least: int, limits: Sequence[float]) -> Dim3:
        sizes = extent if isinstance(extent, tuple) else (extent,)
        if not 1 <= len(sizes) <= 3 or not all(isinstance(size, int | np.integer) for size in sizes):
            raise LaunchError(f"{self.name}: the {what} must be an int or a tuple of up to three, not {extent!r}")
        for axis, size, limit in zip("xyz", sizes, limits):
            if not least <= size <= limit:
                raise LaunchError(f"{self.name}: {what}.{axis} must be from {least} to {limit}, not {size}")
        x, y, z, *_ = *map(int, sizes), 1, 1
        return x, y, z

    def _accept(self, parameters: Sequence[Parameter], arguments: Sequence[Any], array_type: type) -> list[Any]:
        def signature() -> str:
            return f"{self.name}({', '.join(map(str, parameters))})"

        if len(arguments) != len(parameters):
            raise LaunchError(f"{signature()} takes {len(parameters)} arguments, not {len(arguments)}")
        accepted = []
        for number, (parameter, argument) in enumerate(zip(parameters, arguments), 1):
            try:
                accepted.append(parameter.accept(argument, array_type))
            except Mismatch as need:
                raise LaunchError(
                    f"{signature()}: argument {number} must be {need}; got {_describe(argument)}"
                ) from None
        return accepted


def warm_up_named_by(function: Callable[..., Any], device: Device) -> None:
    """Compile each CudaKernel that a function's own code names, as a global or from an enclosing function."""
    if device.kind == "gpu" and inspect.isfunction(function := inspect.unwrap(function)):
        names = inspect.getclosurevars(function)
        for value in (*names.globals.values(), *names.nonlocals.values()):
            if isinstance(value, CudaKernel | Instance):
                value.warm_up(device)


def _describe(argument: Any) -> str:
    if isinstance(argument, np.ndarray) or find_target([argument]):
        place = "NumPy" if isinstance(argument, np.ndarray) else "device"
        return f"a {place} array {argument.dtype}{list(argument.shape)} with strides {argument.strides}"
    return repr(argument)
