"""Puts the stand-in for CuPy together: each name in CuPy's own list, made when it is first used."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from opgraph.backends.device import ArrayModule, HostArray
from opgraph.errors import DeviceError, suggest
from opgraph.testing.emulator import api, randomness, streams
from opgraph.testing.emulator.array import DeviceArray
from opgraph.testing.emulator.behaviour import implementation
from opgraph.testing.emulator.capture import capturable
from opgraph.testing.emulator.entries import entry, to_device, to_memory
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


class NotEmulated:
    """Something that CuPy has, and that only a real GPU can run. Any use of it is a DeviceError."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise DeviceError(f"CuPy has cupy.{self._name}, but the emulated GPU cannot run it; use device='gpu'")

    __getitem__ = __setitem__ = __call__

    def __getattr__(self, name: str) -> NotEmulated:
        if name.startswith("_"):
            raise AttributeError(name)
        return NotEmulated(f"{self._name}.{name}")


class _Module(ModuleType):
    def __dir__(self) -> list[str]:
        return api.members(self.__name__.partition(".")[2])

    def __getattr__(self, name: str) -> Any:
        if name not in dir(self):
            raise AttributeError(f"CuPy has no {self.__name__}.{name}{suggest(name, dir(self))}")
        return vars(self).setdefault(name, _member(f"{self.__name__}.{name}".removeprefix("cupy.")))


class _Indexer:
    """`r_`, `mgrid` and the like, which make arrays from what is put in their brackets."""

    def __init__(self, numpys: Any) -> None:
        self._numpys = numpys

    @capturable
    def __getitem__(self, key: Any) -> Any:
        return to_device(self._numpys[to_memory(key)], [])


def _asnumpy(a: Any, stream: object = None, order: Any = "C", out: Any = None, *, blocking: bool = True) -> HostArray:
    return a.get(stream, order, out, blocking) if isinstance(a, DeviceArray) else np.asarray(a, order=order)


def _fuse(function: Any = None, /, *, kernel_name: str | None = None) -> Any:
    """Fusing changes the speed alone."""
    return function or _fuse


# What NumPy has nothing like.
_WRITTEN_HERE: dict[str, Any] = {
    "asnumpy": _asnumpy,
    "fuse": _fuse,
    "get_array_module": lambda *args: xp if any(isinstance(arg, DeviceArray) for arg in args) else np,
    "get_default_memory_pool": lambda: streams.memory_pool,
    "is_available": lambda: True,
    "ndarray": DeviceArray,
    "ufunc": Ufunc,
    **{name: _Indexer(getattr(np, name)) for name in ("c_", "mgrid", "ogrid", "r_")},
    **{f"cuda.{name}": member for name, member in streams.MEMBERS.items()},
    **{f"random.{name}": member for name, member in randomness.MEMBERS.items()},
}


def _member(name: str) -> Any:
    if name in _WRITTEN_HERE:
        return _WRITTEN_HERE[name]
    if api.members(name):
        return _Module(f"cupy.{name}")
    try:
        if name in api.FROM_NUMPY:
            return operator.attrgetter(api.FROM_NUMPY[name])(np)
        if name in api.UFUNCS:
            return Ufunc(name)
        if name in api.FUNCTIONS:
            return entry(name).wrap(randomness.sampler(name) if name.startswith("random.") else implementation(name))
    except AttributeError:  # the installed NumPy has dropped it, or does not have it yet
        pass
    return NotEmulated(name)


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
    module = xp
    for package in function.__module__.split(".")[1:]:
        module = getattr(module, package)
    return getattr(module, function.__name__)(*args, **kwargs)


def _complete_array_class() -> None:
    methods = {name: _member(f"ndarray.{name}") for name in api.members("ndarray") if not hasattr(DeviceArray, name)}
    for symbol, name in (_UNARY | _COMPARISONS).items():
        methods[f"__{symbol}__"] = _as_method(getattr(xp, name))
    for symbol, name in _ARITHMETIC.items():
        methods |= _arithmetic(symbol, getattr(xp, name))
    del methods["__idivmod__"], methods["__imatmul__"]
    methods |= {"__array_ufunc__": _array_ufunc, "__array_function__": _array_function}
    methods |= {name: capturable(getattr(DeviceArray, name)) for name in ("__copy__", "__getitem__", "__setitem__")}
    for name, method in methods.items():
        setattr(DeviceArray, name, method)


xp: ArrayModule = _Module("cupy")
_complete_array_class()
