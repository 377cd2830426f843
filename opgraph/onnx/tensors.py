"""Reads ONNX's tensors as arrays that cannot be written, and gives an array's bytes as ONNX stores them."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import SparseTensorProto, TensorProto

from opgraph import dtypes
from opgraph.dtypes import DType
from opgraph.errors import ModelError, UnsupportedError
from opgraph.ir.types import MAX_RANK
from opgraph.onnx.external import DataFile, find_data_file
from opgraph.onnx.limits import MAX_SPARSE_BYTES
from opgraph.onnx.repeats import by_name

HostArray: TypeAlias = np.ndarray[Any, Any]

# Without raw data, the elements are in one of these fields. Every other dtype is in `int32_data`.
_FIELDS = {
    dtypes.FLOAT32: "float_data",
    dtypes.FLOAT64: "double_data",
    dtypes.INT64: "int64_data",
    np.dtype("uint32"): "uint64_data",
    np.dtype("uint64"): "uint64_data",
}


def dtype_of(code: int) -> DType:
    dtype = dtypes.ONNX_CODES.get(code)
    if dtype is None:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"
        raise UnsupportedError(f"the dtype {name} is not supported")
    return dtype


class TensorReader:
    """Reads the tensors of one model. External data is copied into memory, unless `maps_files`."""

    def __init__(self, model_path: Path | None, maps_files: bool = False) -> None:
        self._model_path, self._maps_files = model_path, maps_files
        self._sparse_bytes = 0
        self._paths: dict[str, Path] = {}
        self._files: dict[Path, DataFile] = {}

    def read(self, tensor: TensorProto | SparseTensorProto, name: str) -> HostArray:
        try:
            array = self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        except (ValueError, IndexError, OverflowError) as error:
            raise ModelError(f"the tensor {name!r} is malformed: {error}") from None
        except ModelError as error:
            raise type(error)(f"the tensor {name!r}: {error}") from None
        array.flags.writeable = False
        return array

    def _dense(self, tensor: TensorProto) -> HostArray:
        dtype, shape = dtype_of(tensor.data_type), _shape_of(tensor)
        count, raw, items = math.prod(shape), tensor.raw_data, getattr(tensor, _FIELDS.get(dtype, "int32_data"))
        # In memory, ONNX's own tools leave the data in a tensor that they have marked as external.
        is_external = tensor.data_location == TensorProto.EXTERNAL and not (raw and self._model_path is None)
        if bool(raw) + bool(items) + is_external > 1:
            raise ValueError("its elements are stored in two places")
        is_packed = dtype in dtypes.NIBBLES
        if is_packed:
            dtype, count = dtypes.UINT8, -(-count // 2)
        if raw:
            flat = np.frombuffer(raw, dtype)
        elif is_external:
            entries = by_name([(entry.key, entry.value) for entry in tensor.external_data], "it", "external entries")
            flat = self._external(entries, dtype, count)
        else:
            stored = _half_bits(items[:]) if dtype in dtypes.HALVES else np.array(items[:], dtype)
            flat = np.frombuffer(stored.tobytes(), dtype)
        if flat.size != count:
            raise ValueError(
                f"its shape {shape} needs {count} {'bytes' if is_packed else 'elements'}, but it has {flat.size}"
            )
        if is_packed:
            flat = _unpacked(flat, math.prod(shape)).view(dtype_of(tensor.data_type))
        if dtype == dtypes.BOOL and flat.view(np.uint8).max(initial=0) > 1:  # kernels take a bool for 0 or 1
            flat = flat.view(np.uint8) != 0
        return flat.reshape(shape)

    def _sparse(self, tensor: SparseTensorProto) -> HostArray:
        values, indices, shape = self._dense(tensor.values), self._dense(tensor.indices), _shape_of(tensor)
        self._sparse_bytes += math.prod(shape) * values.itemsize
        if self._sparse_bytes > MAX_SPARSE_BYTES:
            raise ModelError(
                f"it is sparse, and its shape {shape} is past the model's limit of {MAX_SPARSE_BYTES} bytes"
            )
        if indices.dtype.kind != "i" or values.ndim != 1 or indices.shape[:1] != values.shape:
            raise ValueError(f"its {values.size} values have the indices {indices.dtype}{list(indices.shape)}")
        places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
        if places.min(initial=0) < 0 or np.unique(places).size < places.size:
            raise ValueError("an index is negative or repeated")
        dense = np.zeros(shape, values.dtype)
        dense.reshape(-1)[places] = values
        return dense

    def _external(self, entries: dict[str, str], dtype: DType, count: int) -> HostArray:
        location, needed = entries.get("location", ""), count * dtype.itemsize
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
        if offset < 0 or length != needed:
            raise ValueError(f"it needs {needed} bytes, but its external data is {length} bytes at offset {offset}")
        if location not in self._paths:
            self._paths[location] = find_data_file(self._model_path, location)
        if (path := self._paths[location]) not in self._files:
            self._files[path] = DataFile(path, location, self._maps_files)
        return self._files[path].read(offset, needed).view(dtype)


def as_stored(array: HostArray) -> HostArray:
    """Return the array whose bytes a file holds. Elements of 4 bits go two to a byte, the first in the low half."""
    if array.dtype not in dtypes.NIBBLES:
        return array
    codes = array.reshape(-1).view(np.uint8) & 15
    packed: HostArray = codes[::2].copy()
    packed[: codes.size // 2] |= codes[1::2] << 4
    return packed


def _unpacked(packed: HostArray, count: int) -> HostArray:
    codes = np.empty(count, np.uint8)
    codes[::2], codes[1::2] = packed & 15, packed[: count // 2] >> 4
    codes.flags.writeable = False  # or the graph would copy it
    return codes


def _shape_of(tensor: TensorProto | SparseTensorProto) -> list[int]:
    if len(tensor.dims) > MAX_RANK:
        raise ValueError(f"its rank is {len(tensor.dims)}, past the limit of {MAX_RANK}")
    shape: list[int] = tensor.dims[:]
    if shape and min(shape) < 0:
        raise ValueError(f"its shape {shape} has a negative size")
    return shape


def _half_bits(items: list[int]) -> HostArray:
    """Return the 16 bits of each element. Some writers store them as a signed number."""
    bits = np.array(items, np.int32)
    if bits.size and not -(2**15) <= bits.min() <= bits.max() < 2**16:
        raise ValueError("an element has more than 16 bits")
    return bits.astype(np.uint16)
