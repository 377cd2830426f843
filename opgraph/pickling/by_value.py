"""Cloudpickle, with what it lacks for operators and kernels."""

from __future__ import annotations

import copyreg
import functools
import importlib
import io
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from opgraph.errors import RegistryError
from opgraph.infer import Primitive
from opgraph.pickling.contents import attributes, is_importable, module_goes_by_value

_CACHED = type(functools.cache(len))


def dumps(value: object, what: str) -> bytes:
    """By reference where it can be imported, and otherwise by value."""
    try:
        return _dumps(value, copies_globals=True)
    except Exception:  # a closure's module may hold such a thing as a lock; then the other process must import it
        try:
            return _dumps(value, copies_globals=False)
        except Exception as error:
            raise RegistryError(
                f"cannot pickle {what}: {error}. Define it at the top of a module that the other process can import"
            ) from error


def _dumps(value: object, copies_globals: bool) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, Primitive):  # without its definitions, one of which may be the value itself
                state = {**attributes(part), "identity": part.identity}
                return copyreg.__newobj__, (type(part),), state  # type: ignore[attr-defined]
            if type(part) is _CACHED and not is_importable(part):  # it would go by its name regardless
                return _cached, (part.__wrapped__, part.cache_parameters())
            if not copies_globals and type(part) is FunctionType and not is_importable(part):
                module = part.__globals__.get("__name__", "")
                if not module_goes_by_value(module):
                    return _function, (module, part.__code__, part.__defaults__, part.__kwdefaults__, part.__closure__)
            return super().reducer_override(part)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _function(module: str, code: CodeType, defaults: Any, keyword_defaults: Any, closure: Any) -> FunctionType:
    function = FunctionType(code, vars(importlib.import_module(module)), None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function
