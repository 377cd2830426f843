"""Resize and launch: a plan holds a segment's kernels, resized for its shapes and bound to their arrays."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opgraph.backends.choice import Candidates, failure
from opgraph.backends.device import Array, Device, Stream
from opgraph.backends.kernel import SMALL_TENSOR, Chosen, Decline, Join, PendingOutput, TensorInfo
from opgraph.dtypes import UINT8
from opgraph.errors import KernelError
from opgraph.executor.arena import Arena, aligned
from opgraph.executor.calls import Call, bind_kernel, join_calls, nothing
from opgraph.executor.recent import Recent
from opgraph.executor.shapes import Shapes
from opgraph.ir import TensorType
from opgraph.passes.schedule import Block, Buffer, Launch, Segment, Step


@attrs.define(eq=False)
class Plan:
    """A segment made ready for one set of shapes. Launching it is calling its `batches` in turn."""

    segment: Segment
    # An item for each buffer. For one that is each run's own, `arrays` holds a function that makes the array.
    infos: Sequence[Any]
    arrays: list[Any]
    # An item for each launch. The kernel is None where all outputs are empty.
    kernels: list[Chosen | None]
    calls: list[Call]
    joins: list[Join | None]
    # A kernel's *join* merges neighbours' calls into one, as the tuned CPU kernels' does to run without the GIL. Each
    # such group, or lone call, is a batch. Batch i is the launches from starts[i] up to starts[i + 1].
    starts: list[int]
    batches: list[Call]

    @classmethod
    def blank(cls, segment: Segment) -> Plan:
        """What the first plan is a revision of."""
        unset: list[Any] = [None]
        buffers, launches = unset * len(segment.buffers), unset * len(segment.launches)
        return cls(segment, buffers, buffers, launches, launches, launches, starts=[], batches=[])

    def blame(self, number: int, error: Exception) -> Exception:
        """What a launch raised, as an error that names its node and kernel."""
        node, chosen = self.segment.launches[number].step.node, self.kernels[number]
        return failure(node, chosen.name, error) if node and chosen else error


class Planner:
    """Makes and launches the plans of one runner. `live` holds the arrays that are the current run's own."""

    def __init__(self, streams: dict[Device, Stream], live: dict[Buffer, Array], plans_kept: int) -> None:
        self.arena = Arena()
        self.launched: dict[Segment, Sequence[Chosen | None]] = {}  # the kernels of the latest run, for `explain`
        self.notes: dict[Segment, Mapping[Step | None, str]] = {}  # likewise, on replay
        self._streams, self._live = streams, live
        self._plans: Recent[Shapes, Plan | None] = Recent(plans_kept)
        self._latest: dict[Segment, Plan] = {}  # the last to be made, from which the next one starts
        self._labelled: dict[tuple[Launch, Device], Stream] = {}

    def resize(self, segment: Segment, shapes: Shapes) -> Plan:
        """The plan for these shapes."""
        plan = self._plans.get(shapes)
        if plan is None:
            plan = self._revise(segment, shapes.infos)
            # After the first, a plan is kept only when its shapes come again. In decoding none do, and then its
            # memory is best reused at once.
            self._plans.keep(shapes, plan if shapes in self._plans or not self._plans else None)
        return plan

    def launch(self, plan: Plan) -> None:
        """Make the arrays that are the run's own, and call the kernels."""
        segment, live = plan.segment, self._live
        self.launched[segment] = plan.kernels
        for buffer in segment.expired:
            del live[buffer]
        for number, buffer in segment.made:
            try:
                live[buffer] = plan.arrays[number]()
            except (MemoryError, ValueError) as error:
                raise _cannot_allocate(buffer, plan.infos[number]) from error
        remaining = iter(plan.batches)  # it tells which one failed, at less cost for each call than counting
        for call in remaining:
            try:
                call()
            except Exception as error:
                self._recover(plan, len(plan.batches) - operator.length_hint(remaining) - 1, error)

    def _revise(self, segment: Segment, infos: Sequence[Any]) -> Plan:
        """A copy of the latest plan, redone where the shapes differ. For the first shapes, that is everywhere."""
        old = self._latest.pop(segment, None) or Plan.blank(segment)
        # The numbers of the buffers whose infos changed (equal infos are one object), and of the launches using them.
        changed: Sequence[int] = [*itertools.compress(itertools.count(), map(operator.is_not, infos, old.infos))]
        affected: Sequence[int] = sorted(set().union(*map(segment.users.__getitem__, changed)))
        kernels = old.kernels.copy()
        _choose_kernels(segment, infos, kernels, affected)

        if not self.arena.has_room(_needs(segment, infos, kernels, changed, affected)):
            # Everything will move. The last info is left out: it is the None that stands for omitted inputs.
            old, changed, affected = Plan.blank(segment), range(len(infos) - 1), range(len(kernels))
            self._make_room(segment, list(_needs(segment, infos, kernels, changed, affected)))

        plan = Plan(segment, infos, old.arrays[:], kernels, old.calls[:], old.joins[:], old.starts, old.batches[:])
        for number in changed:
            try:
                plan.arrays[number] = self._array(segment.buffers[number], infos[number])
            except ValueError as error:  # an empty array takes no room, but its other sizes may still be too large
                raise _cannot_allocate(segment.buffers[number], infos[number]) from error
        for number in affected:
            self._bind(plan, number)

        batches: Iterable[int]
        if plan.starts and plan.joins == old.joins:
            batches = {bisect.bisect(plan.starts, number) - 1 for number in affected}
        else:
            plan.starts = self._batch_starts(plan.joins)
            plan.batches, batches = [nothing] * (len(plan.starts) - 1), range(len(plan.starts) - 1)
        for batch in batches:
            plan.batches[batch] = self._batch(plan, plan.starts[batch], plan.starts[batch + 1])
        self._latest[segment] = plan
        return plan

    def _make_room(self, segment: Segment, needs: Sequence[tuple[Block, int]]) -> None:
        """Lay out the segment's blocks anew, in a larger arena if need be."""
        arena, self.arena = self.arena, Arena()  # should this fail or be interrupted, the next layout starts afresh
        is_fresh = not arena.memory
        for device, size in arena.lay_out(segment.blocks, needs).items():
            self._plans.clear()  # they all point into the memory that is replaced
            self._latest.clear()
            arena.memory.pop(device, None)  # first, so that the old and the new are never held together
            try:
                arena.memory[device] = device.empty((size,), UINT8)
            except (MemoryError, ValueError) as error:
                if is_fresh:
                    raise KernelError(f"cannot allocate {size:,} bytes on {device.name} for these shapes") from error
                return self._make_room(segment, needs)  # a fresh arena has nothing to spare, and so may fit
        self.arena = arena
        return None

    def _array(self, buffer: Any, info: TensorInfo) -> Any:
        """A buffer's array; or if each run has its own, the function that makes it. A view has a `base`."""
        if buffer.storage == "arena":
            return self.arena.carve(buffer.block, info.shape, info.dtype)
        if buffer.storage == "sizes":  # infer has computed its values
            return buffer.device.upload(info.data)
        if buffer.storage == "constant":
            return buffer.base.uploaded.reshape(info.shape) if buffer.base else buffer.uploaded
        if buffer.base:
            live = self._live
            return lambda: live[buffer.base].reshape(info.shape)
        if info.shape is None:  # the kernel allocates it, once the data has told the shape
            return functools.partial(PendingOutput, buffer.device, info.dtype)
        return buffer.device.allocator(info.shape, info.dtype)

    def _bind(self, plan: Plan, number: int, workspace: list[Array] | None = None) -> None:
        """Make the call for one launch."""
        launch, chosen = plan.segment.launches[number], plan.kernels[number]
        if chosen is None:
            plan.calls[number], plan.joins[number] = nothing, None
            return
        if workspace is None:
            workspace, offset = [], 0
            for type in chosen.workspace:
                workspace.append(self.arena.carve(launch.scratch, type.static_shape, type.dtype, offset))
                offset += _room_for(type)
        stream = self._labelled.get((launch, chosen.kernel.device)) or self._label_stream(launch, chosen.kernel.device)
        operands = launch.pick(plan.arrays)
        call, join = bind_kernel(launch, chosen, operands, workspace, stream, self._live)
        if not join and (not chosen.is_builtin or any(map(_is_large, launch.pick(plan.infos)))):
            call = stream.__opgraph_with_libraries__(call)  # no library splits small work among threads
        plan.calls[number], plan.joins[number] = call, join

    def _label_stream(self, launch: Launch, device: Device) -> Stream:
        node = launch.step.node
        stream = self._labelled[launch, device] = self._streams[device].at(node.label if node else "")
        return stream

    def _batch_starts(self, joins: Sequence[Join | None]) -> list[int]:
        return [n for n, join in enumerate(joins) if not (n and join and join is joins[n - 1])] + [len(joins)]

    def _batch(self, plan: Plan, start: int, stop: int) -> Call:
        join = plan.joins[start]
        if join is None:
            return plan.calls[start]
        return join_calls(join, plan.calls[start:stop], plan.segment.launches[start:stop])

    def _recover(self, plan: Plan, batch: int, error: Exception) -> None:
        """Run the next kernel in the place of one that declined at launch. Raise any other error, with its node."""
        number = plan.starts[batch]
        launch, chosen = plan.segment.launches[number], plan.kernels[number]
        # Those before a stand-in declined other data, so they are asked again.
        after = None if chosen is None or chosen.stands_in else chosen
        while isinstance(error, Decline) and isinstance(launch.kernels, Candidates):
            operands = launch.pick(plan.infos)
            inputs, outputs = operands[: launch.arity], operands[launch.arity :]
            after = chosen = launch.kernels.resized(inputs, outputs, (after, error) if after else None)
            plan.kernels[number], device = chosen, chosen.kernel.device
            # The arena is in use, so it cannot move to make room for this kernel's workspace.
            self._bind(plan, number, [device.empty(type.static_shape, type.dtype) for type in chosen.workspace])
            plan.batches[batch] = self._batch(plan, number, number + 1)
            try:
                plan.batches[batch]()
                return
            except Exception as another:
                error = another
        raise plan.blame(number, error) from error


def _is_large(info: TensorInfo | None) -> bool:
    return info is not None and math.prod(info.shape or ()) >= SMALL_TENSOR


def _cannot_allocate(buffer: Any, info: TensorInfo) -> KernelError:
    return KernelError(f"cannot allocate {buffer.tensor.name!r}, whose shape is {list(info.shape)}")


def _choose_kernels(
    segment: Segment, infos: Sequence[Any], kernels: list[Chosen | None], numbers: Iterable[int]
) -> None:
    """For each of these launches, resize the first kernel that takes its shapes. Equal layers share the result."""
    shared: dict[Hashable, Chosen | None] = {}
    for number in numbers:
        launch = segment.launches[number]
        key = launch.kind, launch.pick_varying(infos)
        if key in shared:
            kernels[number] = shared[key]
            continue
        operands = launch.pick(infos)
        inputs, outputs = operands[: launch.arity], operands[launch.arity :]
        is_empty = all(output.shape and 0 in output.shape for output in outputs)
        chosen = kernels[number] = None if is_empty else launch.kernels.resized(inputs, outputs)
        if not (chosen and launch.has_constants and chosen.kernel.__opgraph_keeps_constants__):
            shared[key] = chosen


def _needs(
    segment: Segment,
    infos: Sequence[Any],
    kernels: Sequence[Chosen | None],
    buffers: Iterable[int],
    launches: Iterable[int],
) -> Iterator[tuple[Block, int]]:
    """The bytes that these buffers, and these launches' workspace, need in their blocks."""
    for number in buffers:
        buffer = segment.buffers[number]
        if buffer and buffer.block:
            yield buffer.block, math.prod(infos[number].shape) * infos[number].dtype.itemsize
    for number in launches:
        if (chosen := kernels[number]) and chosen.workspace:
            yield segment.launches[number].scratch, sum(map(_room_for, chosen.workspace))


def _room_for(type: TensorType) -> int:
    return aligned(math.prod(type.static_shape) * type.dtype.itemsize)
