"""Operators that draw random numbers.

Draw number i is a hash of i and a key, so a kernel keeps no state, and both devices give the same draws.
"""

from __future__ import annotations

import hashlib
import math
import os

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule, HostArray, Stream
from opgraph.dtypes import FLOAT64, accumulator
from opgraph.errors import KernelError
from opgraph.ops.randomness import Random

# SplitMix64 (Steele, Lea and Flood, 2014): the step between states, and each round's shift and multiplier.
_STEP = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def _uniform(xp: ArrayModule, op: Random, shape: tuple[int, ...]) -> Array:
    """Returns float64 draws in [0, 1)."""
    key = os.urandom(8) if op.seed is None else hashlib.sha256(op.seed.hex().encode()).digest()[:8]
    bits = xp.arange(math.prod(shape), dtype=xp.uint64) * np.uint64(_STEP) + np.uint64(int.from_bytes(key))
    for shift, multiplier in _ROUNDS:
        bits ^= bits >> shift
        bits *= np.uint64(multiplier)
    bits ^= bits >> 31
    return ((bits >> 11).astype(FLOAT64) * 2.0**-53).reshape(shape)


@array_kernel("RandomUniform", "RandomUniformLike")
def random_uniform(xp: ArrayModule, op: ops.RandomUniform | ops.RandomUniformLike, *like: Array, out: Array) -> None:
    xp.copyto(out, op.low + (op.high - op.low) * _uniform(xp, op, out.shape), casting="unsafe")
    low, high = np.array([op.low, op.high]).astype(out.dtype)
    if low < high:  # rounding to the dtype may have reached `high`
        xp.minimum(out, xp.full((), float(np.nextafter(high, low)), out.dtype), out=out)


@array_kernel("RandomNormal", "RandomNormalLike")
def random_normal(xp: ArrayModule, op: ops.RandomNormal | ops.RandomNormalLike, *like: Array, out: Array) -> None:
    draws = _uniform(xp, op, (2, *out.shape))
    normal = xp.sqrt(-2 * xp.log1p(-draws[0])) * xp.cos(2 * math.pi * draws[1])  # Box and Muller's transform
    xp.copyto(out, op.mean + op.scale * normal, casting="unsafe")


@array_kernel("Bernoulli")
def bernoulli(xp: ArrayModule, op: ops.Bernoulli, x: Array, *, out: Array) -> None:
    xp.copyto(out, _uniform(xp, op, x.shape) < x.astype(FLOAT64), casting="unsafe")


@array_kernel("Multinomial")
def multinomial(xp: ArrayModule, op: ops.Multinomial, x: Array, *, stream: Stream) -> Array:
    logits, (rows, classes) = x.astype(FLOAT64), x.shape
    peak = logits.max(axis=1, keepdims=True)
    stream.fail_if(~xp.isfinite(peak), "the greatest log-probability of each row must be finite", peak)
    totals = xp.cumsum(xp.exp(logits - peak), axis=1)
    targets = _uniform(xp, op, (rows, op.sample_size)) * totals[:, -1:]
    # A binary search of every row at once, for the number of totals that do not exceed each target.
    found = xp.zeros(targets.shape, xp.int64)
    for bit in reversed(range(classes.bit_length())):
        further = xp.minimum(found + 2**bit, classes - 1)
        found = xp.where(xp.take_along_axis(totals, further - 1, 1) <= targets, further, found)
    return found.astype(op.dtype)


@array_kernel("Dropout")
def dropout(
    xp: ArrayModule,
    op: ops.Dropout,
    x: Array,
    ratio: HostArray | None,
    training_mode: HostArray | None,
    *,
    outputs: int,
) -> list[Array]:
    if training_mode is None or not training_mode.item():
        return [x, xp.ones(x.shape, bool)] if outputs > 1 else [x]
    dropped = 0.5 if ratio is None else float(ratio.item())
    if not 0 <= dropped < 1:
        raise KernelError(f"ratio must be in [0, 1), not {dropped}")
    kept = _uniform(xp, op, x.shape) >= dropped
    return [(x.astype(accumulator(x.dtype)) * kept / (1 - dropped)).astype(x.dtype), kept]
