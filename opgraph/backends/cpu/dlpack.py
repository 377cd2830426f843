"""Reads other libraries' tensors through DLPack, also in bfloat16, which NumPy itself refuses."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.dtypes import BFLOAT16

_UNSIGNED, _BRAIN_FLOAT = 1, 4  # DLDataTypeCode
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _AsUint16:
    """Exports a bfloat16 tensor's memory as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._capsule = tensor.__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(self._capsule, b"dltensor"))
        self.was_bfloat16 = (head.code, head.bits) == (_BRAIN_FLOAT, 16)
        if self.was_bfloat16:
            head.code = _UNSIGNED

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


def exportable(tensor: Any) -> Any:
    """Returns the tensor, or a copy of it, whose memory holds the values that it stands for. Raises BufferError.

    PyTorch exports a lazily negated view without its sign, and a tensor that has no memory as a null pointer, for
    which NumPy makes an array of garbage.
    """
    if not hasattr(tensor, "resolve_neg"):
        return tensor
    try:
        has_memory = tensor.untyped_storage().data_ptr() or not tensor.numel()
    except RuntimeError:
        has_memory = False
    if not has_memory:
        raise BufferError("it has no dense memory of its own; make it an ordinary tensor first")
    return tensor.resolve_neg()


def from_dlpack(tensor: Any) -> HostArray:
    """Returns a NumPy view of another library's tensor in host memory."""
    tensor = exportable(tensor)
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        relabelled: Any = _AsUint16(tensor)
        if not relabelled.was_bfloat16:
            raise
        return np.from_dlpack(relabelled).view(BFLOAT16)
