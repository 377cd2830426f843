"""Operators that reduce some axes to one element each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from opgraph.backends.array.arithmetic import truncated_quotient
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.dtypes import FLOAT64, FLOATS, limits
from opgraph.ops.reductions import Reduction, SumTo

_Axes: TypeAlias = tuple[int, ...]
_Reducer: TypeAlias = Callable[[ArrayModule, Array, _Axes], Array]  # keeps the axes, with a size of 1


def _reduction(name: str) -> Callable[[_Reducer], _Reducer]:
    def register(reduce: _Reducer) -> _Reducer:
        @array_kernel(name)
        @in_float32
        def kernel(xp: ArrayModule, op: Reduction, x: Array, axes: HostArray | None) -> Array:
            chosen = op.chosen_axes([] if axes is None else axes.ravel().tolist(), x.ndim)
            result = reduce(xp, x, chosen).astype(x.dtype, copy=False)
            return result if op.keepdims else result.squeeze(chosen)

        return reduce

    return register


def _count(x: Array, axes: _Axes) -> int:
    return math.prod([int(x.shape[axis]) for axis in axes])


@_reduction("ReduceSum")
def _sum(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    return x.sum(axis=axes, keepdims=True)


@_reduction("ReduceProd")
def _product(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    return x.prod(axis=axes, keepdims=True)


@_reduction("ReduceMin")
def _least(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    if _count(x, axes):
        return x.min(axis=axes, keepdims=True)
    return xp.full_like(_sum(xp, x, axes), limits(x.dtype)[1], x.dtype)


@_reduction("ReduceMax")
def _greatest(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    if _count(x, axes):
        return x.max(axis=axes, keepdims=True)
    return xp.full_like(_sum(xp, x, axes), limits(x.dtype)[0], x.dtype)


@_reduction("ReduceMean")
def _mean(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    total, count = _sum(xp, x, axes), _count(x, axes)
    if x.dtype in FLOATS:
        return total / count
    return truncated_quotient(total, count) if count else total


@_reduction("ReduceL1")
def _l1(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    return _sum(xp, xp.abs(x), axes)


@_reduction("ReduceSumSquare")
def _sum_of_squares(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    return _sum(xp, x * x, axes)


@_reduction("ReduceL2")
def _l2(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    return xp.sqrt(_sum_of_squares(xp, x if x.dtype in FLOATS else x.astype(FLOAT64), axes))


@_reduction("ReduceLogSum")
def _log_sum(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    return xp.log(_sum(xp, x, axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(xp: ArrayModule, x: Array, axes: _Axes) -> Array:
    peak = _greatest(xp, x, axes)
    shift = xp.where(xp.isfinite(peak), peak, 0)
    return _log_sum(xp, xp.exp(x - shift), axes) + shift


@array_kernel("SumTo")
@in_float32
def sum_to(xp: ArrayModule, op: SumTo, x: Array, shape: HostArray) -> Array:
    sizes = shape.tolist()
    padded = [1] * (x.ndim - len(sizes)) + sizes
    axes = tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])
    return _sum(xp, x, axes).astype(x.dtype, copy=False).reshape(sizes)
