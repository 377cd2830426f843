"""Makes a function of the stand-in from CuPy's signature: it checks its arguments as CuPy would, and calls NumPy."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import attrs
import numpy as np

from opgraph.dtypes import BFLOAT16, DType
from opgraph.testing.emulator import api, differences, streams
from opgraph.testing.emulator.array import DeviceArray, memory, operand, upload
from opgraph.testing.emulator.capture import capturable

_PARAMETER = re.compile(r"(\*{0,2})(\w*)([!#?^~-]?)(=None|=|)")
_KINDS = {"*": Parameter.VAR_POSITIONAL, "**": Parameter.VAR_KEYWORD}
_CORRECTIONS = dict(re.findall(r"(\S+)\((.*?)\)", differences.PARAMETERS))


@attrs.frozen
class Entry:
    name: str
    signature: inspect.Signature  # a default is None where CuPy's is, and otherwise `...`
    marks: dict[str, str]
    downloads: int
    takes_bfloat16: bool
    widens_bfloat16_to: DType | None

    def wrap(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """The function on device arrays. `compute` gets required arguments by position, and the rest by name."""

        def function(*args: Any, **kwargs: Any) -> Any:
            try:
                given = self.signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(
                    f"{self.name}: {error}; CuPy takes {self.signature}".replace("Ellipsis", "...")
                ) from None
            values = [*given.values()]
            is_on_host = values and isinstance(values[0], np.ndarray) and to_memory(values) is values
            if is_on_host and self.name in differences.WORK_ON_THE_HOST:
                return getattr(np, self.name)(*args, **kwargs)
            required: list[Any] = []
            optional: dict[str, Any] = {}
            for name, value in given.items():
                parameter = self.signature.parameters[name]
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    required += [self._unwrap(name, item) for item in value]
                elif parameter.kind is Parameter.VAR_KEYWORD:
                    optional |= {key: self._unwrap(key, item) for key, item in value.items()}
                elif parameter.default is Parameter.empty:
                    required.append(self._unwrap(name, value))
                elif value is not parameter.default:  # for None, NumPy may have another way to say "not given"
                    optional[name] = self._unwrap(name, value)
            streams.transfer(downloads=self.downloads)
            with np.errstate(all="ignore"):
                return to_device(compute(*required, **optional), values)

        function.__name__ = function.__qualname__ = self.name
        return capturable(function, self.name)

    def _unwrap(self, name: str, value: Any) -> Any:
        mark, user = self.marks.get(name, ""), f"{self.name}({name})"
        if mark == "-" and value not in (None, False):
            raise TypeError(f"{user}: CuPy does not support this argument")
        if callable(value) and not isinstance(value, type):
            return lambda *args, **kwargs: to_memory(value(*to_device(args, []), **kwargs))
        if mark == "" and to_memory(value) is not value:
            raise TypeError(f"{user}: CuPy needs a host value, not a device array")
        if mark in ("", "-", "~") or value is None:
            return value
        if mark == "#":
            return [self._widened(name, memory(item, user)) for item in value]
        if mark == "^" and isinstance(data := to_memory(value), list | tuple | range | np.ndarray):
            return self._widened(name, data if data is not value else upload(value))
        return self._widened(name, value if mark == "^" else (memory if mark == "!" else operand)(value, user))

    def _widened(self, name: str, data: Any) -> Any:
        if getattr(data, "dtype", None) != BFLOAT16 or name == "out":
            return data
        if not self.takes_bfloat16:
            raise TypeError(f"{self.name}: CuPy has no code for bfloat16; convert to float32 first")
        return data if self.widens_bfloat16_to is None else data.astype(self.widens_bfloat16_to)


def to_memory(value: Any) -> Any:
    """The value with each device array in it replaced by its data. One that holds none comes back itself."""
    if isinstance(value, DeviceArray):
        return value._memory
    if isinstance(value, list | tuple):
        items = [to_memory(item) for item in value]
        return type(value)(items) if any(new is not old for new, old in zip(items, value)) else value
    return value


def to_device(result: Any, arguments: list[Any]) -> Any:
    """Wrap what NumPy returned. A scalar becomes a 0-d array, and an argument that comes back is the same object."""
    if isinstance(result, np.ndarray | np.generic):
        same = (given for given in arguments if isinstance(given, DeviceArray) and given._memory is result)
        return next(same, DeviceArray(np.asarray(result)))
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))([to_device(item, arguments) for item in result])
    return result


@functools.cache
def entry(name: str) -> Entry:
    """One of CuPy's functions or methods. A method of arrays differs from NumPy as the function of its name does."""
    plain = name.removeprefix("ndarray.")
    parameters, marks = [], {}
    kind: Any = Parameter.POSITIONAL_OR_KEYWORD
    for stars, parameter, mark, default in _words("self!, " * (plain != name) + api.FUNCTIONS[name]):
        if parameter:
            value = {"": Parameter.empty, "=": ..., "=None": None}[default]
            parameters.append(Parameter(parameter, _KINDS.get(stars, kind), default=value))
            marks[parameter] = mark
        if stars:
            kind = Parameter.KEYWORD_ONLY
    for _, parameter, mark, _ in _words(f"{_CORRECTIONS.get(plain, '')}, {_CORRECTIONS.get(name, '')}"):
        marks[parameter] = mark
    return Entry(
        name,
        inspect.Signature(parameters),
        marks,
        downloads=differences.DOWNLOADS.get(plain, 0),
        takes_bfloat16=plain not in differences.NO_BFLOAT16,
        widens_bfloat16_to=differences.BFLOAT16_BECOMES.get(plain),
    )


def _words(parameters: str) -> list[tuple[str, str, str, str]]:
    return [_PARAMETER.findall(word)[0] for word in parameters.split(", ") if word]
