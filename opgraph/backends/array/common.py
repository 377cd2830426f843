"""What the array kernels of all families share."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.backends.registration import register_kernel
from opgraph.dtypes import FLOAT32, FLOATS, HALVES, DType, limits

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def array_kernel(*ops: str) -> Callable[[_Kernel], _Kernel]:
    """Register the plain kernel of some operators, for both devices."""
    return register_kernel(ops, device=("cpu", "gpu"), name="array")


def widened(x: Array) -> Array:
    """Halves as float32, and any other array as it is."""
    return x.astype(FLOAT32) if x.dtype in HALVES else x


def in_float32(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Compute half-precision inputs in float32, and round the float32 results once. Not for a kernel with `out`."""

    @functools.wraps(kernel)
    def wide_kernel(xp: ArrayModule, op: Any, *inputs: Array, **extras: Any) -> Any:
        half = next((x.dtype for x in inputs if x is not None and x.dtype in HALVES), None)
        if half is None:
            return kernel(xp, op, *inputs, **extras)
        results = kernel(xp, op, *(None if x is None else widened(x) for x in inputs), **extras)
        several = results if isinstance(results, tuple | list) else [results]
        return [y.astype(half) if y.dtype == FLOAT32 else y for y in several]

    return wide_kernel


def select(xp: ArrayModule, condition: Array, x: Array, y: Array) -> Array:
    """`where`, in the dtype of x. CuPy's own turns bfloat16 into float32."""
    return xp.where(condition, x, y).astype(x.dtype, copy=False)


def stable_order(xp: ArrayModule, keys: Array, axis: int = -1) -> Array:
    """A stable `argsort` that puts every NaN last. CuPy sorts a vector by its bits, so a negative NaN comes first."""
    if xp is not np and keys.ndim == 1 and keys.dtype in FLOATS:
        keys = xp.where(xp.isnan(keys), xp.nan, keys)
    return xp.argsort(keys, axis=axis, kind="stable")


def along(axis: int, part: slice | int) -> tuple[slice | int, ...]:
    """The index that takes `part` of one axis, which counts from the front."""
    return (slice(None),) * axis + (part,)


def saturated(xp: ArrayModule, x: Array, dtype: DType) -> Array:
    """Floats as integers, which stop at the dtype's limits. A plain cast past them differs from device to device."""
    low, high = limits(dtype)
    return xp.clip(x, float(low), float(high) if float(high) == high else math.nextafter(high, 0)).astype(dtype)


def check_indices(stream: Stream, indices: Array, length: int, what: str = "an index") -> None:
    """Fail the run unless all are in [-length, length). CuPy would wrap them around silently."""
    stream.fail_if((indices < -length) | (indices >= length), f"{what} must be in [{-length}, {length - 1}]", indices)


class View(KernelMod):
    """For operators that only reshape their first input."""

    is_view = True

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        outputs[0][...] = inputs[0].reshape(outputs[0].shape)


class _Ufunc(KernelMod):
    """An operator that is one ufunc, called with no Python in between."""

    __opgraph_keeps_constants__ = False
    ufunc: ClassVar[str]

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._apply = getattr(self.device.xp, self.ufunc)

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        self._apply(*inputs, outputs[0])

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        return functools.partial(self._apply, *inputs, *outputs)


def ufunc_kernels(**ufuncs: str) -> None:
    """Register operators that are one ufunc each, as in `Add="add"`."""
    for op, ufunc in ufuncs.items():
        array_kernel(op)(type(op, (_Ufunc,), {"ufunc": ufunc}))
