"""The executor's loop: infer, resize, launch.

A *schedule* is the compiled graph. It is cut into *segments* around each node whose shapes only a run can tell, so
most graphs are one segment. A *buffer* is a tensor on a device. Intermediates share one allocation, the *arena*.

- To infer is to work out each buffer's shape from the *sizes*, which are the values of the graph's symbols.
- To resize is to prepare the kernels for those shapes, and to bind them to arrays. The result is a *plan*.
- To launch is to call them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgraph.backends.device import Array, find_device
from opgraph.backends.kernel import PendingOutput, WrongResult
from opgraph.dtypes import DType
from opgraph.errors import FeedError
from opgraph.executor.planner import Plan, Planner
from opgraph.executor.recent import Recent
from opgraph.executor.shapes import Inference, Shapes
from opgraph.executor.sizes import Sizes
from opgraph.passes.schedule import Buffer, Schedule, Segment

_SHAPES_KEPT = 32


class Runner:
    """Runs a schedule, one run at a time. It owns the arena and the plans, so runs in other threads need no lock."""

    def __init__(
        self, schedule: Schedule, inference: Inference, threads: int, planner: type[Planner] = Planner
    ) -> None:
        self._schedule, self._inference = schedule, inference
        self._live: dict[Buffer, Array] = {}  # arrays outside the arena: feeds, results, and what later segments read
        streams = {device: device.open_stream(threads) for device in (schedule.device, find_device("cpu"))}
        self.stream = streams[schedule.device]
        self.planner = planner(streams, self._live, _SHAPES_KEPT * len(schedule.segments))
        # The answers of `inference` in recent runs. The Sizes and Shapes in the keys are compared by identity:
        #   the feeds' types -> Sizes           (segment, Sizes) -> Shapes
        #   (Shapes, values read) -> Sizes      (Shapes, the outputs' real shapes) -> Sizes
        self._known: Recent[Any, Any] = Recent(4 * _SHAPES_KEPT * len(schedule.segments))

    def run(self, feeds: Sequence[Any]) -> list[Array]:
        """The results for one feed for each input."""
        try:
            sizes = self._bind(feeds)
            for segment in self._schedule.segments:  # one, unless a shape depends on data
                shapes = self._infer(segment, sizes)
                plan = self.planner.resize(segment, shapes)
                self.planner.launch(plan)
                sizes = self._measure(plan, shapes) if shapes.depend_on_data else shapes.sizes
            return [*map(self._live.__getitem__, self._schedule.results)]
        finally:
            self._live.clear()

    def _bind(self, feeds: Sequence[Any]) -> Sizes:
        """Take the feeds as the device's arrays, and return the sizes that their shapes give."""
        adopt, live = self._schedule.device.adopt, self._live
        key: tuple[Any, ...] = ()
        for buffer, feed in zip(self._schedule.feeds, feeds):
            try:
                array = live[buffer] = adopt(feed)
            except FeedError as error:
                raise FeedError(f"input {buffer.tensor.name!r}: {error}") from error.__cause__
            key += array.dtype, array.shape
        sizes: Sizes | None = self._known.get(key)
        return sizes or self._known.keep(key, self._inference.bind(self._meant(key[::2]), shapes=key[1::2]))

    def _meant(self, dtypes: Sequence[DType]) -> list[DType]:
        """The feeds' dtypes, with the declared one for each that stands in for it on the device."""
        declared, held_as = (feed.tensor.type.dtype for feed in self._schedule.feeds), self._schedule.device.held_as
        return [own if held_as(own) == dtype else dtype for own, dtype in zip(declared, dtypes)]

    def _infer(self, segment: Segment, sizes: Sizes) -> Shapes:
        """The segment's shapes. Where a rule needs a tensor's values to tell them, they are read first."""
        known, inference = self._known, self._inference
        shapes: Shapes = known.get((segment, sizes)) or known.keep((segment, sizes), inference.infer(segment, sizes))
        if not shapes.values_needed:
            return shapes
        values = [buffer.device.download(self._live[buffer]) for buffer in shapes.values_needed]
        key = shapes, *[value.tobytes() for value in values]
        sizes = known.get(key) or known.keep(key, inference.with_values(shapes, values))
        return self._infer(segment, sizes)  # the rule may now ask for more

    def _measure(self, plan: Plan, shapes: Shapes) -> Sizes:
        """The sizes after a segment whose last node has allocated its own outputs."""
        live, known, outputs = self._live, self._known, plan.segment.steps[-1].outputs
        try:
            for index, buffer in enumerate(outputs):
                if isinstance(live[buffer], PendingOutput):
                    live[buffer] = live[buffer].allocated(index)
            real = tuple([live[buffer].shape for buffer in outputs])
            key = shapes, real
            sizes: Sizes = known.get(key) or known.keep(key, self._inference.measure(plan.segment, shapes, real))
        except WrongResult as error:
            raise plan.blame(-1, error) from error
        return sizes
