"""Whether two arrays agree, to a tolerance that depends only on their dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.dtypes import DType

_TOLERANCE = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2, dtypes.FLOAT32: 2e-5, dtypes.FLOAT64: 1e-7}


def tolerance_of(dtype: DType, wanted: float | None = None) -> float:
    """The relative error allowed in a float dtype: its usual one, or the one `wanted` if the dtype can meet that."""
    return _TOLERANCE[dtype] if wanted is None else max(wanted, 4 * float(_info(dtype).eps))


def difference(actual: HostArray, expected: HostArray, tolerance: float | None = None) -> str | None:
    """Where two arrays of one shape differ by more than the tolerance, relative and absolute. NaN equals NaN."""
    agree: Any = actual == expected
    if actual.dtype in dtypes.FLOATS and not agree.all():
        allowed = tolerance_of(actual.dtype, tolerance)
        with np.errstate(all="ignore"):
            agree = np.isclose(actual.astype(float), expected.astype(float), allowed, allowed, equal_nan=True)
    return first_disagreement(actual, expected, agree)


def first_disagreement(actual: HostArray, expected: HostArray, agree: Any) -> str | None:
    """Words for the first element at which `agree` is false, if there is one."""
    if agree.all():
        return None
    index = tuple(np.argwhere(np.logical_not(agree))[0].tolist())
    return f"{actual[index]} instead of {expected[index]} at {list(index)}"


def float_range(dtype: DType) -> tuple[float, float]:
    """The smallest normal number, and the largest finite one."""
    return float(_info(dtype).tiny), float(_info(dtype).max)


def may_overflow(arrays: Iterable[HostArray]) -> bool:
    """Whether a float is so large that a sum or a square may overflow in one order of operations and not another."""
    return any(peak(array) > math.sqrt(float_range(array.dtype)[1]) for array in arrays if array.dtype in dtypes.FLOATS)


def peak(array: HostArray) -> float:
    """The largest finite magnitude, or 0."""
    magnitudes = np.abs(array.astype(float))
    return float(np.max(magnitudes, initial=0, where=np.isfinite(magnitudes)))


def typical(array: HostArray) -> float:
    """The median of the magnitudes that are finite and not 0, or 0."""
    magnitudes = np.abs(array.astype(float)).ravel()
    counted = np.sort(magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)])
    return float(counted[counted.size // 2]) if counted.size else 0.0


@functools.cache
def _info(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
