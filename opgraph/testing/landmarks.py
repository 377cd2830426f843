"""The values at which an operator is likely to change its behaviour: thresholds, bounds and kinks."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, cast

import attrs

from opgraph import registry
from opgraph.infer import Primitive

_USUAL = (1, 0.5, 2, 3, 6)
_MOST = 9  # magnitudes
_SMALLEST, _LARGEST = 1 / 64, 10_000


def landmarks(op: Primitive, *functions: Any) -> tuple[float, ...]:
    """Zero, and both signs of the numbers in the operator's attributes, its code, its kernels and these functions.

    Each is rounded to 64ths, so that every float dtype agrees on which side of it a value lies.
    """
    values = [getattr(op, field.name) for field in attrs.fields(cast(Any, type(op)))]
    numbers = [value for value in values if isinstance(value, float)]
    numbers += [thing for thing in _in_code(type(op), *functions) if isinstance(thing, int | float)]
    rounded = [round(abs(number) * 64) / 64 for number in (*numbers, *_USUAL) if _SMALLEST <= abs(number) <= _LARGEST]
    magnitudes = list(dict.fromkeys([1, *rounded]))[:_MOST]
    return (0.0, *(sign * magnitude for magnitude in magnitudes for sign in (1.0, -1.0)))


def asks_if_negative(inferer: type[Primitive], attribute: str) -> bool:
    """Whether the operator's code or a kernel has `attribute < 0`, and so expects such values."""
    for code in (thing for thing in _in_code(inferer) if isinstance(thing, types.CodeType)):
        steps = list(dis.get_instructions(code))
        if any((a.argval, b.argval, c.argval) == (attribute, 0, "<") for a, b, c in zip(steps, steps[1:], steps[2:])):
            return True
    return False


def _in_code(inferer: type[Primitive], *functions: Any) -> Iterator[Any]:
    """The code and the constants of these functions, the operator, its kernels, and the helpers that they call."""

    def within(thing: Any, depth: int) -> Iterator[Any]:
        yield thing
        for part in _parts(thing) if depth >= 0 else ():
            yield from within(part, depth - isinstance(part, types.FunctionType))

    kernels = [kernel.factory for listed in registry.lookup(inferer.op_name).kernels.values() for kernel in listed]
    for definition in (*functions, inferer, *reversed(kernels)):
        yield from within(definition, depth=3)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, functools.partial):
        return list(thing.args)
    if isinstance(thing, type):
        members = [member for base in thing.__mro__[:-1] if base is not Primitive for member in vars(base).items()]
        return [member for name, member in members if not name.startswith("__") and not isinstance(member, type)]
    if isinstance(thing, types.CodeType):
        return list(thing.co_consts)
    if not isinstance(thing, types.FunctionType) or not isinstance(function := inspect.unwrap(thing), type(thing)):
        return []
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    helpers = [x for x in named if isinstance(x, types.FunctionType) and x.__module__ == function.__module__]
    enclosed = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            enclosed += [cell.cell_contents] * isinstance(cell.cell_contents, int | float | types.FunctionType)
    return [function.__code__, *(x for x in named if isinstance(x, int | float)), *enclosed, *helpers]
