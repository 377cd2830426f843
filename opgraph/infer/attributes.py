"""Checks and converts an operator's attributes, by their annotations."""

from __future__ import annotations

import collections.abc
import contextlib
import functools
import numbers
import types
import typing
from collections.abc import Callable, Hashable
from typing import Annotated, Any, Literal, TypeAlias

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.errors import GraphError, suggest


@attrs.frozen
class Converter:
    """`convert` raises ValueError for what `wanted` does not describe. Attach one to a type with `Annotated`."""

    wanted: str
    convert: Callable[[Any], Any]


def _only(condition: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def checked(value: Any) -> Any:
        if not condition(value):
            raise ValueError
        return convert(value)

    return checked


def _is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _to_dtype(value: Any) -> Any:
    try:
        return dtypes.as_dtype(dtypes.ONNX_CODES.get(value) if _is_int(value) else value)
    except GraphError as error:
        raise ValueError(suggest(value, [dtype.name for dtype in dtypes.ALL])) from error


def frozen_array(value: Any) -> np.ndarray[Any, Any]:
    """A C-contiguous array that nobody can change. One that is read-only at its source is not copied."""
    array = source = np.asarray(value)
    while isinstance(source.base, np.ndarray):
        source = source.base
    if array.flags.writeable or source.flags.writeable or not (array.flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None, order="C")
        array.flags.writeable = False
    return array


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list | tuple) and not hasattr(value, "_fields") else value


_BOOL = Converter("a bool", _only(lambda v: isinstance(v, int | np.integer | np.bool_) and v in (0, 1), bool))
_ANYTHING = Converter("anything", _tuples)
_PLAIN: dict[Any, Converter] = {
    bool: _BOOL,
    int: Converter("an int", _only(_is_int, int)),
    float: Converter("a float", _only(lambda v: isinstance(v, numbers.Real) and not isinstance(v, bool), float)),
    str: Converter("a string", _only(lambda v: isinstance(v, str), str)),
    types.NoneType: Converter("None", _only(lambda v: v is None, lambda v: None)),
    np.ndarray: Converter("an array", _only(lambda v: np.asarray(v).dtype != object, frozen_array)),
}

Flag: TypeAlias = Annotated[int, _BOOL]  # a bool that ONNX writes as 0 or 1
DTypeAttribute: TypeAlias = Annotated[Any, Converter("a dtype", _to_dtype)]  # a name, a NumPy dtype or ONNX's number


def converter_for(annotation: Any) -> Converter:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return next((note for note in args if isinstance(note, Converter)), None) or converter_for(args[0])
    if origin is Literal:
        return Converter(" or ".join(map(repr, args)), functools.partial(_choose, args))
    if origin in (typing.Union, types.UnionType):
        options = [converter_for(arg) for arg in sorted(args, key=lambda arg: arg is not types.NoneType)]
        return Converter(" or ".join(option.wanted for option in options), functools.partial(_first_fit, options))
    if origin in (tuple, list, collections.abc.Sequence) and args:
        items = [converter_for(arg) for arg in args if arg is not Ellipsis]
        fixed = origin is tuple and Ellipsis not in args
        wanted = f"({', '.join(i.wanted for i in items)})" if fixed else f"a list (each {items[0].wanted})"
        return Converter(wanted, functools.partial(_sequence, items, fixed))
    return _PLAIN.get(origin or annotation, _ANYTHING)


def _choose(choices: tuple[Any, ...], value: Any) -> Any:
    for choice in choices:
        if (isinstance(value, str) and value.lower() == str(choice).lower()) or (
            np.isscalar(value) and value == choice
        ):
            return choice
    raise ValueError(suggest(value, map(str, choices)) if isinstance(value, str) else "")


def _first_fit(options: list[Converter], value: Any) -> Any:
    for option in options[:-1]:
        with contextlib.suppress(ValueError):
            return option.convert(value)
    return options[-1].convert(value)


def _sequence(items: list[Converter], fixed: bool, value: Any) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple | range) or (fixed and len(value) != len(items)):
        raise ValueError
    return tuple(items[index if fixed else 0].convert(item) for index, item in enumerate(value))


def identity_of(value: Any) -> Hashable:
    """Equal only for attribute values that mean the same: 0.0 is not -0.0, and arrays go by content."""
    if isinstance(value, tuple):
        return tuple(map(identity_of, value))
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return value if isinstance(value, Hashable) else (repr(type(value)), id(value))


def format_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 8 else f"<{value.dtype}{list(value.shape)}>"
    return repr(value.name if isinstance(value, np.dtype) else value)
