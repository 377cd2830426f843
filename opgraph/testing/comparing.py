"""Runs a graph on every kernel of an operator, and compares results."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opgraph import dtypes, registry
from opgraph.backends.device import HostArray, find_device
from opgraph.backends.formula import FORMULA
from opgraph.errors import DeviceError
from opgraph.infer.primitive import defines

_TOLERANCE = {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2, dtypes.FLOAT32: 2e-5, dtypes.FLOAT64: 1e-7}


def default_devices() -> list[str]:
    """The CPU, and a GPU: the real one if OPGRAPH_TEST_GPU is set, or else the emulated one if it can run here."""
    if os.environ.get("OPGRAPH_TEST_GPU"):
        return ["cpu", "gpu"]
    try:
        find_device("gpu-emulated")
    except DeviceError:
        return ["cpu"]
    return ["cpu", "gpu-emulated"]


def every_kernel(op: str, devices: Sequence[str]) -> Iterator[tuple[str, str]]:
    """(device, kernel name), with the plainest kernel first."""
    record = registry.lookup(op)
    for device in devices:
        names = [kernel.name for kernel in reversed(record.kernels.get(find_device(device).kind, ()))]
        for name in dict.fromkeys(names + [FORMULA.name] * defines(record.inferer, "expand")):
            yield device, name


def difference(actual: HostArray, expected: HostArray) -> str | None:
    """Where two arrays of one shape differ by more than rounding, if they do. NaN equals NaN."""
    agree: Any = actual == expected
    if actual.dtype in _TOLERANCE:
        tolerance = _TOLERANCE[actual.dtype]
        with np.errstate(all="ignore"):
            agree = np.isclose(actual.astype(float), expected.astype(float), tolerance, tolerance, equal_nan=True)
    if agree.all():
        return None
    index = tuple(np.argwhere(np.logical_not(agree))[0].tolist())
    return f"{actual[index]} instead of {expected[index]} at {list(index)}"
