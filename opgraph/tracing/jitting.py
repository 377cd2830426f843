"""`jit`: a function of arrays that is traced and compiled when it is first called."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from opgraph.builder import Graph
from opgraph.builder.value import building
from opgraph.errors import GraphError
from opgraph.executor import Executable, compile
from opgraph.tracing.calls import Call, identity_of
from opgraph.tracing.sharing import shared_in, with_shared
from opgraph.tracing.specialising import Trace, specialised
from opgraph.tracing.trees import LEAF, Structure, unflatten

_KEPT = 256  # sets of argument types, traces for each, and shapes that lead straight to an executable
_PLAIN = frozenset({bool, int, float, str, type(None)})


def jit(function: Callable[..., Any] | None = None, /, *, device: str | None = None, **options: Any) -> Any:
    """Compile a function that is written in NumPy. Use it as `jit(f)`, `@jit` or `@jit(device="gpu")`.

    It is traced once for each set of dtypes and ranks, with sizes as symbols; and again if it branches another way on
    a size, or for new values of the arguments that are no arrays. By default it runs where the arrays are. The other
    options are those of `og.compile`.
    """
    if function is None:
        return functools.partial(jit, device=device, **options)
    if not callable(function):
        raise GraphError(f"jit takes a function, and options by keyword; got {function!r:.80}")
    for name in options.keys() - {"threads", "tuned", "fallback", "replay", "tf32", "kernels"}:
        raise GraphError(
            f"jit has no option {name!r}; it has device, threads, tuned, fallback, replay, tf32 and kernels"
        )
    return Jitted(function, device, options)


class Jitted:
    """What `jit` returns. Call it like the function."""

    def __init__(self, function: Callable[..., Any], device: str | None, options: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._device, self._options = function, device, options
        self._traces: dict[Hashable, list[Trace]] = {}
        self._ready: dict[Hashable, tuple[Callable[[Sequence[Any]], list[Any]], Structure]] = {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Written for the warm call on tiny NumPy arrays, where every step shows."""
        key: tuple[Any, ...] = tuple(keywords) if keywords else ()
        arrays = []
        for x in (*arguments, *keywords.values()) if keywords else arguments:
            if type(x) is np.ndarray or isinstance(x, np.number):
                key += x.dtype, x.shape
                arrays.append(x)
            elif type(x) in _PLAIN:
                key += (identity_of(x),)
            else:
                return self._call_generally(arguments, keywords)
        ready = self._ready.get(key)
        if ready is None:
            return self._call_generally(arguments, keywords, key)
        call, result = ready
        return call(arrays)[0] if result is LEAF else unflatten(result, call(arrays))

    def graph(self, /, *arguments: Any, **keywords: Any) -> Graph:
        """The graph that a call with these arguments runs."""
        return self._trace_for(Call(arguments, keywords)).graph

    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """Which kernel runs each node in a call with these arguments. It makes that call."""
        self(*arguments, **keywords)
        return self._executable_for(Call(arguments, keywords))[0].explain()

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # it decorates a module's function
            return name
        return Jitted, (self._function, self._device, self._options)

    def _call_generally(self, arguments: Sequence[Any], keywords: dict[str, Any], key: Hashable = None) -> Any:
        call = Call(arguments, keywords)
        if call.is_symbolic or building.get(None) is not None:
            return self._function(*arguments, **keywords)  # it becomes part of the graph around it
        executable, result = self._executable_for(call)
        results = executable.call(list(call.arrays.values()))
        if key is not None:
            _keep(self._ready, key, (executable.call, result))
        return unflatten(result, call.handed_back(results))

    def _executable_for(self, call: Call) -> tuple[Executable, Structure]:
        trace, device = self._trace_for(call), self._device or call.device
        sharing = shared_in(trace.compared, call.binding(trace.graph)) if trace.compared else frozenset()
        executable = trace.executables.get((device, sharing))
        if executable is None:
            executable = compile(with_shared(trace.graph, sharing), device, **self._options)
            _keep(trace.executables, (device, sharing), executable)
        return executable, trace.result

    def _trace_for(self, call: Call) -> Trace:
        traces = self._traces.get(kind := call.kind, [])
        for trace in traces:
            if not trace.guards or all(map(call.binding(trace.graph).holds, trace.guards)):
                return trace
        trace = specialised(self._function, call)
        _keep(self._traces, kind, [trace, *traces[:_KEPT]])
        return trace


def _keep(cache: dict[Any, Any], key: Hashable, entry: Any) -> None:
    if len(cache) >= _KEPT:
        cache.clear()
    cache[key] = entry
