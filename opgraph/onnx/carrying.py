"""Takes sequences into the bodies of a node, as the tensors that they are made of.

A list that a Loop carries and appends to becomes a stacked output of that Loop, so its shape is as exact as theirs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, MutableMapping, Sequence

import attrs
from onnx import NodeProto

from opgraph import dims, dtypes, ops
from opgraph.builder import Graph
from opgraph.builder.draft import Draft
from opgraph.builder.size_nodes import size_tensor
from opgraph.dims import Expr
from opgraph.errors import GraphError, UnsupportedError
from opgraph.infer.engine import infer_node
from opgraph.infer.foreign import Foreign
from opgraph.ir import Node, Tensor
from opgraph.onnx.call import Call
from opgraph.onnx.naming import OWN_DOMAIN
from opgraph.onnx.runs import Chunks, Joined, Listed, Run
from opgraph.onnx.sequences import Runs, Sequences

_MOST_RECENT = 16  # items from the end of a carried list that a body may read
_LIMIT = "a Loop's body may only append to a sequence that it carries, outside any If, and read its last items"
_WHY = "a sequence can only be joined, indexed, measured or appended to"
_LIST = Foreign(domain=OWN_DOMAIN, op_type="CarriedSequence", version=1, why=_WHY, output_dtypes=[dtypes.UNKNOWN])


@attrs.frozen
class _State:
    """A carried value: as the node takes it, as the body takes it, and as the body gives it."""

    initial: Tensor | None
    formal: Tensor
    result: Tensor


@attrs.define(eq=False)
class _SoFar(Run):
    """In a body: the items that a carried list had when the iteration began."""

    sequences: Sequences
    loop: Call
    initial: Runs
    axis: int | None  # along which the list is joined in the end, if that is its only use
    recent: dict[int, tuple[Tensor, Tensor]] = attrs.Factory(dict)  # by position: the first value, and the body's input

    limit = _LIMIT

    def item(self, call: Call, position: int) -> Tensor:
        """Each item that is read is carried as a value of its own."""
        if not -_MOST_RECENT <= position < 0:
            raise UnsupportedError(self.limit)
        if position not in self.recent:
            first = self.sequences.item(self.loop, self.initial, position)
            self.recent[position] = first, _new_input(call.draft, first)
        return self.recent[position][1]


class Passage:
    """The sequences that one node with bodies carries or captures.

    `outer` has the values that the bodies read, and gains the tensors that those sequences are made of.
    `nodes` are those of the node's own graph, in which its outputs have the `names`.
    """

    def __init__(
        self,
        sequences: Sequences,
        call: Call,
        outer: MutableMapping[str, Tensor],
        nodes: Sequence[NodeProto],
        names: Sequence[str],
    ) -> None:
        self._sequences, self._call = sequences, call
        self._captured: dict[Tensor, Runs] = {}
        for name, tensor in list(outer.items()):
            with contextlib.suppress(UnsupportedError):  # what reads it will be refused
                if tensor in sequences:
                    runs = sequences.runs_of(call, tensor)
                    parts = dict.fromkeys(x for run in runs for x in run.tensors)
                    outer.update({call.draft.unused_name(name): x for x in parts if x not in outer.values()})
                    self._captured[tensor] = runs
        self._carried: dict[int, _SoFar] = {}
        for index, (value, name) in enumerate(zip(call.inputs[2:] if call.op == "Loop" else (), names)):
            if value is not None and value in sequences:
                runs = sequences.runs_of(call, value)
                axis = runs[0].axis if runs and isinstance(runs[0], _SoFar) else _joining_axis(nodes, name)
                self._carried[index] = _SoFar(sequences, call, runs, axis)

    def enter(self, body: Draft, inner: Mapping[Tensor, Tensor]) -> None:
        """Make the sequences known in a body that has its inputs. `inner` has what stands there for outer values."""
        self._sequences.bodies.add(body)
        for tensor, runs in self._captured.items():
            self._sequences[inner[tensor]] = tuple(run.over(inner) for run in runs)
        for index, so_far in self._carried.items():
            so_far.recent.clear()
            self._sequences[body.inputs[2 + index]] = (so_far,)

    def finish(self) -> Sequence[Tensor] | None:
        """Once the call has its bodies, take the sequences out. If it carries any, add it and return its outputs."""
        call, inputs = self._call, self._call.inputs
        bodies = [value.draft for value in call.attributes.values() if isinstance(value, Graph)]
        for body in bodies if self._carried else ():  # the recent items are the last inputs, for now
            del body.inputs[len(inputs) :]
        for index in reversed(range(len(inputs) - call.attributes.get("captured", 0), len(inputs))):
            place = index - len(inputs)
            if inputs[index] in self._captured and not any(body.inputs[place] in _read_in(body) for body in bodies):
                call.attributes["captured"] -= 1
                del inputs[index]
                for body in bodies:
                    body.tensors.pop(body.inputs.pop(place).name)
        return _ListLoop(self._sequences, call, self._carried).add() if self._carried else None


class _ListLoop:
    """Rewrites a Loop to give what each iteration appends to a list, in place of carrying the list."""

    def __init__(self, sequences: Sequences, call: Call, lists: Mapping[int, _SoFar]) -> None:
        self._sequences, self._call, self._lists = sequences, call, lists
        self._body: Draft = call.attributes["body"].draft
        self._inside = attrs.evolve(call, draft=self._body)
        own, results = len(call.inputs) - call.attributes.get("captured", 0), list(self._body.outputs.values())
        if len(results) < own - 1:
            raise UnsupportedError(f"its body must have at least {own - 1} outputs, not {len(results)}")
        self._given = [_State(*state) for state in zip(call.inputs[2:own], self._body.inputs[2:own], results[1:])]
        self._captured = call.inputs[own:], self._body.inputs[own:]
        # Both tables are keyed by the number of the node's output, where it has one.
        self._states: dict[object, _State] = {n: state for n, state in enumerate(self._given) if n not in lists}
        self._stacked: dict[object, Tensor] = dict(enumerate(results[own - 1 :], own - 2))
        self._joined_along: dict[int, int] = {}  # for the lists whose stacked output holds several items, joined

    def add(self) -> Sequence[Tensor]:
        call = self._call
        for index, so_far in self._lists.items():
            self._unlist(index, so_far)
        self._wire()
        self._sequences.drop_unread(self._body)
        formals = {self._given[index].formal for index in self._lists}
        if not formals.isdisjoint(_read_in(self._body)):
            raise UnsupportedError(_LIMIT)
        self._body.tensors = {name: x for name, x in self._body.tensors.items() if x not in formals}
        if self._joined_along:
            self._accumulate_ragged(
                infer_node(call.draft.knowledge.branch(), ops.Loop(**call.attributes), call.inputs, call.node)
            )
        names: dict[object, str] = {n: name for n, name in enumerate(call.outputs) if n not in self._lists}
        keys = [*self._states, *self._stacked]
        made = dict(zip(keys, attrs.evolve(call, outputs=[names.get(key, "") for key in keys]).add()))
        return [
            self._list(number, made.get(number), name) if number in self._lists else made[number]
            for number, name in enumerate(call.outputs)
            if number in made or number in self._lists
        ]

    def _unlist(self, index: int, so_far: _SoFar) -> None:
        sequences, inside, result = self._sequences, self._inside, self._given[index].result
        runs = sequences.runs_of(inside, result) if result in sequences else ()
        if not runs or runs[0] is not so_far:
            raise UnsupportedError(_LIMIT)
        match runs[1:]:
            case [Listed(items=[item])] if so_far.axis is None:
                self._stacked[index] = item
            case [_, *_]:
                axis = self._joined_along[index] = so_far.axis or 0
                self._stacked[index] = sequences.join(inside, runs[1:], axis, new_axis=so_far.axis is None)
        for position in range(-_MOST_RECENT, 0):  # the next value of one may be the present value of a later one
            if position in so_far.recent:
                self._states[index, position] = _State(*so_far.recent[position], sequences.item(inside, runs, position))

    def _accumulate_ragged(self, trial: Node) -> None:
        """Pieces whose lengths may differ cannot be stacked, so each is joined to a carried value."""
        types = dict(zip([*self._states, *self._stacked], (y.type for y in trial.outputs)))
        for index, axis in self._joined_along.items():
            sizes = list(types[index].shape or ())[1:]
            varying = [n for n, size in enumerate(sizes) if not dims.symbols_of(size).isdisjoint(trial.unknowns)]
            if sizes and varying == [axis % len(sizes)]:
                sizes[varying[0]] = 0
                with contextlib.suppress(GraphError):  # no value has one of the other sizes
                    zero = self._call.constant(0, types[index].dtype)
                    empty = self._call.apply("Expand", zero, size_tensor(self._call.draft, sizes, dtypes.INT64))
                    formal = _new_input(self._body, empty)
                    longer = self._inside.apply("Concat", formal, self._stacked.pop(index), axis=axis)
                    self._states[index] = _State(empty, formal, longer)
        self._wire()

    def _wire(self) -> None:
        """Give the node and its body the inputs and outputs that the tables list."""
        call, body, states = self._call, self._body, self._states.values()
        call.inputs[2:] = [*(state.initial for state in states), *self._captured[0]]
        body.inputs[2:] = [*(state.formal for state in states), *self._captured[1]]
        results = [next(iter(body.outputs.values())), *(state.result for state in states), *self._stacked.values()]
        body.outputs = {}
        for tensor in results:
            body.outputs[body.unused_name(tensor.name) if tensor.name in body.outputs else tensor.name] = tensor

    def _list(self, index: int, appended: Tensor | None, name: str) -> Tensor:
        """What stands for a list after the Loop: a foreign node, like those that make other sequences."""
        call, so_far = self._call, self._lists[index]
        runs = so_far.initial
        if appended is not None:
            if index in self._stacked:
                appended = _with_its_rank(call, appended)
            if index in self._joined_along and index in self._stacked:
                appended = self._sequences.join(call, (Chunks(appended),), self._joined_along[index], new_axis=False)
            runs += (Chunks(appended) if so_far.axis is None else Joined(appended, so_far.axis),)
        [tensor] = call.draft.add_node(_LIST, [], call.draft.unused_name(call.node), [name]).outputs
        self._sequences[tensor] = runs
        return tensor


def _with_its_rank(call: Call, stack: Tensor) -> Tensor:
    """A Loop with no iteration gives an empty vector if its body is invalid for the real sizes, as it then may be."""
    count, *sizes = stack.type.shape or (0,)
    if not sizes or call.draft.knowledge.facts.proves(count >= 1):
        return stack
    # These sizes are used only for that vector. Those that only the stack itself has cannot be read from it.
    spare = [0 if isinstance(size, Expr) and call.draft.sources[size][0] is stack else size for size in sizes]
    shapes = call.apply("Concat", call.apply("Shape", stack), size_tensor(call.draft, spare, dtypes.INT64), axis=0)
    shape = call.apply("Slice", shapes, call.constant([0]), call.constant([1 + len(sizes)]))
    return call.apply("Reshape", stack, shape, allowzero=1)


def _joining_axis(nodes: Iterable[NodeProto], name: str) -> int | None:
    """The axis along which a list is concatenated, if that is all that happens to it beside more appends."""
    names, uses = {name}, set[int | None]()
    for node in nodes:
        if not names.isdisjoint(node.input):
            numbers = {attribute.name: attribute.i for attribute in node.attribute}
            if node.op_type == "SequenceInsert":
                names.update(node.output)
            else:
                joins = node.op_type == "ConcatFromSequence" and not numbers.get("new_axis")
                uses.add(numbers.get("axis") if joins else None)
    return uses.pop() if len(uses) == 1 else None


def _new_input(body: Draft, like: Tensor) -> Tensor:
    return body.add_input(body.unused_name("carried"), like.type.dtype, None)


def _read_in(body: Draft) -> set[Tensor | None]:
    return set[Tensor | None](body.outputs.values()).union(*(node.inputs for node in body.nodes))
