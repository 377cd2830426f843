"""Runs one node on every kernel, and holds the results against the rule, each other and what is expected."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph import dtypes, registry
from opgraph.backends.device import HostArray, find_device
from opgraph.backends.function import FunctionKernel
from opgraph.backends.kernel import PendingOutput
from opgraph.builder import Graph
from opgraph.dims import Binding
from opgraph.errors import InferenceError, NoKernelError, OpGraphError
from opgraph.testing.comparing import difference, rounding_noise
from opgraph.testing.faults import Fault, crash, describe, is_refusal, lacks_toolchain, without_node, without_origin
from opgraph.testing.probing import Probe, poison
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_types import at_sizes, build

Feeds: TypeAlias = dict[str, HostArray]
Results: TypeAlias = list[HostArray]
Kernel: TypeAlias = tuple[str, str]  # its device and its name
Expected: TypeAlias = Callable[[Results], Sequence[HostArray | None]]  # given the first kernel's results

_CHANCES = 48  # a random operator's result may equal the poison by luck, but not in so many runs


@attrs.frozen
class Outcome:
    """Either some kernels ran, or all refused the data, or all declined."""

    ran: list[Kernel]
    results: Results
    refusal: OpGraphError | None


@attrs.define(eq=False)
class _Candidate:
    graph: Graph
    kernel: Kernel
    label: str
    probe: Probe


class Harness:
    """`graphs` are one case: the first with its values as constants, and perhaps a second with them fed.

    A `strict` harness allows floats a fixed tolerance. Otherwise that grows with their magnitude and number.
    """

    def __init__(self, case: Case, graphs: Sequence[Graph], kernels: Sequence[Kernel], strict: bool = True) -> None:
        self._case, self._graph, self._strict = case, graphs[0], strict
        self._record = registry.lookup(case.op)
        self._candidates: list[_Candidate] = []
        self.declined: OpGraphError | None = None
        self.unchecked: dict[Kernel, str] = {}  # those that cannot run on this machine, and why
        for graph in reversed(graphs):  # on constants, inference may have computed the result with another kernel
            for device, name in kernels:
                label = f"the kernel {name!r} on {device}" + ", given constants," * (graph is not graphs[-1])
                try:
                    probe = Probe(graph, case.op, device, name)
                except OpGraphError as error:
                    self._excuse((device, name), label, error)
                else:
                    self._candidates.append(_Candidate(graph, (device, name), label, probe))

    def examine(
        self, feeds: Feeds, binding: Binding, earlier: Sequence[Feeds] = (), expected: Expected | None = None
    ) -> Outcome:
        """Raise a Fault unless all holds. Each kernel first runs on the `earlier` feeds, which must leave no trace."""
        noise = 0 if self._strict else rounding_noise(feeds.values())
        answers: list[tuple[_Candidate, Results]] = []
        refusals: list[tuple[_Candidate, OpGraphError]] = []
        for candidate in self._candidates:
            try:
                answers.append((candidate, self._run(candidate, feeds, earlier, noise)))
            except Fault:
                raise
            except OpGraphError as error:
                if is_refusal(error):
                    refusals.append((candidate, error))
                else:
                    self._excuse(candidate.kernel, candidate.label, error)
        if not answers:
            return Outcome([], [], refusals[0][1] if refusals else None)
        first, standard = answers[0]
        for candidate, refusal in refusals:
            raise Fault("agreement", f"{candidate.label} refuses data that {first.label} takes: {refusal}")
        wanted = expected(standard) if expected else ()
        for candidate, results in answers:
            _check_types(self._graph, candidate.label, results, binding)
            if wrong := _mismatch(results, wanted, noise):
                raise Fault("reference", f"{candidate.label} differs from what is expected for {wrong}", wanted)
            if self._record.inferer.foldable and (wrong := _mismatch(results, standard, noise)):
                raise Fault("agreement", f"{candidate.label} disagrees with {first.label} on {wrong}")
        if not all(value.type.is_static for value in self._graph.inputs.values()):
            self._check_static_rule(feeds, binding, first.label, standard)
        if not any(result.size for result in standard):
            self._check_empty(feeds, standard)
        return Outcome([candidate.kernel for candidate, _ in answers], standard, None)

    def _excuse(self, kernel: Kernel, label: str, error: OpGraphError) -> None:
        """A kernel may decline, or need tools that are not installed. Any other error is a Fault."""
        device, _ = kernel
        if lacks_toolchain(device, error):
            self.unchecked[kernel] = without_node(error)
        elif not isinstance(error, NoKernelError):
            raise crash(label, device, error) from error
        self.declined = error

    def _run(self, candidate: _Candidate, feeds: Feeds, earlier: Sequence[Feeds], noise: float) -> Results:
        probe, label = candidate.probe, candidate.label
        results = self._run_once(probe, label, feeds)
        probe.run_and_forget(earlier)
        again = self._run_once(probe, label, feeds, second=True)
        self._check_written(probe, label, feeds, results, again)
        if not self._record.inferer.foldable:  # it is random
            return results
        noise = 0 if noise == math.inf else noise  # one kernel overflows alike each time
        if wrong := _mismatch(again, results, noise):
            fresh = Probe(candidate.graph, self._case.op, *candidate.kernel)
            if _mismatch(fresh.run(feeds, second=True), results, noise) and not _mismatch(probe.run(feeds), results, 0):
                what = f"reads its output or workspace before writing there, or binds unlike it launches: {wrong}"
                raise Fault("fully written", f"{label} {what}")
            why = "It may keep state, or leave part of an xp.empty array unwritten."
            raise Fault("repeatable", f"{label} gives another result when it runs again, for {wrong}\n  {why}")
        if earlier:
            used = Probe(candidate.graph, self._case.op, *candidate.kernel)
            used.run_and_forget(earlier)
            if wrong := _mismatch(used.run(feeds), results, noise):
                raise Fault("repeatable", f"{label} keeps state from a run on other inputs, which changes {wrong}")
        return results

    def _check_written(self, probe: Probe, label: str, feeds: Feeds, first: Results, second: Results) -> None:
        for index, (one, two) in enumerate(zip(first, second)):
            unwritten = _is_poison(one, False) & (one.shape == two.shape and _is_poison(two, True))
            for attempt in range(0 if self._record.inferer.foldable else _CHANCES):
                if unwritten.any():
                    more = probe.run(feeds, second=attempt % 2 == 1)[index]
                    unwritten &= more.shape == one.shape and _is_poison(more, attempt % 2 == 1)
            if unwritten.any():
                place = np.argwhere(unwritten)[0].tolist()
                what = f"leaves output {index} unwritten at {place}, or fills it from memory that it never wrote"
                raise Fault("fully written", f"{label} {what}")

    def _run_once(self, probe: Probe, label: str, feeds: Feeds, second: bool = False) -> Results:
        results = probe.run(feeds, second)
        if probe.changed is not None:
            name = self._record.inferer.signature.input_at(probe.changed).name
            raise Fault("inputs untouched", f"{label} writes to its input {name}")
        return results

    def _check_static_rule(self, feeds: Feeds, binding: Binding, label: str, results: Results) -> None:
        """A rule may take another path when it knows the sizes."""
        try:
            static = build(at_sizes(self._case, binding, feeds))
        except InferenceError as error:
            if not is_refusal(error):
                raise Fault("types", without_origin(error)) from error
        else:
            _check_types(static, label, results, Binding())

    def _check_empty(self, feeds: Feeds, results: Results) -> None:
        """A run launches nothing where the rule says that all is empty, so ask the plain functions if they agree."""
        node, host = self._graph.draft.nodes[-1], find_device("cpu")
        if any(x and x.data is None and x.name not in feeds for x in node.inputs):
            return
        inputs: list[Any] = [x and host.protect(feeds[x.name] if x.data is None else x.data) for x in node.inputs]
        for record in self._record.kernels.get("cpu", ()):
            kernel = record.factory()
            if isinstance(kernel, FunctionKernel) and record.takes([x and x.type.dtype for x in node.inputs]):
                kernel.op, outputs = node.op, [PendingOutput(host, result.dtype) for result in results]
                with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it need not cope with these sizes
                    kernel.launch(inputs, [], outputs, host.open_stream(1))
                for index, output in enumerate(outputs):
                    if output.array is not None and output.array.size:
                        returned = f"returned {describe([output.array])} for output {index}"
                        says = f"the operator's rule says {describe([results[index]])}"
                        raise Fault("types", f"the kernel {record.name!r} on cpu {returned}, but {says}")


def _check_types(g: Graph, label: str, results: Results, binding: Binding) -> None:
    sizes = Binding(binding.values)
    for index, (value, result) in enumerate(zip(g.outputs.values(), results)):
        shape = result.shape if value.type.shape is None else value.type.shape
        sizes.solve(zip(shape, result.shape))
        if (
            value.dtype != result.dtype
            or len(shape) != result.ndim
            or any(sizes.size(s) != n for s, n in zip(shape, result.shape) if sizes.covers(s))
        ):
            says = f"the operator's rule says {value.type}"
            raise Fault("types", f"{label} gives {describe([result])} for output {index}, but {says}")


def _is_poison(array: HostArray, second: bool) -> HostArray:
    is_nan = array.dtype in dtypes.FLOATS and not second
    return np.asarray(array != array if is_nan else array == poison(array.dtype, second))


def _mismatch(results: Results, others: Sequence[HostArray | None], noise: float) -> str | None:
    for index, (result, other) in enumerate(zip(results, others)):
        if other is None:
            continue
        if (result.dtype, result.shape) != (other.dtype, other.shape):
            return f"output {index}: {describe([result])} instead of {describe([other])}"
        if wrong := difference(result, other, noise):
            return f"output {index}: {wrong}"
    return None
