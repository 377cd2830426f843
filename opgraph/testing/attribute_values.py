"""Values to try for an attribute, from its annotation and its default."""

from __future__ import annotations

import collections.abc
import re
import types
import typing
from typing import Annotated, Any, Literal, cast

import attrs

from opgraph import dtypes
from opgraph.infer import Primitive
from opgraph.infer.attributes import DTypeAttribute, Flag
from opgraph.infer.primitive import resolve_annotations
from opgraph.testing.landmarks import asks_if_negative

_AXIS = re.compile(r"(.*_)?(axis|axes|dim|dims)\d?")
_DTYPES = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16, dtypes.INT32, dtypes.INT64)


def attribute_defaults(inferer: type[Primitive]) -> dict[str, Any]:
    """By name, with `attrs.NOTHING` for an attribute that must be given."""
    return {field.name: field.default for field in attrs.fields(cast(Any, inferer)) if field.init}


def is_axis(name: str) -> bool:
    return bool(_AXIS.fullmatch(name))


def values_to_try(inferer: type[Primitive], name: str, rank: int) -> list[Any]:
    """Values other than the default, for a first input of this rank. None at all for text, arrays and the like."""
    default = attribute_defaults(inferer)[name]
    values = _values(resolve_annotations(inferer)[name], default, rank, is_axis(name))
    if isinstance(default, float) and default > 0 and asks_if_negative(inferer, name):
        values.append(-0.75)
    return [value for value in dict.fromkeys(values) if not _equals(value, default)]


def _equals(value: Any, default: Any) -> bool:
    return isinstance(default, int | float | str | tuple | types.NoneType) and value == default


def _values(annotation: Any, default: Any, rank: int, axis: bool) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is bool or annotation == Flag:
        return [False, True]
    if annotation == DTypeAttribute:
        return [dtype.name for dtype in _DTYPES]
    if origin is Literal:
        return list(arguments)
    if origin is Annotated:
        return _values(arguments[0], default, rank, axis)
    if origin in (typing.Union, types.UnionType):
        return [value for option in arguments for value in _values(option, default, rank, axis)]
    if origin in (tuple, list, collections.abc.Sequence) and arguments:
        length = len(arguments) if origin is tuple and Ellipsis not in arguments else None
        return _sequences(arguments[0], default, length, rank, axis)
    if annotation is Any and isinstance(default, tuple) and default:
        return _sequences(type(default[0]), default, len(default), rank, axis)
    if annotation is Any and isinstance(default, int | float):
        return _values(type(default), default, rank, axis)
    if annotation is int:
        return [*range(rank), *range(-1, -rank - 1, -1)] if axis else _ints(default)
    if annotation is float:
        return _floats(default)
    return [None] if annotation is types.NoneType else []


def _ints(default: Any) -> list[int]:
    """A count stays above 0, and an offset at or above it, unless the default is lower."""
    if not isinstance(default, int):
        return [2, 1, 3]
    return [default + 1, default - 1, default + 2, 1] if default > 1 or default < 0 else [default + 1, default + 2]


def _floats(default: Any) -> list[float]:
    """Each has the default's sign, and is exact in every float dtype if the default is."""
    if not isinstance(default, int | float) or abs(default) == float("inf"):
        return [0.75, 1.5] if not isinstance(default, float) or default > 0 else [-0.75, -1.5]
    if default == 0:
        return [0.25, -0.25]
    sizes = [0.25, 0.75, 1.5] if abs(default) < 1 else [0.5, 2.0] if abs(default) == 1 else [(1 + abs(default)) / 2]
    return [size if default > 0 else -size for size in sizes] + [1.5 * default] * (abs(default) > 1)


def _sequences(item: Any, default: Any, length: int | None, rank: int, axis: bool) -> list[tuple[Any, ...]]:
    if isinstance(default, tuple) and default and not axis:
        options = [_values(item, element, rank, axis)[:1] or [element] for element in default]
        singly = [(*default[:index], option[0], *default[index + 1 :]) for index, option in enumerate(options)]
        return [*singly, tuple(option[0] for option in options)]
    if axis and item is int:
        lists = [(0,), (-1,), (rank - 1, 0), (-2, -1), tuple(range(rank))] if rank > 1 else [(0,), (-1,)][: 2 * rank]
    else:
        values = _values(item, attrs.NOTHING, rank, axis)
        lengths = [length] if length else [rank - 2, rank, 2 * rank - 4] if values else []
        lists = [tuple(values[i % len(values)] for i in range(count)) for count in lengths if values and count > 0]
        lists += [(*range(1, rank), 0)] * (item is int and rank > 1)  # a permutation
    return [values for values in lists if length in (None, len(values))]
