"""Calls a user's reference function."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any, cast

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.dtypes import DType
from opgraph.infer import Primitive
from opgraph.testing.faults import Fault, describe
from opgraph.testing.harness import Results


def reference_results(
    reference: Callable[..., Any], op: Primitive, inputs: list[HostArray | None], results: Results
) -> Results:
    """What the reference gives, in the dtypes of the `results` where it merely chose another width."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            answer = _call(reference, op, [None if x is None else x.copy() for x in inputs])
            several = isinstance(answer, tuple) or (
                isinstance(answer, list) and (len(results) > 1 or op.variadic_outputs)
            )
            arrays = [np.asarray(array) for array in (answer if several else [answer])]
    except Exception as error:
        if not any(result.size for result in results):  # as for a kernel, there was nothing to compute
            return results
        raise Fault("reference", f"the reference raised {type(error).__name__}: {error}") from error
    if not 0 <= len(arrays) - len(results) <= op.optional_outputs or any(a.dtype not in dtypes.ALL for a in arrays):
        raise Fault("reference", f"the reference returned {describe(arrays)}, but the rule says {describe(results)}")
    given = [x.dtype for x in inputs if x is not None]
    return [_in_dtype(array, result.dtype, given) for array, result in zip(arrays, results)]


def _call(reference: Callable[..., Any], op: Primitive, inputs: list[HostArray | None]) -> Any:
    """It takes the inputs; and perhaps `xp` and `op` before them, like a kernel, or attributes by name."""
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # some built-in functions have no signature
        names = list(inspect.signature(reference).parameters)
    leading = [{"xp": np, "op": op}[name] for name in itertools.takewhile(("xp", "op").__contains__, names)]
    while inputs and inputs[-1] is None and (len(names) < len(leading) + len(inputs) or not leading):
        inputs.pop()
    fields = [field.name for field in attrs.fields(cast(Any, type(op)))]
    keywords = {name: getattr(op, name) for name in fields if name in names[len(leading) + len(inputs) :]}
    return reference(*leading, *inputs, **keywords)


def _in_dtype(array: HostArray, dtype: DType, given: list[DType]) -> HostArray:
    """A float result that kept an input's dtype stays in it: a rule that says another is likely wrong."""
    if array.dtype in dtypes.FLOATS and dtype in dtypes.FLOATS and (array.dtype not in given or dtype in given):
        with np.errstate(all="ignore"):
            return array.astype(dtype)
    if not array.size or (array.dtype in dtypes.INTEGERS and dtype in dtypes.INTEGERS):
        return array.astype(dtype)
    return array
