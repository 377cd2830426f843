"""Where a run's time and memory go. A runner of its own does the timing, so ordinary runs pay nothing."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opgraph.backends.device import Array, Device
from opgraph.dtypes import UINT8
from opgraph.errors import GraphError, printable
from opgraph.executor.plan import Memory, Step
from opgraph.executor.runner import Runner
from opgraph.files import write_atomically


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


class Profiler(Runner):
    def __init__(self, device: Device, threads: int, feeds: Sequence[Memory]) -> None:
        super().__init__(device, threads)
        self._timed: list[tuple[Step, float, float]] = []
        self._fed = set(feeds)

    def measure(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any], runs: int) -> Profile:
        """The run of median length, after one that plans and compiles."""
        if not isinstance(runs, int) or runs < 1:
            raise GraphError(f"runs must be an int of at least 1, not {runs!r}")
        _, *profiles = (self._once(work, feeds) for _ in range(1 + runs))
        return sorted(profiles, key=lambda profile: profile.seconds)[runs // 2]

    def _once(self, work: Callable[[Sequence[Any]], list[Array]], feeds: Sequence[Any]) -> Profile:
        self._timed.clear()
        self.loose.clear()
        origin = time.perf_counter()
        self.stream.run(work, feeds)
        seconds = time.perf_counter() - origin
        return Profile(
            tuple(_timing(step, start - origin, stop - start) for step, start, stop in self._timed),
            seconds,
            sum(arena.size for arena in self._arenas.values()),
            sum(array.size * array.dtype.itemsize for memory, array in self.loose.items() if memory not in self._fed),
        )

    def _bind_steps(self, steps: Sequence[Step]) -> tuple[list[Callable[[], object]], list[Step]]:
        return list(map(self._timed_call, steps)), list(steps)

    def _timed_call(self, step: Step) -> Callable[[], object]:
        call, device, timed = self._bind_step(step)[0], step.chosen.kernel.device, self._timed
        probe = device.empty((1,), UINT8)

        def timed_call() -> None:
            start = time.perf_counter()
            call()
            device.download(probe)  # a device has one stream, so this waits for the launch
            timed.append((step, start, time.perf_counter()))

        return timed_call


def _timing(step: Step, start: float, seconds: float) -> Timing:
    node, device = step.node, step.chosen.kernel.device.name
    shapes = " -> ".join(
        ", ".join("[...]" if buffer.shape is None else str(list(buffer.shape)) for buffer in buffers if buffer)
        for buffers in (step.inputs, step.outputs)
    )
    if node is None:
        return Timing(step.chosen.name, "copy", "copy", device, shapes, start, seconds)
    op = "+".join(label.split()[0] for label in node.stands_for) or node.op.op_name.lstrip("_")
    return Timing(node.label, op, step.chosen.name, device, shapes, start, seconds)
