"""Pooling over sliding windows. Each kernel makes one pass over the output for each tap of the window."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from opgraph import dtypes, ops
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.infer.windows import Window

_Index = tuple[Any, ...]


def _taps(windows: Sequence[Window]) -> Iterator[tuple[_Index, _Index]]:
    """Yields, for each tap in row-major order, the windows in which it lands on a real cell, and those cells."""
    reaches = [[reach for reach in map(w.reach, range(w.kernel)) if reach[0].stop > reach[0].start] for w in windows]
    for tap in itertools.product(*reaches):
        yield (..., *(reach[0] for reach in tap)), (..., *(reach[1] for reach in tap))


def _pooled_shape(x: Array, windows: Sequence[Window]) -> tuple[int, ...]:
    return (*x.shape[:2], *(window.count for window in windows))


def _maxima(xp: ArrayModule, x: Array, windows: Sequence[Window], with_argmax: bool) -> tuple[Array, Array]:
    y = xp.full(_pooled_shape(x, windows), dtypes.limits(x.dtype)[0], x.dtype)
    argmax = xp.full(y.shape if with_argmax else (), -1, dtypes.INT64)
    positions = xp.arange(math.prod(x.shape[2:])).reshape(x.shape[2:]) if with_argmax else None
    for pooled, cells in _taps(windows):
        values = x[cells]
        wins = (values > y[pooled]) | (values != values)
        if positions is not None:
            wins |= argmax[pooled] < 0  # the first real cell wins even if it is the lowest value there is
            argmax[pooled] = xp.where(wins, positions[cells], argmax[pooled])
        y[pooled] = xp.where(wins, values, y[pooled])
    return y, argmax


def _plane_starts(xp: ArrayModule, x: Array) -> Array:
    """Returns the offset of each plane (n, c) in the whole of x, shaped to broadcast against x."""
    return (xp.arange(x.shape[0] * x.shape[1]) * math.prod(x.shape[2:])).reshape(x.shape[:2] + (1,) * (x.ndim - 2))


def add_at_winners(xp: ArrayModule, x: Array, dy: Array, positions: Array) -> Array:
    """Returns zeros shaped like x, with each dy added at its position in its plane."""
    wide = dtypes.accumulator(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.INT64  # integers wrap alike in any width
    dx = xp.zeros(x.size, wide)
    xp.add.at(dx, (positions + _plane_starts(xp, x)).ravel(), dy.astype(wide, copy=False).ravel())
    return dx.astype(x.dtype, copy=False).reshape(x.shape)


def check_positions(stream: Stream, x: Array, positions: Array, name: str) -> None:
    cells = math.prod(x.shape[2:])
    stream.fail_if((positions < 0) | (positions >= cells), f"{name} must be in [0, {cells - 1}]", positions)


def _sums(xp: ArrayModule, x: Array, windows: Sequence[Window]) -> Array:
    total = xp.zeros(_pooled_shape(x, windows), x.dtype)
    for pooled, cells in _taps(windows):
        total[pooled] += x[cells]
    return total


def cell_counts(xp: ArrayModule, windows: Sequence[Window], dtype: Any, with_padding: bool = False) -> Array:
    def along_axis(w: Window) -> Array:
        low, high = (-w.before, w.length + w.after) if with_padding else (0, w.length)
        cells = xp.arange(w.count)[:, None] * w.stride - w.before + xp.arange(w.kernel) * w.dilation
        return ((cells >= low) & (cells < high)).sum(axis=1)

    return functools.reduce(lambda a, b: a[..., None] * b, map(along_axis, windows)).astype(dtype)


@array_kernel("MaxPool")
def max_pool(xp: ArrayModule, op: ops.MaxPool, x: Array) -> Array:
    return _maxima(xp, x, op.windows(x.shape[2:]), with_argmax=False)[0]


@array_kernel("MaxPoolWithArgmaxV2")
def max_pool_with_argmax(xp: ArrayModule, op: ops.MaxPoolWithArgmaxV2, x: Array) -> tuple[Array, Array]:
    y, argmax = _maxima(xp, x, op.windows(x.shape[2:]), with_argmax=True)
    return y, argmax.astype(op.argmax_type, copy=False)


@array_kernel("MaxPoolND")
def max_pool_nd(xp: ArrayModule, op: ops.MaxPoolND, x: Array, *, outputs: int) -> Any:
    y, argmax = _maxima(xp, x, op.windows(x.shape[2:]), with_argmax=outputs > 1)
    if outputs == 1:
        return y
    if op.storage_order:
        argmax = xp.arange(math.prod(x.shape[2:])).reshape(x.shape[:1:-1]).T.ravel()[argmax]
    return y, argmax + _plane_starts(xp, x)


@array_kernel("MaxPoolGrad")
def max_pool_grad(xp: ArrayModule, op: ops.MaxPoolGrad, x: Array, y: Array, dy: Array) -> Array:
    return add_at_winners(xp, x, dy, _maxima(xp, x, op.windows(x.shape[2:]), with_argmax=True)[1])


@array_kernel("MaxPoolGradWithArgmaxV2")
def max_pool_grad_with_argmax(
    xp: ArrayModule, op: ops.MaxPoolGradWithArgmaxV2, x: Array, dy: Array, argmax: Array, *, stream: Stream
) -> Array:
    check_positions(stream, x, argmax, "argmax")
    return add_at_winners(xp, x, dy, argmax)


@array_kernel("AvgPool", "AveragePool")
@in_float32
def average_pool(xp: ArrayModule, op: ops.AvgPool | ops.AveragePool, x: Array) -> Array:
    windows = op.windows(x.shape[2:])
    return _sums(xp, x, windows) / cell_counts(xp, windows, x.dtype, getattr(op, "count_include_pad", False))


@array_kernel("AvgPoolGrad", "AveragePoolGrad")
@in_float32
def average_pool_grad(
    xp: ArrayModule, op: ops.AvgPoolGrad | ops.AveragePoolGrad, x: Array, y: Array, dy: Array
) -> Array:
    windows = op.windows(x.shape[2:])
    shares = dy / cell_counts(xp, windows, x.dtype, getattr(op, "count_include_pad", False))
    dx = xp.zeros_like(x)
    for pooled, cells in _taps(windows):
        dx[cells] += shares[pooled]
    return dx


@array_kernel("LpPool")
@in_float32
def lp_pool(xp: ArrayModule, op: ops.LpPool, x: Array) -> Array:
    return _sums(xp, xp.abs(x) ** op.p, op.windows(x.shape[2:])) ** (1 / op.p)
