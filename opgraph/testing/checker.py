"""Takes an operator through its specs, its examples and then its gradient."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from opgraph import registry
from opgraph.backends.device import find_device
from opgraph.errors import OpGraphError, SpecError
from opgraph.infer.primitive import defines
from opgraph.testing.contenders import default_devices, every_kernel
from opgraph.testing.examples import Example, Template
from opgraph.testing.faults import describe, python_error
from opgraph.testing.harness import Harness, Kernel, Results
from opgraph.testing.node_gradient import check_gradient
from opgraph.testing.reference import reference_results
from opgraph.testing.searching import Failure, Search
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_runner import run_case
from opgraph.testing.spec_text import failing_case
from opgraph.testing.verdicts import CheckError, Report


class Checker:
    def __init__(self, op: str, devices: Sequence[str] | None, reference: Callable[..., Any] | None) -> None:
        self._op, self._reference, self._named_devices = op, reference, devices
        wanted = default_devices() if devices is None else [find_device(device).name for device in devices]
        self._kernels = list(every_kernel(op, wanted))
        self._skipped = {device: f"{op} has no kernel for it" for device in wanted if device not in dict(self._kernels)}
        self._unchecked: dict[Kernel, str] = {}
        self._ran: Counter[Kernel] = Counter()
        self._examples = self._gradient_examples = 0
        self._computed = False  # whether any result had elements
        self._why_not = "no sizes meet its requirements"
        self._gradients: dict[str, str | None] = {}

    def run(self, cases: Sequence[Case], examples: int, seed: int) -> CheckError | None:
        op = self._op
        for device in (device for device in self._named_devices or () if device in self._skipped):
            return CheckError(f"{op} has no kernel on {device}; add one with @og.register_kernel", "runs")
        if not self._kernels:
            return CheckError(f"{op} has no kernel to check; add one with @og.register_kernel({op!r})", "runs")
        for case in cases:
            try:
                if case.path:
                    run_case(case, self._named_devices)
            except SpecError as error:
                return _caused_by(CheckError(str(error), "spec"), error)
        templates = [Template(case) for case in cases if case.outputs]
        if failure := Search(templates, self._check, seed).run(examples):
            return self._explain(failure)
        for (device, name), why in self._unchecked.items() if self._named_devices else ():
            return CheckError(f"the kernel {name!r} of {op} was not checked on {device}: {why}", "runs")
        if not self._examples:
            return CheckError(f"{op} was not checked, since no example ran: {self._why_not}", "runs")
        if not self._computed:
            return CheckError(f"{op} was not checked, since every example that ran has empty results", "runs")
        for device in (device for device in self._named_devices or () if device not in dict(self._ran.keys())):
            return CheckError(f"{op} was not checked on {device}, where every kernel declined", "runs")
        if self._has_gradient:
            failure = Search(templates, self._check_gradient, seed).run(max(examples // 8, 2), gentle=True)
        return self._explain(failure) if failure else None

    def report(self, source: str) -> Report:
        checked = [name for name, why in self._gradients.items() if why is None]
        parts = [f"for {', '.join(checked)}, on {self._gradient_examples} examples"] * bool(checked)
        parts += [f"none for {name} ({why})" for name, why in self._gradients.items() if why]
        gradient = "; ".join(parts) or ("none" if self._has_gradient else "none (it has no grad method)")
        kernels = {kernel: self._ran[kernel] for kernel in self._kernels if kernel not in self._unchecked}
        skipped = self._skipped | {f"{name} on {device}": why for (device, name), why in self._unchecked.items()}
        return Report(self._op, source, self._examples, kernels, self._reference is not None, gradient, skipped)

    @property
    def _has_gradient(self) -> bool:
        return any(defines(registry.lookup(self._op).inferer, method) for method in ("grad", "expand"))

    def _check(self, example: Example) -> None:
        harness = Harness(example.template.case, [example.graph], self._kernels, strict=False)
        expected = functools.partial(self._expected, example) if self._reference else None
        outcome = harness.examine(example.feeds, example.binding, example.earlier, expected)
        self._ran.update(outcome.ran)
        self._unchecked |= harness.unchecked
        self._examples += bool(outcome.ran)
        self._computed |= any(result.size for result in outcome.results)
        if not outcome.ran:
            self._why_not = str(outcome.refusal or harness.declined)

    def _expected(self, example: Example, results: Results) -> Results:
        assert self._reference is not None
        node = example.graph.draft.nodes[-1]
        inputs = [x and example.feeds[f"input{index}"] for index, x in enumerate(node.inputs)]
        return reference_results(self._reference, node.op, inputs, results)

    def _check_gradient(self, example: Example) -> None:
        graphs = example.template.graphs
        harness = Harness(example.template.case, graphs[:1], self._kernels, strict=False)
        if ran := harness.examine(example.feeds, example.binding).ran:
            found = check_gradient(graphs, example.feeds, list(dict(ran)))
            self._gradient_examples += None in found.values()
            self._gradients |= {name: why and self._gradients.get(name, why) for name, why in found.items()}

    def _explain(self, failure: Failure) -> CheckError:
        example, fault = failure.example, failure.fault
        case = failing_case(example, fault.check, fault.expected, self._named_devices)
        node = example.graph.draft.nodes[-1]
        feeds = [feed for name, feed in example.feeds.items() if name.startswith("input")]
        heading = f"{node.op!r} fails the check {fault.check!r} on {describe(feeds)}:\n  {fault}"
        message = f'{heading}\n\nAs a case for a spec with op = "{self._op}":\n\n{case}\n'
        return _caused_by(CheckError(message, fault.check, case), fault)


def _caused_by(error: CheckError, origin: OpGraphError) -> CheckError:
    error.__cause__ = python_error(origin)
    return error
