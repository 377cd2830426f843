"""Gradients through branches and loops. Each is control flow again, which computes the body anew and then goes back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from opgraph.builder import Graph, Value
from opgraph.dtypes import BOOL, FLOATS, INT64
from opgraph.errors import GradientError, InferenceError
from opgraph.ir import Node, TensorType
from opgraph.ops.building_blocks.basics import constant_of, full_like, known, typed_like
from opgraph.ops.building_blocks.pullback import Function, given, inline, may_vary, pullback, subgraph

if TYPE_CHECKING:
    from opgraph.ops.control import If, Loop, Scan

_Values = Sequence[Value]
_Gradients = Sequence[Value | None]


@attrs.frozen
class Stack:
    """A slice for each iteration of a loop."""

    value: Value
    axis: int = 0
    is_backwards: int = 0

    @property
    def slice_type(self) -> TensorType:
        if self.value.type.shape is None:
            return self.value.type
        sizes = list(self.value.shape)
        del sizes[self.axis]
        return TensorType(self.value.dtype, tuple(sizes))


def through_if(op: If, g: Graph, dy: _Gradients, condition: Value, values: _Values) -> _Gradients:
    if (truth := constant_of(condition)) is not None:
        return pullback(g, _repeatable(op.then_branch if truth.item() else op.else_branch), values, dy)

    def back(branch: Graph, inner: Graph, *inputs: Value | None) -> _Values:
        own = given(inputs[: len(values)])
        if not _can_run(branch, own):
            return [full_like(x, 0) for x in own if may_vary(x)]
        return given(pullback(inner, _repeatable(branch), own, inputs[len(values) :]))

    then, otherwise = (
        subgraph(functools.partial(back, each), *values, *dy) for each in (op.then_branch, op.else_branch)
    )
    captured = given([*values, *dy])
    parts = g.apply("If", condition, *captured, then_branch=then, else_branch=otherwise, captured=len(captured))
    return _spread(parts, values)


def through_scan(op: Scan, g: Graph, dy: _Gradients, values: _Values) -> _Gradients:
    step, count = _repeatable(op.body), len(values) - op.captured - op.num_scan_inputs
    states, scanned, captured = _cut(values, count, op.num_scan_inputs, op.captured)
    stacks = _stacks(scanned, op.scan_input_axes, op.scan_input_directions)

    def recording(inner: Graph, *inputs: Value) -> _Values:
        return [*step(inner, *inputs)[:count], *inputs[:count]]

    history = scan(g, recording, states, stacks, captured)[count:]
    d_stacks = _stacks(dy[count:], op.scan_output_axes, op.scan_output_directions)
    return _back_through_steps(g, step, states, history, stacks, captured, dy, d_stacks)


def through_loop(op: Loop, g: Graph, dy: _Gradients, limits: _Gradients, values: _Values) -> _Gradients:
    """Once the iterations have been run and counted, it is a scan over their numbers."""
    body, count = _repeatable(op.body), len(values) - op.captured
    states, captured = values[:count], values[count:]

    def recording(inner: Graph, number: Value, condition: Value, *inputs: Value) -> _Values:
        return [*body(inner, number, condition, *inputs)[: 1 + count], number, *inputs[:count]]

    def step(inner: Graph, *inputs: Value) -> _Values:
        condition = inner.constant(op.entering_condition().data)
        return body(inner, inputs[count], condition, *inputs[:count], *inputs[count + 1 :])[1:]

    types = [*map(TensorType, (INT64, BOOL), op.declared_shapes), *(x.type for x in states)]
    recorder = subgraph(recording, *types, *captured)
    numbers, *history = g.apply("Loop", *limits, *values, body=recorder, captured=op.captured)[count:]
    parts = _back_through_steps(g, step, states, history, [Stack(numbers)], captured, dy, _stacks(dy[count:]))
    return [*parts[:count], *parts[count + 1 :]]


def scan(
    g: Graph, step: Function, states: _Values, stacks: Sequence[Stack], captured: _Gradients, **attributes: Any
) -> _Values:
    """A Scan whose body is `step(g, *states, *slices, *captured)`. A captured value may be None."""
    results: _Values = g.apply(
        "Scan",
        *states,
        *(stack.value for stack in stacks),
        *given(captured),
        body=subgraph(step, *(x.type for x in states), *(stack.slice_type for stack in stacks), *captured),
        captured=len(given(captured)),
        num_scan_inputs=len(stacks),
        scan_input_axes=[stack.axis for stack in stacks],
        scan_input_directions=[stack.is_backwards for stack in stacks],
        **attributes,
    )
    return results


def _back_through_steps(
    g: Graph,
    step: Function,
    states: _Values,
    history: _Values,
    stacks: Sequence[Stack],
    captured: _Values,
    dy: _Gradients,
    d_stacks: Sequence[Stack],
) -> _Gradients:
    """A scan in the other direction, which carries the gradients of the states, and sums those of the captured values.

    `history` has the states as they entered each step, and `d_stacks` the gradients of the stacked float outputs.
    """
    d_states = [typed_like(d, x) for d, x in zip(dy, states) if d is not None]
    totals = [full_like(x, 0) for x in captured if may_vary(x)]

    def steady(inner: Graph, *inputs: Value) -> _Values:
        results = step(inner, *inputs)
        for index, (old, new) in enumerate(zip(inputs[: len(states)], results)):
            if any(known(new, a != b) for a, b in zip(old.type.shape or (), new.type.shape or ())):
                raise GradientError(f"carried value {index} must keep its shape, but {old.type} becomes {new.type}")
        return results

    def back(inner: Graph, *inputs: Value) -> _Values:
        lengths = len(d_states), len(totals), len(d_stacks), len(states) + len(stacks) + len(captured)
        d_leaving, sums, d_slices, arguments = _cut(inputs, *lengths)
        seeds = iter([*d_leaving, *d_slices])
        parts = pullback(inner, steady, arguments, [None if d is None else next(seeds) for d in dy])
        d_entering, d_read, d_captured = map(given, _cut(parts, len(states), len(stacks), len(captured)))
        return [*map(typed_like, d_entering, d_leaving), *(a + b for a, b in zip(sums, d_captured)), *d_read]

    read = [attrs.evolve(s, is_backwards=1 - s.is_backwards) for s in (*d_stacks, *map(Stack, history), *stacks)]
    written = [stack for stack in read[len(read) - len(stacks) :] if stack.value.dtype in FLOATS]
    axes, directions = [stack.axis for stack in written], [stack.is_backwards for stack in written]
    layout = {"scan_output_axes": axes, "scan_output_directions": directions} if written else {}
    results = scan(g, back, [*d_states, *totals], read, captured, **layout)
    first, summed, stacked = map(iter, _cut(results, len(d_states), len(totals), len(written)))
    return [
        *(typed_like(next(first), x) if x.dtype in FLOATS else None for x in states),
        *(typed_like(next(stacked), s.value) if s.value.dtype in FLOATS else None for s in stacks),
        *_spread(summed, captured),
    ]


def _stacks(
    values: _Gradients, axes: Sequence[int] | None = None, directions: Sequence[int] | None = None
) -> list[Stack]:
    layouts = zip(values, axes or itertools.repeat(0), directions or itertools.repeat(0))
    return [Stack(x, axis, direction) for x, axis, direction in layouts if x is not None]


def _cut(values: Sequence[Any], *lengths: int) -> list[Sequence[Any]]:
    return [values[a:b] for a, b in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def _spread(gradients: Iterable[Value], values: _Values) -> _Gradients:
    """Gives the gradients in turn to the values that may vary."""
    remaining = iter(gradients)
    return [typed_like(next(remaining), x) if may_vary(x) else None for x in values]


def _can_run(branch: Graph, values: _Values) -> bool:
    """Exporters choose by a rank, with a branch that is invalid for the other rank."""
    try:
        subgraph(functools.partial(inline, branch), *values)
    except InferenceError as error:
        return error.__cause__ is not None  # a rule could not answer, which does not show that a run would fail
    return True


def _repeatable(graph: Graph) -> Function:
    for node in _all_nodes(graph.draft.nodes):
        if not (node.op.foldable or getattr(node.op, "seed", None) is not None or _is_idle_dropout(node)):
            raise GradientError(f"its gradient runs {node.label} again, which may give other values; give it a seed")
    return functools.partial(inline, graph)


def _is_idle_dropout(node: Node) -> bool:
    modes = [x.data for x in node.inputs[2:] if x is not None]
    return node.op.op_name == "Dropout" and all(mode is not None and not mode for mode in modes)


def _all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for part in (node.body, *(value.draft for value in vars(node.op).values() if isinstance(value, Graph))):
            yield from _all_nodes(part.nodes if part else ())
