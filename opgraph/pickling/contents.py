"""What a class or a function is made of: its code, and all that the code refers to."""

from __future__ import annotations

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np

from opgraph.infer import Primitive

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type(...))
_NAMED = (type, FunctionType, ModuleType)
_INCIDENTAL = {"__module__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl", "_annotations"}


def attributes(op: Primitive) -> dict[str, Any]:
    """All that an operator holds, less what is made anew when it is loaded."""
    return {name: value for name, value in vars(op).items() if name not in ("identity", "_receipt")}


def digest(definition: object) -> bytes:
    """Equal, in any process, for the same code over the same values. What can be imported counts by its name."""
    total = hashlib.sha256()
    for part in _walk(definition, lambda named: not is_importable(named), module_goes_by_value):
        if type(part) in _ATOMS:
            total.update(ascii(part).encode())
        elif isinstance(part, np.ndarray) and not part.dtype.hasobject:
            total.update(part.tobytes())
        total.update(f"<{type(part).__name__}>".encode())
    return total.digest()


def needs_cloudpickle(value: object) -> bool:
    """Not so if it holds operators, as a graph does: those bring their own definitions."""
    parts = list(_walk(value, lambda named: False))
    is_local = any(isinstance(part, _NAMED) and not is_importable(part) for part in parts)
    return is_local and not any(isinstance(part, Primitive) for part in parts)


def words_in(definition: object, package: str) -> set[str]:
    """The strings that it can reach, the names of operators' classes among them, without entering other libraries."""

    def is_users(named: Any) -> bool:
        module = _module_of(named)
        top, file = module.partition(".")[0], getattr(sys.modules.get(module), "__file__", None) or ""
        if top == "opgraph" or top in sys.stdlib_module_names:
            return False
        return top == package or not ("site-packages" in file or "dist-packages" in file)

    words = set()
    for part in _walk(definition, is_users):
        if isinstance(part, str):
            words.add(part)
        elif isinstance(part, type) and issubclass(part, Primitive):
            words.add(getattr(part, "op_name", ""))
    return words


def _module_of(named: Any) -> str:
    return (named.__name__ if isinstance(named, ModuleType) else named.__module__) or ""


def module_goes_by_value(name: str) -> bool:
    listed = sys.modules["cloudpickle"].list_registry_pickle_by_value() if "cloudpickle" in sys.modules else ()
    is_listed = any(f"{name}.".startswith(f"{package}.") for package in listed)
    return is_listed or name in ("__main__", "__mp_main__") or name not in sys.modules


def is_importable(named: Any) -> bool:
    module = _module_of(named)
    if module_goes_by_value(module):
        return False
    if isinstance(named, ModuleType) or module == "builtins":
        return True
    found: object = sys.modules[module]
    for name in named.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is named


def _walk(
    root: object, enters: Callable[[Any], bool], reads_globals: Callable[[str], bool] = lambda module: True
) -> Iterator[object]:
    """The root and its parts, in a fixed order. A class, function or module that is not entered gives its name."""
    seen: dict[int, tuple[int, object]] = {}  # holds each part, so that no id is used twice
    stack = [root]
    while stack:
        part = stack.pop()
        if isinstance(part, _NAMED) and not enters(part):
            yield part
            yield f"{_module_of(part)}:{getattr(part, '__qualname__', '')}"
        elif type(part) in _ATOMS:
            yield part
        elif id(part) in seen:
            yield seen[id(part)][0]
        else:
            if not isinstance(part, tuple | frozenset | np.dtype):  # whether equal ones are shared is chance
                seen[id(part)] = len(seen), part
            parts = list(_function_parts(part, enters, reads_globals) if type(part) is FunctionType else _parts(part))
            yield part
            yield len(parts)
            stack += parts


def _function_parts(
    function: FunctionType, enters: Callable[[Any], bool], reads_globals: Callable[[str], bool]
) -> Iterator[object]:
    names = sorted({name for code in _codes(function.__code__) for name in code.co_names})
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # it has not been assigned yet
            values.append(None)
    if reads_globals(function.__globals__.get("__name__", "")):
        values += [function.__globals__.get(name) for name in sorted(_globals_read(function.__code__))]
    modules = [value for value in values if isinstance(value, ModuleType) and enters(value)]
    for module in modules:  # which grows, for `package.module.name`
        found = [vars(module)[name] for name in names if name in vars(module)]
        modules += [x for x in found if isinstance(x, ModuleType) and x not in modules and enters(x)]
        values += found
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, *values)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=1024)
def _globals_read(code: CodeType) -> frozenset[str]:
    steps = (step for inner in _codes(code) for step in dis.get_instructions(inner))
    return frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))


def _parts(whole: Any) -> Iterable[object]:
    match whole:
        case CodeType():  # not its file or lines
            return whole.co_code, whole.co_exceptiontable, whole.co_consts, whole.co_names, whole.co_varnames
        case ModuleType():
            return ()
        case type():
            members = {name: member for name, member in vars(whole).items() if name not in _INCIDENTAL}
            if issubclass(whole, Primitive):  # attrs writes these from the fields
                members = {k: v for k, v in members.items() if k not in ("__attrs_init__", "__attrs_props__")}
            return whole.__name__, *whole.__bases__, *sorted(members.items())
        case Primitive():
            return type(whole), attributes(whole)
        case np.ndarray():
            return whole.dtype, whole.shape, *(whole.flat if whole.dtype.hasobject else ())
        case np.dtype():
            return (str(whole),)
        case set() | frozenset():
            return sorted(whole, key=repr)
        case MappingProxyType():
            return whole.items()
        case property():
            return whole.fget, whole.fset
        case functools.cached_property():
            return (whole.func,)
    if type(whole) in (tuple, list, dict):
        return list(whole.items() if isinstance(whole, dict) else whole)
    if inspect.getattr_static(whole, "__wrapped__", None) is not None:  # by Numba, a cache or staticmethod
        return whole.__wrapped__, getattr(whole, "targetoptions", None)
    try:
        recipe = whole.__reduce_ex__(4)
    except Exception:  # if it has to travel, the pickler will say why it cannot
        return ()
    return (recipe,) if isinstance(recipe, str) else [list(x) if isinstance(x, Iterator) else x for x in recipe]
