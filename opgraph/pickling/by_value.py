"""Pickles a class or a function with cloudpickle, and tells whether two of them are the same."""

from __future__ import annotations

import copyreg
import functools
import hashlib
import importlib
import inspect
import io
import sys
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np

from opgraph.errors import RegistryError
from opgraph.infer import Primitive

_CACHED = type(functools.cache(len))
# Entries of a class, a function or its globals that tell where it was defined, or that are derived from the others.
_INCIDENTAL = {
    *("__module__", "__name__", "__package__", "__path__", "__file__", "__firstlineno__", "__dict__", "__weakref__"),
    *("__annotations__", "__annotations_cache__", "__annotate_func__", "__slotnames__", "__attrs_init__"),
    *("__attrs_props__", "_abc_impl", "_annotations", "_cloudpickle_submodules", "_receipt", "__static_attributes__"),
}


def dumps(value: object, what: str) -> bytes:
    """Pickles by name what can be imported, and the rest by value. Raises a RegistryError about `what`."""
    for pickler in (_Pickler, _ImportingPickler):
        try:
            pickler(file := io.BytesIO()).dump(value)
            return file.getvalue()
        except Exception as error:
            failure = error
    raise RegistryError(
        f"cannot pickle {what}: {failure}. Define it at the top of a module that the other process can import"
    ) from failure


def digest(value: object) -> bytes:
    """Returns a hash that is equal, in any process, for the same code over the same values."""
    total = hashlib.sha256()
    try:
        _Describer(SimpleNamespace(write=total.update)).dump(value)
    except Exception:  # what cannot be pickled equals nothing else
        return repr(id(value)).encode()
    return total.digest()


def _is_importable(module: str, name: str = "", named: object = None) -> bool:
    """Whether another process can import the module, and finds `named` under that name in it."""
    by_value = ("__main__", "__mp_main__", *cloudpickle.list_registry_pickle_by_value())
    if module not in sys.modules or f"{module}.".startswith(tuple(f"{package}." for package in by_value)):
        return False
    found: object = sys.modules[module]
    return not name or functools.reduce(lambda x, y: getattr(x, y, None), name.split("."), found) is named


def _goes_by_name(named: Any) -> bool:
    return _is_importable(named.__module__, named.__qualname__, named)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, Primitive):  # without its definitions, one of which is being pickled right now
            state = {name: value for name, value in vars(part).items() if name != "_receipt"}
            return copyreg.__newobj__, (type(part),), state  # type: ignore[attr-defined]
        if type(part) is _CACHED and not _goes_by_name(part):  # cloudpickle would send its name regardless
            return _cached, (part.__wrapped__, part.cache_parameters())
        return super().reducer_override(part)


class _ImportingPickler(_Pickler):
    """Lets a closure import its module's globals, which may hold such a thing as a lock, in place of copying them."""

    def reducer_override(self, part: Any) -> Any:
        if type(part) is FunctionType and not _goes_by_name(part):
            module = part.__globals__.get("__name__", "")
            if _is_importable(module):
                return _closure, (module, part.__code__, part.__defaults__, part.__kwdefaults__, part.__closure__)
        return super().reducer_override(part)


class _Describer(_ImportingPickler):
    """Writes a pickle for hashing alone, without what differs by chance: files, lines, ids, and what is shared."""

    def persistent_id(self, part: Any) -> Any:
        match part:
            case str() | bytes() | np.dtype():
                return ascii(part)
            case CodeType():
                return [part.co_code, part.co_exceptiontable, part.co_consts, part.co_names, part.co_varnames]
            case np.ndarray() if not part.dtype.hasobject:
                return [part.dtype, part.shape, hashlib.sha256(part.tobytes()).digest()]
            case set() | frozenset():
                return sorted(part, key=repr)
            case dict() if not _INCIDENTAL.isdisjoint(part):
                return [item for item in part.items() if item[0] not in _INCIDENTAL]
        return list(part) if type(part) is tuple else None

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, type) and "__module__" in vars(part) and not _goes_by_name(part):  # not NoneType, say
            return type, (part.__name__, *part.__bases__), dict(sorted(vars(part).items()))
        if inspect.getattr_static(part, "py_func", None):  # a Numba function, whose own pickle has a random id
            return type, (), (part.py_func, part.targetoptions)
        recipe = super().reducer_override(part)
        # As the state, a closure's cells may refer to the closure itself.
        return (type, (), recipe[1]) if recipe is not NotImplemented and recipe[0] is _closure else recipe


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _closure(module: str, code: CodeType, defaults: Any, keyword_defaults: Any, cells: Any) -> FunctionType:
    function = FunctionType(code, vars(importlib.import_module(module)), None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function
