"""What the launcher needs of a compiler, and which compiler serves which arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from opgraph.backends.device import ArrayModule, Device, find_device
from opgraph.backends.gpu.parameters import Parameter
from opgraph.backends.kernel import Decline
from opgraph.errors import DeviceError, KernelError

Dim3: TypeAlias = tuple[int, int, int]

MAX_SHARED_BYTES = 48 * 1024  # of a block, static and dynamic together


class LaunchError(KernelError):
    """A CUDA kernel cannot be compiled, or is declared or launched wrongly."""


class UnsupportedCardError(Decline, DeviceError):
    """NVRTC cannot compile for this card. In a graph, the node goes to its next kernel."""


@attrs.frozen
class Program:
    """CUDA source, and the kernels in it to compile."""

    text: str  # includes nothing but the toolkit's headers
    instances: tuple[str, ...]  # the C++ names of its kernels, as in "scale<og::f32>"


@attrs.frozen
class Compiled:
    """One kernel, ready to launch."""

    parameters: tuple[Parameter, ...]
    launch: Callable[[Dim3, Dim3, int, Sequence[Any]], None]  # grid, block, dynamic shared bytes, checked arguments


Compiler: TypeAlias = Callable[[Program, str], Compiled]  # of one of the program's instances


@attrs.frozen(eq=False)
class Target:
    """A kind of device array, and the compiler for kernels that take it."""

    xp: ArrayModule
    compile: Compiler


_TARGETS: dict[type, Target] = {}


def check_shared_memory(instance: str, static: int, dynamic: int) -> None:
    """Raise a LaunchError if a block would need more shared memory than every card offers."""
    if static + dynamic > MAX_SHARED_BYTES:
        raise LaunchError(
            f"{instance}: a block has at most {MAX_SHARED_BYTES} bytes of shared memory, "
            f"but the kernel declares {static} and shared_bytes adds {dynamic}"
        )


def register_target(xp: ArrayModule, compiler: Compiler) -> None:
    _TARGETS.setdefault(xp.ndarray, Target(xp, compiler))


def target_of(device: Device) -> Target:
    if device.xp.ndarray not in _TARGETS:
        raise LaunchError(f"CUDA source needs a GPU device, not {device.name!r}")
    return _TARGETS[device.xp.ndarray]


def find_target(arguments: Sequence[object]) -> Target | None:
    """Return the target of the first device array among the arguments, or None if there is none."""
    for argument in arguments:
        for kind in type(argument).__mro__:
            if kind not in _TARGETS and (kind.__module__, kind.__name__) == ("cupy", "ndarray"):
                find_device("gpu")  # registers it: the array was made before any graph was compiled
            if kind in _TARGETS:
                return _TARGETS[kind]
    return None
