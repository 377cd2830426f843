"""Turns a line of the table into a function that checks its arguments as CuPy would."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import attrs
import numpy as np

from opgraph.dtypes import BFLOAT16
from opgraph.testing.emulator.array import SCALARS, DeviceArray, memory, operand, upload
from opgraph.testing.emulator.transfers import record

_PARAMETER = re.compile(r"(\*?)(\w*)([!#?^]?)(=?)")


@attrs.frozen
class Entry:
    name: str
    signature: inspect.Signature
    marks: dict[str, str]
    downloads: int
    takes_bfloat16: bool

    def wrap(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """The function on device arrays. `compute` gets required arguments by position, and the rest by name."""

        def function(*args: Any, **kwargs: Any) -> Any:
            try:
                given = self.signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{self.name}: {error}; the stand-in for CuPy takes {self.signature}") from None
            required, optional = [], {}
            for name, value in given.items():
                parameter = self.signature.parameters[name]
                if parameter.kind is Parameter.VAR_POSITIONAL:
                    required += [self._unwrap(name, item) for item in value]
                elif parameter.default is Parameter.empty:
                    required.append(self._unwrap(name, value))
                else:
                    optional[name] = self._unwrap(name, value)
            record(downloads=self.downloads)
            with np.errstate(all="ignore"):
                return to_device(compute(*required, **optional), [*given.values()])

        function.__name__ = function.__qualname__ = self.name
        return function

    def _unwrap(self, name: str, value: Any) -> Any:
        mark = self.marks[name]
        if not mark or value is None:
            return value
        if mark == "^" and not isinstance(value, (DeviceArray, *SCALARS)):
            return upload(value)
        if mark == "#":
            return [memory(item, self.name) for item in value]
        data = (memory if mark == "!" else operand)(value, f"{self.name}({name})")
        if not self.takes_bfloat16 and getattr(data, "dtype", None) == BFLOAT16:
            raise TypeError(f"{self.name}: CuPy has no code for bfloat16; convert to float32 first")
        return data


def to_device(result: Any, arguments: list[Any]) -> Any:
    """Wrap what NumPy returned. A scalar becomes a 0-d array, and an argument that comes back is the same object."""
    if isinstance(result, np.ndarray | np.generic):
        same = (given for given in arguments if isinstance(given, DeviceArray) and given._memory is result)
        return next(same, DeviceArray(np.asarray(result)))
    if isinstance(result, list):
        return [to_device(item, arguments) for item in result]
    if isinstance(result, tuple):
        return tuple(to_device(item, arguments) for item in result)
    return result


def entries(lines: str, downloads: int = 0, takes_bfloat16: bool = True) -> dict[str, Entry]:
    parsed = {}
    for name, text in re.findall(r"(\S+)\((.*)\)", lines):
        parameters, marks = [], {}
        kind: Any = Parameter.POSITIONAL_OR_KEYWORD
        for star, parameter, mark, optional in (_PARAMETER.findall(word)[0] for word in text.split(", ")):
            if parameter:
                default = ... if optional else Parameter.empty
                parameters.append(Parameter(parameter, Parameter.VAR_POSITIONAL if star else kind, default=default))
                marks[parameter] = mark
            if star:
                kind = Parameter.KEYWORD_ONLY
        parsed[name] = Entry(name, inspect.Signature(parameters), marks, downloads, takes_bfloat16)
    return parsed
