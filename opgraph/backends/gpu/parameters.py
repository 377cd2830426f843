"""A CUDA kernel's parameters, and the check of an argument against one. CuPy makes no such check."""

from __future__ import annotations

import functools
import re
from typing import Any

import attrs
import numpy as np

from opgraph import dtypes
from opgraph.backends.device import Array, HostArray
from opgraph.backends.gpu.flags import ErrorFlag
from opgraph.dtypes import DType


class Mismatch(Exception):
    """An argument does not fit its parameter. The message says what is needed, and the launcher adds what came."""


@attrs.frozen
class Parameter:
    """The type of one parameter of a CUDA kernel."""

    kind: str  # NumPy's letter for a number; "E" for bfloat16, "!" for og::ErrorFlag, and "V" for anything else
    size: int  # for a pointer, the alignment
    is_pointer: bool
    is_constant: bool

    @functools.cached_property
    def dtype(self) -> DType | None:
        if self.kind in "!V":
            return None
        return dtypes.BFLOAT16 if self.kind == "E" else np.dtype(f"{self.kind}{self.size}")

    def __str__(self) -> str:
        name = "ErrorFlag" if self.kind == "!" else self.dtype or ("void" if self.is_pointer else "struct")
        return f"{'const ' * self.is_constant}{name}{'*' * self.is_pointer}"

    def accept(self, argument: Any, array_type: type) -> Array | HostArray | ErrorFlag | None:
        """Return the argument as CuPy takes it, or raise Mismatch. A number becomes a one-element NumPy array."""
        if self.kind == "!":
            if not (self.is_pointer and isinstance(argument, ErrorFlag | None)):
                raise Mismatch("an ErrorFlag or None, taken by pointer")
            return argument
        if self.is_pointer:
            return None if argument is None else self._array(argument, array_type)
        return self._struct(argument) if self.dtype is None else self._number(argument, self.dtype)

    def _array(self, argument: Any, array_type: type) -> Array:
        array: Array = argument
        if not isinstance(argument, array_type):
            raise Mismatch("a device array or None")
        if self.dtype is not None and array.dtype != self.dtype:
            raise Mismatch(f"an array of {self.dtype}")
        if not array.flags.c_contiguous:
            raise Mismatch("a C-contiguous array, since a kernel sees no strides")
        if array.size and array.data.ptr % self.size:
            raise Mismatch(f"an array aligned to {self.size} bytes")
        return array

    def _struct(self, argument: Any) -> HostArray:
        if not isinstance(argument, np.ndarray | np.void) or argument.nbytes != self.size:
            raise Mismatch(f"a NumPy record or array of {self.size} bytes")
        return np.frombuffer(argument.tobytes(), f"V{self.size}")

    def _number(self, argument: Any, dtype: DType) -> HostArray:
        python_types = (bool,) if dtype == dtypes.BOOL else (int, float) if dtype in dtypes.FLOATS else (int,)
        if type(argument) not in (*python_types, dtype.type):
            raise Mismatch(f"a Python {python_types[-1].__name__} or a NumPy {dtype}")
        try:
            if dtype.kind in "biu":  # these raise anyway, and errstate would double the cost of the check
                return np.array([argument], dtype)
            with np.errstate(over="raise"):
                return np.array([argument], dtype)
        except (OverflowError, FloatingPointError):
            raise Mismatch(f"a value in the range of {dtype}") from None


def parse_parameters(mangled: str) -> tuple[Parameter, ...]:
    """Decode the mangled name of an `og::signature::List`; include/signature.cuh has the other half."""
    return tuple(
        Parameter(chr(code >> 16 & 0xFF), code & 0xFFFF, bool(code >> 24 & 1), bool(code >> 25 & 1))
        for code in map(int, re.findall(r"Li(\d+)E", mangled))
    )
