"""`check_op`: holds an operator's rule, kernels and gradient against each other."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import attrs
import numpy as np

from opgraph import registry
from opgraph.backends.device import find_device
from opgraph.errors import OpGraphError, RegistryError, SpecError
from opgraph.infer import Primitive
from opgraph.infer.primitive import defines
from opgraph.ir import TensorType
from opgraph.testing.comparing import default_devices, every_kernel, why_unavailable
from opgraph.testing.examples import Example, Template
from opgraph.testing.faults import describe, python_error
from opgraph.testing.finding import cases_in, guessed_cases, spec_folders, typed_cases
from opgraph.testing.harness import Harness, Kernel, Results
from opgraph.testing.node_gradient import check_gradient
from opgraph.testing.reference import reference_results
from opgraph.testing.searching import Failure, Search
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_runner import run_case
from opgraph.testing.spec_text import failing_case, tensor_text

InputType: TypeAlias = str | TensorType | np.ndarray[Any, Any] | None
_Path: TypeAlias = str | os.PathLike[str]


class CheckError(SpecError, AssertionError):
    """An operator failed `check_op`. `check` names what failed, and `case` is the failure as a spec's case, if any."""

    def __init__(self, message: str, check: str = "", case: str = "") -> None:
        super().__init__(message)
        self.check, self.case = check, case


@attrs.frozen(repr=False)
class Report:
    """What `check_op` checked. It prints as a few lines."""

    op: str
    source: str  # of the input types
    examples: int
    kernels: Mapping[Kernel, int]  # how many examples each (device, name) ran
    reference: bool
    gradient: str
    skipped: Mapping[str, str]  # devices, and why

    @property
    def kernel_summary(self) -> str:
        def counted(count: int) -> str:
            return "" if count == self.examples else f" ({count} examples)" if count else " (declined all)"

        return ", ".join(f"{name} on {device}{counted(count)}" for (device, name), count in self.kernels.items())

    def __repr__(self) -> str:
        rows = [
            ("inputs", self.source),
            ("kernels", self.kernel_summary),
            ("reference", "agrees" if self.reference else "none"),
            ("gradient", self.gradient),
            *(("not run", f"{device}: {why}") for device, why in self.skipped.items()),
        ]
        return "\n".join([f"{self.op} passed on {self.examples} examples", *(f"  {k:<10} {v}" for k, v in rows)])


def check_op(
    op: str | Primitive | type[Primitive],
    *types: InputType | Sequence[InputType],
    inputs: InputType | Sequence[InputType] = (),
    attrs: Mapping[str, Any] | None = None,
    outputs: int | None = None,
    specs: _Path | Sequence[_Path] | None = None,
    reference: Callable[..., Any] | None = None,
    devices: str | Sequence[str] | None = None,
    examples: int = 200,
    seed: int = 0,
) -> Report:
    """Try an operator on drawn sizes and awkward values, and raise a `CheckError` with the smallest failure.

    `op` is a name, a class, or an instance with its attributes. Give a type for each input, as in a spec:
    `check_op("Take", "float32[N, C]", "int64[K] in 0..N")`. With none, the operator's specs are used, or else a guess.
    `reference` is a NumPy function of the inputs that gives the right results. The same seed draws the same examples.
    """
    __tracebackhide__ = True
    name, attributes = _name_and_attributes(op, attrs or {})
    for key, value, least in (("examples", examples, 1), ("seed", seed, 0), ("outputs", outputs or 1, 1)):
        if not isinstance(value, int) or value < least:
            raise SpecError(f"{key} must be an int of at least {least}, not {value!r}")
    if reference is not None and not callable(reference):
        raise SpecError(f"reference must be a function of the inputs, not {reference!r:.80}")
    texts = [_type_text(type) for given in (*types, inputs) for type in _several(given)]
    checker = _Checker(name, None if devices is None else _several(devices), reference)
    cases, source = _find_cases(name, texts, attributes, outputs, None if specs is None else _several(specs))
    error = checker.run(cases, examples, seed)
    if error:
        raise error from error.__cause__
    return checker.report(source)


def _several(one_or_more: Any) -> Sequence[Any]:
    return one_or_more if isinstance(one_or_more, list | tuple) else [one_or_more]


def _name_and_attributes(op: Any, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    if not isinstance(given, Mapping):
        raise SpecError(f"attrs maps attributes to values, as in {{'axis': 0}}; got {given!r:.80}")
    if isinstance(op, str):
        return registry.lookup(op).name, dict(given)
    inferer = op if isinstance(op, type) else type(op)
    if not issubclass(inferer, Primitive):
        raise SpecError(f"check_op takes an operator's name, its class or an instance, not {op!r:.80}")
    if "signature" not in vars(inferer):
        raise RegistryError(f"{inferer.__name__} is not registered; decorate it with @og.register_op(name)")
    changed = [] if op is inferer else [text.partition("=")[0].strip() for text in op.format_attributes()]
    return inferer.op_name, {name: getattr(op, name) for name in changed} | dict(given)


def _type_text(type: Any) -> str:
    if isinstance(type, np.ndarray):
        return tensor_text(type)
    if not isinstance(type, str | TensorType | None):
        hint = "; pass a function as reference=" * callable(type)
        raise SpecError(f"an input is a type such as 'float32[N, C]', an array or None, not {type!r:.80}{hint}")
    return "" if type is None else str(type)


def _find_cases(
    op: str, types: Sequence[str], attributes: Mapping[str, Any], outputs: int | None, specs: Sequence[_Path] | None
) -> tuple[list[Case], str]:
    """And words for where they came from."""
    record = registry.lookup(op)
    cases = typed_cases(op, types, attributes, outputs) if types else []
    sources = [", ".join(type or "None" for type in types)] if types else []
    if specs is not None or not (types or attributes):
        found = cases_in(spec_folders(record) if specs is None else [Path(path) for path in specs], op)
        if specs is not None and not any(case.outputs for case in found):
            raise SpecError(f"{', '.join(map(str, specs))}: no case of {op} there has outputs")
        cases += found
        sources += [f"{count} cases of {path}" for path, count in Counter(case.path for case in found).items()]
    if not any(case.outputs for case in cases) or (attributes and not types):
        guessed = guessed_cases(record, attributes, outputs)
        cases += guessed
        sources.append("guessed as " + "; ".join(dict.fromkeys(case.name or "none" for case in guessed)))
    return cases, "; ".join(sources)


class _Checker:
    def __init__(self, op: str, devices: Sequence[str] | None, reference: Callable[..., Any] | None) -> None:
        self._op, self._reference, self._named_devices = op, reference, devices or ()
        wanted = default_devices() if devices is None else [find_device(device).name for device in devices]
        self._kernels = list(every_kernel(op, wanted))
        self._devices = list(dict(self._kernels))
        self._skipped = {device: f"{op} has no kernel for it" for device in wanted if device not in self._devices}
        if devices is None and wanted == ["cpu"]:
            self._skipped["gpu-emulated"] = why_unavailable("gpu-emulated") or ""
        self._ran: Counter[Kernel] = Counter()
        self._examples = self._gradient_examples = 0
        self._computed = False  # whether any result had elements
        self._why_not = "no sizes meet its requirements"
        self._gradients: dict[str, str | None] = {}

    def run(self, cases: Sequence[Case], examples: int, seed: int) -> CheckError | None:
        op, inferer = self._op, registry.lookup(self._op).inferer
        for device in (device for device in self._named_devices if device in self._skipped):
            return CheckError(f"{op} has no kernel on {device}; add one with @og.register_kernel", "runs")
        if not self._kernels:
            return CheckError(f"{op} has no kernel to check; add one with @og.register_kernel({op!r})", "runs")
        for case in cases:
            try:
                if case.path:
                    run_case(case, self._devices)
            except SpecError as error:
                return _caused_by(CheckError(str(error), "spec"), error)
        templates = [Template(case) for case in cases if case.outputs]
        if failure := Search(templates, self._check, seed).run(examples):
            return self._explain(failure)
        if not self._examples:
            return CheckError(f"{op} was not checked, since no example ran: {self._why_not}", "runs")
        if not self._computed:
            return CheckError(f"{op} was not checked, since every example that ran has empty results", "runs")
        for device in (device for device in self._named_devices if device not in dict(self._ran.keys())):
            return CheckError(f"{op} was not checked on {device}, where every kernel declined", "runs")
        if defines(inferer, "grad") or defines(inferer, "expand"):
            failure = Search(templates, self._check_gradient, seed).run(max(examples // 8, 2), gentle=True)
        return self._explain(failure) if failure else None

    def report(self, source: str) -> Report:
        checked = [name for name, why in self._gradients.items() if why is None]
        parts = [f"for {', '.join(checked)}, on {self._gradient_examples} examples"] * bool(checked)
        parts += [f"none for {name} ({why})" for name, why in self._gradients.items() if why]
        kernels = {kernel: self._ran[kernel] for kernel in self._kernels}
        has_reference = self._reference is not None
        return Report(
            self._op, source, self._examples, kernels, has_reference, "; ".join(parts) or "none", self._skipped
        )

    def _check(self, example: Example) -> None:
        harness = Harness(example.template.case, [example.graph], self._kernels, strict=False)
        expected = functools.partial(self._expected, example) if self._reference else None
        outcome = harness.examine(example.feeds, example.binding, example.earlier, expected)
        self._ran.update(outcome.ran)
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
        case = failing_case(example, fault.check, fault.expected, self._devices)
        node = example.graph.draft.nodes[-1]
        feeds = [feed for name, feed in example.feeds.items() if name.startswith("input")]
        heading = f"{node.op!r} fails the check {fault.check!r} on {describe(feeds)}:\n  {fault}"
        if fault.check == "runs" and python_error(fault):
            heading += (
                "\n  If such inputs are not allowed, refuse sizes with ctx.require, and values with stream.fail_if."
            )
        message = f'{heading}\n\nAs a case for a spec with op = "{self._op}":\n\n{case}\n'
        return _caused_by(CheckError(message, fault.check, case), fault)


def _caused_by(error: CheckError, origin: OpGraphError) -> CheckError:
    error.__cause__ = python_error(origin)
    return error
