"""Resize: walks the nodes with concrete shapes, and turns them into the steps of a stage."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph.backends.choice import Chosen, failure
from opgraph.backends.copying import copier
from opgraph.backends.device import Device, HostArray
from opgraph.backends.kernel import TensorInfo, WrongResult
from opgraph.dims import Binding
from opgraph.dtypes import DType
from opgraph.executor import arena
from opgraph.executor.blueprint import Blueprint
from opgraph.executor.plan import Buffer, Stage, Step
from opgraph.executor.shapes import Dims, Shapes
from opgraph.infer.folding import small_shape
from opgraph.infer.knowledge import Knowledge
from opgraph.ir import Node, Tensor, TensorType

# A step that reads a feed is bound anew on each run. Many such steps cost more than one copy of it into the arena.
_MANY_READERS, _SMALL_FEED = 4, 4096


@attrs.frozen(eq=False)
class _Awaited:
    """A node whose outputs' shapes depend on data, as its rule sees it on concrete shapes."""

    step: Step
    types: Sequence[TensorType]
    knowledge: Knowledge

    def verify(self, shapes: Sequence[Dims]) -> None:
        binding = Binding()
        binding.solve(pair for type, shape in zip(self.types, shapes) for pair in zip(type.shape or (), shape))
        bounds = [unknown.bounds for unknown in self.knowledge.unknowns.values() if unknown.bounds is not True]
        within = all(binding.holds(bound) for bound in bounds if binding.covers(bound))
        for index, (type, shape) in enumerate(zip(self.types, shapes)):
            said = shape if type.shape is None else type.shape
            fits = all(binding.size(size) == actual for size, actual in zip(said, shape) if binding.covers(size))
            if len(said) != len(shape) or not fits or (not within and type.symbols):
                claim = f"{type}" + (f" with {' and '.join(map(str, bounds))}" if bounds else "")
                error = WrongResult(
                    f"gave output {index} the shape {list(shape)}, but the operator's rule says {claim}"
                )
                assert self.step.node is not None
                raise failure(self.step.node, self.step.chosen.name, error)


class Planner:
    """Plans one stage. The stage keeps its planner, and each next stage is planned by a copy."""

    def __init__(self, blueprint: Blueprint, shapes: Shapes, position: int) -> None:
        self._blueprint, self._shapes, self._position = blueprint, shapes, position
        self._stage = Stage()
        self._homes: dict[Device, dict[Tensor, Buffer]] = {device: {} for device in blueprint.uploaded}
        self._infos = blueprint.constants.copy()
        self._awaited: _Awaited | None = None
        self._reading: list[Tensor] = []

    @classmethod
    def first_stage(
        cls, blueprint: Blueprint, feeds: Sequence[tuple[DType, Dims]], values: Mapping[int, HostArray], roomy: bool
    ) -> Stage:
        """`values` are those of the feeds that decide shapes. A `roomy` arena lets the sizes grow a little."""
        inputs = blueprint.program.inputs
        planner = cls(blueprint, Shapes(blueprint.program), 0)
        planner._shapes.bind_feeds(inputs, feeds)
        has_ranks = all(tensor.type.shape is not None for tensor in inputs)
        planner._stage.is_regular = has_ranks and planner._shapes.formulas_hold and not values
        for index, value in values.items():
            planner._shapes.set_value(inputs[index], value.copy())
        for tensor, memory, (dtype, shape) in zip(inputs, blueprint.feeds, feeds):
            buffer = Buffer(memory, dtype, shape, tensor)
            if blueprint.readers[tensor] >= _MANY_READERS and 0 < math.prod(shape) <= _SMALL_FEED:
                buffer = planner._copy(buffer, memory.device, tensor.name)
            planner._homes[memory.device][tensor] = buffer
        return planner._plan(roomy)

    def next_stage(self, measured: Sequence[Dims], read: Sequence[HostArray]) -> Stage:
        planner = Planner(self._blueprint, self._shapes.copy(), self._position)
        planner._homes = {device: dict(homes) for device, homes in self._homes.items()}
        for tensor, value in zip(self._reading, read):
            planner._shapes.set_value(tensor, value.copy())
        if self._awaited:
            step = self._awaited.step
            assert step.node is not None
            self._awaited.verify(measured)
            planner._shapes.settle(step.node, measured)
            for tensor, buffer, shape in zip(step.node.outputs, step.outputs, measured):
                planner._homes[buffer.memory.device][tensor] = attrs.evolve(buffer, shape=shape)
        return planner._plan()

    def _plan(self, roomy: bool = False) -> Stage:
        blueprint, stage = self._blueprint, self._stage
        nodes = blueprint.program.nodes
        while self._position < len(nodes) and not self._awaited and not self._reading:
            node = nodes[self._position]
            if not (self._shapes.formulas_hold and node in blueprint.folded):
                self._plan_node(node)
            self._position += not self._reading
        if self._awaited or self._reading:
            self._pause()
        else:
            stage.results = self._results()
        stage.arenas = arena.place(stage.steps, roomy and stage.is_regular)
        del self._stage  # the stage refers to the planner; a cycle would keep evicted plans alive
        return stage

    def _plan_node(self, node: Node) -> None:
        shapes = self._shapes
        if node.is_settled and shapes.formulas_hold and not (node in self._blueprint.small and self._has_values(node)):
            self._launch(node, list(map(shapes.shape, node.outputs)))
            return
        self._stage.is_regular = False
        again, knowledge = shapes.infer_again(node)
        wanted = [(node.inputs[index], again.inputs[index]) for index in again.wanted]
        self._reading = [tensor for tensor, now in wanted if tensor and now and small_shape(now.type) is not None]
        if self._reading:
            return
        types = [tensor.type for tensor in again.outputs]
        sizes: list[Any] = [type.shape if type.is_static else None for type in types]
        if None in sizes:
            self._launch(node, sizes)
            self._awaited = _Awaited(self._stage.steps[-1], types, knowledge)
            return
        shapes.settle(node, sizes)
        if any(tensor.data is None for tensor in again.outputs):
            self._launch(node, sizes)
            return
        for tensor, computed in zip(node.outputs, again.outputs):
            assert computed.data is not None
            shapes.set_value(tensor, computed.data)

    def _has_values(self, node: Node) -> bool:
        """Small arithmetic on sizes stays on the host, even where it has no exact formula."""
        return all(tensor is None or self._shapes.has_value(tensor) for tensor in node.inputs)

    def _launch(self, node: Node, sizes: Sequence[Any]) -> None:
        """Every node of every new shape comes through here, so it calls little."""
        blueprint, stage, infos = self._blueprint, self._stage, self._infos
        if None not in sizes and not any(map(math.prod, sizes)):
            stage.notes[node], stage.is_regular = "empty", False
            for tensor, shape in zip(node.outputs, sizes):
                self._shapes.set_value(tensor, np.empty(shape, tensor.type.dtype))
            return
        if node in blueprint.views and None not in sizes and node.inputs[0]:
            device, stage.notes[node] = blueprint.views[node], "view"
            source = self._buffer(node.inputs[0], device)
            self._homes[device][node.outputs[0]] = source.view(sizes[0], node.outputs[0])
            stage.is_regular &= source.value is None or source.value is source.tensor.data
            return
        given = [t and (infos.get(t) or self._info(t)) for t in node.inputs]
        results = [TensorInfo(tensor.type.dtype, shape) for tensor, shape in zip(node.outputs, sizes)]
        chosen = blueprint.candidates(node).resized(given, results)
        device = chosen.kernel.device
        homes, uploaded = self._homes[device], blueprint.uploaded[device] if self._shapes.formulas_hold else {}
        if device is blueprint.host or not node.op.host_inputs:
            inputs = [t and (homes.get(t) or uploaded.get(t) or self._buffer(t, device)) for t in node.inputs]
        else:
            names = [node.op.signature.input_at(index).name for index in range(len(node.inputs))]
            places = [blueprint.host if name in node.op.host_inputs else device for name in names]
            inputs = [t and self._buffer(t, place) for t, place in zip(node.inputs, places)]
        workspace = [Buffer.new(device, t.dtype, t.shape) for t in chosen.workspace] if chosen.workspace else ()
        outputs = []
        for tensor, result in zip(node.outputs, results):
            outputs.append(buffer := Buffer.new(device, result.dtype, result.shape, tensor))
            homes[tensor] = buffer
            if tensor.is_known:
                stage.is_regular = False
            else:
                infos[tensor] = result
        stage.steps.append(Step(node, chosen, inputs, workspace, outputs))

    def _info(self, tensor: Tensor) -> TensorInfo:
        shapes = self._shapes
        info = self._infos[tensor] = TensorInfo(tensor.type.dtype, shapes.shape(tensor), shapes.value(tensor))
        return info

    def _buffer(self, tensor: Tensor, device: Device) -> Buffer:
        """The tensor on a device, copied there if need be."""
        homes = self._homes[device]
        if tensor not in homes:
            value = self._shapes.value(tensor)
            if value is None:
                source = next(others[tensor] for others in self._homes.values() if tensor in others)
                homes[tensor] = self._copy(source, device, tensor.name)
            else:
                homes[tensor] = self._blueprint.upload(tensor, value, device)
        return homes[tensor]

    def _copy(self, source: Buffer, device: Device, what: str) -> Buffer:
        target = Buffer.new(device, source.dtype, source.shape, source.tensor)
        name = f"copy {what!r} from {source.memory.device.name} to {device.name}"
        self._stage.steps.append(Step(None, Chosen(name, copier(source.memory.device, device)), [source], [], [target]))
        return target

    def _pause(self) -> None:
        stage, last_use = self._stage, self._blueprint.last_use
        stage.read = [self._buffer(tensor, self._blueprint.host) for tensor in self._reading]
        stage.measured = self._awaited.step.outputs if self._awaited else ()
        stage.planner = self
        self._infos = {}
        for device, homes in self._homes.items():
            self._homes[device] = {t: buffer for t, buffer in homes.items() if last_use.get(t, -1) >= self._position}
        for buffer in (*stage.measured, *(buffer for homes in self._homes.values() for buffer in homes.values())):
            buffer.memory.loose = buffer.memory.data is None

    def _results(self) -> list[Buffer]:
        """Each result has memory of its own, which no feed, constant, other result or later run shares."""
        device, taken = self._blueprint.device, set(self._blueprint.feeds)
        results = []
        for name, tensor in self._blueprint.program.outputs.items():
            buffer = self._buffer(tensor, device)
            if buffer.memory in taken or buffer.memory.data is not None:
                buffer = self._copy(buffer, device, name)
            buffer.memory.loose = True
            taken.add(buffer.memory)
            results.append(buffer)
        return results
