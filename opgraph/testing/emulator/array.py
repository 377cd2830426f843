"""The emulated device's array: its data, its ways to the host, and indexing."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from opgraph import dtypes
from opgraph.backends.device import HostArray
from opgraph.dtypes import DType
from opgraph.testing.emulator import streams
from opgraph.testing.emulator.addresses import address_of
from opgraph.testing.emulator.transfers import count

SCALARS = (bool, int, float, complex, np.generic)
_DTYPES = frozenset((*dtypes.ALL, np.dtype("complex64"), np.dtype("complex128")))


class DeviceArray:
    """Stands in for `cupy.ndarray`. The `standin` module adds operators, and the other methods that CuPy has."""

    __slots__ = ("__weakref__", "_memory")
    __hash__ = None  # type: ignore[assignment]
    device = SimpleNamespace(id=0)
    __opgraph_device__ = "gpu-emulated"  # where an operator that is called on it runs

    def __init__(self, memory: HostArray) -> None:
        if memory.dtype not in _DTYPES:
            raise ValueError(f"CuPy has no arrays of dtype {memory.dtype}")
        self._memory = memory

    shape = property(lambda self: self._memory.shape)
    dtype = property(lambda self: self._memory.dtype)
    ndim = property(lambda self: self._memory.ndim)
    size = property(lambda self: self._memory.size)
    itemsize = property(lambda self: self._memory.itemsize)
    nbytes = property(lambda self: self._memory.nbytes)
    strides = property(lambda self: self._memory.strides)
    T = property(lambda self: DeviceArray(self._memory.T))
    mT = property(lambda self: DeviceArray(self._memory.mT))
    base = property(lambda self: DeviceArray(base) if isinstance(base := self._memory.base, np.ndarray) else None)
    real = property(lambda self: DeviceArray(self._memory.real))
    imag = property(lambda self: DeviceArray(self._memory.imag))

    @property
    def flags(self) -> SimpleNamespace:
        flags = self._memory.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self) -> SimpleNamespace:
        return SimpleNamespace(ptr=address_of(self._memory))

    def get(
        self, stream: object = None, order: Any = "C", out: HostArray | None = None, blocking: bool = True
    ) -> HostArray:
        # A copy to memory that is not pinned always blocks.
        blocking = blocking or out is None or not streams.is_memory_pinned(out.ctypes.data)
        streams.transfer(downloads=1, blocking=blocking)
        if self.size and blocking:
            streams.get_current_stream()._finish()
        if out is None:
            return self._memory.copy(order)
        np.copyto(out, self._memory, "no")
        return out

    def set(self, arr: HostArray, stream: object = None) -> None:
        if not isinstance(arr, np.ndarray) or (arr.shape, arr.dtype) != (self.shape, self.dtype):
            raise TypeError(f"set needs a NumPy array of shape {self.shape} and dtype {self.dtype}")
        self._memory[...] = upload(arr)

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __complex__(self) -> complex:
        return complex(self.get())

    def __copy__(self) -> DeviceArray:
        return DeviceArray(self._memory.copy())

    def __repr__(self) -> str:
        return f"device {self._memory!r}"

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("CuPy does not turn a device array into a NumPy array implicitly; use .get()")

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        layout = {key: self._memory.__array_interface__[key] for key in ("shape", "typestr", "strides", "version")}
        return {**layout, "data": (self.data.ptr, False)}

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0  # CUDA, first card

    def __dlpack__(self, **options: object) -> DeviceArray:
        return self  # no real capsule, so that only the stand-in's `from_dlpack` can open it

    def __len__(self) -> int:
        return len(self._memory)

    def __iter__(self) -> Iterator[DeviceArray]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> DeviceArray:
        return DeviceArray(self._memory[host_index(self.shape, key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        index = host_index(self.shape, key)
        if any(isinstance(part, np.ndarray) for part in index):
            values = value._memory if isinstance(value, DeviceArray) else upload(value, self.dtype)
            scatter(self._memory, index, values)
        else:
            assign(self._memory[index], operand(value, "assignment to a slice"))


def memory(value: Any, user: str) -> HostArray:
    """The data of what must be a device array."""
    if not isinstance(value, DeviceArray):
        raise TypeError(f"{user}: CuPy needs a device array, not {type(value).__module__}.{type(value).__name__}")
    return value._memory


def operand(value: Any, user: str) -> Any:
    """The data of what must be a device array or a scalar."""
    return value if isinstance(value, SCALARS) else memory(value, user)


def upload(value: Any, dtype: Any = None) -> HostArray:
    """A copy of host data. CuPy fills in a scalar and does not copy it, which drops the sign of -0.0."""
    array = np.array(value, dtype=dtype)
    (streams.transfer if array.ndim else count)(uploads=1)
    return np.zeros_like(array) if array.ndim == 0 and array.dtype in dtypes.FLOATS and array == 0 else array


def cast(values: HostArray, dtype: DType) -> HostArray:
    """`astype` as a GPU does it, with no warning. A float saturates at 32 or 64 bits, and then wraps to 8 or 16."""
    dtype = np.dtype(dtype)
    with np.errstate(all="ignore"):
        if values.dtype not in dtypes.FLOATS or dtype not in dtypes.INTEGERS:
            return values.astype(dtype)
        word = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")
        wide, (lowest, highest) = values.astype(np.float64), dtypes.limits(word)
        converted = wide.astype(word)
        converted[wide <= lowest] = lowest
        converted[wide >= highest] = highest
        top_bit = lowest or highest // 2 + 1
        converted[np.isnan(wide)] = top_bit if 8 in (values.itemsize, word.itemsize) else 0
        return converted.astype(dtype, copy=False)


def assign(target: HostArray, value: Any) -> None:
    """`target[...] = value`. CuPy clears contiguous memory for a scalar zero, whatever its sign."""
    is_cleared = not isinstance(value, np.ndarray) and value == 0 and target.flags.c_contiguous
    fill(target, 0 if is_cleared else value)


def fill(target: HostArray, value: Any) -> None:
    with np.errstate(all="ignore"):
        target[...] = cast(value, target.dtype) if isinstance(value, np.ndarray) else value


def fill_with_junk(memory: HostArray) -> None:
    """Fresh memory holds NaN, -1 or true, so that a result never passes for zero by luck."""
    memory.ravel("K").view(np.uint8).fill(1 if memory.dtype == np.bool_ else 0xFF)


def scatter(target: HostArray, index: tuple[Any, ...], values: HostArray) -> None:
    """Assign through index arrays. Any of a repeated index's values may win on a GPU; here, unlike NumPy, the first."""
    positions = np.arange(target.size).reshape(target.shape)[index]
    spread = np.empty(positions.shape, target.dtype)
    fill(spread, values)
    np.put(target, positions.ravel()[::-1], spread.ravel()[::-1])


def wrap_around(indices: HostArray, size: int) -> HostArray:
    if indices.dtype.kind not in "iu":
        raise IndexError(f"index arrays must hold integers, not {indices.dtype}")
    return np.asarray(indices.astype(np.int64) % max(size, 1))


def host_index(shape: tuple[int, ...], key: Any) -> tuple[Any, ...]:
    """The NumPy index that picks what `key` picks in CuPy, where index arrays wrap and an element is a view."""
    parts = [_index_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    if not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)
    skipped = len(shape) - sum(map(_axes_indexed, parts))
    if skipped < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    axis = 0
    for i, part in enumerate(parts):
        if _is_mask(part):
            streams.transfer(downloads=1)  # the number of true elements
        elif isinstance(part, np.ndarray):
            parts[i] = wrap_around(part, shape[axis])
        axis += skipped if part is Ellipsis else _axes_indexed(part)
    return tuple(parts)


def _index_part(part: Any) -> Any:
    if isinstance(part, DeviceArray):
        return part._memory
    if isinstance(part, list | tuple | range | np.ndarray):
        return upload(part, None if np.size(part) else np.int64)
    return part


def _is_mask(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype == np.bool_


def _axes_indexed(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return int(part.ndim) if _is_mask(part) else 1
