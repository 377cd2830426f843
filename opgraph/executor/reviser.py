"""Plans new shapes by revising the latest plan: the same steps on the same memory, resized only where they differ."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import attrs

from opgraph.backends.device import Device
from opgraph.backends.kernel import TensorInfo
from opgraph.dtypes import DType
from opgraph.executor.arena import aligned
from opgraph.executor.blueprint import Blueprint
from opgraph.executor.plan import Buffer, Memory, Stage, Step
from opgraph.executor.shapes import Dims, Shapes
from opgraph.ir import TensorType

_MOST_WASTE = 2  # an arena is stretched only if that leaves it within so many times what its buffers need


@attrs.define(eq=False)
class _Place:
    """Buffers that lie at one address and have one type, as those of repeated layers do."""

    index: int
    offset: int = 0  # this and the room are in bytes, in the first stage's arena
    room: float = math.inf
    steps: set[int] = attrs.Factory(set)


@attrs.define(eq=False)
class _Revision:
    buffers: list[Any]  # one for each place
    infos: list[Any]
    steps: list[Step]
    arenas: dict[Device, int]
    stretch: float = 1  # of every offset in the first stage's arena. In quarters, which keep them aligned to 64

    def copy(self) -> _Revision:
        return _Revision(self.buffers.copy(), self.infos.copy(), self.steps.copy(), self.arenas.copy(), self.stretch)


class Reviser:
    """Starts from a stage that `is_regular`, and serves the shapes that fit in its arena, stretched if need be."""

    def __init__(self, blueprint: Blueprint, stage: Stage) -> None:
        self._blueprint, self._first = blueprint, stage
        places: dict[Hashable, _Place] = {None: _Place(0)}
        buffers: list[Any] = [None]

        def index_of(buffer: Buffer | None, step: int | None = None) -> int:
            place = places.setdefault(buffer and _key(buffer), _Place(len(buffers)))
            if place.index == len(buffers):
                buffers.append(buffer)
            if buffer and buffer.memory.is_in_arena:
                place.offset, place.room = buffer.memory.offset, min(place.room, buffer.memory.size)
            place.steps.update(() if step is None else [step])
            return place.index

        self._wiring = [
            ([index_of(x, number) for x in step.inputs], [index_of(y, number) for y in step.outputs])
            for number, step in enumerate(stage.steps)
        ]
        self._results = [index_of(buffer) for buffer in stage.results]
        self._varying = [place for place in places.values() if place.index and _may_vary(buffers[place.index])]
        self._in_arena = [place for place in places.values() if place.room < math.inf]
        infos = [b and TensorInfo(b.dtype, b.shape, b.value) for b in buffers]
        self._latest = _Revision(buffers, infos, stage.steps, stage.arenas)  # replaced whole, so threads need no lock

    def revise(self, feeds: Sequence[tuple[DType, Dims]]) -> Stage | None:
        """None if these shapes need a plan of their own."""
        program, new = self._blueprint.program, self._latest.copy()
        shapes = Shapes(program)
        shapes.bind_feeds(program.inputs, feeds)
        if not shapes.formulas_hold:
            return None
        changed: set[int] = set()
        fullest = 0.0
        for place in self._varying:
            if buffer := self._changed(new.buffers[place.index], shapes):
                if not buffer.size:
                    return None
                new.buffers[place.index] = buffer
                new.infos[place.index] = TensorInfo(buffer.dtype, buffer.shape, buffer.value)
                changed |= place.steps
                fullest = max(fullest, buffer.size / place.room)
        if fullest > new.stretch:
            if not self._stretch(new, math.ceil(5 * fullest) / 4):  # with a quarter to spare
                return None
            changed.update(range(len(new.steps)))
        if not self._resize(new, sorted(changed)):
            return None
        self._latest = new
        return Stage(new.steps, self._first.notes, new.arenas, [new.buffers[index] for index in self._results])

    def _changed(self, old: Buffer, shapes: Shapes) -> Buffer | None:
        shape = shapes.shape(old.tensor)
        if old.value is None or (value := shapes.value(old.tensor)) is None:
            return None if shape == old.shape else Buffer(old.memory, old.dtype, shape, old.tensor, old.is_view)
        if shape == old.shape and value.tobytes() == old.value.tobytes():
            return None
        return self._blueprint.upload(old.tensor, value, old.memory.device)

    def _stretch(self, new: _Revision, stretch: float) -> bool:
        """What did not overlap still does not, once every offset is multiplied alike."""
        needed = sum(aligned(new.buffers[place.index].size) for place in self._in_arena)
        if stretch * sum(place.room for place in self._in_arena) > _MOST_WASTE * needed:
            return False
        for place in self._in_arena:
            old = new.buffers[place.index]
            memory = Memory(old.memory.device, int(place.room * stretch), offset=int(place.offset * stretch))
            new.buffers[place.index] = Buffer(memory, old.dtype, old.shape, old.tensor, old.is_view)
        new.stretch, new.arenas = stretch, {device: int(size * stretch) for device, size in self._first.arenas.items()}
        return True

    def _resize(self, new: _Revision, numbers: Sequence[int]) -> bool:
        """False if one of these steps would now run on another device."""
        workspaces: dict[tuple[int, Device], list[Buffer]] = {}  # alike kernels ask with the very same list
        candidates, buffer_at, info_at = self._blueprint.candidates, new.buffers.__getitem__, new.infos.__getitem__
        for number in numbers:
            step, (inputs, outputs) = new.steps[number], self._wiring[number]
            node, chosen, workspace, device = step.node, step.chosen, step.workspace, step.chosen.kernel.device
            if node is not None:
                chosen = candidates(node).resized([*map(info_at, inputs)], [*map(info_at, outputs)])
                if chosen.kernel.device is not device:
                    return False
                if (key := (id(chosen.workspace), device)) not in workspaces:
                    workspaces[key] = self._beyond(new, chosen.workspace, device)
                workspace = workspaces[key]
            new.steps[number] = Step(node, chosen, [*map(buffer_at, inputs)], workspace, [*map(buffer_at, outputs)])
        return True

    def _beyond(self, new: _Revision, types: Sequence[TensorType], device: Device) -> list[Buffer]:
        """Workspace past the end of the first stage's arena, which it makes room for."""
        buffers, end = [], int(self._first.arenas.get(device, 0) * new.stretch)
        for type in types:
            buffers.append(buffer := Buffer.new(device, type.dtype, type.shape))
            buffer.memory.offset, end = end, end + aligned(buffer.memory.size)
            new.arenas[device] = max(new.arenas.get(device, 0), end)
        return buffers


def _key(buffer: Buffer) -> Hashable:
    memory, tensor = buffer.memory, buffer.tensor
    if memory.is_in_arena:
        return memory.device, memory.offset, tensor.type
    return buffer if buffer.value is not None else (memory, buffer.is_view, tensor.type)


def _may_vary(buffer: Buffer) -> bool:
    return not buffer.tensor.type.is_static or (buffer.value is not None and buffer.tensor.data is None)
