"""A sequence as plain tensors: a few *runs* of items, each of which knows the nodes that read it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from opgraph import dims, dtypes
from opgraph.dims import Size
from opgraph.errors import UnsupportedError
from opgraph.infer.folding import elements_of
from opgraph.ir import Tensor
from opgraph.onnx.call import Call


class Run:
    """Items that follow one another in a sequence. A method raises UnsupportedError for what the run cannot do."""

    limit = ""  # what it can do, in words

    @property
    def count(self) -> Size | None:
        """None if no formula gives it."""
        return None

    @property
    def tensors(self) -> Sequence[Tensor]:
        """What a subgraph must capture to read it."""
        raise UnsupportedError(self.limit)

    def over(self, inner: Mapping[Tensor, Tensor]) -> Run:
        """The same run in a subgraph, where `inner` has what stands for its tensors."""
        raise UnsupportedError(self.limit)

    def length(self, call: Call) -> Tensor:
        raise UnsupportedError(self.limit)

    def item(self, call: Call, position: int) -> Tensor:
        raise UnsupportedError(self.limit)

    def joined(self, call: Call, axis: int, new_axis: bool) -> Tensor | None:
        """Its items as ConcatFromSequence joins them. None if that takes a node for each."""
        raise UnsupportedError(self.limit)


@attrs.frozen
class Listed(Run):
    """A tensor for each item."""

    items: tuple[Tensor, ...]

    @property
    def count(self) -> Size:
        return len(self.items)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.items

    def over(self, inner: Mapping[Tensor, Tensor]) -> Run:
        return Listed(tuple(inner[x] for x in self.items))

    def length(self, call: Call) -> Tensor:
        return call.constant(len(self.items))

    def item(self, call: Call, position: int) -> Tensor:
        return self.items[position]

    def joined(self, call: Call, axis: int, new_axis: bool) -> None:
        return None


@attrs.frozen
class Chunks(Run):
    """Parts of x along an axis, each of the length `step` but the last. With no step, each has the length 1."""

    x: Tensor
    axis: int = 0
    step: Tensor | None = None
    drops_axis: bool = True  # only if there is no step

    @property
    def count(self) -> Size | None:
        elements = None if self.step is None else elements_of(self.step)
        step = 1 if self.step is None else None if elements is None else elements.item()
        shape = self.x.type.shape
        return None if shape is None or step is None else dims.ceil_div(shape[self.axis], step)

    @property
    def tensors(self) -> Sequence[Tensor]:
        return [self.x] if self.step is None else [self.x, self.step]

    def over(self, inner: Mapping[Tensor, Tensor]) -> Run:
        return attrs.evolve(self, x=inner[self.x], step=self.step and inner[self.step])

    def length(self, call: Call) -> Tensor:
        size = call.apply("Gather", call.apply("Shape", self.x), call.constant(self.axis))
        if self.step is None:
            return size
        step = self._step(call)
        return call.apply("Div", call.apply("Add", size, call.apply("Sub", step, call.constant(1))), step)

    def item(self, call: Call, position: int) -> Tensor:
        """The caller requires that the position is in range."""
        index = call.constant([position])
        return self._part(call, call.apply("Add", index, self.length(call)) if position < 0 else index)

    def item_at(self, call: Call, position: Tensor) -> Tensor:
        """For a scalar that only a run can tell. Gather checks its range, and counts a negative one from the end."""
        if self.drops_axis:
            return call.apply("Gather", self.x, position, axis=self.axis)
        position = call.apply("Reshape", position, call.constant([1]))
        if self.step is None:
            return call.apply("Gather", self.x, position, axis=self.axis)
        positions = call.apply("Range", call.constant(0), self.length(call), call.constant(1))
        return self._part(call, call.apply("Gather", positions, position))

    def joined(self, call: Call, axis: int, new_axis: bool) -> Tensor | None:
        shape = self.x.type.shape
        if shape is not None:
            rank = len(shape) - self.drops_axis + new_axis
            call.require(-rank <= axis < rank, f"axis {axis} is out of range for a result of rank {rank}")
            axis %= rank
        if not self.drops_axis:
            return self.x if axis == self.axis and not new_axis else None
        stack = self.x
        if shape is None and not 0 <= axis == self.axis:
            raise UnsupportedError(f"joining along axis {axis} needs the rank of the items, which is unknown")
        if shape is not None and axis != self.axis:
            others = [each for each in range(len(shape)) if each != self.axis]
            stack = call.apply("Transpose", stack, perm=(*others[:axis], self.axis, *others[axis:]))
        return stack if new_axis else _merged(call, stack, axis)

    def _step(self, call: Call) -> Tensor:
        return call.constant(1) if self.step is None else call.apply("Cast", self.step, to=dtypes.INT64)

    def _part(self, call: Call, index: Tensor) -> Tensor:
        step, axes = self._step(call), call.constant([self.axis])
        start = call.apply("Mul", index, step)
        part = call.apply("Slice", self.x, start, call.apply("Add", start, step), axes)
        return call.apply("Squeeze", part, axes) if self.drops_axis else part


@attrs.frozen
class Joined(Run):
    """Items that are already joined, since the model does nothing else with them."""

    x: Tensor
    axis: int

    limit = "a list that a Loop has joined cannot be read in another way"

    def joined(self, call: Call, axis: int, new_axis: bool) -> Tensor:
        if new_axis or axis != self.axis:
            raise UnsupportedError(self.limit)
        return self.x


def _merged(call: Call, x: Tensor, axis: int) -> Tensor:
    """x with an axis and the next as one."""
    outer, inner = (call.apply("Shape", x, start=each, end=each + 1) for each in (axis, axis + 1))
    sizes = call.apply("Shape", x, end=axis), call.apply("Mul", outer, inner), call.apply("Shape", x, start=axis + 2)
    return call.apply("Reshape", x, call.apply("Concat", *sizes, axis=0), allowzero=1)
