"""Holds an operator's rule against what a spec's author expects."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

import attrs

from opgraph import dims, registry
from opgraph.backends.device import HostArray
from opgraph.builder import Graph, Value
from opgraph.dims import Binding, Facts, Truth
from opgraph.errors import SpecError
from opgraph.ir import Requirement
from opgraph.testing.spec_file import Case, TensorSpec

MOST_ELEMENTS = 2**27


def build(case: Case, feed_values: bool = False) -> Graph:
    """The case as a graph of one node. Inputs with values are constants, unless those are to be fed."""
    g = Graph()
    specs = {index: spec for index, spec in enumerate(case.inputs) if spec is not None}
    inputs: list[Value | None] = [None] * len(case.inputs)
    for index, spec in specs.items():
        if spec.values is None or feed_values:
            inputs[index] = g.input(f"input{index}", spec.dtype, spec.shape)
    # Both graphs of a case get these inputs, so that the same feeds serve both.
    declared = {name for i, spec in specs.items() if spec.values is None for name in g[f"input{i}"].type.symbols}
    for name in sorted({name for spec in specs.values() for name in spec.symbols} - declared):
        g.input(f"size {name}", "bool", (name,))
    for condition in case.given:
        g.require(condition)
    for index, spec in specs.items():
        if inputs[index] is None:
            inputs[index] = _constant(g, spec)
        elif spec.values is not None:
            _check_count(g, spec, g[f"input{index}"])
    op = registry.lookup(case.op).inferer(**case.attributes)
    asks = case.outputs and (op.optional_outputs or op.variadic_outputs)
    results = g.apply(op, *inputs, name="node", outputs=len(case.outputs or ()) if asks else None)
    g.output(**{f"output{i}": value for i, value in enumerate(results if isinstance(results, tuple) else [results])})
    return g


def input_specs(case: Case) -> dict[str, TensorSpec]:
    """By the names that `build` gives them."""
    return {f"input{index}": spec for index, spec in enumerate(case.inputs) if spec is not None}


def build_both(case: Case) -> list[Graph]:
    """Also with its values fed, if it has any: a kernel then runs even where inference could compute the result."""
    has_values = any(spec.values is not None for spec in input_specs(case).values())
    return [build(case), *([build(case, feed_values=True)] if has_values else [])]


def at_sizes(case: Case, binding: Binding, feeds: Mapping[str, HostArray]) -> Case:
    """The case with the shapes of these feeds, and no symbol."""

    def static(spec: TensorSpec, feed: HostArray) -> TensorSpec:
        values = None if spec.values is None else tuple(feed.ravel().tolist())
        return TensorSpec(spec.text, spec.dtype, feed.shape, values, spec.bounds(binding))

    inputs = tuple(spec and static(spec, feeds[f"input{index}"]) for index, spec in enumerate(case.inputs))
    return attrs.evolve(case, inputs=inputs, given=(), sizes=())


def _constant(g: Graph, spec: TensorSpec) -> Value:
    if not spec.has_formulas:
        return g.constant(spec.array())
    value: Value = g.apply("Reshape", g.constant(list(spec.values or ()), spec.dtype), list(spec.shape or ()))
    return value


def _check_count(g: Graph, spec: TensorSpec, fed: Value) -> None:
    count = len(spec.values or ())
    if fed.type.shape is None or not g.draft.knowledge.facts.proves(math.prod(fed.type.shape) == count):
        raise SpecError(f"{spec.text!r:.200} has {count} values, so its sizes must be numbers")


def check_runnable(g: Graph, binding: Binding) -> None:
    """Raise a SpecError if a case's tensors are too large to make at these sizes."""
    for value in (*g.inputs.values(), *g.outputs.values()):
        if math.prod(max(binding.size(s), 1) for s in value.type.shape or () if binding.covers(s)) > MOST_ELEMENTS:
            raise SpecError(
                f"{value.type} is too large to run: a tensor of a spec has at most {MOST_ELEMENTS:,} elements; "
                "give its sizes names, and they are run small"
            )


def check_types(case: Case, g: Graph) -> None:
    """Raise a SpecError unless the rule gave the types, requirements and assumptions that the case lists."""
    expected, actual, knowledge = case.outputs or (), list(g.outputs.values()), g.draft.knowledge
    if len(expected) != len(actual):
        raise SpecError(f"expected {len(expected)} outputs, but the rule gives {[value.type for value in actual]}")
    for index, (spec, value) in enumerate(zip(expected, actual)):
        shape, strangers = value.type.shape, sorted(spec.symbols - knowledge.symbols)
        if spec.shape is None or shape is None:
            matches = spec.shape is shape
        else:
            matches = len(shape) == len(spec.shape) and all(
                bool(dims.symbols_of(size) & unnamed_symbols(case, g))
                if said is None
                else knowledge.facts.proves(said == size)
                for said, size in zip(spec.shape, shape)
            )
        if not matches or spec.dtype != value.dtype:
            hints = [f"; {name} is no size of an input, and an unknown is written ?{name}" for name in strangers]
            raise SpecError(
                f"output {index} should be {spec.text}, but the rule gives {value.type}{''.join(hints[:1])}"
            )
        for name in strangers:
            raise SpecError(f"output {index} is {spec.text}, but {name} is no size of an input")
        if spec.has_formulas and not value.tensor.is_known:
            raise SpecError(f"output {index} should be {spec.text}, but inference does not know its values")
    _check_shared_unknowns(expected, actual, knowledge.facts)
    _check_conditions("requires", case.requires, [r for r in g.requirements if r.node is not None], case.given)
    _check_conditions("assumes", case.assumes, g.assumptions, case.given)


def _check_shared_unknowns(expected: Sequence[TensorSpec], actual: Sequence[Value], facts: Facts) -> None:
    """Sizes that are written `?K` must be provably equal where the names are the same, and only there."""
    named = [(name, value.shape[axis]) for spec, value in zip(expected, actual) for axis, name in spec.unknowns.items()]
    for (name, size), (other_name, other_size) in itertools.combinations(named, 2):
        if facts.proves(size == other_size) != (name == other_name):
            claim = f"each ?{name} should be one size" if name == other_name else f"?{name} and ?{other_name} differ"
            raise SpecError(f"{claim}, but the rule gives {[value.type for value in actual]}")


def unnamed_symbols(case: Case, g: Graph) -> set[str]:
    """The symbols that the case cannot spell, and writes as `?`."""
    return g.draft.knowledge.symbols.difference(*(spec.symbols for spec in case.inputs if spec))


def _check_conditions(
    key: str, expected: Sequence[Truth] | None, actual: Sequence[Requirement], given: Sequence[Truth]
) -> None:
    """The two lists must say the same, in whatever words."""
    if expected is None:
        return
    found = [entry.condition for entry in actual]
    for premises, conclusions in ((expected, found), (found, expected)):
        facts = Facts()
        for premise in (*given, *premises):
            facts.add(premise)
        if not all(map(facts.proves, conclusions)):
            raise SpecError(f"{key} says {list(expected)}, but the rule {key} {found}")
