"""Stands in for the part of `nvmath.bindings.cublasLt` that opgraph calls. NumPy computes from what the calls say.

Where a call leaves cuBLASLt the choice, this takes the worse one: TF32, split sums in half precision, and a first
algorithm that can only add in place.
"""

from __future__ import annotations

import ctypes
import itertools
from enum import IntEnum
from typing import Any

import numpy as np

from opgraph.backends.device import HostArray
from opgraph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES, DType
from opgraph.testing.emulator import streams
from opgraph.testing.emulator.library_memory import as_tf32, scribble, tensor_at

_DATA_TYPES = {0: FLOAT32, 1: FLOAT64, 2: FLOAT16, 14: BFLOAT16}
_SUM_TYPES = {68: FLOAT32, 70: FLOAT64, 77: FLOAT32}
_FAST_TF32, _INVALID_VALUE = 77, 7
_SPLIT = 256  # a longer sum is done in parts, with a workspace
_WORKSPACE = 1024
_WORDS = 12  # of a heuristic's result

Descriptor = dict[str, int]


class Epilogue(IntEnum):
    DEFAULT = 1
    RELU = 2
    BIAS = 4
    RELU_BIAS = 6
    GELU = 32
    GELU_BIAS = 36


class ReductionScheme(IntEnum):
    COMPUTE_TYPE = 2
    MASK = 7


class MatmulDescAttribute(IntEnum):
    TRANSA = 3
    TRANSB = 4
    EPILOGUE = 7
    BIAS_POINTER = 8


class MatrixLayoutAttribute(IntEnum):
    BATCH_COUNT = 5
    STRIDED_BATCH_OFFSET = 6


class MatmulPreferenceAttribute(IntEnum):
    MAX_WORKSPACE_BYTES = 1
    REDUCTION_SCHEME_MASK = 3
    MIN_ALIGNMENT_A_BYTES = 5
    MIN_ALIGNMENT_B_BYTES = 6
    MIN_ALIGNMENT_C_BYTES = 7
    MIN_ALIGNMENT_D_BYTES = 8


class MatmulAlgoCapAttribute(IntEnum):
    OUT_OF_PLACE_RESULT_SUPPORT = 4


_ATTRIBUTE_TYPES = {
    **dict.fromkeys(["TRANSA", "TRANSB", "BATCH_COUNT"], np.int32),
    **dict.fromkeys(["BIAS_POINTER", "STRIDED_BATCH_OFFSET"], np.int64),
    "MAX_WORKSPACE_BYTES": np.uint64,
}
_handles = itertools.count(1)
_descriptors: dict[int, Descriptor] = {}


class cuBLASLtError(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"status {status}")
        self.status = status


class MatmulHeuristicResult:
    """An algorithm is its reduction schemes, the alignment that it needs of each matrix, and whether C may not be D."""

    def __init__(self, size: int = 1) -> None:
        self._words = np.zeros(_WORDS * size, np.int64)
        self.ptr = self._words.ctypes.data

    def __getitem__(self, index: int) -> MatmulHeuristicResult:
        one = MatmulHeuristicResult(0)
        one._words = self._words[_WORDS * index :][:_WORDS]
        one.ptr = one._words.ctypes.data
        return one

    @property
    def workspace_size(self) -> int:
        return int(self._words[8])


def get_version() -> int:
    return 0


def create() -> int:
    return _new()


def matmul_desc_create(compute_type: int, scale_type: int) -> int:
    _require(_SUM_TYPES[compute_type] == _DATA_TYPES[scale_type])
    return _new(compute=compute_type, TRANSA=0, TRANSB=0, EPILOGUE=Epilogue.DEFAULT, BIAS_POINTER=0)


def matrix_layout_create(type: int, rows: int, cols: int, ld: int) -> int:
    return _new(type=type, rows=rows, cols=cols, ld=ld, BATCH_COUNT=1, STRIDED_BATCH_OFFSET=0)


def matmul_preference_create() -> int:
    alignments = {f"MIN_ALIGNMENT_{matrix}_BYTES": 256 for matrix in "ABCD"}
    return _new(MAX_WORKSPACE_BYTES=0, REDUCTION_SCHEME_MASK=ReductionScheme.MASK, **alignments)


def _destroy(descriptor: int) -> None:
    del _descriptors[descriptor]


def _attribute_dtype(attribute: IntEnum) -> type:
    return _ATTRIBUTE_TYPES.get(attribute.name, np.uint32)


def _set_attribute(descriptor: int, attr: IntEnum, buf: int, size_in_bytes: int) -> None:
    dtype = np.dtype(_attribute_dtype(attr))
    _require(size_in_bytes == dtype.itemsize and attr.name in _descriptors[descriptor])
    _descriptors[descriptor][attr.name] = int(_on_host(buf, dtype, 1)[0])


matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = _destroy
matmul_desc_set_attribute = matrix_layout_set_attribute = matmul_preference_set_attribute = _set_attribute
get_matmul_desc_attribute_dtype = get_matrix_layout_attribute_dtype = _attribute_dtype
get_matmul_preference_attribute_dtype = _attribute_dtype


def matmul_algo_get_heuristic(
    light_handle: int, operation_desc: int, adesc: int, bdesc: int, cdesc: int, ddesc: int, preference: int,
    requested_algo_count: int, heuristic_results_array: int, return_algo_count: int,
) -> None:  # fmt: skip
    _, operation, wishes, *layouts = _look_up(light_handle, operation_desc, preference, adesc, bdesc, cdesc, ddesc)
    is_split = _depth(operation, layouts) > _SPLIT and wishes["MAX_WORKSPACE_BYTES"] >= _WORKSPACE
    alignments = [wishes[f"MIN_ALIGNMENT_{matrix}_BYTES"] for matrix in "ABCD"]
    _on_host(return_algo_count, np.dtype(np.int32), 1)[0] = count = min(requested_algo_count, 2)
    results = _on_host(heuristic_results_array, np.dtype(np.int64), count * _WORDS).reshape(count, _WORDS)
    for index, words in enumerate(results):
        words[:9] = [wishes["REDUCTION_SCHEME_MASK"] * is_split, *alignments, index, 0, 0, _WORKSPACE * is_split]


def matmul_algo_cap_get_attribute(algo: int, attr: int, buf: int, size_in_bytes: int, size_written: int) -> None:
    _require(attr == MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT and size_in_bytes == 4)
    _on_host(buf, np.dtype(np.int32), 1)[0] = _on_host(algo, np.dtype(np.int64), _WORDS)[5]
    _on_host(size_written, np.dtype(np.uint64), 1)[0] = 4


def matmul(
    light_handle: int, compute_desc: int, alpha: int, a: int, adesc: int, b: int, bdesc: int, beta: int,
    c: int, cdesc: int, d: int, ddesc: int, algo: int, workspace: int, workspace_size_in_bytes: int, stream: int,
) -> None:  # fmt: skip
    """D = activation(alpha * op(A) @ op(B) + beta * C + bias). Host values are read now, and device memory later."""
    _, operation, *layouts = _look_up(light_handle, compute_desc, adesc, bdesc, cdesc, ddesc)
    depth, wide, epilogue = _depth(operation, layouts), _SUM_TYPES[operation["compute"]], operation["EPILOGUE"]
    scale, keep = (_on_host(factor, wide, 1)[0] for factor in (alpha, beta))
    schemes, *alignments, is_out_of_place, _, _, needed = _on_host(algo, np.dtype(np.int64), 9).tolist()
    _require(workspace_size_in_bytes >= needed and (is_out_of_place or c == d))

    @np.errstate(all="ignore")
    def work() -> None:
        scribble(workspace, needed)
        left, right, addend, result = map(_matrices, (a, b, c, d), layouts, alignments)
        left, right = (x.mT if operation[flag] else x for x, flag in ((left, "TRANSA"), (right, "TRANSB")))
        left, right = (as_tf32(x) if operation["compute"] == _FAST_TF32 else x.astype(wide) for x in (left, right))
        if result.dtype in HALVES and schemes & ~ReductionScheme.COMPUTE_TYPE:
            parts = (slice(start, start + _SPLIT) for start in range(0, depth, _SPLIT))
            y = sum((left[..., part] @ right[:, part]).astype(result.dtype) for part in parts) * scale
        else:
            y = left @ right * scale
        if keep:
            y += keep * addend.astype(wide)
        if epilogue & Epilogue.BIAS:
            y += tensor_at(operation["BIAS_POINTER"], result.dtype, (y.shape[1], 1), (1, 0), 16).astype(wide)
        if epilogue & Epilogue.RELU:
            y = _relu(y)
        if epilogue & Epilogue.GELU:
            y = y * (1 + np.tanh((2 / np.pi) ** 0.5 * (y + 0.044715 * y**3))) / 2
        result[...] = y

    streams.enqueue(work, stream)


def _relu(y: Any) -> Any:
    return np.maximum(y, 0)


def _new(**fields: int) -> int:
    _descriptors[handle := next(_handles)] = fields
    return handle


def _look_up(*handles: int) -> list[Descriptor]:
    return [dict(_descriptors[handle]) for handle in handles]


def _require(is_valid: bool) -> None:
    if not is_valid:
        raise cuBLASLtError(_INVALID_VALUE)


def _on_host(address: int, dtype: DType, count: int) -> HostArray:
    return np.frombuffer(memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(address)), dtype)


def _depth(operation: Descriptor, layouts: list[Descriptor]) -> int:
    """Return the length of the sums, after checking that the four matrices fit together."""
    flags = operation["TRANSA"], operation["TRANSB"], 0, 0
    (m, k), (inner, n), c, d = ((x["rows"], x["cols"])[:: -1 if flag else 1] for x, flag in zip(layouts, flags))
    _require(k == inner and c == d == (m, n) and all(x["ld"] >= x["rows"] > 0 and x["cols"] > 0 for x in layouts))
    _require(len({(x["type"], x["BATCH_COUNT"]) for x in layouts}) == 1)
    _require(operation["compute"] != _FAST_TF32 or _DATA_TYPES[layouts[0]["type"]] == FLOAT32)
    return k


def _matrices(address: int, layout: Descriptor, alignment: int) -> Any:
    shape = layout["BATCH_COUNT"], layout["rows"], layout["cols"]
    strides = layout["STRIDED_BATCH_OFFSET"], 1, layout["ld"]
    return tensor_at(address, _DATA_TYPES[layout["type"]], shape, strides, alignment)
