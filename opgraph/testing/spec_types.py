"""Holds an operator's rule against what a spec's author expects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from opgraph import dims, registry
from opgraph.backends.device import HostArray
from opgraph.builder import Graph, Value
from opgraph.dims import Binding, Facts, Truth
from opgraph.errors import SpecError
from opgraph.ir import Requirement
from opgraph.testing.spec_file import Case, TensorSpec


def build(case: Case, feed_values: bool = False) -> Graph:
    """The case as a graph of one node. Inputs with values are constants, unless those are to be fed."""
    g = Graph()
    specs = {index: spec for index, spec in enumerate(case.inputs) if spec is not None}
    inputs: list[Value | None] = [None] * len(case.inputs)
    for index, spec in specs.items():
        if spec.values is None or feed_values:
            inputs[index] = g.input(f"input{index}", spec.dtype, spec.shape)
    mentioned = dims.symbols_of(
        *(size for spec in specs.values() for size in (*(spec.values or ()), *(spec.span or ())))
    )
    for name in sorted(mentioned - g.draft.knowledge.symbols):
        g.input(f"size {name}", "bool", (name,))
    for condition in case.given:
        g.require(condition)
    for index, spec in specs.items():
        if inputs[index] is None:
            inputs[index] = _constant(g, spec)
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
        span = spec.span and (binding.size(spec.span[0]), binding.size(spec.span[1]))
        return TensorSpec(spec.text, spec.dtype, feed.shape, values, span)

    inputs = tuple(spec and static(spec, feeds[f"input{index}"]) for index, spec in enumerate(case.inputs))
    return attrs.evolve(case, inputs=inputs, given=(), sizes=())


def _constant(g: Graph, spec: TensorSpec) -> Value:
    if not spec.has_formulas:
        return g.constant(spec.array())
    value: Value = g.apply("Reshape", g.constant(list(spec.values or ()), spec.dtype), list(spec.shape or ()))
    return value


def check_types(case: Case, g: Graph) -> None:
    expected, actual, knowledge = case.outputs or (), list(g.outputs.values()), g.draft.knowledge
    if len(expected) != len(actual):
        raise SpecError(f"expected {len(expected)} outputs, but the rule gives {[value.type for value in actual]}")
    for index, (spec, value) in enumerate(zip(expected, actual)):
        shape = value.type.shape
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
            raise SpecError(f"output {index} should be {spec.text}, but the rule gives {value.type}")
        if spec.has_formulas and not value.tensor.is_known:
            raise SpecError(f"output {index} should be {spec.text}, but inference does not know its values")
    _check_conditions("requires", case.requires, [r for r in g.requirements if r.node is not None], case.given)
    _check_conditions("assumes", case.assumes, g.assumptions, case.given)


def unnamed_symbols(case: Case, g: Graph) -> set[str]:
    """The symbols that the case cannot spell, and writes as `?`."""
    sizes = [size for spec in case.inputs if spec for size in (*(spec.shape or ()), *(spec.values or ()))]
    return g.draft.knowledge.symbols - dims.symbols_of(*(size for size in sizes if size is not None))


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
