"""Reads ONNX's tensors as arrays that cannot be written."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from onnx import SparseTensorProto, TensorProto

from opgraph import dtypes
from opgraph.dtypes import DType
from opgraph.errors import ModelError, UnsupportedError
from opgraph.onnx.external import DataFile, find_data_file
from opgraph.onnx.limits import MAX_SPARSE_BYTES

HostArray: TypeAlias = np.ndarray[Any, Any]

# Without raw data, the elements are in one of these fields. Every other dtype is in `int32_data`.
_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    "uint32": "uint64_data",
    "uint64": "uint64_data",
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
        dtype, shape = dtype_of(tensor.data_type), tensor.dims[:]
        if shape and min(shape) < 0:
            raise ValueError(f"its shape {shape} has a negative size")
        count = math.prod(shape)
        if raw := tensor.raw_data:
            flat = np.frombuffer(raw, dtype)
        elif tensor.data_location == TensorProto.EXTERNAL:
            flat = self._external({entry.key: entry.value for entry in tensor.external_data}, dtype, count)
        else:
            items = getattr(tensor, _FIELDS.get(dtype.name, "int32_data"))[:]
            stored = np.array(items).astype(np.uint16) if dtype in dtypes.HALVES else np.array(items, dtype)
            flat = np.frombuffer(stored.tobytes(), dtype)
        if flat.size != count:
            raise ValueError(f"its shape {shape} needs {count} elements, but it has {flat.size}")
        return flat.reshape(shape)

    def _sparse(self, tensor: SparseTensorProto) -> HostArray:
        values, indices, shape = self._dense(tensor.values), self._dense(tensor.indices), tensor.dims[:]
        if math.prod(shape) * values.itemsize > MAX_SPARSE_BYTES:
            raise ModelError(f"it is sparse, and its shape {shape} is past the limit of {MAX_SPARSE_BYTES} bytes")
        dense = np.zeros(shape, values.dtype)
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
        return dense

    def _external(self, entries: dict[str, str], dtype: DType, count: int) -> HostArray:
        location, needed = entries.get("location", ""), count * dtype.itemsize
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or needed)
        if offset < 0 or length < needed:
            raise ValueError(f"it needs {needed} bytes, but its external data is {length} bytes at offset {offset}")
        if location not in self._paths:
            self._paths[location] = find_data_file(self._model_path, location)
        if (path := self._paths[location]) not in self._files:
            self._files[path] = DataFile(path, location, self._maps_files)
        return self._files[path].read(offset, needed).view(dtype)
