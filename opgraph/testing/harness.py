"""Runs one node on every kernel, and holds the results against the rule, each other and what is expected."""

from __future__ import annotations

import contextlib
import functools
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
from opgraph.ir.elements import MAX_ELEMENTS
from opgraph.registry import KernelRecord
from opgraph.testing.comparing import difference, tolerance_of
from opgraph.testing.declarations import check_input_names
from opgraph.testing.faults import Fault, crash, describe, is_refusal, lacks_toolchain, without_node, without_origin
from opgraph.testing.feeds import Feeds, data_inputs, free_inputs
from opgraph.testing.inferred_values import check_inferred_values, declares_values
from opgraph.testing.kernel_conduct import Candidate, Kernel, Results, mismatch
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_types import at_sizes, build
from opgraph.testing.widening import WidestRun, converted
from opgraph.testing.yardstick import Yardstick

__all__ = ["Expected", "Feeds", "Harness", "Kernel", "Outcome", "Results"]

Expected: TypeAlias = Callable[[Results], Sequence[HostArray | None]]  # given the first kernel's results

_FEW_ELEMENTS = 32  # inferred values are checked on so many, unless the case allows no fewer


@attrs.frozen
class Outcome:
    """Either some kernels ran, or all refused the data, or all declined."""

    ran: list[Kernel]
    results: Results
    refusal: OpGraphError | None


class Harness:
    """`graphs` are one case: the first with its values as constants, and perhaps a second with them fed.

    `fed` is that second graph, where only the first is to run.
    A `strict` harness is for a spec: what is expected was typed, and floats must also meet their fixed tolerance.
    """

    def __init__(
        self,
        case: Case,
        graphs: Sequence[Graph],
        kernels: Sequence[Kernel],
        strict: bool = True,
        fed: Graph | None = None,
    ) -> None:
        self._case, self._graph, self._fed, self._strict = case, graphs[0], fed or graphs[-1], strict
        self._record, self._skip = registry.lookup(case.op), case.controls.skip
        self._wide = WidestRun(self._fed)
        self._candidates: list[Candidate] = []
        self.declined: OpGraphError | None = None
        self.unchecked: dict[Kernel, str] = {}  # those that cannot run on this machine, and why
        self.compared_values = False  # whether inference gave any values to hold against the kernel's
        check_input_names(self._graph.draft.nodes[-1].op)
        for graph in reversed(graphs):  # on constants, inference may have computed the result with another kernel
            for device, name in kernels:
                label = f"the kernel {name!r} on {device}" + ", given constants," * (graph is not graphs[-1])
                try:
                    self._candidates.append(Candidate(graph, (device, name), label, self._skip))
                except OpGraphError as error:
                    self._excuse((device, name), label, error)

    def examine(
        self,
        feeds: Feeds,
        binding: Binding,
        earlier: Sequence[Feeds] = (),
        expected: Expected | None = None,
        expected_if_wide: Expected | None = None,
    ) -> Outcome:
        """Raise a Fault unless all holds. Each kernel first runs on the `earlier` feeds, which must leave no trace.

        A result may also be what is expected of the same feeds in float64, or lie between the two.
        """
        tolerance = self._case.controls.tolerance
        yardstick = Yardstick(self._wide, feeds, data_inputs(self._fed), free_inputs(self._case, self._fed), tolerance)
        answers: list[tuple[Candidate, Results]] = []
        refusals: list[tuple[Candidate, OpGraphError]] = []
        for candidate in self._candidates:
            try:
                answers.append((candidate, candidate.run(feeds, earlier, yardstick)))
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
        for candidate, refusal in refusals if "agreement" not in self._skip else ():
            raise Fault("agreement", f"{candidate.label} refuses data that {first.label} takes: {refusal}")
        for candidate, results in answers:
            _check_types(self._graph, candidate.label, results, binding)
        if expected and "reference" not in self._skip:
            wanted = expected(standard)
            alternative = functools.cache(lambda: expected_if_wide(standard) if expected_if_wide else ())
            for candidate, results in answers:
                self._check_expected(candidate, results, wanted, alternative, yardstick)
        if self._record.inferer.foldable:
            self._check_agreement(answers, feeds, yardstick)
            self._check_precision(answers, feeds, yardstick)
        self._check_inferred_values(feeds, binding)
        if not all(value.type.is_static for value in self._graph.inputs.values()):
            self._check_static_rule(feeds, binding, first.label, standard)
        if not any(result.size for result in standard):
            self._check_empty(feeds, standard)
        return Outcome([candidate.kernel for candidate, _ in answers], standard, None)

    def devices_that_take(self, feeds: Feeds) -> list[str]:
        """Those on which some kernel runs on the feeds. Nothing is checked, save that no kernel crashes."""
        devices: list[str] = []
        for candidate in self._candidates:
            try:
                if candidate.kernel[0] not in devices:
                    candidate.run_unchecked(feeds)
                    devices.append(candidate.kernel[0])
            except OpGraphError as error:
                if not is_refusal(error):
                    self._excuse(candidate.kernel, candidate.label, error)
        return devices

    def _excuse(self, kernel: Kernel, label: str, error: OpGraphError) -> None:
        """A kernel may decline, or need tools that are not installed. Any other error is a Fault."""
        device, _ = kernel
        if lacks_toolchain(device, error):
            self.unchecked[kernel] = without_node(error)
        elif not isinstance(error, NoKernelError):
            raise crash(label, device, error) from error
        self.declined = error

    def _mismatch(
        self, results: Results, others: Sequence[HostArray | None], yardstick: Yardstick, roundings: Sequence[Any] = ()
    ) -> str | None:
        def compare(index: int, result: HostArray, other: HostArray) -> str | None:
            wrong = difference(result, other, self._case.controls.tolerance) if self._strict else None
            return wrong or yardstick.difference(index, result, other, roundings[index] if roundings else 0)

        return mismatch(results, others, compare)

    def _check_expected(
        self,
        candidate: Candidate,
        results: Results,
        wanted: Sequence[HostArray | None],
        alternative: Callable[[], Sequence[HostArray | None]],
        yardstick: Yardstick,
    ) -> None:
        roundings = [_last_digit(array) for array in wanted] if self._strict else ()
        if wrong := self._mismatch(results, wanted, yardstick, roundings):
            nearest = [_nearest_between(*arrays) for arrays in zip(results, wanted, alternative())]
            if not nearest or self._mismatch(results, nearest, yardstick):
                raise Fault("reference", f"{candidate.label} differs from what is expected for {wrong}", wanted)

    def _check_agreement(
        self, answers: Sequence[tuple[Candidate, Results]], feeds: Feeds, yardstick: Yardstick
    ) -> None:
        (first, standard), *others = answers
        for candidate, results in others if "agreement" not in self._skip else ():
            if wrong := self._mismatch(results, standard, yardstick):
                # The same code adds in another order on another device, and may lose as much as it does on this one.
                is_same_code = any(
                    a.factory is b.factory for a in self._records(first) for b in self._records(candidate)
                )
                wide = self._wide_results(feeds, standard) if is_same_code and not self._strict else []
                lost = [2 * _distance(result, other) for result, other in zip(standard, wide)]
                if not lost or self._mismatch(results, standard, yardstick, lost):
                    raise Fault("agreement", f"{candidate.label} disagrees with {first.label} on {wrong}")

    def _check_precision(
        self, answers: Sequence[tuple[Candidate, Results]], feeds: Feeds, yardstick: Yardstick
    ) -> None:
        """Kernels that each take other floats never meet on one example, so one is held against the wider other."""
        given = [x and x.type.dtype for x in self._fed.draft.nodes[-1].inputs]
        records = [record for candidate, _ in answers for record in self._records(candidate) if record.takes(given)]

        def is_left_to_another(dtype: dtypes.DType | None) -> bool:
            return dtype is not None and not any(r.takes([converted(d, dtype) for d in given]) for r in records)

        if records and "precision" not in self._skip and is_left_to_another(dtypes.FLOAT64):
            first, standard = answers[0]
            wide = self._wide_results(feeds, standard)
            if is_left_to_another(self._wide.dtype) and (wrong := mismatch(standard, wide, yardstick.difference)):
                raise Fault("precision", f"{first.label} disagrees with the kernel for {self._wide.dtype} on {wrong}")

    def _records(self, candidate: Candidate) -> list[KernelRecord]:
        device, name = candidate.kernel
        return [record for record in self._record.kernels.get(find_device(device).kind, ()) if record.name == name]

    def _wide_results(self, feeds: Feeds, results: Results) -> Results:
        """Those of the widest run, in the dtypes of these. None at all if it fails, or gives other shapes."""
        with contextlib.suppress(OpGraphError):
            wide = [converted(y, result.dtype) for y, result in zip(self._wide(feeds), results)]
            if describe(wide) == describe(results):
                return wide
        return []

    def _check_inferred_values(self, feeds: Feeds, binding: Binding) -> None:
        if self.compared_values or "inferred values" in self._skip or not declares_values(self._fed.draft.nodes[-1]):
            return
        most = _FEW_ELEMENTS if binding.values else MAX_ELEMENTS
        if all(feed.size <= most for feed in feeds.values()):
            self.compared_values = check_inferred_values(self._fed, feeds, binding, data_inputs(self._fed))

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


def _distance(one: HostArray, other: HostArray) -> Any:
    """Between the elements of two arrays; 0 where either is not finite."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(one.astype(float) - other.astype(float)), posinf=0)


def _nearest_between(result: HostArray, one: HostArray | None, other: HostArray | None) -> HostArray | None:
    """For each element of a result, the nearest value from one answer to the other."""
    if one is None or other is None or not describe([result]) == describe([one]) == describe([other]):
        return one
    nearest = np.where(result == other, other, one)
    if result.dtype in dtypes.FLOATS:
        with np.errstate(all="ignore"):
            between = np.minimum(np.maximum(result, np.minimum(one, other)), np.maximum(one, other))
        nearest = np.where(np.isfinite(one), nearest, np.where(np.isfinite(result), other, one))
        nearest = np.where(np.isfinite(one) & np.isfinite(other) & np.isfinite(result), between, nearest)
    return np.asarray(nearest, result.dtype)


def _last_digit(typed: HostArray | None) -> Any:
    """For each float that was typed, how far its author may have rounded it. A 0 is taken at its word."""
    if typed is None or typed.dtype not in dtypes.FLOATS:
        return 0
    places = [len(np.format_float_positional(float(str(x))).partition(".")[2]) for x in typed.flat]
    units = 10.0 ** -np.reshape(places, typed.shape)
    return np.where(typed == 0, 0, np.minimum(units / 2, tolerance_of(typed.dtype)))
