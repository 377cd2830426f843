"""Wraps a kernel, to poison the memory that it is given and to watch its inputs."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import Any, cast

import attrs
import numpy as np

from opgraph import dtypes, registry
from opgraph.backends.device import Array, Device, HostArray, Stream, find_device
from opgraph.backends.kernel import KernelMod, PendingOutput, TensorInfo
from opgraph.builder import Graph
from opgraph.dtypes import DType
from opgraph.errors import OpGraphError
from opgraph.executor import compile
from opgraph.ir import TensorType


def poison(dtype: DType, second: bool) -> HostArray:
    """An element that comes out as the first poison in one run, and as the second in the next, was not written."""
    if dtype == dtypes.BOOL:
        return np.array(not second)
    return np.array(93 if second else np.nan if dtype in dtypes.FLOATS else 117, dtype)


class Probe:
    """A graph compiled for one kernel of an operator."""

    def __init__(self, graph: Graph, op: str, device: str, kernel: str) -> None:
        self.second = False
        self.changed: int | None = None  # an input that the latest run wrote to
        kind = find_device(device).kind
        with registry.scope():  # an executable keeps the kernels that it found when it was compiled
            for record in reversed(registry.lookup(op).kernels.get(kind, ())):
                if record.name == kernel:
                    factory = functools.partial(_Watched, record.factory, self)
                    registry.add_kernel(op, kind, attrs.evolve(record, factory=factory))
            self._executable = compile(graph, device, threads=2, kernels={op: kernel})
        self._names = list(graph.inputs)

    def run(self, feeds: dict[str, HostArray], second: bool = False) -> list[HostArray]:
        """The second way has the other poison, and goes through the kernel's `bind`."""
        self.second, self.changed = second, None
        return list(self._executable.run({name: feeds[name].copy() for name in self._names}).values())

    def run_and_forget(self, earlier: Sequence[dict[str, HostArray]]) -> None:
        """Runs that may leave state behind. Their data may be outside the operator's domain."""
        for feeds in earlier:
            with contextlib.suppress(OpGraphError):
                self.run(feeds)


class _Watched(KernelMod):
    def __init__(self, factory: Any, probe: Probe) -> None:
        self._kernel: KernelMod = factory()
        self._probe = probe
        vars(self)["is_view"] = self._kernel.is_view

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        for name in ("op", "device", "threads", "forced", "compile"):
            setattr(self._kernel, name, getattr(self, name))
        return self._kernel.init(inputs, outputs)

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Sequence[TensorType] | None:
        self._kernel = copy.copy(self._kernel)
        return self._kernel.resize(inputs, outputs)

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        second = self._probe.second
        pending = [output for output in outputs if isinstance(output, PendingOutput)]
        for array in (*workspace, *outputs):
            if isinstance(array, PendingOutput):
                array.device = cast(Device, _PoisoningAllocator(self.device, second))
            else:
                _fill(self.device, array, second)
        before = self._contents(inputs)
        if second and not pending:
            self._kernel.bind(inputs, workspace, outputs, stream)()
        else:
            self._kernel.launch(inputs, workspace, outputs, stream)
        for index, (old, new) in enumerate(zip(before, self._contents(inputs))):
            if old != new:
                self._probe.changed = index

    def _contents(self, arrays: Sequence[Array]) -> list[bytes | None]:
        return [
            None if x is None else (x if isinstance(x, np.ndarray) else self.device.download(x)).tobytes()
            for x in arrays
        ]


@attrs.frozen
class _PoisoningAllocator:
    """All that a pending output asks of its device."""

    device: Device
    second: bool

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        array = self.device.empty(shape, dtype)
        _fill(self.device, array, self.second)
        return array


def _fill(device: Device, array: Array, second: bool) -> None:
    array[...] = device.upload(poison(array.dtype, second))
