"""Takes an operator through its specs, its examples and then its gradient."""

from __future__ import annotations

import functools
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from opgraph import dtypes, registry
from opgraph.backends.device import find_device
from opgraph.errors import OpGraphError, SpecError
from opgraph.infer.primitive import defines
from opgraph.testing.attribute_values import attribute_defaults
from opgraph.testing.contenders import default_devices, every_kernel
from opgraph.testing.examples import Change, Example, Template
from opgraph.testing.faults import Fault, describe, python_error
from opgraph.testing.feeds import AT_KINKS, LARGE_VALUES
from opgraph.testing.finding import Found
from opgraph.testing.harness import Harness
from opgraph.testing.kernel_conduct import Kernel, Results
from opgraph.testing.node_gradient import NodeGradient
from opgraph.testing.reference import ReferenceFailed, can_see, can_take, reference_results
from opgraph.testing.searching import Failure, Search
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_runner import run_case
from opgraph.testing.spec_text import failing_case
from opgraph.testing.variants import Variants
from opgraph.testing.verdicts import CheckError, Report

_EXAMPLES_PER_COMBINATION = 25  # of several changes to one case
_EXAMPLES_PER_GRADIENT = 7  # that is built, which can cost far more than running it


class Checker:
    """`given` names the attributes that the user set, which are not drawn."""

    def __init__(
        self, op: str, devices: Sequence[str] | None, reference: Callable[..., Any] | None, given: Collection[str]
    ) -> None:
        self._op, self._reference, self._named_devices, self._given = op, reference, devices, given
        self._inferer = registry.lookup(op).inferer
        wanted = default_devices() if devices is None else [find_device(device).name for device in devices]
        self._kernels = list(every_kernel(op, wanted))
        self._skipped = {device: f"{op} has no kernel for it" for device in wanted if device not in dict(self._kernels)}
        self._templates: list[Template] = []
        self._node_gradients: dict[Template, NodeGradient] = {}

        # What has been seen so far, for the report.
        self._not_run: dict[Kernel, str] = {}
        self._ran: Counter[Kernel] = Counter()
        self._examples: Counter[Template] = Counter()
        self._why_none: dict[Template, str] = {}
        self._referred: set[Template] = set()  # those whose results were held against the reference
        self._gradient_examples = 0
        self._gradients: dict[str, str | None] = {}
        self._computed = self._compared_values = False
        self._gaps: dict[str, str] = {}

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
        try:
            self._prepare([case for case in cases if case.outputs], examples, seed)
        except Fault as fault:
            return _caused_by(CheckError(f"{op} fails the check {fault.check!r}:\n  {fault}", fault.check), fault)
        if failure := Search(self._templates, self._check, seed).run(examples):
            return self._explain(failure)
        if why := next(self._reasons_for_no_pass(), None):
            return CheckError(why, "runs")
        if templates := self._for_gradient(max(examples // _EXAMPLES_PER_GRADIENT, 3), seed):
            failure = Search(templates, self._check_gradient, seed).run_for_gradient(examples)
        return self._explain(failure) if failure else None

    def report(self, found: Found) -> Report:
        kernels = {kernel: self._ran[kernel] for kernel in self._kernels if kernel not in self._not_run}
        skipped = self._skipped | {f"{name} on {device}": why for (device, name), why in self._not_run.items()}
        varied = [t.changes[0] for t in self._templates if len(t.changes) == 1 and self._examples[t]]
        return Report(
            self._op,
            found.source,
            self._examples.total(),
            kernels,
            bool(self._referred),
            self._gradient_summary(),
            skipped,
            found.specs,
            _summaries(varied),
            self._unchecked(),
        )

    def _prepare(self, cases: Sequence[Case], examples: int, seed: int) -> None:
        bases = [Template(case, self._reference) for case in cases]
        variants = Variants(bases, self._given)
        self._templates = bases + variants.single() + variants.combined(examples // _EXAMPLES_PER_COMBINATION, seed)
        refused = [change for change in variants.refused if change.must_work or change.check == "optional inputs"]
        self._gaps |= dict.fromkeys(_summaries(refused), "no case can be varied so")
        if undrawn := variants.undrawn():
            self._gaps[f"other values of {', '.join(undrawn)}"] = "they cannot be drawn; give each a call, or a case"
        if any(defines(self._inferer, method) for method in ("grad", "expand")):
            wanted = (template for template in self._templates if "gradient" not in template.case.controls.skip)
            gradients = {t: NodeGradient(t.case, t.graphs, tuned=not t.changes) for t in wanted}
            self._node_gradients = {template: each for template, each in gradients.items() if each.exists}

    def _check(self, example: Example) -> None:
        template = example.template
        if example.flavour in LARGE_VALUES and "large inputs" in template.case.controls.skip:
            return
        harness = Harness(template.case, [example.graph], self._kernels, strict=False, fed=template.graphs[-1])
        expected = [functools.partial(self._expected, example, wide) for wide in (False, True)]
        outcome = harness.examine(example.feeds, example.binding, example.earlier, *expected)
        self._ran.update(outcome.ran)
        self._not_run |= harness.unchecked
        self._examples[template] += bool(outcome.ran)
        self._computed |= any(result.size for result in outcome.results)
        self._compared_values |= harness.compared_values
        if not outcome.ran:
            self._why_none[template] = (
                "no kernel takes it"
                if template.changes and not outcome.refusal
                else str(outcome.refusal or harness.declined)
            )

    def _expected(self, example: Example, wide: bool, results: Results) -> Results:
        """What the reference gives; or nothing, where it was not written for what has been varied."""
        template = example.template
        if self._reference is None or not self._suits_reference(template):
            return []
        node = example.graph.draft.nodes[-1]
        inputs = [x and example.feeds[f"input{index}"] for index, x in enumerate(node.inputs)]
        try:
            expected = reference_results(self._reference, node.op, inputs, results, wide, bool(template.changes))
        except ReferenceFailed:
            if wide or template.changes:
                return []
            raise
        self._referred.add(template)
        return expected

    def _suits_reference(self, template: Template) -> bool:
        """Whether the reference is told of each attribute that was drawn, and takes each input that was added."""
        assert self._reference is not None
        drawn = {change.subject for change in template.changes if change.check == "attributes"}
        if not template.case.path:
            drawn |= template.case.attributes.keys() - set(self._given)
        count = max((index + 1 for index, spec in enumerate(template.case.inputs) if spec), default=0)
        has_other_inputs = any(change.check == "optional inputs" for change in template.changes)
        takes_inputs = not has_other_inputs or can_take(self._reference, template.op, count)
        return takes_inputs and all(can_see(self._reference, name) for name in drawn)

    def _for_gradient(self, most: int, seed: int) -> list[Template]:
        """The templates whose gradients are built. If there are too many, the seed picks, and the report tells."""
        ran = [template for template in self._node_gradients if self._examples[template]]
        bases, variants = [t for t in ran if not t.changes], [t for t in ran if t.changes]
        random.Random(seed).shuffle(variants)
        variants.sort(key=lambda t: (len(t.changes) > 1, t.changes[0].value != "float16"))
        bases = bases[: max(most - len(variants), (most + 1) // 2)]
        variants, left_out = variants[: most - len(bases)], variants[most - len(bases) :]
        if changes := [template.changes[0] for template in ran if template in left_out and len(template.changes) == 1]:
            self._gaps[f"the gradient with {'; '.join(_summaries(changes))}"] = "it takes more examples"
        return bases + variants

    def _check_gradient(self, example: Example) -> None:
        template, skip = example.template, example.template.case.controls.skip
        if any(name in skip and example.flavour in flavours for name, flavours in _FLAVOURS_OF.items()):
            return
        harness = Harness(template.case, template.graphs[:1], self._kernels, strict=False, fed=template.graphs[-1])
        if devices := harness.devices_that_take(example.feeds):
            found = self._node_gradients[template].check(example.feeds, devices)
            self._gradient_examples += None in found.values()
            self._gradients |= {name: why and self._gradients.get(name, why) for name, why in found.items()}
            for why in filter(None, found.values() if len(template.changes) == 1 else ()):
                if None in self._gradients.values():
                    self._gaps[f"the gradient with {template.changes[0].label}"] = why

    def _reasons_for_no_pass(self) -> Iterator[str]:
        """No check passes on nothing."""
        op, bases = self._op, [template for template in self._templates if not template.changes]
        for (device, name), why in self._not_run.items() if self._named_devices else ():
            yield f"the kernel {name!r} of {op} was not checked on {device}: {why}"
        if not any(self._examples[base] for base in bases):
            reasons = (self._why_none[base] for base in bases if base in self._why_none)
            yield f"{op} was not checked, since no example ran: {next(reasons, 'no sizes meet its requirements')}"
        if not self._computed:
            yield f"{op} was not checked, since every example that ran has empty results"
        for device in (device for device in self._named_devices or () if device not in dict(self._ran.keys())):
            yield f"{op} was not checked on {device}, where every kernel declined"
        if self._reference and not self._referred and not any("reference" in t.case.controls.skip for t in bases):
            names = ", ".join(name for name in attribute_defaults(self._inferer) if name not in self._given)
            yield f"{op} was not held against the reference, which takes neither op nor {names}; give attrs="

    def _gradient_summary(self) -> str:
        if not any(defines(self._inferer, method) for method in ("grad", "expand")):
            return "none (it has no grad method)"
        checked = [name for name, why in self._gradients.items() if why is None]
        surrogate = " against the surrogate" * any(t.case.controls.surrogate is not None for t in self._node_gradients)
        parts = [f"for {', '.join(checked)}{surrogate}, on {self._gradient_examples} examples"] * bool(checked)
        return "; ".join(parts + [f"none for {name} ({why})" for name, why in self._gradients.items() if why]) or "none"

    def _unchecked(self) -> dict[str, str]:
        inferer, gaps = self._inferer, {}
        singles = [template for template in self._templates if len(template.changes) == 1]
        if skipped := dict.fromkeys(name for template in self._templates for name in template.case.controls.skip):
            gaps[", ".join(skipped)] = "left out with skip"
        if not self._referred and len({name for _, name in +self._ran}) == 1:
            gaps["the values"] = "one kernel and no reference" + ", so only their slopes" * bool(
                self._gradient_examples
            )
        if not inferer.foldable:
            gaps["agreement, repeatable"] = "it is not foldable"
        if not self._compared_values and "infer_values" in vars(inferer):
            gaps["infer_values"] = "it gave no values to compare"
        elif not self._compared_values and any(template.op.moves for template in self._templates):
            gaps["moves"] = "inference gave no values to compare"
        first = next(iter(inferer.signature.inputs), None)
        if first and not first.allowed and not any(t.changes[0].check == "other dtypes" for t in singles):
            gaps["other dtypes"] = f"{first.name} takes any; list those that are meant in `dtypes`"
        for why in dict.fromkeys(self._why_none.get(t, "no sizes suit it") for t in singles if not self._examples[t]):
            idle = [t for t in singles if not self._examples[t] and self._why_none.get(t, "no sizes suit it") == why]
            gaps |= dict.fromkeys(_summaries([template.changes[0] for template in idle]), why)
        unreferred = [t.changes[0] for t in singles if self._referred and self._examples[t] and t not in self._referred]
        if unreferred:
            gaps[f"the reference with {'; '.join(_summaries(unreferred))}"] = "it does not take that"
        return gaps | self._gaps

    def _explain(self, failure: Failure) -> CheckError:
        example, fault = failure.example, failure.fault
        case = failing_case(example, fault.check, fault.expected, self._named_devices)
        feeds = [feed for name, feed in example.feeds.items() if name.startswith("input")]
        lines = [f"{example.template.op!r} fails the check {fault.check!r} on {describe(feeds)}:", str(fault)]
        lines += [
            f"The check chose {change.label}. {_IF_NOT_MEANT[change.check]}" for change in example.template.changes
        ]
        if fault.check == "types" and any(feed.dtype == dtypes.BFLOAT16 for feed in feeds):
            lines.append("Many NumPy functions turn bfloat16 into float32: end the kernel with .astype(x.dtype).")
        heading = "\n  ".join(lines)
        message = f'{heading}\n\nAs a case for a spec with op = "{self._op}":\n\n{case}\n'
        return _caused_by(CheckError(message, fault.check, case), fault)


_FLAVOURS_OF = {"kinks": AT_KINKS, "large inputs": LARGE_VALUES}
_IF_NOT_MEANT = {
    "other dtypes": "If that is not meant to work, leave it out of `dtypes`.",
    "optional inputs": "If that is not meant to work, refuse it in the rule.",
    "attributes": "If that is not meant to work, refuse it in the rule, or in __attrs_post_init__.",
}


def _summaries(changes: Sequence[Change]) -> list[str]:
    """Their labels, joined where they begin alike: `axis=0, 1` and `x as float16, float64`."""
    groups: dict[str, list[str]] = {}
    for change in changes:
        groups.setdefault(change.heading, []).append(change.value)
    return [heading + ", ".join(dict.fromkeys(values)) for heading, values in groups.items()]


def _caused_by(error: CheckError, origin: OpGraphError) -> CheckError:
    error.__cause__ = python_error(origin)
    return error
