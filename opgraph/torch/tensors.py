"""PyTorch's tensors, dtypes and devices, and opgraph's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from opgraph.backends.device import Array
from opgraph.dtypes import BFLOAT16, DType, as_dtype
from opgraph.errors import FeedError
from opgraph.executor import Executable

_DEVICES = {"cpu": "cpu", "cuda": "gpu"}


def dtype_of(tensor: torch.Tensor) -> DType:
    return as_dtype(str(tensor.dtype).removeprefix("torch."))


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def device_of(tensors: Iterable[torch.Tensor]) -> torch.device:
    """Where the results of an operation on these tensors belong: beside any that is not on the host."""
    return next((x.device for x in tensors if x.device.type != "cpu"), torch.device("cpu"))


def device_name(device: torch.device) -> str:
    """opgraph's name for a device."""
    if device.type not in _DEVICES:
        raise FeedError(f"opgraph takes PyTorch tensors on {' and '.join(_DEVICES)}, not on {device}")
    return _DEVICES[device.type]


def run(executable: Executable, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The executable's results. No tensor is copied on its way in or out, unless it is strided."""
    return [_as_tensor(result) for result in executable.call([x.detach() for x in tensors])]


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:  # which NumPy's DLPack does not know
        return _as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if not array.size:  # NumPy gives it strides of 0, and PyTorch's compilers expect the usual ones
        return torch.from_dlpack(array).new_empty(array.shape)
    return torch.from_dlpack(array)
