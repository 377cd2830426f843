"""How the stand-ins for NVIDIA's libraries reach memory: by raw addresses and strides, as the real ones do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.dtypes import FLOAT32, DType
from opgraph.testing.emulator.addresses import EmulationError, memory_at


def tensor_at(address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], alignment: int) -> HostArray:
    """Return the tensor at an address. Its strides are in elements."""
    if address % alignment:
        raise EmulationError(f"the address {address:#x} is not aligned to {alignment} bytes, as the library was told")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = memory_at(address, span * dtype.itemsize).view(dtype)
    return np.lib.stride_tricks.as_strided(memory, shape, [stride * dtype.itemsize for stride in strides])


def scribble(workspace: int, size: int) -> None:
    """Overwrite a workspace, so that one which overlaps a tensor shows in the result."""
    if size:
        memory_at(workspace, size).fill(0xFF)


def as_tf32(x: HostArray) -> HostArray:
    """Return float32 values rounded to 10 bits of mantissa."""
    rounded = ((x.view(np.uint32) + np.uint32(0x1000)) & np.uint32(0xFFFFE000)).view(FLOAT32)
    return np.where(np.isnan(x), x, rounded)
