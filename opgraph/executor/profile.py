"""Where a run's time and memory go. A runner of its own does the timing, so ordinary runs pay nothing."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import attrs

from opgraph.backends.kernel import Join
from opgraph.dtypes import UINT8
from opgraph.errors import GraphError, printable
from opgraph.executor.calls import Call
from opgraph.executor.planner import Plan, Planner
from opgraph.executor.runner import Runner
from opgraph.executor.shapes import Inference
from opgraph.files import write_atomically
from opgraph.passes.schedule import Buffer, Schedule


@attrs.frozen
class Timing:
    """One launch. Times are in seconds, and `start` counts from the start of the run."""

    node: str
    op: str
    kernel: str
    device: str
    shapes: str  # of its inputs and outputs
    start: float
    seconds: float


@attrs.frozen(repr=False)
class Profile:
    """One warm run. Printing it gives `table()`."""

    launches: tuple[Timing, ...]
    seconds: float
    arena_bytes: int  # intermediates and workspace
    result_bytes: int  # results, and values that outlive a node whose shape depends on data

    @property
    def peak_bytes(self) -> int:
        """What the executor holds at once: not feeds, weights, or what a kernel allocates by itself."""
        return self.arena_bytes + self.result_bytes

    def table(self, rows: int = 15) -> str:
        """The time of each operator's kernel, and of the `rows` slowest nodes."""
        kernels = defaultdict(list)
        for launch in self.launches:
            kernels[f"{launch.op}: {launch.kernel} on {launch.device}"].append(launch.seconds)
        slowest = sorted(self.launches, key=lambda launch: -launch.seconds)[:rows]

        def line(seconds: float, text: str) -> str:
            return f"{seconds * 1e3:10.3f} {seconds / self.seconds:6.1%}  {text}"

        lines = [
            f"{self.seconds * 1e3:.3f} ms in {len(self.launches)} launches; peak memory {self.peak_bytes / 1e6:.2f} MB "
            f"(arenas {self.arena_bytes / 1e6:.2f}, results {self.result_bytes / 1e6:.2f})",
            "\n        ms  share  launches  kernel",
            *(line(sum(t), f"{len(t):8}  {name}") for name, t in sorted(kernels.items(), key=lambda k: -sum(k[1]))),
            line(self.seconds - sum(map(sum, kernels.values())), f"{'':8}  between launches"),
            "\n        ms  share  node",
            *(line(launch.seconds, f"{launch.node}: {launch.kernel}, {launch.shapes}") for launch in slowest),
        ]
        return printable("\n".join(lines))

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the run in Chrome's trace format, which ui.perfetto.dev opens."""

        def event(name: str, start: float, seconds: float, **details: object) -> dict[str, object]:
            times = {"ts": round(start * 1e6, 3), "dur": round(seconds * 1e6, 3)}
            return {"name": name, "ph": "X", "pid": 1, "tid": 1, **times, "args": details}

        events = [event("run", 0, self.seconds, arena_bytes=self.arena_bytes, result_bytes=self.result_bytes)]
        events += [
            event(t.op, t.start, t.seconds, node=t.node, kernel=t.kernel, device=t.device, shapes=t.shapes)
            for t in self.launches
        ]
        write_atomically(path, [json.dumps({"traceEvents": events}).encode()])

    def __repr__(self) -> str:
        return self.table()


def measure(schedule: Schedule, inference: Inference, threads: int, feeds: Sequence[Any], runs: int) -> Profile:
    """The profile of the run of median length, after one run that plans and compiles."""
    if not isinstance(runs, int) or runs < 1:
        raise GraphError(f"runs must be an int of at least 1, not {runs!r}")
    runner = Runner(schedule, inference, threads, _TimingPlanner)
    planner = cast(_TimingPlanner, runner.planner)

    def once() -> Profile:
        planner.timed.clear()
        origin = time.perf_counter()
        runner.stream.run(runner.run, feeds)
        seconds = time.perf_counter() - origin
        launches = tuple(_timing(plan, n, start - origin, stop - start) for plan, n, start, stop in planner.timed)
        return Profile(launches, seconds, sum(map(len, planner.arena.memory.values())), planner.most_held)

    _, *profiles = (once() for _ in range(1 + runs))
    return sorted(profiles, key=lambda profile: profile.seconds)[runs // 2]


class _TimingPlanner(Planner):
    """Launches each kernel by itself, between two readings of the clock."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.timed: list[tuple[Plan, int, float, float]] = []
        self.most_held = 0
        self._made: set[Buffer] = set()

    def launch(self, plan: Plan) -> None:
        super().launch(plan)
        self._made.update(buffer for _, buffer in plan.segment.made if not buffer.base)
        held = (getattr(array, "array", array) for buffer, array in self._live.items() if buffer in self._made)
        self.most_held = max(self.most_held, sum(array.nbytes for array in held if array is not None))

    def _batch_starts(self, joins: Sequence[Join | None]) -> list[int]:
        return list(range(len(joins) + 1))

    def _batch(self, plan: Plan, start: int, stop: int) -> Call:
        call, chosen = super()._batch(plan, start, stop), plan.kernels[start]
        if chosen is None:
            return call
        device = chosen.kernel.device
        probe = device.empty((1,), UINT8)

        def timed_call() -> None:
            began = time.perf_counter()
            call()
            device.download(probe)  # a device has one stream, so this waits for the launch
            self.timed.append((plan, start, began, time.perf_counter()))

        return timed_call


def _timing(plan: Plan, number: int, start: float, seconds: float) -> Timing:
    launch, chosen = plan.segment.launches[number], plan.kernels[number]
    assert chosen is not None
    node, device, operands = launch.step.node, chosen.kernel.device.name, launch.pick(plan.infos)
    shapes = " -> ".join(
        ", ".join("[...]" if info.shape is None else str(list(info.shape)) for info in infos if info)
        for infos in (operands[: launch.arity], operands[launch.arity :])
    )
    if node is None:
        return Timing(chosen.name, "copy", "copy", device, shapes, start, seconds)
    op = "+".join(label.split()[0] for label in node.stands_for) or node.op.op_name.lstrip("_")
    return Timing(node.label, op, chosen.name, device, shapes, start, seconds)
