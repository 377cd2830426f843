"""Which kernels there are to compare, and when two results agree."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opgraph import dtypes, registry
from opgraph.backends.device import HostArray, find_device
from opgraph.backends.formula import FORMULA
from opgraph.dtypes import DType
from opgraph.infer.primitive import defines

_TOLERANCE = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2, dtypes.FLOAT32: 2e-5, dtypes.FLOAT64: 1e-7}


def default_devices() -> list[str]:
    """The CPU, and a GPU: the real one if OPGRAPH_TEST_GPU is set, or else the emulated one."""
    return ["cpu", "gpu" if os.environ.get("OPGRAPH_TEST_GPU") else "gpu-emulated"]


def every_kernel(op: str, devices: Sequence[str]) -> Iterator[tuple[str, str]]:
    """(device, kernel name), with the plainest kernel first."""
    record = registry.lookup(op)
    for device in devices:
        names = [kernel.name for kernel in reversed(record.kernels.get(find_device(device).kind, ()))]
        for name in dict.fromkeys(names + [FORMULA.name] * defines(record.inferer, "expand")):
            yield device, name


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
