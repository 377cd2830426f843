"""Python numbers and lists given as operands: which dtype they take."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import dtypes
from opgraph.dtypes import DType
from opgraph.errors import GraphError, InferenceError
from opgraph.infer import Primitive

LITERALS = (bool, int, float, list, tuple, range, np.generic)


def literal_dtype(op: Primitive, index: int, given: Sequence[DType | None], natural: DType) -> DType:
    """The dtype of a literal input, given those of the inputs that are tensors, and NumPy's choice for it."""
    input = op.signature.input_at(index)
    tensors = [(op.signature.input_at(i), dtype) for i, dtype in enumerate(given) if dtype is not None]
    for other, dtype in tensors:
        if input.group is not None and other.group == input.group and dtype is not dtypes.UNKNOWN:
            return dtype
    if natural == dtypes.FLOAT64:
        natural = next((dtype for _, dtype in tensors if dtype in dtypes.FLOATS), dtypes.FLOAT32)
    options = (natural, dtypes.INT64, dtypes.INT32, dtypes.FLOAT32)
    return next((dtype for dtype in options if dtype in (input.allowed or options)), natural)


def literal_array(op: Primitive, index: int, given: Sequence[DType | None], literal: Any) -> np.ndarray[Any, Any]:
    if not op.signature.inputs:
        raise InferenceError(f"{op.op_name} takes no inputs")
    try:
        if isinstance(literal, list | tuple) and any(getattr(item, "ndim", 0) for item in literal):
            raise GraphError("got a list of arrays; unpack it with * for several inputs, or stack it for one")
        array = plain_array(literal)
        natural = array.dtype if array.size or not isinstance(literal, list | tuple) else dtypes.INT64
        return exactly(array, literal_dtype(op, index, given, natural))
    except GraphError as error:
        raise GraphError(f"{op.op_name}: input {op.signature.input_at(index).name}: {error}") from None


def plain_array(value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise GraphError("a masked array would lose its mask; fill it first")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GraphError(f"cannot make a tensor of {value!r:.80}: {error}") from None
    if array.dtype.newbyteorder("=") not in dtypes.ALL and array.dtype not in dtypes.STORED:
        raise GraphError(f"cannot make a tensor of {value!r:.80}: needs bools, 64-bit integers at most, or floats")
    return array


def exactly(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """The array in another dtype. A float may round, but 2.5 never becomes 2, nor 300 an int8."""
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError):  # as Python's own ints raise
        converted = array.astype(dtype, copy=False)
        if dtype in dtypes.FLOATS or np.array_equal(converted, array):
            return converted
    raise GraphError(f"{dtype} cannot hold {array.tolist()!r:.80}")
