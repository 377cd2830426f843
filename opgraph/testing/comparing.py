"""When two results agree."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.dtypes import DType

_TOLERANCE = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2, dtypes.FLOAT32: 2e-5, dtypes.FLOAT64: 1e-7}


def difference(actual: HostArray, expected: HostArray, noise: float = 0) -> str | None:
    """Where two arrays of one shape differ by more than rounding, if they do. NaN equals NaN.

    Floats may also differ by `noise`. If that is infinite, they are not compared.
    """
    agree: Any = actual == expected
    if actual.dtype in _TOLERANCE and not agree.all():
        if noise == math.inf:
            return None
        tolerance = _TOLERANCE[actual.dtype]
        with np.errstate(all="ignore"):
            agree = np.isclose(
                actual.astype(float), expected.astype(float), tolerance, max(tolerance, noise), equal_nan=True
            )
    if agree.all():
        return None
    index = tuple(np.argwhere(np.logical_not(agree))[0].tolist())
    return f"{actual[index]} instead of {expected[index]} at {list(index)}"


def float_range(dtype: DType) -> tuple[float, float]:
    """The smallest normal number, and the largest finite one."""
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return float(info.tiny), float(info.max)


def rounding_noise(arrays: Iterable[HostArray]) -> float:
    """How far the order of sums may move a result, given the magnitude and the number of the floats involved.

    It is infinite if one of them is so large that a sum or a square may overflow in one order and not in another.
    """
    noise = 0.0
    for array in arrays:
        if array.dtype in _TOLERANCE:
            magnitudes = np.abs(array.astype(float))
            peak = float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))
            if peak > math.sqrt(float_range(array.dtype)[1]):
                return math.inf
            noise = max(noise, _TOLERANCE[array.dtype] * max(peak / 2, 1) * max(math.sqrt(array.size) / 16, 1))
    return noise
