"""Operators that rescale a tensor by its own statistics."""

from __future__ import annotations

import math
from collections.abc import Iterable

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32, widened
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOAT64, DType


def _stashed(x: Array, stash_type: DType) -> Array:
    return x.astype(FLOAT64, copy=False) if stash_type == FLOAT64 else widened(x)


def _mean(x: Array, axes: Iterable[int]) -> Array:
    """Returns the mean, with the axes kept. If they are empty it is NaN, with no warning."""
    axes = tuple(axes)
    return x.sum(axis=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(xp: ArrayModule, x: Array, axes: Iterable[int]) -> tuple[Array, Array, Array]:
    """Returns x less its mean, the mean and the variance. It makes two passes, so a large mean costs no precision."""
    axes = tuple(axes)
    mean = _mean(x, axes)
    centered = x - mean
    return centered, mean, _mean(xp.square(centered), axes)


def _by_channel(vector: Array, x: Array) -> Array:
    return vector.astype(x.dtype, copy=False).reshape(vector.size, *(1,) * (x.ndim - 2))


@array_kernel("LayerNormalization")
def layer_normalization(
    xp: ArrayModule, op: ops.LayerNormalization, x: Array, scale: Array, bias: Array | None
) -> tuple[Array, ...]:
    y, mean, variance = _moments(xp, _stashed(x, op.stash_type), range(op.axis % x.ndim, x.ndim))
    inverse = 1 / xp.sqrt(variance + op.epsilon)
    y *= inverse
    y *= widened(scale)
    if bias is not None:
        y += widened(bias)
    return y.astype(x.dtype, copy=False), mean.astype(op.stash_type), inverse.astype(op.stash_type)


@array_kernel("RMSNormalization")
def rms_normalization(xp: ArrayModule, op: ops.RMSNormalization, x: Array, scale: Array) -> Array:
    x = _stashed(x, op.stash_type)
    y = x / xp.sqrt(_mean(xp.square(x), range(op.axis % x.ndim, x.ndim)) + op.epsilon)
    return (y * widened(scale)).astype(scale.dtype, copy=False)


def _normalize_groups(xp: ArrayModule, x: Array, groups: int, epsilon: float, scale: Array, bias: Array) -> Array:
    y, _, variance = _moments(xp, x.reshape(x.shape[0], groups, -1), (2,))
    y /= xp.sqrt(variance + epsilon)
    y = y.reshape(x.shape)
    y *= _by_channel(scale, y)
    y += _by_channel(bias, y)
    return y


@array_kernel("GroupNormalization")
def group_normalization(xp: ArrayModule, op: ops.GroupNormalization, x: Array, scale: Array, bias: Array) -> Array:
    y = _normalize_groups(xp, _stashed(x, op.stash_type), op.num_groups, op.epsilon, scale, bias)
    return y.astype(x.dtype, copy=False)


@array_kernel("InstanceNormalization")
@in_float32
def instance_normalization(
    xp: ArrayModule, op: ops.InstanceNormalization, x: Array, scale: Array, bias: Array
) -> Array:
    return _normalize_groups(xp, x, x.shape[1], op.epsilon, scale, bias)


@array_kernel("BatchNormalization")
def batch_normalization(
    xp: ArrayModule, op: ops.BatchNormalization, x: Array, scale: Array, bias: Array, mean: Array, variance: Array
) -> list[Array]:
    wide = widened(x if x.ndim > 1 else x[:, None])
    if op.training_mode:
        y, batch_mean, spread = _moments(xp, wide, (0, *range(2, wide.ndim)))
        running = [
            (widened(old) * op.momentum + new.ravel() * (1 - op.momentum)).astype(old.dtype)
            for old, new in ((mean, batch_mean), (variance, spread))
        ]
    else:
        y, spread, running = wide - _by_channel(mean, wide), _by_channel(variance, wide), []
    y *= _by_channel(scale, y) / xp.sqrt(spread + op.epsilon)
    y += _by_channel(bias, y)
    return [y.reshape(x.shape).astype(x.dtype, copy=False), *running]


@array_kernel("LpNormalization")
@in_float32
def lp_normalization(xp: ArrayModule, op: ops.LpNormalization, x: Array) -> Array:
    total = (xp.abs(x) if op.p == 1 else xp.square(x)).sum(axis=op.axis, keepdims=True)
    norm = total if op.p == 1 else xp.sqrt(total)
    return x / xp.where(norm == 0, math.inf, norm)


@array_kernel("LRN")
@in_float32
def lrn(xp: ArrayModule, op: ops.LRN, x: Array) -> Array:
    squares = xp.square(x)
    total = squares.copy()
    for distance in range(1, min(op.size // 2 + 1, x.shape[1])):
        total[:, :-distance] += squares[:, distance:]
        if 2 * distance < op.size:  # an even window reaches one channel less far back
            total[:, distance:] += squares[:, :-distance]
    return x / (op.bias + op.alpha / op.size * total) ** op.beta


@array_kernel("MeanVarianceNormalization")
@in_float32
def mean_variance_normalization(xp: ArrayModule, op: ops.MeanVarianceNormalization, x: Array) -> Array:
    centered, _, variance = _moments(xp, x, op.axes or range(x.ndim))
    return centered / (xp.sqrt(variance) + op.epsilon)
