"""Launches CUDA kernels on the host, under the checks of the C++ in host/."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from ctypes import POINTER, c_char, c_char_p, c_int, c_long, c_uint, c_void_p
from typing import Any, Literal

import numpy as np

from opgraph.backends.gpu.compiler import MAX_SHARED_BYTES, Compiled, Dim3, Program, check_shared_memory
from opgraph.backends.gpu.parameters import Parameter, parse_parameters
from opgraph.errors import KernelError
from opgraph.testing.emulator import streams, toolchain
from opgraph.testing.emulator.addresses import EmulationError
from opgraph.testing.emulator.array import DeviceArray
from opgraph.testing.emulator.capture import recorded, reopened

_order: ContextVar[int] = ContextVar("order", default=0)


@contextlib.contextmanager
def thread_order(order: Literal["forward", "reverse"] | int) -> Iterator[None]:
    """Run blocks, warps and lanes forward, in reverse, or shuffled with an integer for a seed."""
    if not isinstance(order, int) and order not in ("forward", "reverse"):
        raise KernelError(f"the thread order must be 'forward', 'reverse' or a seed, not {order!r}")
    token = _order.set(order % 2**62 + 1 if isinstance(order, int) else -(order == "reverse"))
    try:
        yield
    finally:
        _order.reset(token)


class _Extent(ctypes.Structure):
    _fields_ = (("begin", c_void_p), ("size", c_long), ("granule", c_int), ("writable", c_int), ("argument", c_int))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("shared_anchor", c_void_p),
        ("arguments", POINTER(c_void_p)),
        ("extents", POINTER(_Extent)),
        ("extent_count", c_int),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_int),
        ("flush_subnormals", c_int),
        ("order", c_long),
        ("failed_at", c_long),
        ("message", c_char * 512),
    )


def compile_for_host(program: Program, instance: str) -> Compiled:
    """Build an instance with g++. All of them are built at once, since g++ spends most of its time on the headers."""
    runtime = _runtime()
    path = toolchain.build_kernels(program)
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelError(f"{instance} uses something that the emulator lacks: {error}") from None
    index = program.instances.index(instance)
    signature = ctypes.CFUNCTYPE(c_void_p)((f"signature_{index}", library))()
    parameters = parse_parameters(
        ctypes.CFUNCTYPE(c_char_p, c_void_p)(("emu_mangled_name", runtime))(signature).decode()
    )
    kernel, shared_anchor = (ctypes.cast(library[name], c_void_p) for name in (f"kernel_{index}", "shared_anchor"))

    @functools.cache
    def own_shared_bytes() -> int:
        return toolchain.static_shared_bytes(toolchain.build_kernels(Program(program.text, (instance,)), True))

    def launch(grid: Dim3, block: Dim3, shared_bytes: int, arguments: Sequence[Any]) -> None:
        # The library has the shared memory of all the source's kernels. Telling them apart takes another build.
        if toolchain.static_shared_bytes(path) + shared_bytes > MAX_SHARED_BYTES:
            check_shared_memory(instance, own_shared_bytes(), shared_bytes)
        if streams.get_current_stream().is_capturing():
            kept = recorded(arguments)
            streams.enqueue(lambda: run(grid, block, shared_bytes, reopened(kept)))
        else:
            streams.enqueue(lambda: run(grid, block, shared_bytes, arguments))

    def run(grid: Dim3, block: Dim3, shared_bytes: int, arguments: Sequence[Any]) -> None:
        values = [value if isinstance(value, np.ndarray) else _address(value) for value in arguments]
        extents = _extents(parameters, arguments)
        request = _Launch(
            kernel=kernel,
            shared_anchor=shared_anchor,
            arguments=(c_void_p * len(values))(*(value.ctypes.data for value in values)),
            extents=(_Extent * len(extents))(*extents),
            extent_count=len(extents),
            grid=grid,
            block=block,
            shared_bytes=shared_bytes,
            # The host would flush float64 too, which a GPU does not.
            flush_subnormals=not any(value is not None and value.dtype == np.float64 for value in arguments),
            order=_order.get(),
        )
        runtime.emu_launch(ctypes.byref(request))
        if request.message:
            line = request.failed_at and toolchain.source_line(path, request.failed_at)
            raise EmulationError(f"{instance}{f' at {line}' if line else ''}: {request.message.decode()}")

    return Compiled(parameters, launch)


@functools.cache
def _runtime() -> ctypes.PyDLL:
    """A PyDLL keeps the interpreter's lock during a call, so launches take turns and no fork lands inside one."""
    return ctypes.PyDLL(str(toolchain.build_runtime()), ctypes.RTLD_GLOBAL)


def _address(array: DeviceArray | None) -> np.ndarray[Any, Any]:
    return np.array([array.data.ptr if array is not None and array.size else 0], np.uintp)


def _extents(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> list[_Extent]:
    return [
        _Extent(
            array.data.ptr, array.nbytes, array.itemsize if parameter.dtype else 1, not parameter.is_constant, number
        )
        for number, (parameter, array) in enumerate(zip(parameters, arguments), 1)
        if isinstance(array, DeviceArray) and array.size
    ]
