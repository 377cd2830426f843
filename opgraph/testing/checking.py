"""`check_op`: holds an operator's rule, kernels and gradient against each other."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from attrs import evolve

from opgraph import registry
from opgraph.errors import RegistryError, SpecError
from opgraph.infer import Primitive
from opgraph.ir import TensorType
from opgraph.testing.attribute_values import attribute_defaults
from opgraph.testing.checker import Checker
from opgraph.testing.controls import Controls
from opgraph.testing.finding import find_cases
from opgraph.testing.spec_text import tensor_text
from opgraph.testing.verdicts import Report

InputType: TypeAlias = str | TensorType | np.ndarray[Any, Any] | None
_Path: TypeAlias = str | os.PathLike[str]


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
    tolerance: float | None = None,
    skip: str | Sequence[str] = (),
    surrogate: str | Callable[..., Any] | None = None,
) -> Report:
    """Try an operator on drawn sizes and awkward values, and raise a `CheckError` with the smallest failure.

    `op` is a name, a class, or an instance with its attributes. Give a type for each input, as in a spec:
    `check_op("Take", "float32[N, C]", "int64[K] in 0..N")`. With none, the operator's specs are used, or else a guess.
    `reference` is a NumPy function of the inputs that gives the right results. The same seed draws the same examples.

    The other dtypes that it declares, its optional inputs and the attributes that are not given are tried too.
    `tolerance` is the relative error allowed, and `skip` names checks to leave out. A `surrogate` is a function of the
    inputs, or an operator's name, whose slopes the gradient must have in place of the operator's own.
    """
    __tracebackhide__ = True
    name, attributes = _name_and_attributes(op, attrs or {})
    for key, value, least in (("examples", examples, 1), ("seed", seed, 0), ("outputs", outputs or 1, 1)):
        if not isinstance(value, int) or value < least:
            raise SpecError(f"{key} must be an int of at least {least}, not {value!r}")
    if reference is not None and not callable(reference):
        raise SpecError(f"reference must be a function of the inputs, not {reference!r:.80}")
    texts = [_type_text(type) for given in (*types, inputs) for type in _several(given)]
    controls = Controls(tolerance, skip, surrogate)
    checker = Checker(name, None if devices is None else _several(devices), reference, attributes)
    paths = None if specs is None else [Path(path) for path in _several(specs)]
    found = find_cases(name, texts, attributes, outputs, paths)
    cases = [evolve(case, controls=controls.over(case.controls)) for case in found.cases]
    if error := checker.run(cases, examples, seed):
        error.specs = found.specs
        raise error from error.__cause__
    return checker.report(found)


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
    names = () if op is inferer else vars(op).get("_given", attribute_defaults(inferer))  # a loaded one has them all
    return inferer.op_name, {name: getattr(op, name) for name in names} | dict(given)


def _type_text(type: Any) -> str:
    if isinstance(type, np.ndarray):
        return tensor_text(type)
    if not isinstance(type, str | TensorType | None):
        hint = "; pass a function as reference=" * callable(type)
        raise SpecError(f"an input is a type such as 'float32[N, C]', an array or None, not {type!r:.80}{hint}")
    return "" if type is None else str(type)
