"""How a call of a NumPy function finds its graph, and reaches the code that adds the nodes."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from opgraph.builder import Graph, Value, graph
from opgraph.builder.value import NUMPY, building
from opgraph.errors import GraphError, OpGraphError
from opgraph.numpy.operands import apply, as_value

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Options that change nothing at these settings. Any other setting is refused, unless the function names the option.
_IDLE: dict[str, tuple[Any, ...]] = {
    "out": (None,),
    "where": (True,),
    "dtype": (None,),
    "order": ("C", "K", "A", None),
    "subok": (True, False),
    "copy": (True, False, None),
    "casting": ("same_kind", "unsafe"),
    "device": (None, "cpu"),
}


def graph_of(items: Iterable[Any]) -> Graph | None:
    """The graph of the first value among the items, nested ones too; or the one being traced; or that of a size."""
    leaves = list(_leaves(items))
    for item in leaves:
        if isinstance(item, Value | Graph):
            return item.graph if isinstance(item, Value) else item
    return building.get(None) or graph.graph_of(leaves)


def _leaves(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple | dict):
            yield from _leaves(item.values() if isinstance(item, dict) else item)
        else:
            yield item


def implements(*names: str, view: bool | Callable[..., bool] = False) -> Callable[[_Function], _Function]:
    """Make a function stand for NumPy's of these names; by default, of its own without a trailing underscore.

    A parameter that is annotated `Value` gets a value, whatever array or number the user gave. `view` says whether
    NumPy's result would share memory with the first argument, and may be a function of the arguments. The function
    itself is returned as it is, for the others in this package to call.
    """

    def register(function: _Function) -> _Function:
        for name in names or [function.__name__.removesuffix("_")]:
            NUMPY[name] = _entry(name, function, view)
        return function

    return register


def _entry(name: str, function: Callable[..., Any], view: bool | Callable[..., bool]) -> Callable[..., Any]:
    """The function as users call it: in the right graph, with its options checked and its name on every error."""
    label = "" if name.startswith("_") else f"numpy.{name}: "
    parameters = functools.cache(lambda: inspect.signature(function).parameters)

    def converted(key: str, argument: Any) -> Any:
        wants_value = key in parameters() and parameters()[key].annotation in ("Value", "Value | None")
        return as_value(argument) if wants_value and argument is not None else argument

    def entry(*arguments: Any, like: Any = None, **keywords: Any) -> Any:
        g = graph_of((*arguments, like, *keywords.values()))
        if g is None:
            return operator.attrgetter(name)(np)(*arguments, **keywords)
        token = building.set(g)
        try:
            keys = itertools.chain(parameters(), itertools.repeat(""))
            named = {key: converted(key, x) for key, x in keywords.items() if _matters(key, x, parameters())}
            result = function(*map(converted, keys, arguments), **named)
            is_view = view(*arguments, **named) if callable(view) else view
            return _handed_out(result, arguments[0] if is_view and arguments else None)
        except OpGraphError as error:
            raise type(error)(f"{label}{error}") from error.__cause__
        except (TypeError, ValueError, IndexError) as error:  # from arguments that NumPy would refuse as well
            raise GraphError(f"{label}{error}") from error
        finally:
            building.reset(token)

    entry.__name__ = entry.__qualname__ = name
    entry.__doc__ = f"As `numpy.{name}`, on the values of a graph."
    return entry


def _matters(key: str, value: Any, parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Whether to pass on a keyword argument. One that would be ignored to the result's harm is refused."""
    if value is np._NoValue or (key == "device" and isinstance(value, Graph)):
        return False
    if key in parameters:
        return True
    if isinstance(value, str | bool | None) and value in _IDLE.get(key, ()):
        return False
    if key not in _IDLE and any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return True
    raise GraphError(f"the argument {key}= is not supported" + "; use the result instead" * (key == "out"))


def _handed_out(result: Any, base: Any) -> Any:
    """The result's values as new objects, so that assigning to one cannot reach an argument that passed through."""
    if type(result) in (tuple, list):
        return type(result)(_handed_out(item, base) for item in result)
    if not isinstance(result, Value):
        return result
    own = Value(result.graph, result.tensor)
    if isinstance(base, Value) and own.type.shape != ():  # NumPy copies a single element
        own.aliases = base.aliases = base.aliases or [base]
        own.aliases.append(own)
    elif own.tensor in own.graph.draft.inputs:  # a copy of an input may be assigned to, so it must not look like one
        return apply("Identity", own)
    return own
