"""Traces a function for one call, keeping as many sizes symbolic as the function allows."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import attrs

from opgraph.builder import Graph
from opgraph.dims import Binding, Condition, Truth, negate
from opgraph.errors import GraphError, OpGraphError, UndecidedError
from opgraph.executor import Executable
from opgraph.tracing.calls import Call, dtype_of
from opgraph.tracing.sharing import Sharing, compared_symbols
from opgraph.tracing.tracer import Question, set_outputs, tracing
from opgraph.tracing.trees import Structure, unflatten


@attrs.frozen
class Trace:
    """A graph that serves every call with the same kinds of arguments whose sizes meet the guards."""

    graph: Graph
    guards: list[Truth]  # the answers that Python was given about sizes
    result: Structure
    compared: list[list[str]]
    executables: dict[tuple[str, Sharing], Executable] = attrs.Factory(dict)  # by device


def specialised(function: Callable[..., Any], call: Call) -> Trace:
    """Some code fails on a symbol even when told its value, as `np.exp(np.arange(n))` does. That gets plain ints."""
    plain: set[str] = set()
    while True:
        attempt = _Attempt(function, call)
        try:
            return attempt.run(plain)
        except Exception as error:
            suspects = attempt.asked_for - plain
            if not suspects and not isinstance(error, OpGraphError):
                suspects = attempt.binding.values.keys() - plain
            if not suspects:
                raise
            plain |= suspects


class _Attempt:
    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._function, self._call, self._g = function, call, Graph()
        self._guards: list[Truth] = []
        self.asked_for: set[str] = set()  # the symbols of the sizes that Python wanted as numbers
        paths = call.structure.paths()
        for place, array in call.arrays.items():
            name = _input_name(function, paths[place])
            self._g.input(name + "_" * place * (name in self._g), dtype_of(array), [None] * array.ndim)
        self.binding: Binding = call.binding(self._g)

    def run(self, plain: set[str]) -> Trace:
        """Call the function, with plain ints in place of these symbols."""
        g, leaves = self._g, list(self._call.leaves)
        with tracing(g, self._answer):
            for place, x in zip(self._call.arrays, g.inputs.values()):
                sizes = [self._answer(size) if str(size) in plain else size for size in x.shape]  # type: ignore[arg-type]
                leaves[place] = x if plain.isdisjoint(x.type.symbols) else x.reshape(sizes)
            arguments, keywords = unflatten(self._call.structure, leaves)
            result = set_outputs(g, self._function(*arguments, **keywords))
        if not g.outputs:
            raise GraphError("a function under jit must return an array, or a tuple or a dict of arrays")
        return Trace(g, self._guards, result, compared_symbols(g))

    def _answer(self, question: Question) -> int:
        if not self.binding.covers(question):
            raise UndecidedError(f"{question} depends on data, so Python cannot use it; use np.where or og.cond")
        if isinstance(question, Condition):
            answer: int = self.binding.holds(question)
            self._guards.append(question if answer else negate(question))
        else:
            answer = self.binding.size(question)
            self._guards.append(question == answer)
            self.asked_for |= question.symbols
        self._g.require(self._guards[-1], "needed by the trace: the function branched on it")
        return answer


def _input_name(function: Callable[..., Any], path: tuple[Any, ...]) -> str:
    """The name for the array at this path into (arguments, keywords)."""
    is_keyword, first, *rest = path
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in that does not tell
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    stem = first if is_keyword else names[first] if first < len(names) else f"argument_{first}"
    return re.sub(r"\W", "_", "_".join(map(str, [stem, *rest])))
