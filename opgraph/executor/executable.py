"""What `compile` returns. `run` hands the feeds to an idle runner, whose loop is in `runner.py`."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph.backends.choice import Candidates, Settings
from opgraph.backends.device import Array, find_device
from opgraph.errors import FeedError
from opgraph.executor.explain import explain
from opgraph.executor.feeds import ordered_feeds
from opgraph.executor.planner import Planner
from opgraph.executor.profile import Profile, measure
from opgraph.executor.replay import ReplayingPlanner
from opgraph.executor.runner import Runner
from opgraph.executor.shapes import BrokenAssumption, BrokenLabel, Inference
from opgraph.ir import Program
from opgraph.passes.labels import without_labels
from opgraph.passes.pipeline import lower
from opgraph.passes.segments import make_schedule
from opgraph.passes.trust import trusted_assumptions, trusting


def usable_cores() -> int:
    """The number of cores that the process may use, and at most NUMBA_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("NUMBA_NUM_THREADS", "")
    return min(cores, int(limit) or cores) if limit.isdecimal() else cores


class Executable:
    """A compiled graph. Any number of threads may run it at once."""

    def __init__(self, program: Program, settings: Settings, may_trust: bool = True) -> None:
        self._program, self._settings = program, settings
        self._input_names, self._output_names = [tensor.name for tensor in program.inputs], list(program.outputs)
        self._trusted = trusted_assumptions(program) if may_trust and settings.tuned else ()
        lowered = lower(trusting(program) if self._trusted else program, settings)
        self._schedule = make_schedule(lowered, settings, functools.partial(_Subgraph, settings))
        self._inference = Inference(self._schedule, self._trusted)
        declared = enumerate(tensor.type.dtype for tensor in program.outputs.values())
        self._widened = [(index, dtype) for index, dtype in declared if self._schedule.device.held_as(dtype) != dtype]
        replays = settings.replay and settings.tuned and self._schedule.device.__opgraph_records__
        self._planner = ReplayingPlanner if replays else Planner
        self._idle: list[Runner] = []
        self._latest: Runner | Executable | None = None  # what did the latest run

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in their order. Feeds are never written, and each result is the caller's own."""
        arrays = []
        if type(feeds) is dict and len(feeds) == len(self._input_names):  # the usual case, which needs no conversion
            for name in self._input_names:
                if type(feed := feeds.get(name)) is np.ndarray:
                    arrays.append(feed)
        if not arrays or len(arrays) != len(self._input_names):
            arrays = ordered_feeds(self._program, feeds)
        results, names = self.call(arrays), self._output_names
        return {names[0]: results[0]} if len(names) == 1 else dict(zip(names, results))

    def call(self, feeds: Sequence[Any]) -> list[Array]:
        """`run`, from one array for each input to one for each output."""
        if len(feeds) != len(self._input_names):
            raise FeedError(f"call takes an array for each of the inputs {self._input_names}, but got {len(feeds)}")
        try:
            runner = self._idle.pop()
        except IndexError:
            runner = Runner(self._schedule, self._inference, self._settings.threads, self._planner)
        try:
            results = runner.stream.run(runner.run, feeds)  # `runner.run(feeds)`, in order with the device's other work
            self._latest = runner
            for index, dtype in self._widened:  # the host has the dtypes that the device lacks
                if isinstance(results[index], np.ndarray):
                    results[index] = results[index].astype(dtype)
            return results
        except BrokenAssumption as broken:
            kind = type(broken)
        finally:
            self._idle.append(runner)
        other = self._version_for(kind)
        results, self._latest = other.call(feeds), other
        return results

    def warm_up(self) -> None:
        """Compile, or load from the cache, all the code that runs of any size can need. It runs no kernel."""
        for step in dict.fromkeys(launch.kind for segment in self._schedule.segments for launch in segment.launches):
            if isinstance(step.kernels, Candidates):
                step.kernels.warm_up()
        if self._trusted:
            self._untrusting.warm_up()
        if self._program.labels:
            self._unlabelled.warm_up()

    def explain(self) -> str:
        """The latest run: each node's kernel, which declined and why, the copies between devices, and any replay."""
        latest = self._latest
        if isinstance(latest, Executable):
            return latest.explain()
        return explain(self._schedule, *((latest.planner.launched, latest.planner.notes) if latest else ({}, {})))

    def profile(self, feeds: Mapping[str, Any], runs: int = 5) -> Profile:
        """The time of each launch, and the memory held, in the median of so many warm runs."""
        arrays = ordered_feeds(self._program, feeds)
        try:
            return measure(self._schedule, self._inference, self._settings.threads, arrays, runs)
        except BrokenAssumption as broken:
            kind = type(broken)
        return self._version_for(kind).profile(feeds, runs)

    def _version_for(self, broken: type[BrokenAssumption]) -> Executable:
        return self._unlabelled if broken is BrokenLabel else self._untrusting

    @functools.cached_property
    def _unlabelled(self) -> Executable:
        """The same graph, inferred without the formulas in its dims' names. It runs the feeds that contradict one."""
        return Executable(without_labels(self._program), self._settings)

    @functools.cached_property
    def _untrusting(self) -> Executable:
        """The same graph, compiled without trusting its assumptions. It runs the feeds that break one."""
        return Executable(attrs.evolve(self._program, labels=frozenset()), self._settings, may_trust=False)

    def __reduce__(self) -> tuple[Any, ...]:
        from opgraph.pickling import as_of, roster_of  # few programs need it

        table = self._settings.table
        return _load, (as_of(table, self._program), attrs.evolve(self._settings, table={}), roster_of(table))

    def __copy__(self) -> Executable:
        return Executable(self._program, self._settings)

    def __deepcopy__(self, memo: object) -> Executable:
        return self.__copy__()  # the program and the settings never change


class _Subgraph:
    """A graph that a kernel runs as a part of its own launch. Its results stay on the device."""

    def __init__(self, settings: Settings, program: Program) -> None:
        self._executable, self._device = Executable(program, settings), find_device(settings.device)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return [self._device.adopt(result) for result in self._executable.call(arrays)]

    def warm_up(self) -> None:
        self._executable.warm_up()


def _load(program: Program, settings: Settings, roster: Any) -> Executable:
    from opgraph.pickling import table_of

    return Executable(program, attrs.evolve(settings, table=table_of(roster)))
