"""DLPack tensors as NumPy arrays, bfloat16 included, which NumPy itself refuses."""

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


def from_dlpack(tensor: Any) -> HostArray:
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        relabelled: Any = _AsUint16(tensor)
        if not relabelled.was_bfloat16:
            raise
        return np.from_dlpack(relabelled).view(BFLOAT16)
