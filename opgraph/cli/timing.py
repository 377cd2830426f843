"""How `bench` and the benchmarks time their contenders."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

_GLANCE = 0.01  # seconds


def _let_threads_go_idle() -> None:
    """A pool spins for a while after its work, and would take a core from the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - used < _GLANCE / 10:
            return


def race(contenders: Mapping[str, Callable[[], object]], rounds: int = 7, seconds: float = 0.05) -> dict[str, float]:
    """The median seconds a call, by name. Contenders take turns, each warming up again before it is timed."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _let_threads_go_idle()
            call()
            times: list[float] = []
            deadline = time.perf_counter() + seconds
            while not times or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            samples[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in samples.items()}
