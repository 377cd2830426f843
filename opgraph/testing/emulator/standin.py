"""Puts the stand-in for CuPy together from the table."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from opgraph.backends.device import ArrayModule, HostArray
from opgraph.testing.emulator import streams, table
from opgraph.testing.emulator.array import DeviceArray
from opgraph.testing.emulator.behaviour import implementation
from opgraph.testing.emulator.ufuncs import Ufunc

_UNARY = {"abs": "absolute", "invert": "invert", "neg": "negative", "pos": "positive"}
_COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}
_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "divmod": "divmod",
    "pow": "power",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "left_shift",
    "rshift": "right_shift",
}


class _Module(ModuleType):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the stand-in has no {self.__name__}.{name}; if CuPy does, add it to {table.__name__}")


def _asnumpy(a: Any) -> HostArray:
    return a.get() if isinstance(a, DeviceArray) else np.asarray(a)


def _build_module() -> ArrayModule:
    members = {
        **{name: getattr(np, name) for name in table.SHARED},
        **{name: Ufunc(name) for name in table.UFUNCS},
        **{name: entry.wrap(implementation(name)) for name, entry in table.FUNCTIONS.items()},
        "asnumpy": _asnumpy,
        "cuda": streams.cuda,
        "ndarray": DeviceArray,
    }
    root = _Module("cupy")
    for path, member in members.items():
        module = root
        *packages, name = path.split(".")
        for package in packages:
            module = vars(module).setdefault(package, _Module(f"{module.__name__}.{package}"))
        setattr(module, name, member)
    return root


def _arithmetic(symbol: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {
        f"__{symbol}__": lambda self, other: function(self, other),
        f"__r{symbol}__": lambda self, other: function(other, self),
        f"__i{symbol}__": lambda self, other: function(self, other, self),
    }


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*operands)


def _array_ufunc(self: DeviceArray, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    """NumPy hands its ufuncs over, as it does to CuPy: `np.float32(2) * x` gets here."""
    return getattr(getattr(xp, ufunc.__name__), method)(*args, **kwargs)


def _array_function(self: DeviceArray, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if function in (np.result_type, np.can_cast):
        return function(*(arg.dtype if isinstance(arg, DeviceArray) else arg for arg in args), **kwargs)
    module = xp
    for package in function.__module__.split(".")[1:]:
        module = getattr(module, package)
    return getattr(module, function.__name__)(*args, **kwargs)


def _complete_array_class() -> None:
    methods = {name: getattr(xp, name) for name in table.FUNCTION_METHODS}
    for name, entry in table.METHODS.items():
        methods[name.removeprefix("ndarray.")] = entry.wrap(implementation(name))
    for symbol, name in (_UNARY | _COMPARISONS).items():
        methods[f"__{symbol}__"] = _as_method(getattr(xp, name))
    for symbol, name in _ARITHMETIC.items():
        methods |= _arithmetic(symbol, getattr(xp, name))
    del methods["__idivmod__"], methods["__imatmul__"]
    methods |= {"__array_ufunc__": _array_ufunc, "__array_function__": _array_function}
    for name, method in methods.items():
        setattr(DeviceArray, name, method)


xp = _build_module()
_complete_array_class()
