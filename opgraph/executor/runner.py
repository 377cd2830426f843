"""Launch: the arenas and streams of one run at a time, with each stage's steps bound to them."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from opgraph.backends.choice import failure
from opgraph.backends.device import Array, Device, Stream
from opgraph.backends.kernel import Decline, Join, PendingOutput, WrongResult
from opgraph.dtypes import UINT8
from opgraph.errors import KernelError
from opgraph.executor.plan import Buffer, Memory, Stage, Step
from opgraph.ir import Node

_Call = Callable[[], object]
_Bound = tuple[list[_Call], list[Step]]  # each call, and the step that it begins with
_JOIN = operator.attrgetter("chosen.kernel.__opgraph_join__")


class Withdrawn(Exception):
    """A kernel declined only once it was launched. The stage must be planned again without it."""


class AllocationError(KernelError):
    """A stage's arena does not fit on its device."""


class Runner:
    def __init__(self, device: Device, threads: int) -> None:
        self.stream = device.open_stream(threads)
        self.loose: dict[Memory, Array] = {}  # the arrays of the run in progress
        self.recent: tuple[object, Stage | None] = (), None  # the latest run's key, and its first stage
        self._streams = {device: self.stream}
        self._views: dict[tuple[Node | None, Device], Stream] = {}
        self._arenas: dict[Device, Array] = {}
        self._bound_last: dict[tuple[Step, bool], tuple[_Call, bool]] = {}  # a revised stage shares many of its steps
        self._carved: dict[Buffer, Array] = {}  # while a stage is being bound
        self._calls: weakref.WeakKeyDictionary[Stage, _Bound | None] = weakref.WeakKeyDictionary()

    def launch(self, stage: Stage) -> None:
        calls, steps = self._calls.get(stage) or self._bind(stage)
        remaining = iter(calls)
        try:
            for call in remaining:
                call()
        except Exception as error:
            raise _blame(steps[len(calls) - operator.length_hint(remaining) - 1], error) from error

    def array(self, buffer: Buffer) -> Array:
        memory = buffer.memory
        if memory.loose:
            array = self.loose[memory]
        elif memory.data is not None:
            array = memory.data
        else:
            return memory.device.carve(self._arenas[memory.device], memory.offset, buffer.shape, buffer.dtype)
        return array.reshape(buffer.shape) if buffer.is_view else array

    def _bind(self, stage: Stage) -> _Bound:
        for device, size in stage.arenas.items():
            if device not in self._arenas or self._arenas[device].size < size:
                for holder in (self._calls, self._bound_last, self._carved):  # of the old arena
                    holder.clear()
                self._arenas.pop(device, None)
                try:
                    self._arenas[device] = device.empty((size,), UINT8)
                except (MemoryError, ValueError) as error:
                    message = f"cannot allocate {size:,} bytes on {device.name} for these shapes"
                    raise AllocationError(message) from error
        bound = self._bind_steps(stage.steps)
        # Kept only from the second launch on: in decoding no shape returns, and old objects bring on full collections.
        self._calls[stage] = bound if stage in self._calls else None
        return bound

    def _bind_steps(self, steps: Sequence[Step]) -> _Bound:
        calls, firsts, earlier = list[_Call](), list[Step](), self._bound_last
        self._bound_last = {}
        for join, neighbours in itertools.groupby(steps, _JOIN):
            group = list(neighbours)
            to_join = join is not None and len(group) > 1
            parts = [earlier.get((step, to_join)) or self._bind_step(step, to_join) for step in group]
            self._bound_last.update(zip(zip(group, itertools.repeat(to_join)), parts))
            calls += [_joined(join, parts)] if to_join else [call for call, _ in parts]
            firsts += group[:1] if to_join else group
        self._carved.clear()
        return calls, firsts

    def _bind_step(self, step: Step, to_join: bool = False) -> tuple[_Call, bool]:
        """The call, and whether it is late: it has arrays that differ from run to run."""
        kernel = step.chosen.kernel
        stream = self._views.get((step.node, kernel.device)) or self._view(step.node, kernel.device)
        arrays: list[Array] = []
        is_late = False
        for buffer in (*step.inputs, *step.workspace, *step.outputs):
            if buffer is None or buffer.memory.loose:
                is_late = is_late or buffer is not None
                arrays.append(None)
            else:
                array = self._carved.get(buffer)
                arrays.append(self._carved.setdefault(buffer, self.array(buffer)) if array is None else array)
        first, last = len(step.inputs), len(arrays) - len(step.outputs)
        inputs, workspace, outputs = arrays[:first], arrays[first:last], arrays[last:]
        if is_late:
            phase = kernel.bind if to_join else kernel.launch
            return _bind_late(phase, step, inputs, workspace, outputs, stream, self.loose), True
        if not step.chosen.is_builtin:
            inputs = [b and b.memory.device.protect(array) for b, array in zip(step.inputs, inputs)]
        try:
            return kernel.bind(inputs, workspace, outputs, stream), False
        except Exception as error:
            raise _blame(step, error) from error

    def _view(self, node: Node | None, device: Device) -> Stream:
        if device not in self._streams:
            self._streams[device] = device.open_stream(self.stream.threads)
        view = self._views[node, device] = self._streams[device].at(node.label if node else "")
        return view


def _joined(join: Join, bound: Sequence[tuple[_Call, bool]]) -> _Call:
    """One call for all. The late ones are bound first, together, while the interpreter is still in the caches."""
    parts: list[tuple[_Call, bool]] = []
    for is_late, alike in itertools.groupby(bound, operator.itemgetter(1)):
        calls = [call for call, _ in alike]
        parts += [(call, True) for call in calls] if is_late else [(join(calls), False)]
    if len(parts) == 1:
        return parts[0][0]
    return lambda: join([part() if is_late else part for part, is_late in parts])()


def _bind_late(
    phase: Callable[[Any, Any, Any, Stream], object],
    step: Step,
    fixed_inputs: list[Array],
    workspace: Sequence[Array],
    fixed_outputs: list[Array],
    stream: Stream,
    loose: dict[Memory, Array],
) -> _Call:
    """Calls `phase`, the kernel's `launch` or its `bind`, with the arrays of the run in progress."""
    device = step.chosen.kernel.device
    guarded = [] if step.chosen.is_builtin else [(i, b.memory.device) for i, b in enumerate(step.inputs) if b]
    read = [(i, b.memory, b.shape if b.is_view else None) for i, b in enumerate(step.inputs) if b and b.memory.loose]
    fresh = [(i, b) for i, b in enumerate(step.outputs) if b.memory.loose and b.shape is not None]
    made = [(i, b.memory, device.allocator(b.shape, b.dtype)) for i, b in fresh]
    pending = [(i, b.memory, b.dtype) for i, b in enumerate(step.outputs) if b.shape is None]

    def call() -> object:
        inputs, outputs = fixed_inputs.copy(), fixed_outputs.copy()
        for index, memory, view in read:
            inputs[index] = loose[memory] if view is None else loose[memory].reshape(view)
        for index, owner in guarded:
            inputs[index] = owner.protect(inputs[index])
        for index, memory, allocate in made:
            outputs[index] = loose[memory] = allocate()
        if not pending:
            return phase(inputs, workspace, outputs, stream)
        for index, _, dtype in pending:
            outputs[index] = PendingOutput(device, dtype)
        phase(inputs, workspace, outputs, stream)
        for index, memory, _ in pending:
            loose[memory] = getattr(outputs[index], "array", None)
            if loose[memory] is None:
                raise WrongResult(f"did not call outputs[{index}].allocate(shape), though that shape depends on data")
        return None

    return call


def _blame(step: Step, error: Exception) -> Exception:
    if step.node is None:
        return error
    if isinstance(error, Decline):
        step.chosen.withdraw([buffer and buffer.shape for buffer in step.inputs], str(error))
        return Withdrawn()
    return failure(step.node, step.chosen.name, error)
