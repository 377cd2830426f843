"""If, Loop and Scan as functions of functions. On plain arrays, outside a trace, each is Python's own control flow.

What is carried or returned may be a value, or nested tuples, lists and dicts of values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.builder import Graph, Value
from opgraph.builder.value import building_in
from opgraph.dtypes import BOOL, INT64
from opgraph.errors import GraphError
from opgraph.ir import TensorType
from opgraph.numpy.dispatch import graph_of
from opgraph.numpy.operands import as_value, kind_of, require, result_type
from opgraph.numpy.shapes import broadcast_to, reshaped
from opgraph.tracing.subgraphs import Recording, record
from opgraph.tracing.trees import Structure, flatten, leaves_as, unflatten

_COUNTERS = [TensorType(INT64, ()), TensorType(BOOL, ())]  # the first inputs of a Loop's body


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], /, *operands: Any) -> Any:
    """`if_true(*operands)` if the predicate holds, and otherwise `if_false(*operands)`. Only that branch runs."""
    g = graph_of((predicate, operands))
    if g is None or isinstance(predicate, bool | np.bool_):
        return (if_true if predicate else if_false)(*operands)
    structures: list[Structure] = []

    def branch(function: Callable[..., Any]) -> list[Any]:
        leaves, structure = flatten(operands)
        result = function(*unflatten(structure, _own(leaves)))
        structures.append(flatten(result)[1])
        return _leaves(structures[0], result, "cond: the second branch must return what the first does")

    branches = [record(g, functools.partial(branch, function), []) for function in (if_true, if_false)]
    captured = list(dict.fromkeys(branches[0].captured + branches[1].captured))
    then, otherwise = (each.as_graph(captured) for each in branches)
    inputs = [_truth(g, predicate), *(Value(g, tensor) for tensor in captured)]
    results = g.apply("If", *inputs, then_branch=then, else_branch=otherwise, captured=len(captured))
    return unflatten(structures[0], results)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], initial: Any, /) -> Any:
    """`state = body(state)` for as long as `condition(state)` holds. Returns the last state."""
    g = graph_of([initial])
    if g is None:
        while condition(initial):
            initial = body(initial)
        return initial
    state = _State(g, initial, "while_loop", body)

    def step(iteration: Value, more: Value, *carried: Value) -> list[Value]:
        following = state.following(body(state.of(carried)))
        return [_truth(g, condition(state.of(following))), *following]

    starts = _truth(g, condition(state.of(state.values)))
    return state.of(_apply(g, "Loop", record(g, step, _COUNTERS + state.types), None, starts, *state.values))


def fori_loop(start: Any, stop: Any, body: Callable[[Any, Any], Any], initial: Any, /) -> Any:
    """`state = body(i, state)` for each i in `range(start, stop)`. Returns the last state."""
    g = graph_of((start, stop, initial))
    if g is None:
        for i in range(start, stop):
            initial = body(i, initial)
        return initial
    first, end = _in(g, start, INT64), _in(g, stop, INT64)
    state = _State(g, initial, "fori_loop", lambda carried, i: body(i, carried), _COUNTERS[:1])

    def step(iteration: Value, more: Value, *carried: Value) -> list[Value]:
        return [more, *state.following(body(iteration + first, state.of(carried)))]

    return state.of(_apply(g, "Loop", record(g, step, _COUNTERS + state.types), end - first, None, *state.values))


def scan(body: Callable[[Any, Any], Any], initial: Any, xs: Any, /, *, reverse: bool = False) -> tuple[Any, Any]:
    """`state, y = body(state, x)` for each x along the first axis of xs. Returns the last state, and the ys stacked."""
    g, (sequences, structure) = graph_of((initial, xs)), flatten(xs)
    if not sequences:
        raise GraphError("scan needs an array to go along; to count, use fori_loop")
    if g is None:
        return _scan_arrays(body, initial, sequences, structure, reverse)
    sequences, stacked = [_in(g, x) for x in sequences], []
    slices = [TensorType(x.dtype, tuple(x.known_shape[1:])) for x in sequences]

    def pair(carried: Any, *given: Value) -> Sequence[Any]:
        answer = body(carried, unflatten(structure, given))
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise GraphError("scan: the body must return a pair: the next state, and what to stack (or None)")
        return answer

    state = _State(g, initial, "scan", lambda *arguments: pair(*arguments)[0], slices)
    count = len(state.values)

    def step(*given: Value) -> list[Any]:
        following, ys = pair(state.of(given[:count]), *given[count:])
        stacked.append(flatten(ys)[1])
        return state.following(following) + flatten(ys)[0]

    recording = record(g, step, state.types + slices)
    directions = {"input": len(sequences), "output": len(recording.results) - count}
    attributes = {f"scan_{side}_directions": [1] * n for side, n in directions.items() if reverse and n}
    results = _apply(g, "Scan", recording, *state.values, *sequences, num_scan_inputs=len(sequences), **attributes)
    return state.of(results[:count]), unflatten(stacked[0], results[count:])


def _scan_arrays(
    body: Callable[..., Any], state: Any, xs: list[Any], structure: Structure, reverse: bool
) -> tuple[Any, Any]:
    direction, ys = -1 if reverse else 1, []
    for slices in list(zip(*xs, strict=True))[::direction]:
        state, y = body(state, unflatten(structure, slices))
        ys.append(flatten(y))
    if not ys:
        raise GraphError("scan of no elements has no result to take its types from; call it under og.jit")
    return state, unflatten(ys[0][1], map(np.stack, zip(*(leaves for leaves, _ in ys[::direction]))))


class _State:
    """What a loop carries from one iteration to the next. Each of its values keeps its type."""

    def __init__(
        self, g: Graph, initial: Any, loop: str, body: Callable[..., Any], others: Sequence[TensorType] = ()
    ) -> None:
        """`body` takes the state, and then values of the `others` types."""
        self._loop = loop
        leaves, self._structure = flatten(initial)
        if any(isinstance(kind_of(x), type) for x in leaves):  # a Python number takes the type that the body gives it
            results = record(g, lambda *given: self._leaves(body(self.of(leaves), *given)), others).results
            leaves = [_started(g, x, result.type) for x, result in zip(leaves, results)]
        self.values = [_in(g, x) for x in leaves]
        self.types = [x.type for x in self.values]

    def of(self, leaves: Sequence[Any]) -> Any:
        """The state in its structure."""
        return unflatten(self._structure, _own(leaves))

    def following(self, result: Any) -> list[Value]:
        """The leaves of the state that the body returned."""
        return list(map(self._like, self._leaves(result), self.values))

    def _leaves(self, result: Any) -> list[Any]:
        return _leaves(self._structure, result, f"{self._loop}: the body must return a state like the first")

    def _like(self, leaf: Any, old: Value) -> Value:
        new = as_value(leaf, old.dtype if _adapts(leaf, old) else None)
        why = f"{self._loop}: the state must keep its type, but starts as {old.type} and becomes {new.type}"
        require(new.dtype == old.dtype and new.known_shape == old.known_shape, why)
        return reshaped(new, old.shape)


def _own(leaves: Sequence[Any]) -> list[Any]:
    """The leaves with a new object for each value, which a branch or a body may assign to."""
    return [Value(x.graph, x.tensor) if isinstance(x, Value) else x for x in leaves]


def _started(g: Graph, x: Any, later: TensorType) -> Any:
    if not isinstance(kind_of(x), type):
        return x
    with building_in(g):
        return broadcast_to(as_value(x, result_type(x, later.dtype)), later.shape)


def _adapts(x: Any, like: Value) -> bool:
    """Whether x is a Python number or a size that NumPy would give the dtype of `like`."""
    return isinstance(kind_of(x), type) and result_type(x, like) == like.dtype


def _leaves(structure: Structure, result: Any, why: str) -> list[Any]:
    leaves = leaves_as(structure, result)
    if leaves is None:
        raise GraphError(f"{why}, {structure}, not {flatten(result)[1]}")
    return leaves


def _in(g: Graph, x: Any, dtype: Any = None) -> Value:
    with building_in(g):
        return as_value(x, dtype)


def _truth(g: Graph, x: Any) -> Value:
    return _in(g, x, BOOL).reshape(())


def _apply(g: Graph, op: str, body: Recording, *inputs: Any, **attributes: Any) -> Sequence[Value]:
    captured = body.captured
    outer = (Value(g, tensor) for tensor in captured)
    results: Sequence[Value] = g.apply(
        op, *inputs, *outer, body=body.as_graph(captured), captured=len(captured), **attributes
    )
    return results
