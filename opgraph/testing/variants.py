"""Makes more cases from those given: with the other declared dtypes, optional inputs and values of attributes."""

from __future__ import annotations

import functools
import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import attrs

from opgraph import dims, dtypes, registry
from opgraph.builder import Graph
from opgraph.dims import Expr
from opgraph.dtypes import DType
from opgraph.errors import InferenceError, OpGraphError, SpecError, UnsupportedError
from opgraph.executor import compile
from opgraph.infer.attributes import format_value, identity_of
from opgraph.infer.signature import Input
from opgraph.ir.types import format_shape
from opgraph.testing.attribute_values import attribute_defaults, is_axis, values_to_try
from opgraph.testing.examples import Change, Recipe, Template, make
from opgraph.testing.faults import Fault, python_error, without_origin
from opgraph.testing.feeds import Flavour
from opgraph.testing.guessing import likely_dtype
from opgraph.testing.recipes import unequal_sizes
from opgraph.testing.spec_file import Case, TensorSpec, read_tensor

_BASES_TRIED = 6  # for one change, before it counts as refused
_REFUSALS = (ValueError, AssertionError, NotImplementedError)  # a rule that raises one of these means to


class Variants:
    """`given` names the attributes that stay as they are, besides those that a spec's case sets."""

    def __init__(self, bases: Sequence[Template], given: Collection[str]) -> None:
        self._bases = sorted(bases, key=_usefulness, reverse=True)
        self._given = given
        self._record = registry.lookup(bases[0].case.op)
        self._inputs: Sequence[Input] = self._record.inferer.signature.inputs
        self._accepted: list[Change] = []
        self.refused: dict[Change, str] = {}  # and why

    def single(self, only_dtypes: bool = False) -> list[Template]:
        """One for each change that some case accepts. A rule that crashes on one raises a Fault."""
        templates = []
        others = () if only_dtypes else (*self._input_changes(), *self._attribute_changes())
        for change in (*self._dtype_changes(), *others):
            errors: list[OpGraphError] = []
            bases = [base for base in self._bases if change.check not in base.case.controls.skip]
            for base in bases:
                if len(errors) < _BASES_TRIED and (template := self._changed(base, change, errors)):
                    templates.append(template)
                    self._accepted.append(change)
                    break
            else:
                for error in errors if change.must_work else ():
                    if (raised := python_error(error)) and not isinstance(raised, _REFUSALS):
                        raise Fault("types", f"with {change.label}, {without_origin(error)}") from error
                if bases:
                    self.refused[change] = without_origin(errors[0]) if errors else "no case could be given it"
        return templates

    def combined(self, count: int, seed: int) -> list[Template]:
        """Up to so many that each have several of the changes that `single` found to be accepted."""
        rng, templates = random.Random(seed), {}
        by_subject: dict[str, list[Change]] = {}
        for change in self._accepted:
            by_subject.setdefault(change.subject, []).append(change)
        for _ in range(count if len(by_subject) + len(self._bases) > 2 else 0):
            base = template = rng.choice(self._bases)
            for changes in by_subject.values():
                change = rng.choice(changes)
                if rng.random() < 0.6 and change.check not in base.case.controls.skip:
                    template = self._changed(template, change, []) or template
            if template is not base:
                templates[template.case.name] = template
        return list(templates.values())

    def undrawn(self) -> list[str]:
        """The attributes that keep their defaults in every case, because nothing says what else they may be."""
        inferer = self._record.inferer
        set_somewhere = {name for base in self._bases for name in base.case.attributes}
        names = [name for name in attribute_defaults(inferer) if name not in set_somewhere and name not in self._given]
        return [name for name in names if not values_to_try(inferer, name, 2)]

    def _changed(self, base: Template, change: Change, errors: list[OpGraphError]) -> Template | None:
        """Where a change leaves a choice, the first case that also runs; or, if none does, the first."""
        accepted = []
        for case in change.apply(base.case):
            try:
                template = base.varied(attrs.evolve(case, name=f"{case.name}, {change.label}"), change)
            except (InferenceError, SpecError, UnsupportedError) as error:
                errors.append(error)
                continue
            if change.check != "optional inputs" or _runs(template):
                return template
            accepted.append(template)
        return next(iter(accepted), None)

    def _dtype_changes(self) -> Iterator[Change]:
        """Each dtype that an input declares, or that a kernel names for the first."""
        kernels = [kernel for listed in self._record.kernels.values() for kernel in listed]
        named = [signature[0] for kernel in kernels for signature in kernel.dtypes or () if signature]
        for index, input in enumerate(self._inputs):
            if input.group in (None, input.name):
                specs = [base.case.inputs[index] for base in self._bases if index < len(base.case.inputs)]
                seen = {spec.dtype for spec in specs if spec}
                for dtype in dict.fromkeys(input.allowed or (named if index == 0 else ())):
                    if seen and dtype not in seen:
                        apply = functools.partial(self._in_dtype, index, dtype)
                        yield Change("other dtypes", f"dtype of {input.name}", f"{input.name} as ", dtype.name, apply)

    def _in_dtype(self, index: int, dtype: DType, case: Case) -> Iterator[Case]:
        """The first input takes along all others of its dtype, if it can. Any input takes along its group."""
        if index >= len(case.inputs) or (old := case.inputs[index]) is None or old.dtype == dtype:
            return
        declared = [self._record.inferer.signature.input_at(i) for i in range(len(case.inputs))]
        group = {
            i for i, input in enumerate(declared) if input is declared[index] or input.group == declared[index].name
        }
        alike = {
            i
            for i, (input, spec) in enumerate(zip(declared, case.inputs))
            if spec and spec.dtype == old.dtype and dtype in (input.allowed or [dtype])
        }
        for chosen in dict.fromkeys(map(frozenset, [group | alike, group] if index == 0 else [group])):
            inputs = [_retyped(spec, dtype) if spec and i in chosen else spec for i, spec in enumerate(case.inputs)]
            if inputs.count(None) == case.inputs.count(None):
                yield attrs.evolve(case, inputs=tuple(inputs))

    def _input_changes(self) -> Iterator[Change]:
        """A loop with no bound may never end, so an operator that holds a graph keeps the inputs that it has."""
        has_subgraph = any(isinstance(value, Graph) for value in self._bases[0].case.attributes.values())
        for index, input in enumerate(self._inputs):
            specs = [base.case.inputs[index] if index < len(base.case.inputs) else None for base in self._bases]
            if input.optional and all(specs) and not has_subgraph:
                yield Change("optional inputs", input.name, "no ", input.name, functools.partial(_without, index))
            elif input.optional and not any(specs):
                apply = functools.partial(_with, index, input)
                yield Change("optional inputs", input.name, "the input ", input.name, apply, must_work=False)
            elif input.variadic:
                counts = {len(base.case.inputs) - index for base in self._bases}
                for count in sorted({int(index == 0), 1, 3} - counts):
                    apply = functools.partial(_repeated, index + count)
                    yield Change(
                        "optional inputs", input.name, f"len({input.name})=", str(count), apply, must_work=False
                    )

    def _attribute_changes(self) -> Iterator[Change]:
        inferer, rank = self._record.inferer, _rank(self._bases[0].case)
        for name in attribute_defaults(inferer):
            seen = {identity_of(getattr(base.op, name)) for base in self._bases}
            for value in () if name in self._given else values_to_try(inferer, name, rank):
                if identity_of(value) not in seen:
                    is_choice = is_axis(name) or isinstance(value, bool | str)
                    apply = functools.partial(self._with_attribute, name, value)
                    yield Change("attributes", name, f"{name}=", format_value(value), apply, must_work=is_choice)

    def _with_attribute(self, name: str, value: Any, case: Case) -> Iterator[Case]:
        if case.path and name in case.attributes:
            return
        inputs: Sequence[TensorSpec | None] | None = case.inputs
        if is_axis(name) and value is not None:
            axes = value if isinstance(value, tuple) else (value,)
            inputs = _for_any_axis(case) if all(-_rank(case) <= axis < _rank(case) for axis in axes) else None
        if inputs is not None:
            yield attrs.evolve(case, inputs=tuple(inputs), attributes={**case.attributes, name: value})


def _rank(case: Case) -> int:
    return len(case.inputs[0].shape or ()) if case.inputs and case.inputs[0] else 0


def _usefulness(template: Template) -> tuple[bool, ...]:
    """A case with free sizes and values, and with several axes, shows the most."""
    specs = [spec for spec in template.case.inputs if spec]
    is_ranked = all(spec.shape is not None for spec in specs)
    is_empty = any(isinstance(size, int) and size == 0 for spec in specs for size in spec.shape or ())
    has_values = any(spec.values is not None and spec.dtype in dtypes.FLOATS for spec in specs)
    is_symbolic, rank = bool(template.space.names), _rank(template.case)
    return is_ranked, not is_empty, is_symbolic, not has_values, rank == 3, rank > 1, rank > 0


def _runs(template: Template) -> bool:
    example = make(Recipe(template, unequal_sizes(template), Flavour.POSITIVE, 0), seed=0)
    try:
        return example is not None and bool(compile(template.graphs[-1], tuned=False).run(example.feeds))
    except OpGraphError:
        return False


def _retyped(spec: TensorSpec, dtype: DType) -> TensorSpec | None:
    """None if the dtype cannot hold its values or its range."""
    if spec.span and dtype in dtypes.UNSIGNED and isinstance(spec.span[0], Expr):
        return None
    try:
        return read_tensor(f"{dtype}{spec.text[spec.text.index('[') :]}")
    except SpecError:
        return None


def _without(index: int, case: Case) -> Iterator[Case]:
    if index < len(case.inputs) and case.inputs[index]:
        yield attrs.evolve(case, inputs=(*case.inputs[:index], None, *case.inputs[index + 1 :]))


def _with(index: int, input: Input, case: Case) -> Iterator[Case]:
    """An input that the case does not mention, with one of the sizes of the others, or with all of them."""
    others = [spec for spec in case.inputs if spec and spec.shape is not None and None not in spec.shape]
    if index < len(case.inputs) or not others:
        return
    dtype = likely_dtype(input, others[0].dtype)
    sizes = [size for spec in others for size in reversed(spec.shape or ())]
    shapes = [*((size,) for size in sizes[:1]), others[0].shape, *((size,) for size in sizes), (), (1,)]
    for shape in dict.fromkeys(map(format_shape, shapes)):
        added = read_tensor(f"{dtype}{shape}" + " in 0..1" * (dtype in dtypes.INDICES))
        yield attrs.evolve(case, inputs=(*case.inputs, *[None] * (index - len(case.inputs)), added))


def _repeated(count: int, case: Case) -> Iterator[Case]:
    """With so many inputs: fewer, or the last one again."""
    if case.inputs:
        yield attrs.evolve(case, inputs=(*case.inputs, *case.inputs[-1:] * count)[:count])


def _for_any_axis(case: Case) -> list[TensorSpec | None] | None:
    """The inputs, with indices that stay within every size of the first. None if the case lists its indices."""
    inputs = list(case.inputs)
    sizes: Sequence[Any] = inputs[0].shape or () if inputs and inputs[0] else ()
    for index, spec in enumerate(inputs):
        if index and spec and spec.dtype in dtypes.INDICES and (spec.span or spec.values is not None):
            if spec.values is not None or any(size is None for size in sizes) or not sizes:
                return None
            assert spec.span is not None
            low, high = spec.span
            if isinstance(high, Expr) or all(isinstance(size, int) for size in sizes):
                least = dims.minimum(high, *sizes)  # type: ignore[arg-type]
                low = low if isinstance(low, int) and low >= 0 else -least
                inputs[index] = read_tensor(f"{spec.text[: spec.text.index(']') + 1]} in {low}..{least}")
    return inputs
