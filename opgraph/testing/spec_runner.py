"""Runs a spec's case: the rule against its author, and then against every kernel at small sizes."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opgraph import dtypes, registry
from opgraph.backends.device import HostArray
from opgraph.builder import Graph
from opgraph.dims import Binding, symbol
from opgraph.errors import FeedError, InferenceError, KernelError, NoKernelError, OpGraphError, SpecError
from opgraph.executor import compile
from opgraph.testing.comparing import default_devices, difference, every_kernel
from opgraph.testing.spec_file import Case, TensorSpec
from opgraph.testing.spec_types import build, check_types

_RUNS = 8  # sets of sizes that run, for each case
_TRIES = 2000
Feeds = dict[str, HostArray]


def run_case(case: Case, devices: Sequence[str] | None = None) -> None:
    """Raise a SpecError that names the file and the case, unless it holds."""
    try:
        registry.lookup(case.op)
        kernels = list(every_kernel(case.op, devices or default_devices()))
        if case.error is None:
            _expect_outputs(case, kernels)
        else:
            _expect_error(case, case.error, kernels)
    except OpGraphError as error:
        raise case.failure(error) from error.__cause__


def _expect_error(case: Case, text: str, kernels: Sequence[tuple[str, str]]) -> None:
    """The rule must refuse the case; or, if its inputs are static, every kernel must."""

    def check(error: OpGraphError) -> None:
        message = str(error).split("\n  at ")[0].removeprefix(f"{case.op} 'node'")
        if text.lower() not in message.lower():
            raise SpecError(f"expected an error that says {text!r}, but got: {error}")

    try:
        g = build(case)
    except InferenceError as error:
        return check(error)
    accepted = SpecError(f"expected an error that says {text!r}, but got {[v.type for v in g.outputs.values()]}")
    if not kernels or not all(value.type.is_static for value in g.inputs.values()):
        raise accepted
    fed = build(case, feed_values=True)
    feeds = _feeds(case, fed, Binding(), np.random.default_rng(0))
    for device, name in kernels:
        try:
            compile(fed, device, kernels={case.op: name}).run(feeds)
        except NoKernelError:
            continue
        except OpGraphError as error:
            check(error)
        else:
            raise accepted
    return None


def _expect_outputs(case: Case, kernels: Sequence[tuple[str, str]]) -> None:
    g = build(case)
    check_types(case, g)
    # With its values fed, a kernel runs even where inference could compute the result.
    graphs = (
        [g, build(case, feed_values=True)] if any(spec and spec.values is not None for spec in case.inputs) else [g]
    )
    executables: dict[str, tuple[Graph, Any]] = {}
    for graph in graphs:
        for device, name in kernels:
            label = f"the kernel {name!r} on {device}" + (", with values fed" if graph is not g else "")
            with contextlib.suppress(NoKernelError):
                executables[label] = graph, compile(graph, device, threads=2, kernels={case.op: name})
    if kernels and not executables:
        raise SpecError("every kernel declines these dtypes or attributes")

    rng, runs = np.random.default_rng(zlib.crc32(case.name.encode())), 0
    unranked = any(spec and spec.shape is None for spec in case.inputs)
    for binding in _bindings(g, _RUNS * 5 if unranked else 0):
        feeds = _feeds(case, graphs[-1], binding, rng)
        try:
            _run_all(case, g, executables, feeds, binding)
        except (InferenceError, FeedError, KernelError) as error:
            if unranked and not isinstance(error, KernelError):  # a rank was drawn blindly
                continue
            raise SpecError(f"with {_describe(feeds)}: {error}") from error.__cause__
        if (runs := runs + 1) == _RUNS:
            break
    if not runs and not unranked:
        raise SpecError(f"found no small sizes that meet the requirements {g.requirements}")


def _run_all(case: Case, g: Graph, executables: dict[str, tuple[Graph, Any]], feeds: Feeds, binding: Binding) -> None:
    first: tuple[str, list[HostArray]] | None = None
    for label, (graph, executable) in executables.items():
        try:
            results = list(executable.run({name: feeds[name] for name in graph.inputs}).values())
        except NoKernelError:
            continue
        where = f"with {_describe(feeds)}, {label}"
        sizes = Binding(binding.values)
        for index, (spec, value, result) in enumerate(zip(case.outputs or (), g.outputs.values(), results)):
            shape = result.shape if value.type.shape is None else value.type.shape
            sizes.solve(zip(shape, result.shape))
            if len(shape) != result.ndim or any(
                sizes.size(s) != n for s, n in zip(shape, result.shape) if sizes.covers(s)
            ):
                raise SpecError(f"{where} gives output {index} the shape {list(result.shape)}, not {value.type}")
            if spec.values is not None:
                expected = spec.array(binding)
                wrong = f"{result.tolist()}" if expected.size != result.size else None
                if wrong := wrong or difference(result, expected.reshape(result.shape)):
                    raise SpecError(f"{where} gives output {index} other values: {wrong}")
            if first and registry.lookup(case.op).inferer.foldable:
                other = first[1][index]
                if wrong := difference(result, other) if result.shape == other.shape else f"shape {result.shape}":
                    raise SpecError(f"{where} disagrees with {first[0]} on output {index}: {wrong}")
        first = first or (label, results)
    if executables and not first:
        raise SpecError(f"with {_describe(feeds)}, every kernel declines")


def _describe(feeds: Feeds) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in feeds.values()) or "no feeds"


def _bindings(g: Graph, repeats: int) -> Iterator[Binding]:
    """Sizes that meet the requirements and the assumptions: 0 and 1 first, then ever larger ones."""
    names = sorted({name for value in g.inputs.values() for name in value.type.symbols})
    conditions = [entry.condition for entry in (*g.requirements, *g.assumptions)]
    lows = {name: int(g.draft.knowledge.facts.bounds(symbol(name))[0]) for name in names}
    rng, seen = random.Random(0), set()
    for attempt in range(_TRIES if names else max(repeats, 1)):
        reach = 3 + attempt // 3
        extra = [attempt if attempt < 2 else rng.randint(0, min(reach, rng.choice([8, 8, 80]))) for _ in names]
        binding = Binding({name: lows[name] + more for name, more in zip(names, extra)})
        sizes = [size for value in g.inputs.values() for size in value.type.shape or ()]
        try:
            fits = (
                all(binding.holds(c) for c in conditions if binding.covers(c))
                and min(binding.shape(sizes), default=0) >= 0
            )
        except ZeroDivisionError:
            continue
        if fits and (repeats or tuple(extra) not in seen):
            seen.add(tuple(extra))
            yield binding
            if repeats and attempt >= repeats:
                return


def _feeds(case: Case, g: Graph, binding: Binding, rng: np.random.Generator) -> Feeds:
    specs = {f"input{index}": spec for index, spec in enumerate(case.inputs)}
    blind = tuple(rng.integers(1, 6, rng.integers(0, 6)).tolist())
    feeds = {}
    for name, value in g.inputs.items():
        shape = blind if value.type.shape is None else binding.shape(value.type.shape)
        spec = specs.get(name) or TensorSpec("", value.dtype, None)
        feeds[name] = _draw(spec, shape, binding, rng) if spec.values is None else spec.array(binding).reshape(shape)
    return feeds


def _draw(spec: TensorSpec, shape: tuple[int, ...], binding: Binding, rng: np.random.Generator) -> HostArray:
    """Few distinct values, so that there are ties."""
    if spec.dtype in dtypes.FLOATS:
        low, high = binding.shape(spec.span or (-2, 2))
        return np.asarray(rng.integers(8 * low, max(8 * high, 8 * low + 1), shape) / 8).astype(spec.dtype)
    low, high = binding.shape(spec.span or (0, 2 if spec.dtype == dtypes.BOOL else 5))
    return np.asarray(rng.integers(low, max(high, low + 1), shape)).astype(spec.dtype)
