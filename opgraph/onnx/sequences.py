"""Reads from sequences whose items are known at load, as nodes on plain tensors.

Exporters write `x.split(n)[0]` as SplitToSequence and SequenceAt. The node that makes a sequence is added as a foreign
one, so that any other use is refused by name, and is dropped if no such use comes.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from opgraph import dims, dtypes
from opgraph.builder.draft import Draft
from opgraph.dims import Size
from opgraph.errors import UnsupportedError
from opgraph.infer.folding import elements_of
from opgraph.ir import Node, Tensor
from opgraph.onnx.call import Call
from opgraph.onnx.limits import MAX_JOINED_PARTS
from opgraph.onnx.steps import Step

_MAKERS = ("SequenceConstruct", "SplitToSequence")
_READERS = ("ConcatFromSequence", "SequenceAt")
_NOT_STATIC = "a sequence can be read only at a constant position, or joined if it has a constant length"


@attrs.frozen
class _Listed:
    tensors: Sequence[Tensor]

    @property
    def count(self) -> Size:
        return len(self.tensors)

    def item(self, call: Call, position: int) -> Tensor:
        return self.tensors[position]


@attrs.frozen
class _Chunks:
    """`count` parts of x, each of the length `step` but the last. There may be any number of them."""

    x: Tensor
    axis: int
    step: Tensor | None
    count: Size
    drops_axis: bool

    def item(self, call: Call, position: int) -> Tensor:
        apply, index, axes = call.apply, call.constant([position]), call.constant([self.axis])
        step = call.constant(1) if self.step is None else apply("Cast", self.step, to=dtypes.INT64)
        if position < 0:
            reach = apply("Add", apply("Gather", apply("Shape", self.x), axes), apply("Sub", step, call.constant(1)))
            index = apply("Add", index, apply("Div", reach, step))
        start = apply("Mul", index, step)
        part = apply("Slice", self.x, start, apply("Add", start, step), axes)
        return apply("Squeeze", part, axes) if self.drops_axis else part


class Sequences:
    """Those of one model, by the outputs of their foreign nodes."""

    def __init__(self) -> None:
        self._makers: dict[Tensor, Node] = {}
        self._items: dict[Node, _Listed | _Chunks] = {}
        self._joined = 0

    def remember(self, foreign: Node) -> None:
        if foreign.op.op_name in _MAKERS and all(foreign.op.slots) and len(foreign.outputs) == 1:
            self._makers[foreign.outputs[0]] = foreign

    def is_read_by(self, step: Step, inputs: Sequence[Tensor | None]) -> bool:
        return not step.domain and step.op_type in _READERS and next(iter(inputs), None) in self._makers

    def read(self, call: Call) -> Sequence[Tensor]:
        """Add nodes that do the work of a reader. Raises UnsupportedError if only a run can tell how."""
        if call.op == "SequenceAt":
            position = call.input(1).data
            if position is None or position.size != 1 or position.dtype not in dtypes.INDICES:
                raise UnsupportedError(_NOT_STATIC)
            items, index = self._items_of(call), position.item()
            why = f"the position {index} must be in range for a sequence of length {items.count}"
            call.require(items.count >= (index + 1 if index >= 0 else -index), why)
            return attrs.evolve(call, op="Identity", inputs=[items.item(call, index)]).add()
        items = self._items_of(call)
        if not isinstance(items.count, int) or items.count < 1:
            raise UnsupportedError(_NOT_STATIC)
        if self._joined + items.count > MAX_JOINED_PARTS:
            raise UnsupportedError(f"the model joins more parts of sequences than the limit of {MAX_JOINED_PARTS:,}")
        self._joined += items.count
        parts, attributes = [items.item(call, index) for index in range(items.count)], dict(call.attributes)
        if attributes.pop("new_axis", 0):
            axes = call.constant([attributes.get("axis", 0)])
            parts = [call.apply("Unsqueeze", part, axes) for part in parts]
        return attrs.evolve(call, op="Concat", inputs=list(parts), attributes=attributes).add()

    def drop_unread(self, draft: Draft) -> None:
        """Once the graph is whole, remove the foreign nodes that plain ones have replaced."""
        if not self._items:
            return
        unread = {maker.outputs[0] for maker in self._items}
        unread = unread.difference(draft.outputs.values(), *(node.inputs for node in draft.nodes))
        draft.nodes[:] = [node for node in draft.nodes if node.outputs[0] not in unread]
        draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if tensor not in unread}

    def _items_of(self, call: Call) -> _Listed | _Chunks:
        maker = self._makers[call.input(0)]
        if maker not in self._items:
            attributes = {attribute.name: attribute.i for attribute in maker.op.attributes}
            made = attrs.evolve(
                call, op=maker.op.op_type, node=maker.name, inputs=[*maker.inputs], attributes=attributes
            )
            is_split = made.op == "SplitToSequence"
            self._items[maker] = _split(made) if is_split else _Listed([x for x in maker.inputs if x])
        return self._items[maker]


def _split(call: Call) -> _Listed | _Chunks:
    x, split, axis = call.input(0), [*call.inputs, None][1], call.attributes.get("axis", 0)
    if split and split.type.dtype not in dtypes.INDICES:
        raise UnsupportedError(f"the sizes that {call.node!r} splits by must be int32 or int64")
    if split and split.type.is_static and split.type.shape:
        sizes, name = call.apply("Cast", split, to=dtypes.INT64), call.draft.unused_name(f"{call.node}/Split")
        return _Listed(call.draft.add_node(call.operators.make("Split", {"axis": axis}), [x, sizes], name).outputs)
    elements = elements_of(split) if split else None
    step = 1 if split is None else None if elements is None else elements.item()
    if step is None or x.type.shape is None:
        raise UnsupportedError(f"the number of parts that {call.node!r} makes is unknown until the graph runs")
    call.require(-len(x.type.shape) <= axis < len(x.type.shape), f"axis {axis} is out of range for {x}")
    call.require(step >= 1, "split must be at least 1")
    # ONNX heeds keepdims only with no split. PyTorch writes unbind with a split of 1, which onnxruntime accepts.
    drops_axis = dims.same(step, 1) and not call.attributes.get("keepdims", 1)
    return _Chunks(x, axis, split, dims.ceil_div(x.type.shape[axis], step), drops_axis)
