"""Loads the nodes on sequences as nodes on plain tensors.

Exporters write `x.split(n)[0]` as SplitToSequence and SequenceAt. The node that makes a sequence is added as a foreign
one, so that any other use is refused by name, and is dropped if no such use comes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import attrs

from opgraph import dims, dtypes
from opgraph.builder.draft import Draft
from opgraph.errors import InferenceError, UnsupportedError
from opgraph.infer.folding import elements_of
from opgraph.ir import Node, Tensor
from opgraph.onnx.call import Call
from opgraph.onnx.limits import MAX_JOINED_PARTS
from opgraph.onnx.runs import Chunks, Listed, Run
from opgraph.onnx.steps import Step

Runs: TypeAlias = tuple[Run, ...]

_MAKERS = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence")
_READERS = ("ConcatFromSequence", "SequenceAt", "SequenceLength")


class Sequences:
    """Those of one model, by the tensors that stand for them."""

    def __init__(self) -> None:
        self._makers: dict[Tensor, Node] = {}
        self._runs: dict[Tensor, Runs] = {}
        self._replaced: set[Tensor] = set()  # whose makers may go, if nothing else reads them
        self._joined = 0
        self.bodies: set[Draft] = set()  # the subgraphs so far

    def __contains__(self, tensor: Tensor | None) -> bool:
        return tensor in self._makers or tensor in self._runs

    def __setitem__(self, tensor: Tensor, runs: Runs) -> None:
        self._runs[tensor] = runs
        self._replaced.add(tensor)

    def remember(self, foreign: Node) -> None:
        name, inputs = foreign.op.op_name, foreign.inputs
        is_append = name == "SequenceInsert" and len(inputs) == 2 and inputs[0] in self
        if (name in _MAKERS or is_append) and all(foreign.op.slots) and len(foreign.outputs) == 1:
            self._makers[foreign.outputs[0]] = foreign

    def is_read_by(self, step: Step, inputs: Sequence[Tensor | None]) -> bool:
        return not step.domain and step.op_type in _READERS and next(iter(inputs), None) in self

    def read(self, call: Call) -> Sequence[Tensor]:
        """Add nodes that do the work of a reader. Raises UnsupportedError if none can."""
        runs = self.runs_of(call, call.input(0))
        if call.op == "ConcatFromSequence":
            axis = call.attributes.get("axis", 0)
            parts = self._parts(call, runs, axis, bool(call.attributes.get("new_axis")))
            return attrs.evolve(call, op="Concat", inputs=list(parts), attributes={"axis": axis}).add()
        if call.op == "SequenceLength":
            lengths = [run.length(call) for run in runs] or [call.constant(0)]
            result = functools.reduce(functools.partial(call.apply, "Add"), lengths)
        elif (position := call.input(1)).type.dtype not in dtypes.INDICES:
            raise UnsupportedError(f"the position must be int32 or int64, not {position.type.dtype}")
        elif position.data is not None and position.data.size == 1:
            result = self.item(call, runs, position.data.item())
        else:
            result = self._item_at(call, runs, position)
        return attrs.evolve(call, op="Identity", inputs=[result], attributes={}).add()

    def runs_of(self, call: Call, sequence: Tensor) -> Runs:
        """The items of a sequence of the call's graph."""
        appends, source = [], sequence
        while source not in self._runs and (maker := self._makers[source]).op.op_type == "SequenceInsert":
            appends.append(maker)
            source = maker.inputs[0] or source
        if source not in self._runs:
            self[source] = _made_by(call, self._makers[source])
        if appends:
            runs, items = self._runs[source], tuple(node.inputs[1] for node in reversed(appends) if node.inputs[1])
            if runs and isinstance(last := runs[-1], Listed):
                runs, items = runs[:-1], last.items + items
            self[sequence] = (*runs, Listed(items))
            self._replaced.update(node.outputs[0] for node in appends)
        return self._runs[sequence]

    def item(self, call: Call, runs: Runs, position: int) -> Tensor:
        """The item at a constant position."""
        way, left = (1, position) if position >= 0 else (-1, position)
        for number, run in enumerate(runs[::way], 1):
            if (count := run.count) is None:
                if isinstance(run, Chunks):
                    break
                return run.item(call, left)
            is_inside = count >= (left + 1 if left >= 0 else -left)
            if call.draft in self.bodies and not isinstance(count, int):
                break  # a body is inferred again for its real inputs, so a node has to check the range
            if number == len(runs):
                total = count + abs(position - left)
                call.require(is_inside, f"the position {position} must be in range for a sequence of length {total}")
            if call.draft.knowledge.facts.proves(is_inside) or number == len(runs):
                return run.item(call, left)
            if not isinstance(count, int):
                break
            left -= way * count
        return self._item_at(call, runs, call.constant(position))

    def join(self, call: Call, runs: Runs, axis: int, new_axis: bool) -> Tensor:
        """All items, as ConcatFromSequence joins them."""
        parts = self._parts(call, runs, axis, new_axis)
        return parts[0] if len(parts) == 1 else call.apply("Concat", *parts, axis=axis)

    def drop_unread(self, draft: Draft) -> None:
        """Once the graph is whole, remove the foreign nodes that plain ones have replaced."""
        if not self._replaced:
            return
        read, unread = set[Tensor | None](draft.outputs.values()), set()
        for node in reversed(draft.nodes):
            if node.outputs[0] in self._replaced and node.outputs[0] not in read:
                unread.add(node.outputs[0])
            else:
                read.update(node.inputs)
        draft.nodes[:] = [node for node in draft.nodes if node.outputs[0] not in unread]
        draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if tensor not in unread}

    def _item_at(self, call: Call, runs: Runs, position: Tensor) -> Tensor:
        if position.type.shape != ():
            position = call.apply("Reshape", position, call.constant([]))
        if len(runs) == 1 and isinstance(runs[0], Chunks):
            return runs[0].item_at(call, position)
        why = "a position that only a run can tell needs items of one shape"
        if len({x.type for run in runs if isinstance(run, Listed) for x in run.items}) > 1:
            raise UnsupportedError(why)
        try:
            stack = self.join(call, runs, 0, new_axis=True)
        except InferenceError:
            raise UnsupportedError(why) from None
        return Chunks(stack).item_at(call, position)

    def _parts(self, call: Call, runs: Runs, axis: int, new_axis: bool) -> list[Tensor]:
        """The inputs of the Concat that joins the items."""
        parts = []
        for run in runs:
            if whole := run.joined(call, axis, new_axis):
                parts.append(whole)
                continue
            if not isinstance(run.count, int):
                raise UnsupportedError("a number of parts that is no constant can be joined only where it was split")
            if self._joined + run.count > MAX_JOINED_PARTS:
                limit = f"{MAX_JOINED_PARTS:,}"
                raise UnsupportedError(f"the model joins more parts of sequences than the limit of {limit}")
            self._joined += run.count
            items, axes = [run.item(call, index) for index in range(run.count)], call.constant([axis])
            parts += [call.apply("Unsqueeze", item, axes) for item in items] if new_axis else items
        if not parts:
            raise UnsupportedError("the sequence is empty")
        return parts


def _made_by(reader: Call, maker: Node) -> Runs:
    if maker.op.op_type != "SplitToSequence":
        return (Listed(tuple(x for x in maker.inputs if x)),) if maker.inputs else ()
    attributes = {attribute.name: attribute.i for attribute in maker.op.attributes}
    call = attrs.evolve(reader, op=maker.op.op_type, node=maker.name, inputs=[*maker.inputs], attributes=attributes)
    x, split, axis = call.input(0), [*call.inputs, None][1], attributes.get("axis", 0)
    if split and split.type.dtype not in dtypes.INDICES:
        raise UnsupportedError(f"the sizes that {call.node!r} splits by must be int32 or int64")
    if split and split.type.is_static and split.type.shape:
        sizes, name = call.apply("Cast", split, to=dtypes.INT64), call.draft.unused_name(f"{call.node}/Split")
        return (Listed(call.draft.add_node(call.operators.make("Split", {"axis": axis}), [x, sizes], name).outputs),)
    elements = elements_of(split) if split else None
    step = 1 if split is None else None if elements is None else elements.item()
    if step is None:
        raise UnsupportedError(f"the number of parts that {call.node!r} makes is unknown until the graph runs")
    if x.type.shape is not None:
        call.require(-len(x.type.shape) <= axis < len(x.type.shape), f"axis {axis} is out of range for {x}")
        axis %= len(x.type.shape)
    call.require(step >= 1, "split must be at least 1")
    # ONNX heeds keepdims only with no split. PyTorch writes unbind with a split of 1, which onnxruntime accepts.
    is_single = dims.same(step, 1)
    return (Chunks(x, axis, None if is_single else split, is_single and not attributes.get("keepdims", 1)),)
