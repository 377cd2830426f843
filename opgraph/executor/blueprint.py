"""What all plans of one executable share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from opgraph.backends.choice import Candidates, Settings
from opgraph.backends.device import Device, HostArray, find_device
from opgraph.backends.kernel import Runnable, TensorInfo
from opgraph.executor.plan import Buffer, Memory
from opgraph.infer.folding import small_shape
from opgraph.ir import Node, Program, Tensor
from opgraph.ir.program import computed_by


class Blueprint:
    """All that does not depend on shapes is worked out here, once: a new shape must be cheap to plan."""

    def __init__(self, program: Program, settings: Settings, compile: Callable[[Program], Runnable]) -> None:
        self.program, self.device, self.host = program, find_device(settings.device), find_device("cpu")
        self._settings, self._compile = settings, compile
        self._candidates: dict[Node, Candidates] = {}
        self.feeds = [Memory(self.device, 0, loose=True) for _ in program.inputs]
        self.readers = Counter(tensor for node in program.nodes for tensor in node.inputs)
        self.last_use = {tensor: index for index, node in enumerate(program.nodes) for tensor in node.inputs}
        self.last_use.update(dict.fromkeys(program.outputs.values(), len(program.nodes)))
        self.folded = {node for node in program.nodes if node.is_settled and all(t.is_known for t in node.outputs)}
        self.small = {node for node in program.nodes if all(small_shape(t.type) is not None for t in node.outputs)}
        computed = computed_by(program.nodes)
        self.constants = {
            tensor: TensorInfo(tensor.type.dtype, tensor.data.shape, tensor.data)
            for tensor in self.last_use
            if tensor is not None and tensor.data is not None and tensor not in computed
        }
        self.uploaded: dict[Device, dict[Tensor, Buffer]] = {self.host: {}, self.device: {}}
        # A node with no kernel is an error now, not at the first run.
        kernels = {node: self.candidates(node).first().kernel for node in program.nodes if node not in self.folded}
        self.views = {node: kernel.device for node, kernel in kernels.items() if kernel.is_view}

    def candidates(self, node: Node) -> Candidates:
        found = self._candidates.get(node)
        return found or self._candidates.setdefault(node, Candidates(node, self._settings, self._compile))

    def upload(self, tensor: Tensor, value: HostArray, device: Device) -> Buffer:
        """A constant goes to a device once, for all plans."""
        buffer = self.uploaded[device].get(tensor) if value is tensor.data else None
        if buffer is None:
            buffer = Buffer(Memory(device, 0, data=device.upload(value)), value.dtype, value.shape, tensor, value=value)
            if value is tensor.data:
                self.uploaded[device][tensor] = buffer
        return buffer
