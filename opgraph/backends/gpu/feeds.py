"""Tells which tensors are on a GPU, without importing CuPy."""

from __future__ import annotations

from typing import Any

_DLPACK_ON_GPU = (2, 13)  # kDLCUDA, and kDLCUDAManaged, which the host could read before the GPU has written it


def home_of(tensor: Any) -> str | None:
    """Return the name of the GPU device that a tensor of any library is on, or None if it is on the host."""
    if hasattr(tensor, "__dlpack_device__"):
        try:
            on_gpu = tensor.__dlpack_device__()[0] in _DLPACK_ON_GPU
        except (BufferError, RuntimeError, TypeError, ValueError):
            return None  # the host's reader then refuses it, with the input's name
    else:
        on_gpu = hasattr(tensor, "__cuda_array_interface__")
    return getattr(tensor, "__opgraph_device__", "gpu") if on_gpu else None
