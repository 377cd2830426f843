"""Which devices and kernels there are to compare."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from opgraph import registry
from opgraph.backends.device import find_device
from opgraph.backends.formula import FORMULA
from opgraph.infer.primitive import defines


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
