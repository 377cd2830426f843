"""Wraps a kernel, to poison the memory that it is given and to watch its inputs and its own state."""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any, cast

import attrs
import numpy as np

from opgraph import dtypes, registry
from opgraph.backends.device import Array, Device, HostArray, Stream, find_device
from opgraph.backends.gpu import cap_grid
from opgraph.backends.kernel import Decline, KernelMod, PendingOutput, TensorInfo
from opgraph.builder import Graph
from opgraph.dtypes import DType
from opgraph.errors import OpGraphError
from opgraph.executor import compile
from opgraph.ir import TensorType

_GIVEN = ("op", "device", "threads", "forced", "compile")  # what the executor sets on a kernel
_STATE_DEPTH = 4  # how far a kernel's attributes are followed into containers and objects


def poison(dtype: DType, second: bool) -> HostArray:
    """An element that comes out as the first poison in one run, and as the second in the next, was not written."""
    if dtype == dtypes.BOOL:
        return np.array(not second)
    return np.array(93 if second else np.nan if dtype in dtypes.FLOATS else 117, dtype)


class Probe:
    """A graph compiled for one kernel of an operator."""

    def __init__(self, graph: Graph, op: str, device: str, kernel: str) -> None:
        self.second = False
        self.changed_input: int | None = None  # one that the latest run wrote to
        self.changed_state: str | None = None  # an attribute of the kernel that some launch changed
        kind = find_device(device).kind
        with registry.scope():  # an executable keeps the kernels that it found when it was compiled
            for record in reversed(registry.lookup(op).kernels.get(kind, ())):
                if record.name == kernel:
                    factory = functools.partial(_Watched, record.factory, self)
                    registry.add_kernel(op, kind, attrs.evolve(record, factory=factory))
            self._executable = compile(graph, device, threads=2, kernels={op: kernel})
        self._names = list(graph.inputs)

    def run(self, feeds: dict[str, HostArray], second: bool = False, blocks: int | None = None) -> list[HostArray]:
        """The `second` way has the other poison, and goes through `bind`. `blocks` caps a `grid_stride` kernel."""
        self.second, self.changed_input = second, None
        with cap_grid(blocks) if blocks else contextlib.nullcontext():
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
        for name in _GIVEN:
            setattr(self._kernel, name, getattr(self, name))
        return self._kernel.init(inputs, outputs)

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Sequence[TensorType] | None:
        self._kernel = copy.copy(self._kernel)
        return self._kernel.resize(inputs, outputs)

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        probe = self._probe
        for array in (*workspace, *outputs):
            if isinstance(array, PendingOutput):
                array.device = cast(Device, _PoisoningAllocator(self.device, probe.second))
            else:
                _fill(self.device, array, probe.second)
        contents = [self._bytes(x) for x in inputs]
        if probe.second and not any(isinstance(output, PendingOutput) for output in outputs):
            call = self._kernel.bind(inputs, workspace, outputs, stream)
        else:
            call = functools.partial(self._kernel.launch, inputs, workspace, outputs, stream)
        before = self._state()
        try:
            call()
        except (OpGraphError, Decline):
            raise
        except Exception:
            probe.changed_input = self._needs_writable(inputs, workspace, outputs, stream)
            if probe.changed_input is None:
                raise
        after = self._state()
        if before != after:
            probe.changed_state = min(name for name in before | after if before.get(name) != after.get(name))
        for index, x in enumerate(inputs):
            if self._bytes(x) != contents[index]:
                probe.changed_input = index

    def _needs_writable(self, inputs: Sequence[Array], *rest: Any) -> int | None:
        """After a launch has raised: an input that the kernel writes to, if it runs on writable copies."""
        protected = [index for index, x in enumerate(inputs) if isinstance(x, np.ndarray) and not x.flags.writeable]
        for chosen in dict.fromkeys([*((index,) for index in protected), tuple(protected)] if protected else ()):
            copies = [x.copy() if index in chosen else x for index, x in enumerate(inputs)]
            with contextlib.suppress(Exception):
                self._kernel.launch(copies, *rest)
                return max(chosen, key=lambda index: copies[index].tobytes() != inputs[index].tobytes())
        return None

    def _bytes(self, x: Array) -> bytes | None:
        return None if x is None else (x if isinstance(x, np.ndarray) else self.device.download(x)).tobytes()

    def _state(self) -> dict[str, list[Any]]:
        """What each of the kernel's own attributes holds now."""
        own = {name: value for name, value in _attributes(self._kernel).items() if name not in _GIVEN}
        return {name: list(self._leaves(value, _STATE_DEPTH)) for name, value in own.items()}

    def _leaves(self, value: Any, depth: int) -> Iterator[Any]:
        if isinstance(value, np.ndarray | self.device.xp.ndarray):
            yield self._bytes(value)
        elif isinstance(value, int | float | str | np.generic):
            yield repr(value)
        else:
            yield id(value)
        for part in _parts(value) if depth else ():
            yield from self._leaves(part, depth - 1)


def _attributes(thing: object) -> dict[str, Any]:
    """Those in its dict and those in its slots."""
    state: Any = object.__getstate__(thing)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def _parts(value: Any) -> Sequence[Any]:
    """What a container or a user's object holds. Libraries' objects, and thread-local ones, mind their own state."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | set):
        return list(value)
    is_opaque = callable(value) or isinstance(value, threading.local | types.ModuleType)
    is_ours = type(value).__module__.startswith("opgraph.")
    return () if is_opaque or is_ours else list(getattr(value, "__dict__", {}).values())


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
