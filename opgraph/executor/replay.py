"""Replays a plan that keeps coming, on a device that can record its launches.

A recording knows only addresses. So results are written to *fixed* arrays and then copied out, and a feed is copied
into one, unless it has always come at the same address. A launch that cannot be recorded runs between the *pieces*.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import attrs

from opgraph.backends.device import Array, Device
from opgraph.backends.kernel import Join
from opgraph.backends.recording import Footprint, Recorder, Unrecordable
from opgraph.executor.calls import Call
from opgraph.executor.planner import Plan, Planner
from opgraph.passes.schedule import Buffer, Segment, Step

_PLAIN_LAUNCHES = 2  # of a plan, before it is recorded
_MOST_BYTES = 2**29  # that all the recordings of a runner may hold
_BYTES_PER_LAUNCH = 2**23  # a card copies about so much in the time that Python takes for a launch


@attrs.define(eq=False)
class _Recording:
    fixed: dict[Buffer, Array]  # views too
    copied_in: list[Buffer]
    copied_out: list[Buffer]
    nbytes: int
    pieces: list[Call | int] = attrs.Factory(list)  # a number is that of a launch which runs by itself


@attrs.define(eq=False)
class _History:
    """What has become of a plan. It must not refer to the plan, with which it is dropped."""

    steady: dict[Buffer, int]  # the feeds that have always come at one address
    launches: int = 0
    recording: _Recording | None = None
    is_given_up: bool = False
    notes: dict[Step | None, str] = attrs.Factory(dict)  # why a step is not recorded; under None, the outcome


class ReplayingPlanner(Planner):
    """Launches a plan plainly at first, then records it, and from then on replays the recording."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._device, self._stream = next(iter(self._streams.items()))  # the host comes second
        self._histories: weakref.WeakKeyDictionary[Plan, _History] = weakref.WeakKeyDictionary()
        self._given = functools.cache(functools.partial(_given, device=self._device))

    def launch(self, plan: Plan) -> None:
        if len(plan.calls) < 2:
            return super().launch(plan)
        live, address = self._live, self._stream.address
        if (history := self._histories.get(plan)) is None:
            feeds = self._given(plan.segment)
            history = self._histories[plan] = _History({x: start for x in feeds if (start := address(live[x]))})
        steady = {buffer: known for buffer, known in history.steady.items() if address(live[buffer]) == known}
        if len(steady) < len(history.steady):  # if a recording relied on that, the next one relies on none
            history.steady, history.recording = {} if history.recording else steady, None
        self.notes[plan.segment] = history.notes
        if history.launches < _PLAIN_LAUNCHES or history.is_given_up:
            super().launch(plan)
            history.launches += 1
            return None
        super().launch(attrs.evolve(plan, batches=[]))  # this only makes the arrays that are the run's own
        return self._replay(plan, history)

    def _batch_starts(self, joins: Sequence[Join | None]) -> list[int]:
        return list(range(len(joins) + 1))  # no joins, so that a batch has the number of its launch

    def _replay(self, plan: Plan, history: _History) -> None:
        """Launch the plan on its fixed arrays, and record it if that has not been done."""
        live = self._live
        try:
            recording = history.recording or self._prepare(plan, history)
        except Unrecordable as reason:
            _give_up(history, reason)
            return self._launch_each(plan, range(len(plan.calls)))
        own = {buffer: live[buffer] for buffer in recording.fixed}
        for buffer in recording.copied_in:
            recording.fixed[buffer][...] = own[buffer]
        live.update(recording.fixed)
        if history.recording:
            for piece in recording.pieces:
                self._launch_each(plan, [piece]) if isinstance(piece, int) else piece()
        else:
            self._record(plan, history, recording)
        live.update(own)
        for buffer in recording.copied_out:
            own[buffer][...] = recording.fixed[buffer]
        return None

    def _prepare(self, plan: Plan, history: _History) -> _Recording:
        """An empty recording with its fixed arrays. Raises Unrecordable if they would cost too much."""
        live, device, segment = self._live, self._device, plan.segment
        feeds = [buffer for buffer in self._given(segment) if buffer not in history.steady]
        results = [buffer for _, buffer in segment.made if buffer.device is device and not buffer.base]
        nbytes = sum(live[buffer].nbytes for buffer in (*feeds, *results))
        if nbytes > len(plan.calls) * _BYTES_PER_LAUNCH:
            raise Unrecordable(f"copying {nbytes:,} bytes of feeds and results would cost more than it saves")
        self._require_room(nbytes)
        try:
            fixed = {buffer: device.empty(live[buffer].shape, live[buffer].dtype) for buffer in (*feeds, *results)}
        except MemoryError as error:
            raise Unrecordable(f"there is too little free memory: {error}") from error
        views = {buffer for launch in segment.launches for _, buffer in launch.late if buffer.base in fixed}
        fixed |= {view: fixed[view.base or view].reshape(live[view].shape) for view in views}
        return _Recording(fixed, feeds, results, nbytes)

    def _record(self, plan: Plan, history: _History, recording: _Recording) -> None:
        """Launch the plan, and on the way record and verify each stretch between the steps that must stay out."""
        recorder, notes = self._stream.recorder(), history.notes
        steps = [launch.step for launch in plan.segment.launches]
        notes.update({step: why for step in steps if (why := _refusal(step, self._device, recorder))})
        done, users = 0, list[Step]()  # the launches made so far, and the users' kernels that a mismatch is laid to
        try:
            while done < len(steps):
                stretch = range(done, next((n for n in range(done, len(steps)) if steps[n] in notes), len(steps)))
                if not stretch:
                    self._launch_each(plan, [done])
                    recording.pieces.append(done)
                    done += 1
                elif replay := _try_recording(recorder, plan, stretch, notes):
                    users = [steps[n] for n in stretch if (chosen := plan.kernels[n]) and not chosen.is_builtin]
                    plain, done = functools.partial(self._launch_each, plan, stretch), stretch.stop
                    recorder.verify(replay, plain, self._footprint(plan, stretch), bool(users))
                    recording.pieces.append(replay)
                    users = []
            recording.nbytes += recorder.nbytes
            self._require_room(recording.nbytes)
            notes[None] = _summary(recording, len(steps), recorder.noun)
            history.recording = recording
        except Unrecordable as reason:
            if users:  # the next launch tries again without them
                notes.update(dict.fromkeys(users, str(reason)))
            else:
                _give_up(history, reason)
            self._launch_each(plan, range(done, len(steps)))

    def _require_room(self, nbytes: int) -> None:
        """No recording is dropped to make room, or shapes that take turns would be recorded again and again."""
        held = sum(history.recording.nbytes for history in self._histories.values() if history.recording)
        if held + nbytes > _MOST_BYTES:
            raise Unrecordable(f"it needs {nbytes:,} bytes, and recordings already hold {held:,} of {_MOST_BYTES:,}")

    def _footprint(self, plan: Plan, stretch: range) -> Footprint:
        launches = plan.segment.launches
        inputs: dict[Buffer, Array] = {}
        outputs: dict[Buffer, Array] = {}
        for launch in launches[stretch.start : stretch.stop]:
            for buffer, array in zip((*launch.step.inputs, *launch.step.outputs), launch.pick(plan.arrays)):
                if buffer and buffer in launch.step.outputs:
                    outputs[buffer] = self._live[buffer] if buffer.storage == "run" else array
                elif buffer and buffer.storage == "arena" and (buffer.base or buffer) not in outputs:
                    inputs[buffer] = array
        later = {buffer.base or buffer for launch in launches[stretch.stop :] for buffer in launch.step.buffers}
        results = [array for buffer, array in outputs.items() if buffer in later or buffer.storage == "run"]
        return Footprint([*inputs.values()], [*outputs.values()], results)

    def _launch_each(self, plan: Plan, numbers: Sequence[int]) -> None:
        for number in numbers:
            try:
                plan.batches[number]()
            except Exception as error:
                self._recover(plan, number, error)


def _given(segment: Segment, device: Device) -> list[Buffer]:
    """The feeds, and the results of earlier segments, whose memory the segment reads."""
    made = {buffer for _, buffer in segment.made}
    read = dict.fromkeys(buffer.base or buffer for launch in segment.launches for _, buffer in launch.late)
    return [buffer for buffer in read if buffer.device is device and buffer not in made]


def _refusal(step: Step, device: Device, recorder: Recorder) -> str | None:
    if any(buffer.device is not device and buffer.storage in ("arena", "run") for buffer in step.buffers):
        return "it works on values that are on the host"
    if step.node and not step.node.op.foldable:
        return "its operator may give other results each time"
    return recorder.refusal(step.node.op) if step.node else None


def _try_recording(recorder: Recorder, plan: Plan, stretch: range, notes: dict[Step | None, str]) -> Call | None:
    """The replay of these launches; or None, with a note on the first that cannot be recorded."""
    try:
        return recorder.record(plan.batches[stretch.start : stretch.stop])
    except Unrecordable as reason:
        if reason.index is None:
            raise
        notes[plan.segment.launches[stretch[reason.index]].step] = str(reason)
        return None


def _summary(recording: _Recording, launches: int, noun: str) -> str:
    """Says what a replay does. Raises Unrecordable if that is no less than launching."""
    between = sum(isinstance(piece, int) for piece in recording.pieces)
    pieces, copies = len(recording.pieces) - between, len(recording.copied_in) + len(recording.copied_out)
    if pieces + between == launches:
        raise Unrecordable("no two neighbouring steps can be recorded")
    return (
        f"Replayed: {launches - between} of {launches} steps in {pieces} {noun}{'s' * (pieces > 1)}, "
        f"with {copies} {'copy' if copies == 1 else 'copies'} of feeds and results"
    )


def _give_up(history: _History, reason: Unrecordable) -> None:
    history.is_given_up, history.notes[None] = True, f"Not replayed: {reason}"
