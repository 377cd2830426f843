"""Holds each built-in kernel of a GPU against the CPU's plain one, and whole graphs against the CPU's results."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence

from opgraph import registry
from opgraph.backends.choice import Settings
from opgraph.backends.device import HostArray
from opgraph.backends.formula import FORMULA
from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS
from opgraph.errors import NoKernelError, OpGraphError
from opgraph.executor import compile
from opgraph.infer.primitive import defines
from opgraph.ir import Node
from opgraph.passes.pipeline import lower
from opgraph.testing.comparing import difference, tolerance_of
from opgraph.testing.contenders import every_kernel
from opgraph.testing.examples import Example, Recipe, Template, make
from opgraph.testing.faults import Fault, describe, without_node
from opgraph.testing.feeds import Feeds, Flavour
from opgraph.testing.harness import Harness
from opgraph.testing.sample_networks import NETWORKS, Network
from opgraph.testing.spec_finding import cases_in, spec_folders
from opgraph.testing.variants import Variants

_SIZES = (2, 37)  # above each symbol's least. Only tuned kernels, which choose a strategy by size, get the second
_RUNS = 5  # of a network, by the last of which it is replayed
_DEPTH = 5  # a network may be off by so many times what one node may


class DeviceCheck:
    """`only` names the operators to check. With none it checks all, and the networks."""

    def __init__(self, device: str, only: Collection[str] = ()) -> None:
        self._device, self._is_whole = device, not only
        records = map(registry.lookup, only) if only else registry.records()
        self._kernels = {record.name: names for record in records if (names := _builtin_kernels(record))}
        # By operator and kernel:
        self.agreed: Counter[tuple[str, str]] = Counter()  # the number of examples
        self._why_not: dict[tuple[str, str], str] = {}
        self._failed: set[str] = set()  # operators and networks
        self.networks: Counter[str] = Counter()  # of those that agreed: "launched" or "replayed"

    def faults(self) -> Iterator[str]:
        """Make the checks, and yield what is wrong as it is found: for each operator, the first thing."""
        for subject, check in self._checks():
            try:
                if subject not in self._failed:
                    check()
            except OpGraphError as error:
                self._failed.add(subject)
                yield f"{subject}: {error}"

    def not_run(self) -> dict[str, list[str]]:
        """By reason, the kernels of which nothing is known."""
        reasons: dict[str, list[str]] = {}
        for op, names in self._kernels.items():
            for name in names:
                if not self.agreed[op, name] and op not in self._failed:
                    reasons.setdefault(self._why_not.get((op, name), "it has no example of its own"), []).append(
                        f"{op} ({name})"
                    )
        return reasons

    def _checks(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """Each with the name of the operator or the network that it is for."""
        for op in self._kernels:
            yield op, functools.partial(self._check_spec, op)
        for network in itertools.starmap(Network, itertools.product(NETWORKS, FLOATS)):
            written = [node for node in network.graph.draft.nodes if node.op.op_name.startswith("_")]
            for node in (*written, *lower(network.graph.draft.program(), Settings(self._device)).nodes):
                if node.op.op_name in self._kernels:
                    yield node.op.op_name, functools.partial(self._check_layer, node, network)
            if self._is_whole:
                yield network.name, functools.partial(self._check_network, network)

    def _check_spec(self, op: str) -> None:
        """Draw an example from each case of the operator's spec; and for tuned kernels, from each other dtype."""
        record = registry.lookup(op)
        templates = [Template(case) for case in cases_in(spec_folders(record), op) if case.outputs]
        is_tuned = any(kernel.priority > 0 for kernel in record.kernels.get("gpu", ()))
        if templates and is_tuned:
            templates += Variants(templates, ()).single(only_dtypes=True)
        for template in templates:
            sizes = dict.fromkeys((size,) * len(template.space.names) for size in _SIZES[: 1 + is_tuned])
            examples = [x for extras in sizes if (x := make(Recipe(template, extras, Flavour.PLAIN, 0), seed=0))]
            for name, example in itertools.product(self._kernels[op], examples):
                self._check_example(example, name)

    def _check_example(self, example: Example, name: str) -> None:
        case, g = example.template.case, example.template.graphs[-1]
        kernels = [next(every_kernel(case.op, ["cpu"])), (self._device, name)]
        try:
            harness = Harness(case, [g], kernels, strict=False)
            ran = harness.examine(example.feeds, example.binding).ran
        except Fault as fault:
            raise Fault(fault.check, f"on {describe(list(example.feeds.values()))}, {fault}") from fault
        if ran == kernels:
            self.agreed[case.op, name] += 1
        elif harness.declined:
            self._why_not[case.op, name] = _reason(harness.declined)

    def _check_layer(self, node: Node, network: Network) -> None:
        """Run one node of a rewritten network by itself, on each of its kernels."""
        g, op, feeds, inputs = Graph(), node.op.op_name, {}, list[Value | None]()
        for index, x in enumerate(node.inputs):
            if x and x.data is None:
                feeds[f"input{index}"] = network.draw(x.type.static_shape, x.type.dtype)
                inputs.append(g.input(f"input{index}", x.type.dtype, x.type.shape))
            else:
                inputs.append(x and g.constant(x.data))
        results = g.apply(node.op, *inputs, outputs=len(node.outputs))
        g.output(*results if isinstance(results, tuple) else [results])
        expected = _on_cpu(g, feeds)
        for name in self._kernels[op]:
            try:
                actual = compile(g, self._device, kernels={op: name}).run(feeds)
            except NoKernelError as error:
                self._why_not[op, name] = _reason(error)
            else:
                _require(list(actual.values()), expected, f"in {network.name}, the kernel {name!r}")
                self.agreed[op, name] += 1

    def _check_network(self, network: Network) -> None:
        """Each run has other feeds, so that a replay cannot pass on what an earlier run left."""
        executable = compile(network.graph, self._device)
        for run in range(1, _RUNS + 1):
            feeds = {name: network.draw(x.shape, x.dtype) for name, x in network.feeds.items()}
            actual, expected = list(executable.run(feeds).values()), _on_cpu(network.graph, feeds)
            _require(actual, expected, f"run {run}", _DEPTH * tolerance_of(network.dtype))
        self.networks["replayed" if "\nReplayed" in executable.explain() else "launched"] += 1


def _builtin_kernels(record: registry.OpRecord) -> list[str]:
    """Their names. An expansion counts only where it is all that a built-in operator has."""
    names = [*dict.fromkeys(kernel.name for kernel in record.kernels.get("gpu", ()) if kernel.is_builtin)]
    has_expansion = registry.origin_of(record.inferer).startswith("opgraph.") and defines(record.inferer, "expand")
    return names or [FORMULA.name] * (has_expansion and not record.name.startswith("_"))


def _on_cpu(g: Graph, feeds: Feeds) -> list[HostArray]:
    return list(compile(g, tuned=False).run(feeds).values())


def _require(
    actual: Sequence[HostArray], expected: Sequence[HostArray], who: str, allowed: float | None = None
) -> None:
    for got, wanted in zip(actual, expected, strict=True):
        if wrong := difference(got, wanted, allowed):
            raise Fault("agreement", f"{who} disagrees with the CPU: {wrong}")


def _reason(error: OpGraphError) -> str:
    """Why a kernel declined, less the names of the node and of the kernel, and the advice."""
    return without_node(error).split(" declined: ", 1)[-1].partition(". Or compile")[0]
