"""`compile`, and what it returns."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opgraph import registry
from opgraph.backends.choice import Settings
from opgraph.backends.device import Array, HostArray, find_device
from opgraph.backends.formula import FORMULA
from opgraph.backends.kernel import Runnable
from opgraph.builder import Graph
from opgraph.errors import FeedError, GraphError, KernelError, RequirementError, suggest
from opgraph.executor.blueprint import Blueprint
from opgraph.executor.explain import explain
from opgraph.executor.feeds import ordered_feeds
from opgraph.executor.plan import Memory, Stage
from opgraph.executor.planner import Planner
from opgraph.executor.profile import Profile, Profiler
from opgraph.executor.reviser import Reviser
from opgraph.executor.runner import AllocationError, Runner, Withdrawn
from opgraph.infer.primitive import defines
from opgraph.ir import Program
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.passes.pipeline import lower
from opgraph.passes.trust import trusting

_PLANS_KEPT = 32


def compile(
    graph: Graph,
    device: str = "cpu",
    *,
    threads: int | None = None,
    tuned: bool = True,
    fallback: bool = False,
    kernels: Mapping[str, str] | None = None,
    outputs: Sequence[str] | None = None,
) -> Executable:
    """Make a graph ready to run. Later changes to the graph or the registry do not reach the executable.

    `threads` defaults to the cores that the process may use. `tuned=False` runs the graph as written, on plain
    array kernels. `fallback` lets a GPU graph use CPU kernels. `kernels` maps an operator's name to the kernel
    that must run it. `outputs` names the values to return, intermediate ones too, in place of the graph's outputs.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"compile takes an og.Graph, not {graph!r:.80}")
    program = graph.draft.program()
    if outputs is not None:
        names = [outputs] if isinstance(outputs, str) else outputs
        program = attrs.evolve(program, outputs={name: graph.draft.tensor(name) for name in names})
    if not program.outputs:
        raise GraphError("the graph has no outputs; name some with g.output(y=value)")
    if threads is not None and (not isinstance(threads, int | np.integer) or threads < 1):
        raise GraphError(f"threads must be an int of at least 1, not {threads!r}")
    if not isinstance(kernels, Mapping | None):
        raise GraphError(f"kernels maps operators to kernels, as in {{'MaxPool': 'array'}}; got {kernels!r}")
    settings = Settings(
        device, int(threads or usable_cores()), tuned, fallback, dict(kernels or {}), registry.snapshot()
    )
    _check_forced(settings)
    return Executable(program, settings)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _check_forced(settings: Settings) -> None:
    kinds = {find_device(settings.device).kind, *["cpu"] * settings.fallback}
    for op, name in settings.kernels.items():
        record = registry.lookup(op)
        names = [kernel.name for kind in sorted(kinds) for kernel in record.kernels.get(kind, ())]
        names += [FORMULA.name] * defines(record.inferer, "expand")
        if name not in names:
            hint = suggest(name, names) or f"; it has {', '.join(names) or 'none'}"
            raise KernelError(f"{op} has no kernel {name!r} on {settings.device}{hint}")


def _subgraph(settings: Settings, program: Program) -> Runnable:
    executable, device = Executable(program, settings), find_device(settings.device)
    return lambda arrays: [device.adopt(result) for result in executable.call(arrays)]


def _load(program: Program, settings: Settings, roster: Any) -> Executable:
    from opgraph.pickling import table_of

    return Executable(program, attrs.evolve(settings, table=table_of(roster)))


class Executable:
    """A compiled graph. Any number of threads may run it at once."""

    def __init__(self, program: Program, settings: Settings, may_trust: bool = True) -> None:
        self._program, self._settings = program, settings
        self._trusted = trusting(program) if may_trust and settings.tuned else None
        lowered = lower(self._trusted or program, settings)
        self._blueprint = Blueprint(lowered, settings, functools.partial(_subgraph, settings))
        self._device = self._blueprint.device
        self._input_names = [tensor.name for tensor in program.inputs]
        self._output_names = list(program.outputs)
        wanted = {node.inputs[index] for node in self._blueprint.program.nodes for index in node.wanted}
        self._deciding = [index for index, tensor in enumerate(program.inputs) if tensor in wanted]
        self._stages: OrderedDict[Hashable, Stage] = OrderedDict()  # the least recently used comes first
        self._reviser: Reviser | Stage | None = None
        self._longest_run = 1  # in stages
        self._idle: list[Runner] = []
        self._latest: list[Stage] | None = []  # None if that run was left to `_cautious`

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """The outputs by name, in their order. Feeds are never written, and each result is the caller's own."""
        arrays = []
        if type(feeds) is dict and len(feeds) == len(self._input_names):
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
            runner = Runner(self._device, self._settings.threads)
        try:
            return runner.stream.run(functools.partial(self._execute, runner), feeds)
        except RequirementError:
            if self._trusted is None:
                raise
        finally:
            runner.loose.clear()
            self._idle.append(runner)
        results, self._latest = self._cautious.call(feeds), None
        return results

    def explain(self) -> str:
        """Which kernel ran each node in the latest run, which declined and why, and the copies between devices."""
        latest = self._latest
        return self._cautious.explain() if latest is None else explain(self._blueprint, latest)

    def profile(self, feeds: Mapping[str, Any], runs: int = 5) -> Profile:
        """The time of each launch, and the memory held, in the median of so many warm runs."""
        profiler = Profiler(self._device, self._settings.threads, self._blueprint.feeds)
        arrays = ordered_feeds(self._program, feeds)
        try:
            return profiler.measure(functools.partial(self._execute, profiler), arrays, runs)
        except RequirementError:
            if self._trusted is None:
                raise
        return self._cautious.profile(feeds, runs)

    def __reduce__(self) -> tuple[Any, ...]:
        from opgraph.pickling import as_of, roster_of  # few programs need it

        table = self._settings.table
        return _load, (as_of(table, self._program), attrs.evolve(self._settings, table={}), roster_of(table))

    def __copy__(self) -> Executable:
        return Executable(self._program, self._settings)

    def __deepcopy__(self, memo: object) -> Executable:
        return self.__copy__()  # the program and the settings never change

    @functools.cached_property
    def _cautious(self) -> Executable:
        """For the runs that break an assumption. It also refuses, in the graph's words, those that break more."""
        return Executable(self._program, self._settings, may_trust=False)

    def _execute(self, runner: Runner, feeds: Sequence[Any], is_retry: bool = False) -> list[Array]:
        """Written for the warm run of a tiny graph, where every call and comprehension shows."""
        adopt, loose = self._device.adopt, runner.loose
        key: tuple[Any, ...] = ()
        try:
            for memory in self._blueprint.feeds:
                array = loose[memory] = adopt(feeds[len(key) >> 1])
                key += array.dtype, array.shape
        except FeedError as error:
            raise FeedError(f"input {self._input_names[len(key) >> 1]!r}: {error}") from error.__cause__
        values = self._deciding_values(feeds, loose) if self._deciding else {}
        if values:
            key += tuple([value.tobytes() for value in values.values()])
        recent, stage = runner.recent
        if stage is None or key != recent:
            stage = self._cached(key) or self._keep(key, self._plan(loose, values))
            runner.recent = key, stage
        stages = [stage]
        try:
            runner.launch(stage)
            while stage.planner:
                measured = tuple([loose[buffer.memory].shape for buffer in stage.measured])
                read = [runner.array(buffer) for buffer in stage.read]
                key = (stage.token, measured, *[value.tobytes() for value in read])
                self._longest_run = max(self._longest_run, len(stages) + 1)
                stage = self._cached(key) or self._keep(key, stage.planner.next_stage(measured, read))
                stages.append(stage)
                runner.launch(stage)
        except (Withdrawn, AllocationError):
            # Without a reviser, the next plan neither inherits this one's arena nor leaves room to grow.
            self._stages.pop(key, None)
            runner.recent, self._reviser = ((), None), None
            if is_retry:
                raise
            return self._retry(runner, feeds)
        self._latest = stages
        results = []
        for buffer in stage.results:
            results.append(runner.array(buffer) if buffer.is_view else loose[buffer.memory])
        return results

    def _retry(self, runner: Runner, feeds: Sequence[Any]) -> list[Array]:
        """Each node's kernels may withdraw in turn, but memory that is lacking twice is an error."""
        while True:
            with contextlib.suppress(Withdrawn):
                return self._execute(runner, feeds, is_retry=True)

    def _deciding_values(self, feeds: Sequence[Any], loose: Mapping[Memory, Array]) -> dict[int, HostArray]:
        """Of the feeds whose values decide shapes."""
        values = {}
        for index in self._deciding:
            array = loose[self._blueprint.feeds[index]]
            if array.size <= MAX_ELEMENTS:
                on_host = feeds[index] if type(feeds[index]) is np.ndarray else self._device.download(array)
                values[index] = self._blueprint.host.adopt(on_host)
        return values

    def _plan(self, loose: Mapping[Memory, Array], values: Mapping[int, HostArray]) -> Stage:
        types = [(loose[memory].dtype, loose[memory].shape) for memory in self._blueprint.feeds]
        reviser = self._reviser
        if isinstance(reviser, Stage):  # most executables never see a second shape
            reviser = self._reviser = Reviser(self._blueprint, reviser)
        stage = reviser.revise(types) if reviser and not values else None
        if stage is None:
            stage = Planner.first_stage(self._blueprint, types, values, roomy=reviser is not None)
            self._reviser = stage if stage.is_regular else reviser
        return stage

    def _cached(self, key: Hashable) -> Stage | None:
        try:
            self._stages.move_to_end(key)
            return self._stages[key]
        except KeyError:
            return None

    def _keep(self, key: Hashable, stage: Stage) -> Stage:
        self._stages[key] = stage
        while len(self._stages) > _PLANS_KEPT * self._longest_run:
            with contextlib.suppress(KeyError):
                self._stages.popitem(last=False)
        return stage
