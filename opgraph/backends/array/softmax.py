"""Operators that weigh the entries along an axis against each other."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import along, array_kernel, in_float32
from opgraph.backends.device import Array, ArrayModule


@array_kernel("Softmax")
@in_float32
def softmax(xp: ArrayModule, op: ops.Softmax, x: Array) -> Array:
    y = x - x.max(axis=op.axis, keepdims=True)
    xp.exp(y, out=y)
    y /= y.sum(axis=op.axis, keepdims=True)
    return y


@array_kernel("LogSoftmax")
@in_float32
def log_softmax(xp: ArrayModule, op: ops.LogSoftmax, x: Array) -> Array:
    y = x - x.max(axis=op.axis, keepdims=True)
    # The peak's own 1 stays out of the sum, where it would swallow small terms.
    peaks = y == 0
    others = (xp.exp(y) - peaks).sum(axis=op.axis, keepdims=True)
    y -= xp.log1p(others + (peaks.sum(axis=op.axis, keepdims=True, dtype=y.dtype) - 1))
    return y


@array_kernel("Hardmax")
@in_float32
def hardmax(xp: ArrayModule, op: ops.Hardmax, x: Array) -> Array:
    peaks = (x == x.max(axis=op.axis, keepdims=True)) | xp.isnan(x)
    return (peaks & (xp.cumsum(peaks, axis=op.axis) == 1)).astype(x.dtype)


@array_kernel("LogCumSumExp")
@in_float32
def log_cum_sum_exp(xp: ArrayModule, op: ops.LogCumSumExp, x: Array) -> Array:
    """Scans in passes that each double the entries that a total covers, as CuPy has no `logaddexp.accumulate`."""
    axis, y = op.axis % x.ndim, x.copy()
    for doubling in range((x.shape[axis] - 1).bit_length()):
        later, earlier = along(axis, slice(2**doubling, None)), along(axis, slice(-(2**doubling)))
        y[later] = xp.logaddexp(y[later], y[earlier])
    return y
