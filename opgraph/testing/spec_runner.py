"""Runs a spec's case: the rule against its author, and then against every kernel at small sizes."""

from __future__ import annotations

import functools
import itertools
import random
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from opgraph import registry
from opgraph.backends.device import HostArray
from opgraph.backends.formula import FORMULA
from opgraph.builder import Graph
from opgraph.dims import Binding
from opgraph.dtypes import FLOATS
from opgraph.errors import InferenceError, KernelError, NoKernelError, OpGraphError, SpecError
from opgraph.executor import compile
from opgraph.testing.contenders import default_devices, every_kernel
from opgraph.testing.faults import Fault, describe, lacks_toolchain, python_error, without_node, without_origin
from opgraph.testing.feeds import disturbed, draw_feeds
from opgraph.testing.harness import Feeds, Harness, Kernel, Results
from opgraph.testing.node_gradient import NodeGradient
from opgraph.testing.sizes import SizeSpace
from opgraph.testing.spec_file import Case
from opgraph.testing.spec_types import build, build_both, check_runnable, check_types
from opgraph.testing.spec_values import nesting_fits

_RUNS = 8  # sets of sizes that run, for each case
_TRIES = 200


def run_case(case: Case, devices: Sequence[str] | None = None) -> dict[Kernel, str]:
    """Raise a SpecError that names the file and the case, unless it holds.

    It returns the kernels that cannot run on this machine, and why. If `devices` are named, that is an error too.
    """
    try:
        registry.lookup(case.op)
        kernels = list(every_kernel(case.op, devices or default_devices()))
        unchecked = _expect_outputs(case, kernels) if case.error is None else _expect_error(case, case.error, kernels)
        for (device, name), why in unchecked.items() if devices else ():
            raise SpecError(f"the kernel {name!r} was not checked on {device}: {why}")
    except OpGraphError as error:
        raise case.failure(error) from error.__cause__
    except ZeroDivisionError:
        raise case.failure("one of its formulas divides by 0 at some sizes; rule those out with given") from None
    return unchecked


def run_and_list_gaps(case: Case, devices: Sequence[str] | None = None) -> list[str]:
    """Run a case, and return what it asks for that could not be checked here, each with the reason."""
    gaps = [f"{case.op}'s {name} on {device}: {why}" for (device, name), why in run_case(case, devices).items()]
    wants_results = case.gradient or any(spec.values is not None or spec.span for spec in case.outputs or ())
    if wants_results and not any(every_kernel(case.op, devices or default_devices())):
        gaps.append(f"{case.op}'s results: it has no kernel{' on ' + ' or '.join(devices) if devices else ''}")
    return gaps


def _expect_error(case: Case, text: str, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
    """The rule must refuse the case; or, if its inputs are static, every kernel must."""

    def check(error: OpGraphError) -> None:
        message = without_origin(error).removeprefix(f"{case.op} 'node'")
        if text.lower() not in message.lower():
            raise SpecError(f"expected an error that says {text!r}, but got: {error}")

    try:
        g = build(case)
    except InferenceError as error:
        check(error)
        return {}
    accepted = SpecError(f"expected an error that says {text!r}, but got {[v.type for v in g.outputs.values()]}")
    if not kernels or not all(value.type.is_static for value in g.inputs.values()):
        raise accepted
    fed = build(case, feed_values=True)
    check_runnable(fed, Binding())
    feeds = draw_feeds(case, fed, Binding(), np.random.default_rng(0))
    unchecked = {}
    for device, name in kernels:
        try:
            compile(fed, device, kernels={case.op: name}).run(feeds)
        except NoKernelError:
            continue
        except OpGraphError as error:
            if lacks_toolchain(device, error):
                unchecked[device, name] = without_node(error)
            elif name != FORMULA.name or all(other == name for _, other in kernels):
                check(error)  # an expansion behind the operator's own kernels refuses in the words of its parts
        else:
            raise accepted
    return unchecked


def _expect_outputs(case: Case, kernels: Sequence[Kernel]) -> dict[Kernel, str]:
    g, *_ = graphs = build_both(case)
    check_types(case, g)
    harness = Harness(case, graphs, kernels)
    gradient = NodeGradient(case, graphs) if case.gradient and "gradient" not in case.controls.skip else None
    rng, runs = np.random.default_rng(zlib.crc32(case.name.encode())), 0
    unranked = any(spec and spec.shape is None for spec in case.inputs)
    bindings = itertools.chain(_listed(case, g), _bindings(g, _RUNS * 5 if unranked else 0))
    has_own = not all(kernel.is_builtin for listed in registry.lookup(case.op).kernels.values() for kernel in listed)
    before: list[Feeds] = []
    for binding in bindings if kernels else ():
        check_runnable(graphs[-1], binding)
        feeds = draw_feeds(case, graphs[-1], binding, rng)
        # Looking for state takes several more runs. It is done at listed sizes, and once for a user's kernels.
        is_last = runs == _RUNS - 1 or not (binding.values or unranked)
        thorough = runs < len(case.sizes) or (is_last and has_own)
        earlier = [*before, *disturbed(case, graphs[-1], feeds)] if thorough else []
        try:
            outcome = harness.examine(feeds, binding, earlier, functools.partial(_expected, case, binding))
            if gradient and outcome.ran:
                _expect_gradient(gradient, feeds, outcome.ran)
        except Fault as fault:
            raise SpecError(f"with {describe(list(feeds.values()))}: {fault}") from python_error(fault)
        if unranked and outcome.refusal and not isinstance(outcome.refusal, KernelError):  # a rank was drawn blindly
            continue
        if not outcome.ran:
            why = outcome.refusal or f"every kernel declines: {harness.declined}"
            raise SpecError(f"with {describe(list(feeds.values()))}: {why}")
        before = [feeds]
        if (runs := runs + 1) == _RUNS + len(case.sizes):
            break
    if not runs and not unranked and next(_bindings(g, 0), None) is None:
        raise SpecError(f"found no small sizes that meet the requirements {g.requirements}")
    return harness.unchecked


def _expected(case: Case, binding: Binding, results: Results) -> list[HostArray | None]:
    """The values that the case gives for each output. A result outside its output's range is a Fault."""
    arrays: list[HostArray | None] = []
    for index, (spec, y) in enumerate(zip(case.outputs or (), results)):
        if (bounds := spec.bounds(binding)) and y.size:
            is_float = y.dtype in FLOATS
            low, high = np.array(bounds).astype(y.dtype) if is_float else (bounds[0], bounds[1] - 1)
            for value in y[~((y >= low) & (y <= high))][:1]:
                raise Fault("reference", f"output {index} should be {spec.text}, but it holds {value}")
        x = None if spec.values is None else spec.array(binding)
        if x is not None and x.size == y.size:
            x = x.reshape(y.shape if nesting_fits(spec.nesting, y.shape) else spec.nesting)
        arrays.append(x)
    return arrays


def _expect_gradient(gradient: NodeGradient, feeds: Feeds, ran: Sequence[Kernel]) -> None:
    lacking = gradient.check(feeds, list(dict(ran)))
    if all(lacking.values()):
        raise Fault("gradient", next(filter(None, lacking.values()), "a gradient needs float inputs and outputs"))


def _listed(case: Case, g: Graph) -> Iterator[Binding]:
    space = SizeSpace(g)
    for sizes in case.sizes:
        if sorted(sizes) != space.names:
            raise SpecError(f"each table of sizes must give {', '.join(space.names) or 'nothing'}, not {dict(sizes)}")
        if broken := space.broken(Binding(sizes)):
            raise SpecError(f"the sizes {dict(sizes)} break {broken[0]}")
        yield Binding(sizes)


def _bindings(g: Graph, repeats: int) -> Iterator[Binding]:
    """Sizes that meet the requirements and the assumptions: 0 and 1 first, then ever larger ones."""
    space, rng, seen = SizeSpace(g), random.Random(0), set()
    for attempt in range(_TRIES if space.names else max(repeats, 1)):
        reach = 3 + attempt // 3
        extra = [attempt if attempt < 2 else rng.randint(0, min(reach, rng.choice([8, 8, 80]))) for _ in space.names]
        drawn = space.above_lows(dict(zip(space.names, extra)))
        if (binding := space.nearest(drawn)) is None:
            return
        sizes = tuple(binding.values.values())
        if (binding is drawn or space.is_affordable(binding)) and (repeats or sizes not in seen):
            seen.add(sizes)
            yield binding
            if repeats and attempt >= repeats:
                return
