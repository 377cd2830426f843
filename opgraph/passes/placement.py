"""Places each node on a device, finds the views, and adds the copies that are needed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable

import attrs

from opgraph.backends.choice import Candidates, Settings, kernels_for
from opgraph.backends.copying import Copy
from opgraph.backends.device import Device, find_device
from opgraph.backends.kernel import SMALL_TENSOR, Runnable
from opgraph.infer.folding import small_shape
from opgraph.ir import Node, Program, Tensor
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.ir.program import computed_by
from opgraph.passes.schedule import Buffer, Step

# A step that reads a feed gets its arrays anew in each run. This many such steps cost more than copying a small feed.
_MANY_READERS = 4
_MANY_NODES = 32  # from here on a graph is a model, which is worth compiling for even if its tensors are small


class Placement:
    """The steps of a program in order, and the buffers of its feeds and results."""

    def __init__(self, program: Program, settings: Settings, compile: Callable[[Program], Runnable]) -> None:
        launched = sum(not all(tensor.is_known for tensor in node.outputs) for node in program.nodes)
        self._settings, self._compile = attrs.evolve(settings, among_many=launched >= _MANY_NODES), compile
        self.device, self._host = find_device(settings.device), find_device("cpu")
        self.steps: list[Step] = []
        self._homes: dict[Tensor, Buffer] = {}
        self._buffers: dict[tuple[Tensor, Device], Buffer] = {}
        self._first_alike: dict[Hashable, Step] = {}

        readers = Counter(tensor for node in program.nodes for tensor in node.inputs)
        # Earlier passes drop the nodes of tensors whose elements are all formulas.
        given = {*readers, *program.outputs.values()} - computed_by(program.nodes)
        self._from_sizes = {tensor for tensor in given if tensor and tensor.is_known and tensor.data is None}
        self._doubted = _dependent_on_inputs(program) if program.assumptions else set()
        self.feeds = [self._make(Buffer(tensor, self.device, "run")) for tensor in program.inputs]
        for feed in self.feeds:
            type = feed.tensor.type
            if readers[feed.tensor] >= _MANY_READERS and type.is_static and math.prod(type.static_shape) < SMALL_TENSOR:
                self._buffers[feed.tensor, self.device] = self._copy(feed, self.device, feed.tensor.name)
        for node in program.nodes:
            self._place(node)
        self.results = [self._result(name, tensor) for name, tensor in program.outputs.items()]

    def _place(self, node: Node) -> None:
        if node.is_settled and all(tensor.is_known for tensor in node.outputs):
            self._from_sizes.update(t for t in node.outputs if t.data is None or t.data.size <= MAX_ELEMENTS)
            self.steps.append(Step("formulas", node))
            return
        kernels = self._candidates(node)
        first = kernels.first().kernel  # a node with no kernel is an error now, and not at the first run
        if self._is_arithmetic_on_sizes(node, first.is_view):
            self._from_sizes.update(node.outputs)
            self.steps.append(Step("rule", node))
        elif first.is_view and node.inputs[0]:
            source = self._buffer(node.inputs[0], first.device)
            data = source.tensor.data if source.storage == "constant" else None
            if source.storage == "sizes" or (data is not None and data.size <= MAX_ELEMENTS):
                source = self._copy(source, source.device, node.name)  # so that a run has an array to view, and to read
            asked = () if node.is_settled else node.inputs[1:]  # its rule may want their values
            inputs = [source, *(tensor and self._buffer(tensor, self._host) for tensor in asked)]
            view = self._make(Buffer(node.outputs[0], first.device, source.storage, source.base or source))
            self.steps.append(Step("view", node, None, inputs, [view]))
        else:
            names = [node.op.signature.input_at(index).name for index in range(len(node.inputs))]
            places = [self._host if name in node.op.host_inputs else first.device for name in names]
            inputs = [tensor and self._buffer(tensor, place) for tensor, place in zip(node.inputs, places)]
            outputs = [self._make(Buffer(tensor, first.device, "arena")) for tensor in node.outputs]
            self.steps.append(step := Step("launch", node, kernels, inputs, outputs))
            if node.op.foldable and not self._settings.lookup(node.op.op_name).users_kernels:
                likeness = node.op.identity, *map(_likeness, (*inputs, *outputs))
                step.twin = self._first_alike.setdefault(likeness, step)

    def _candidates(self, node: Node) -> Candidates:
        if not self._doubted.isdisjoint(node.inputs):
            # A value that inference took from the sizes may change if an assumption is broken: hide it from `init`.
            inputs = [Tensor(x.name, x.type) if x and x in self._doubted else x for x in node.inputs]
            node = attrs.evolve(node, inputs=tuple(inputs))
        return Candidates(node, self._settings, self._compile)

    def _is_arithmetic_on_sizes(self, node: Node, is_view: bool) -> bool:
        """Whether a built-in operator makes small values from sizes and constants, which infer can do on the host."""
        name, inputs = node.op.op_name, [tensor for tensor in node.inputs if tensor]
        if is_view and inputs[0] in self._from_sizes:
            return node.is_settled
        return (
            node.is_settled
            and any(tensor in self._from_sizes and tensor.data is None for tensor in inputs)
            and all(t in self._from_sizes or (t.data is not None and t.data.size <= MAX_ELEMENTS) for t in inputs)
            and all(small_shape(tensor.type) is not None for tensor in node.outputs)
            and node.op.foldable
            and not node.op.infers_tensors
            and not self._settings.lookup(name).users_kernels
            and bool(kernels_for(name, "cpu", self._settings))
        )

    def _make(self, buffer: Buffer) -> Buffer:
        self._homes[buffer.tensor] = self._buffers[buffer.tensor, buffer.device] = buffer
        return buffer

    def _buffer(self, tensor: Tensor, device: Device) -> Buffer:
        """The tensor on a device, with a copy to there if it is made on another."""
        if (tensor, device) not in self._buffers:
            if tensor in self._homes:
                self._buffers[tensor, device] = self._copy(self._homes[tensor], device, tensor.name)
            else:
                storage = "sizes" if tensor in self._from_sizes else "constant"
                self._buffers[tensor, device] = Buffer(tensor, device, storage)  # type: ignore[arg-type]
        return self._buffers[tensor, device]

    def _copy(self, source: Buffer, device: Device, name: str) -> Buffer:
        target = Buffer(source.tensor, device, "arena")
        self.steps.append(Step("launch", None, Copy(name, source.device, device), [source], [target]))
        return target

    def _result(self, name: str, tensor: Tensor) -> Buffer:
        """A result has memory of its own, which no feed, constant, other result or later run shares."""
        buffer = self._buffer(tensor, self.device)
        if (buffer.base or buffer).storage != "arena":
            buffer = self._copy(buffer, self.device, name)
        (buffer.base or buffer).storage = "run"
        return buffer


def _dependent_on_inputs(program: Program) -> set[Tensor]:
    dependent = set(program.inputs)
    for node in program.nodes:
        if not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
    return dependent


def _likeness(buffer: Buffer | None) -> Hashable:
    """What a kernel's `init` can see of an operand, but for its values."""
    return buffer and (buffer.tensor.type, buffer.storage == "constant", buffer.tensor.data is None)
