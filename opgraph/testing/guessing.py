"""Makes cases for an operator that has no spec, from the types given or from a guess at what its rule accepts."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opgraph import dtypes
from opgraph.dtypes import DType
from opgraph.errors import InferenceError, OpGraphError, SpecError
from opgraph.infer.signature import Input
from opgraph.registry import OpRecord
from opgraph.testing.attribute_values import attribute_defaults, values_to_try
from opgraph.testing.spec_file import Case, TensorSpec, read_tensor
from opgraph.testing.spec_types import build

_RANKS = (2, 1, 3, 0, 4, 5)
_MOST_RANKS = 4  # that are guessed, of those that the rule accepts
_UNEQUAL_RANKS = ((2, 1), (1, 2))  # of the first input and the others, so that they broadcast
_ATTRIBUTE_GUESSES = 12
_INDEX = re.compile(r"(.*_)?(index|indices|idx|ids?|labels?)")
_MASK = re.compile(r"(.*_)?(mask|cond|condition)")


def with_required_attributes(
    record: OpRecord, given: Mapping[str, Any], cases_for: Callable[[Mapping[str, Any]], list[Case]]
) -> list[Case]:
    """The cases for the first values that will do for the attributes that have no default and were not given."""
    defaults = attribute_defaults(record.inferer)
    missing = [name for name, default in defaults.items() if default is attrs.NOTHING and name not in given]
    options = {name: values for name in missing if (values := values_to_try(record.inferer, name, rank=2))}
    errors: list[OpGraphError] = []
    for guess in itertools.islice(itertools.product(*options.values()), _ATTRIBUTE_GUESSES):
        try:
            return cases_for({**given, **dict(zip(options, guess))})
        except (InferenceError, SpecError) as error:
            errors.append(error)
    raise errors[0]


def typed_cases(op: str, types: Sequence[str], attributes: Mapping[str, Any], outputs: int | None) -> list[Case]:
    """One case; and, unless `outputs` says how many, one more for each optional output."""
    inputs = tuple(read_tensor(text) if text.strip() else None for text in types)
    case = Case(None, op, ", ".join(types), inputs, attributes)

    def asking(count: int) -> Case:
        return attrs.evolve(case, outputs=(TensorSpec("", dtypes.UNKNOWN, None),) * count)

    g = build(asking(outputs) if outputs else case)
    cases = [asking(len(g.outputs))]
    for more in range(1, 1 if outputs else g.draft.nodes[-1].op.optional_outputs + 1):
        with contextlib.suppress(InferenceError):
            build(asking(len(g.outputs) + more))
            cases.append(asking(len(g.outputs) + more))
    return cases


def guessed_cases(record: OpRecord, attributes: Mapping[str, Any], outputs: int | None) -> list[Case]:
    """Types that the rule accepts: a few ranks in the likeliest dtype, and the first of those in the widest."""
    record.inferer(**attributes)  # a missing attribute is no matter of types
    declared = record.inferer.signature.inputs
    every = [input for input in declared for _ in range(1 + input.variadic)]
    required = [input for input in every if not input.optional]
    cases: list[Case] = []
    refusals: list[InferenceError] = []

    def accept(inputs: Sequence[Input], ranks: Sequence[int], dtype: DType, if_related: bool = False) -> bool:
        """With the same sizes for all inputs; and with sizes of their own, if the rule says how those relate."""
        found: list[Case] = []
        for shared in (False,) if if_related else (True, False):
            try:
                typed = typed_cases(record.name, _types(inputs, ranks, dtype, shared), attributes, outputs)
            except InferenceError as error:
                refusals.append(error)
                continue
            if not (found or if_related) or _relates_inputs(typed[0]):
                found += typed
        cases.extend(found)
        return bool(found)

    likely = _likely_dtypes(record)
    for inputs in [required, every] if len(required) < len(every) else [every]:
        for position, dtype in enumerate(likely):
            accepted = (ranks for ranks in _rank_choices(len(inputs)) if accept(inputs, ranks, dtype))
            if found := list(itertools.islice(accepted, _MOST_RANKS)):
                for first, rest in _UNEQUAL_RANKS if len(inputs) > 1 else ():
                    accept(inputs, (first, *[rest] * (len(inputs) - 1)), dtype, if_related=True)
                for other in likely[position + 1 :]:
                    if other in (dtypes.FLOAT64, dtypes.INT64):  # variants have the other dtypes
                        accept(inputs, found[0], other)
                break
    if not cases:
        raise SpecError(
            f"cannot guess input types that {record.name} accepts; give some, as in "
            f'check_op("{record.name}", "float32[N, C]"). The first guess got: {refusals[0]}'
        )
    return list({(case.name, len(case.outputs or ())): case for case in cases}.values())


def _relates_inputs(case: Case) -> bool:
    g = build(case)
    mentioned = [getattr(requirement.condition, "symbols", ()) for requirement in g.requirements]
    return any(sum(not x.type.symbols.isdisjoint(names) for x in g.inputs.values()) > 1 for names in mentioned)


def _likely_dtypes(record: OpRecord) -> list[DType]:
    """Beyond float32 and float64, only those that the operator or one of its kernels names."""
    inputs = record.inferer.signature.inputs
    named = [taken[0] for kernels in record.kernels.values() for kernel in kernels for taken in kernel.dtypes or ()]
    allowed = inputs[0].allowed if inputs else None
    usual = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16, dtypes.INT64, dtypes.INT32, dtypes.UINT8, dtypes.BOOL)
    if not allowed:
        return list(dict.fromkeys([*usual[:2], *named]))
    return [dtype for dtype in dict.fromkeys([*usual, *named, allowed[0]]) if dtype in allowed]


def _rank_choices(count: int) -> Iterator[tuple[int, ...]]:
    """Equal ranks first; then the first input apart from the rest; then any."""
    equal = ((rank,) * count for rank in _RANKS)
    apart = ((first, *(rest,) * (count - 1))[:count] for first in _RANKS for rest in _RANKS)
    return iter(dict.fromkeys([*equal, *apart, *itertools.islice(itertools.product(_RANKS[:5], repeat=count), 625)]))


def _types(inputs: Sequence[Input], ranks: Sequence[int], dtype: DType, shared: bool) -> list[str]:
    """With `shared`, the inputs have the same last sizes. Indices stay within every size of the first input."""
    types, first = [], ", ".join("ABCDE"[: ranks[0]] if inputs else "")
    for index, (input, rank) in enumerate(zip(inputs, ranks)):
        own = likely_dtype(input, dtype) if index else dtype
        is_index = own != dtype and own in dtypes.INDICES
        if not index or (shared and not is_index and rank <= ranks[0]):
            sizes = list("ABCDE"[ranks[0] - rank : ranks[0]])
        else:
            sizes = [f"{letter}{index}" for letter in "ABCDE"[:rank]]
        span = f" in 0..{f'min({first})' if ranks[0] > 1 else first}" if is_index and first else ""
        types.append(f"{own}[{', '.join(sizes)}]{span}")
    return types


def likely_dtype(input: Input, first: DType) -> DType:
    """A dtype for an input, by what it declares, by its name, and by the dtype of the first."""
    by_name = dtypes.INT64 if _INDEX.fullmatch(input.name) else dtypes.BOOL if _MASK.fullmatch(input.name) else first
    options = (by_name, first, dtypes.FLOAT32, dtypes.INT64, *(input.allowed or ()))
    return next(dtype for dtype in options if dtype in (input.allowed or options))
