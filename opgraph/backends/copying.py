"""Kernels that move arrays between the host and another device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.backends.device import Array, Device, Stream
from opgraph.backends.function import store
from opgraph.backends.kernel import Chosen, KernelMod, PendingOutput, TensorInfo
from opgraph.ir import TensorType


class Copy(KernelMod):
    """Copies the named tensor from one device to another, or within one. It stands in for a node's candidates."""

    def __init__(self, name: str, source: Device, target: Device) -> None:
        self.name, self.source, self.device = f"copy {name!r} from {source.name} to {target.name}", source, target

    def __str__(self) -> str:
        return self.name

    def resized(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Chosen:
        return Chosen(self.name, self)

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        [array], [target] = inputs, outputs
        target[...] = array if self.source is self.device else self.device.upload(self.source.download(array))


class OnHost(KernelMod):
    """Runs a CPU kernel for a node that was placed on another device, whose kernels then declined its shapes."""

    def __init__(self, kernel: KernelMod, workspace: Sequence[TensorType], placed: Device) -> None:
        self._kernel, self._workspace, self._placed, self.device = kernel, workspace, placed, kernel.device

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        host, placed = self.device, self._placed
        fetched = [x if isinstance(x, np.ndarray | None) else placed.download(x) for x in inputs]
        scratch = [host.empty(type.static_shape, type.dtype) for type in self._workspace]
        results = [
            PendingOutput(host, y.dtype) if isinstance(y, PendingOutput) else host.empty(y.shape, y.dtype)
            for y in outputs
        ]
        self._kernel.launch([x if x is None else host.protect(x) for x in fetched], scratch, results, stream)
        arrays = [y.allocated(index) if isinstance(y, PendingOutput) else y for index, y in enumerate(results)]
        store(list(map(placed.upload, arrays)), outputs)
