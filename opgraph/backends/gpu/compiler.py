"""What the launcher needs of a compiler, and which compiler serves which arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from opgraph.backends.device import ArrayModule, find_device
from opgraph.backends.gpu.parameters import Parameter

Dim3: TypeAlias = tuple[int, int, int]


@attrs.frozen
class Program:
    text: str  # includes nothing but the toolkit's headers
    instances: tuple[str, ...]  # the C++ names of its kernels, as in "scale<og::f32>"


@attrs.frozen
class Compiled:
    parameters: tuple[Parameter, ...]
    launch: Callable[[Dim3, Dim3, int, Sequence[Any]], None]  # grid, block, dynamic shared bytes, checked arguments


Compiler: TypeAlias = Callable[[Program, str], Compiled]  # of one of the program's instances


@attrs.frozen(eq=False)
class Target:
    xp: ArrayModule
    compile: Compiler


_TARGETS: dict[type, Target] = {}


def register_target(xp: ArrayModule, compiler: Compiler) -> None:
    _TARGETS.setdefault(xp.ndarray, Target(xp, compiler))


def find_target(arguments: Sequence[object]) -> Target | None:
    """Where the first device array among the arguments lives."""
    for argument in arguments:
        for kind in type(argument).__mro__:
            if kind not in _TARGETS and (kind.__module__, kind.__name__) == ("cupy", "ndarray"):
                find_device("gpu")  # registers it: the array was made before any graph was compiled
            if kind in _TARGETS:
                return _TARGETS[kind]
    return None
