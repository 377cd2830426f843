"""The element types, as NumPy dtypes, and the groups that operators name."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from opgraph.errors import GraphError, suggest

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = str | type | np.dtype[Any]

BOOL: DType = np.dtype("bool")
INT4: DType = np.dtype(ml_dtypes.int4)
UINT4: DType = np.dtype(ml_dtypes.uint4)
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
UNKNOWN: DType = np.dtype("V0")  # of a value that comes from an operator nobody registered

HALVES = (FLOAT16, BFLOAT16)
FLOATS: tuple[DType, ...] = (*HALVES, FLOAT32, FLOAT64)
SIGNED: tuple[DType, ...] = tuple(np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
UNSIGNED: tuple[DType, ...] = tuple(np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
INTEGERS = SIGNED + UNSIGNED
INDICES = (INT32, INT64)
NUMBERS: tuple[DType, ...] = FLOATS + INTEGERS
ALL = (*NUMBERS, BOOL)
NIBBLES = (INT4, UINT4)  # for quantised weights: they are converted and moved, but have no arithmetic
STORED = (*ALL, *NIBBLES)

_BY_NAME = {dtype.name: dtype for dtype in STORED}
# What other libraries call the dtypes. These are only suggested, since "float" is 32 bits in some and 64 in others.
_ALIASES = {"float": "float32", "single": "float32", "double": "float64", "half": "float16", "bf16": "bfloat16"}
_ALIASES |= {"int": "int64", "long": "int64"}
_ALIASES |= {f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)}
_CANONICAL = {dtype: dtype for dtype in (*STORED, UNKNOWN)}
_GROUPS = {"floats": FLOATS, "integers": INTEGERS, "signed integers": SIGNED}

# The numbers of ONNX's TensorProto.DataType, which operator attributes such as Cast's `to` also accept.
ONNX_CODES: dict[int, DType] = {
    code: _BY_NAME[name]
    for code, name in {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
                       10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 21: "uint4",
                       22: "int4"}.items()
}  # fmt: skip


def as_dtype(like: object) -> DType:
    """Return the supported dtype that a name, a NumPy type or a dtype stands for."""
    found = None
    if isinstance(like, str):
        found = _BY_NAME.get(like)
    elif isinstance(like, np.dtype | type):
        found = _CANONICAL.get(like if isinstance(like, np.dtype) else np.dtype(like))
    if found is None:
        meant = _ALIASES.get(str(like).lower())
        hint = f"; did you mean {meant!r}?" if meant else suggest(like, _BY_NAME)
        raise GraphError(f"{str(like)!r} is not a supported dtype{hint or '; the dtypes are ' + ', '.join(_BY_NAME)}")
    return found


def name_of(dtype: DType) -> str:
    return "?" if dtype is UNKNOWN else dtype.name


def describe(dtypes: tuple[DType, ...]) -> str:
    """Name a set of dtypes briefly, as in "floats, int32"."""
    rest, words = list(dtypes), []
    for word, group in _GROUPS.items():
        if all(dtype in rest for dtype in group):
            words.append(word)
            rest = [dtype for dtype in rest if dtype not in group]
    return ", ".join(words + [dtype.name for dtype in rest])


def accumulator(dtype: DType) -> DType:
    """The dtype that sums of `dtype` are kept in."""
    return FLOAT32 if dtype in HALVES else dtype


def as_byte(dtype: DType) -> DType:
    """int8 for int4, and uint8 for uint4. Any other dtype stays as it is."""
    return INT8 if dtype == INT4 else UINT8 if dtype == UINT4 else dtype


def limits(dtype: DType) -> tuple[Any, Any]:
    """The lowest and the highest value of a dtype; the infinities for floats."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    info = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return info.min, info.max
