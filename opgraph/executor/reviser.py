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
from opgraph.executor.plan import Buffer, Stage, Step
from opgraph.executor.shapes import Dims, Shapes
from opgraph.ir import TensorType


@attrs.define(eq=False)
class _Place:
    """Buffers that lie at one address and have one type, as those of repeated layers do."""

    index: int
    room: float = math.inf  # in bytes
    steps: set[int] = attrs.Factory(set)


class Reviser:
    """Starts from a stage that `is_regular`, and serves the shapes that fit in its memory."""

    def __init__(self, blueprint: Blueprint, stage: Stage) -> None:
        self._blueprint, self._first = blueprint, stage
        places: dict[Hashable, _Place] = {None: _Place(0)}
        buffers: list[Any] = [None]

        def index_of(buffer: Buffer | None, step: int | None = None) -> int:
            key = buffer and _key(buffer)
            if key not in places:
                places[key] = _Place(len(buffers))
                buffers.append(buffer)
            place = places[key]
            if buffer and buffer.memory.is_in_arena:
                place.room = min(place.room, buffer.memory.size)
            place.steps.update(() if step is None else [step])
            return place.index

        self._wiring = [
            ([index_of(x, number) for x in step.inputs], [index_of(y, number) for y in step.outputs])
            for number, step in enumerate(stage.steps)
        ]
        self._results = [index_of(buffer) for buffer in stage.results]
        self._varying = [place for place in places.values() if place.index and _may_vary(buffers[place.index])]
        infos = [b and TensorInfo(b.dtype, b.shape, b.value) for b in buffers]
        self._latest = buffers, infos, stage.steps, stage.arenas  # replaced whole, so threads need no lock

    def revise(self, feeds: Sequence[tuple[DType, Dims]]) -> Stage | None:
        """None if these shapes need a plan of their own."""
        blueprint = self._blueprint
        shapes = Shapes(blueprint.program)
        shapes.bind_feeds(blueprint.program.inputs, feeds)
        if not shapes.formulas_hold:
            return None
        latest = self._latest
        buffers, infos, steps, arenas = list(latest[0]), list(latest[1]), list(latest[2]), dict(latest[3])
        changed: set[int] = set()
        for place in self._varying:
            old = buffers[place.index]
            shape, memory, value = shapes.shape(old.tensor), old.memory, None
            if old.value is not None and (value := shapes.value(old.tensor)) is not None:
                if shape == old.shape and value.tobytes() == old.value.tobytes():
                    continue
                memory = blueprint.upload(old.tensor, value, memory.device).memory
            elif shape == old.shape:
                continue
            if not 0 < math.prod(shape) * old.dtype.itemsize <= place.room:
                return None
            buffers[place.index] = Buffer(memory, old.dtype, shape, old.tensor, old.is_view, value)
            infos[place.index] = TensorInfo(old.dtype, shape, value)
            changed |= place.steps

        workspaces: dict[tuple[int, Device], list[Buffer]] = {}  # alike kernels ask with the very same list
        buffer_at, info_at = buffers.__getitem__, infos.__getitem__
        for number in sorted(changed):
            step, (inputs, outputs) = steps[number], self._wiring[number]
            chosen, workspace, device = step.chosen, step.workspace, step.chosen.kernel.device
            if step.node is not None:
                chosen = blueprint.candidates(step.node).resized([*map(info_at, inputs)], [*map(info_at, outputs)])
                if chosen.kernel.device is not device:
                    return None
                if (key := (id(chosen.workspace), device)) not in workspaces:
                    workspaces[key] = self._beyond(chosen.workspace, device, arenas)
                workspace = workspaces[key]
            steps[number] = Step(step.node, chosen, [*map(buffer_at, inputs)], workspace, [*map(buffer_at, outputs)])
        self._latest = buffers, infos, steps, arenas
        return Stage(steps, self._first.notes, arenas, [*map(buffer_at, self._results)])

    def _beyond(self, types: Sequence[TensorType], device: Device, arenas: dict[Device, int]) -> list[Buffer]:
        """Workspace past the end of the first stage's arena, which it makes room for."""
        buffers, end = [], self._first.arenas.get(device, 0)
        for type in types:
            buffers.append(buffer := Buffer.new(device, type.dtype, type.shape))
            buffer.memory.offset, end = end, end + aligned(buffer.memory.size)
            arenas[device] = max(arenas.get(device, 0), end)
        return buffers


def _key(buffer: Buffer) -> Hashable:
    memory, tensor = buffer.memory, buffer.tensor
    if memory.is_in_arena:
        return memory.device, memory.offset, tensor.type
    return buffer if buffer.value is not None else (memory, buffer.is_view, tensor.type)


def _may_vary(buffer: Buffer) -> bool:
    return not buffer.tensor.type.is_static or (buffer.value is not None and buffer.tensor.data is None)
