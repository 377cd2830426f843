"""Calls a user's reference or surrogate function."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.dtypes import DType
from opgraph.infer import Primitive
from opgraph.testing.comparing import tolerance_of
from opgraph.testing.faults import Fault, describe
from opgraph.testing.widening import converted

_Inputs = Sequence[HostArray | None]


class ReferenceFailed(Fault):
    """The reference gave nothing that can be compared, so the kernels may well be right."""


def reference_results(
    reference: Callable[..., Any],
    op: Primitive,
    inputs: _Inputs,
    results: Sequence[HostArray],
    wide: bool = False,
    is_variant: bool = False,
) -> list[HostArray]:
    """What the reference gives, in the dtypes of the `results` where it merely chose another width.

    It gets its floats as float64 if `wide`, and also if it cannot take halves, as much of NumPy cannot. For a
    variant, it may have been written for other dtypes: an answer in one of those is no answer.
    """
    given = [] if wide else [x.dtype for x in inputs if x is not None]
    try:
        widened = [converted(x, dtypes.FLOAT64) for x in inputs] if wide else inputs
        arrays = call_with_inputs(reference, op, widened, several=len(results) > 1 or op.variadic_outputs)
    except Exception as error:
        if not any(result.size for result in results):  # as for a kernel, there was nothing to compute
            return list(results)
        if any(dtype in dtypes.HALVES for dtype in given):
            return reference_results(reference, op, inputs, results, True, is_variant)
        raise ReferenceFailed("reference", f"the reference raised {type(error).__name__}: {error}") from error
    if not 0 <= len(arrays) - len(results) <= op.optional_outputs or any(a.dtype not in dtypes.STORED for a in arrays):
        what = f"the reference returned {describe(arrays)}, but the rule says {describe(results)}"
        raise ReferenceFailed("reference", what)
    if is_variant and not wide and any(map(_is_for_other_dtypes, arrays, results)):
        raise ReferenceFailed("reference", f"the reference returned {describe(arrays)}")
    return [_in_dtype(array, result.dtype, given) for array, result in zip(arrays, results)]


def call_with_inputs(function: Callable[..., Any], op: Primitive, given: _Inputs, several: bool) -> list[HostArray]:
    """Its results. It takes the inputs; and perhaps `xp` and `op` before them, like a kernel, or attributes by name."""
    names, inputs = list(_parameters(function)), [None if x is None else x.copy() for x in given]
    leading = [{"xp": np, "op": op}[name] for name in itertools.takewhile(("xp", "op").__contains__, names)]
    needed = sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in _input_parameters(function, op))
    while len(inputs) > needed and inputs[-1] is None:
        inputs.pop()
    fields = [field.name for field in attrs.fields(cast(Any, type(op)))]
    keywords = {name: getattr(op, name) for name in fields if name in names[len(leading) + len(inputs) :]}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        answer = function(*leading, *inputs, **keywords)
        is_several = isinstance(answer, tuple) or (isinstance(answer, list) and several)
        return [np.asarray(array) for array in (answer if is_several else [answer])]


def can_see(function: Callable[..., Any], attribute: str) -> bool:
    """Whether the function is told the value of an attribute."""
    names = list(_parameters(function))
    return attribute in names or "op" in names[:2]


def can_take(function: Callable[..., Any], op: Primitive, count: int) -> bool:
    """Whether the function has parameters for so many inputs. A ufunc would take one more for its output."""
    if isinstance(function, np.ufunc):
        return count <= function.nin
    parameters = _input_parameters(function, op)
    return count <= len(parameters) or any(p.kind == p.VAR_POSITIONAL for p in parameters)


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):  # some built-in functions have no signature
        return inspect.signature(function).parameters
    return {}


def _input_parameters(function: Callable[..., Any], op: Primitive) -> list[inspect.Parameter]:
    others = {"xp", "op", *attrs.fields_dict(cast(Any, type(op)))}
    return [p for p in _parameters(function).values() if p.kind <= p.VAR_POSITIONAL and p.name not in others]


def _is_for_other_dtypes(array: HostArray, result: HostArray) -> bool:
    """Whether a float answer is too coarse for the result, or stands for one that is no float."""
    if array.dtype not in dtypes.FLOATS:
        return False
    return result.dtype not in dtypes.FLOATS or tolerance_of(array.dtype) > tolerance_of(result.dtype)


def _in_dtype(array: HostArray, dtype: DType, given: list[DType]) -> HostArray:
    """A float result that kept an input's dtype stays in it: a rule that says another is likely wrong."""
    if array.dtype in dtypes.FLOATS and dtype in dtypes.FLOATS and (array.dtype not in given or dtype in given):
        with np.errstate(all="ignore"):
            return array.astype(dtype)
    if not array.size or (array.dtype in dtypes.INTEGERS and dtype in dtypes.INTEGERS):
        return array.astype(dtype)
    return array
