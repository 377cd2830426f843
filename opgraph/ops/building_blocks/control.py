"""Gradients through branches and loops. Each is control flow again, which computes the body anew and then goes back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Truth
from opgraph.dtypes import BOOL, FLOATS, INT64
from opgraph.errors import InferenceError
from opgraph.infer.folding import elements_of
from opgraph.ir import Element, TensorType
from opgraph.ops.building_blocks.basics import apply, constant_of, full_like, known, typed_like
from opgraph.ops.building_blocks.padded import Padded, with_zeros, without_zeros
from opgraph.ops.building_blocks.pullback import Function, given, inline, may_vary, pullback, repeatable, subgraph

if TYPE_CHECKING:
    from opgraph.ops.control import If, Loop, Scan

_Values = Sequence[Value]
_Gradients = Sequence[Value | None]


@attrs.frozen
class Stack:
    """A value that holds a slice for each iteration of a loop."""

    value: Value
    axis: int = 0
    is_backwards: int = 0
    slice_type: TensorType = attrs.field()  # give it where the value's own type says less

    @slice_type.default
    def _without_axis(self) -> TensorType:
        if self.value.type.shape is None:
            return self.value.type
        sizes = list(self.value.shape)
        del sizes[self.axis]
        return TensorType(self.value.dtype, tuple(sizes))


def scan(
    g: Graph, step: Function, states: _Values, stacks: Sequence[Stack], captured: _Gradients, **attributes: Any
) -> _Values:
    """Adds a Scan whose body is `step(g, *states, *slices, *captured)`. A captured value may be None."""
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


def through_if(op: If, g: Graph, dy: _Gradients, condition: Value, values: _Values) -> _Gradients:
    """The gradients of an If's captured values."""
    if (truth := constant_of(condition)) is not None:
        return pullback(g, repeatable(op.then_branch if truth.item() else op.else_branch), values, dy)

    def back(branch: Graph, inner: Graph, *inputs: Value | None) -> _Values:
        own = given(inputs[: len(values)])
        if not _can_run(functools.partial(inline, branch), *own):
            return [full_like(x, 0) for x in own if may_vary(x)]
        return given(pullback(inner, repeatable(branch), own, inputs[len(values) :]))

    # The type of dy may be true of one branch alone, if inference found that the other is never taken.
    seeds = [None if d is None else TensorType(d.dtype, None) for d in dy]
    then, otherwise = (
        subgraph(functools.partial(back, each), *values, *seeds) for each in (op.then_branch, op.else_branch)
    )
    captured = given([*values, *dy])
    parts = g.apply("If", condition, *captured, then_branch=then, else_branch=otherwise, captured=len(captured))
    return _spread(parts, values)


def through_scan(op: Scan, g: Graph, dy: _Gradients, y: _Values, values: _Values) -> _Gradients:
    """The gradients of a Scan's inputs."""
    count = len(values) - op.captured - op.num_scan_inputs
    states, scanned, captured = _cut(values, count, op.num_scan_inputs, op.captured)
    stacks = _stacks(scanned, op.scan_input_axes, op.scan_input_directions)
    steps = _Steps(g, repeatable(op.body), states, stacks, captured)
    is_empty = any(s.value.type.shape and known(s.value, s.value.shape[s.axis] == 0) for s in stacks)
    if is_empty or not _can_run(steps.step, *(x.type for x in states), *(s.slice_type for s in stacks), *captured):
        return _passed_back(dy[:count], values)
    d_stacks = _stacks(dy[count:], op.scan_output_axes, op.scan_output_directions)
    if _keep_shapes(states, y):
        return steps.back(steps.record(_themselves), dy, d_stacks)
    return steps.back_padded(steps.record(_sizes), y, dy, d_stacks)


def through_loop(
    op: Loop, g: Graph, dy: _Gradients, y: _Values, trip_count: Value | None, condition: Value | None, values: _Values
) -> _Gradients:
    """The gradients of a Loop's values. Once its iterations have been run and counted, it is a scan over them."""
    body, count = repeatable(op.body), len(values) - op.captured
    states, captured = values[:count], values[count:]
    types = [*map(TensorType, (INT64, BOOL), op.declared_shapes), *(x.type for x in states)]
    if _never_starts(trip_count, condition) or not _can_run(body, *types, *captured):
        return _passed_back(dy[:count], values)
    keep_shapes = _keep_shapes(states, y)
    observe = _themselves if keep_shapes else _sizes

    def recording(inner: Graph, number: Value, condition: Value, *inputs: Value) -> _Values:
        return [*body(inner, number, condition, *inputs)[: 1 + count], number, *observe(inputs[:count])]

    def step(inner: Graph, *inputs: Value) -> _Values:
        condition = inner.constant(op.entering_condition().data)
        return body(inner, inputs[count], condition, *inputs[:count], *inputs[count + 1 :])[1:]

    recorder = subgraph(recording, *types, *captured)
    numbers, *records = g.apply("Loop", trip_count, condition, *values, body=recorder, captured=op.captured)[count:]
    steps, d_stacks = _Steps(g, step, states, [Stack(numbers, slice_type=types[0])], captured), _stacks(dy[count:])
    parts = steps.back(records, dy, d_stacks) if keep_shapes else steps.back_padded(records, y, dy, d_stacks)
    return [*parts[:count], *parts[count + 1 :]]


@attrs.frozen
class _Steps:
    """A scan in g: `step(g, *states, *slices, *captured)` gives the next states, and then the values to stack.

    In its methods, `dy` has a gradient or None for each of those results, and `d_stacks` those of the stacked floats.
    They return the gradients of the states, the stacks and the captured values.
    """

    g: Graph
    step: Function
    states: _Values
    stacks: Sequence[Stack]
    captured: _Values

    def record(self, observe: Callable[[_Values], _Values]) -> _Values:
        """Runs the steps, and stacks what `observe` makes of the states as they enter each one."""
        count = len(self.states)

        def recording(inner: Graph, *inputs: Value) -> _Values:
            return [*self.step(inner, *inputs)[:count], *observe(inputs[:count])]

        return scan(self.g, recording, self.states, self.stacks, self.captured)[count:] if count else []

    def back(self, history: _Values, dy: _Gradients, d_stacks: Sequence[Stack]) -> _Gradients:
        """Scans the other way, carrying the gradients of the states and summing those of the captured values.

        `history` has the states as they entered each step, so they must keep their shapes.
        """
        states, stacks, captured = self.states, self.stacks, self.captured
        d_states = [typed_like(d, x) for d, x in zip(dy, states) if d is not None]
        totals = [full_like(x, 0) for x in captured if may_vary(x)]

        def back(inner: Graph, *inputs: Value) -> _Values:
            lengths = len(d_states), len(totals), len(d_stacks), len(states) + len(stacks) + len(captured)
            d_leaving, sums, d_slices, arguments = _cut(inputs, *lengths)
            seeds = iter([*d_leaving, *d_slices])
            parts = pullback(inner, self.step, arguments, [None if d is None else next(seeds) for d in dy])
            d_entering, d_read, d_captured = map(given, _cut(parts, len(states), len(stacks), len(captured)))
            return [*map(typed_like, d_entering, d_leaving), *(a + b for a, b in zip(sums, d_captured)), *d_read]

        entering = [Stack(each, slice_type=x.type) for each, x in zip(history, states)]
        read = [attrs.evolve(s, is_backwards=1 - s.is_backwards) for s in (*d_stacks, *entering, *stacks)]
        written = [stack for stack in read[len(read) - len(stacks) :] if stack.value.dtype in FLOATS]
        axes, directions = [stack.axis for stack in written], [stack.is_backwards for stack in written]
        layout = {"scan_output_axes": axes, "scan_output_directions": directions} if written else {}
        results = scan(self.g, back, [*d_states, *totals], read, captured, **layout)
        first, summed, stacked = map(iter, _cut(results, len(d_states), len(totals), len(written)))
        return [
            *(typed_like(next(first), x) if x.dtype in FLOATS else None for x in states),
            *(typed_like(next(stacked), s.value) if s.value.dtype in FLOATS else None for s in stacks),
            *_spread(summed, captured),
        ]

    def back_padded(self, sizes: _Values, y: _Values, dy: _Gradients, d_stacks: Sequence[Stack]) -> _Gradients:
        """`back`, where states change shape on their way to `y`. `sizes` has their sizes as they entered each step.

        Each such state is carried padded to its largest size, and its shape as one more state, after all the others.
        """
        count, states, d_states = len(self.states), list(self.states), list(dy[: len(self.states)])
        padded: dict[int, Padded] = {}
        for index, (x, last, d) in enumerate(zip(self.states, y, dy)):
            if not _keep_shapes([x], [last]):
                length = apply("ReduceMax", apply("Concat", sizes[index], [apply("Size", last)], axis=0))
                ranks = {None if each.type.shape is None else len(each.shape) for each in (x, last)}
                padded[index] = Padded.of(x, length, keeps_rank=len(ranks) == 1 and None not in ranks)
                states[index] = padded[index].elements
                d_states[index] = None if d is None else with_zeros(d, length)

        def step(inner: Graph, *inputs: Value) -> _Values:
            entering, shapes, others = _cut(inputs, count, len(padded), len(inputs))
            held = {index: Padded(entering[index], s, p.keeps_rank) for (index, p), s in zip(padded.items(), shapes)}
            restored = [held[index].restored() if index in held else x for index, x in enumerate(entering)]
            results, new_shapes = list(self.step(inner, *restored, *others)), []
            for index, old in held.items():
                new = Padded.of(results[index], apply("Shape", old.elements), old.keeps_rank)
                results[index] = typed_like(new.elements, old.elements)
                new_shapes.append(typed_like(new.shape, old.shape))
            return [*results[:count], *new_shapes, *results[count:]]

        steady = attrs.evolve(self, step=step, states=[*states, *(each.shape for each in padded.values())])
        parts = list(steady.back(steady.record(_themselves), [*d_states, *[None] * len(padded), *dy[count:]], d_stacks))
        del parts[count : count + len(padded)]
        for index in padded:
            if (part := parts[index]) is not None:
                parts[index] = without_zeros(part, apply("Shape", self.states[index]))
        return parts


def _themselves(states: _Values) -> _Values:
    return states


def _sizes(states: _Values) -> _Values:
    return [apply("Size", x) for x in states]


def _keep_shapes(states: _Values, results: _Values) -> bool:
    """Whether inference found that a loop's carried values have their first shapes in every iteration."""
    return all(x.type.shape is not None and x.type == y.type for x, y in zip(states, results))


def _never_starts(trip_count: Value | None, condition: Value | None) -> bool:
    def is_known(x: Value | None, test: Callable[[Element], Truth]) -> bool:
        elements = None if x is None else elements_of(x.tensor)
        return x is not None and elements is not None and (e := elements.item()) is not None and known(x, test(e))

    return is_known(trip_count, lambda count: count <= 0) or is_known(condition, dims.negate)


def _passed_back(d_states: _Gradients, values: _Values) -> _Gradients:
    """The gradients of a loop with no iteration, whose carried values come out as they went in."""
    return [*d_states, *[None] * (len(values) - len(d_states))]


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


def _can_run(function: Function, *operands: Value | TensorType) -> bool:
    """False if these types are sure to be refused. Exporters choose by a rank, with a branch for each."""
    try:
        subgraph(function, *operands)
    except InferenceError as error:
        return error.__cause__ is not None  # a rule could not answer, which does not show that a run would fail
    return True
