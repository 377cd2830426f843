"""Activation functions."""

from __future__ import annotations

import math

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.array.erf import erfc
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOAT64, FLOATS


def logistic(xp: ArrayModule, x: Array) -> Array:
    """Returns 1 / (1 + exp(-x)). Where exp overflows, that is 0, as it should be."""
    return 1 / (1 + xp.exp(-x))


def _finite(xp: ArrayModule, x: Array) -> Array:
    """Returns x with the largest finite numbers in place of its infinities, so that a factor of 0 gives 0."""
    largest = float(xp.finfo(x.dtype).max)
    return xp.clip(x, -largest, largest)


def _gated(xp: ArrayModule, x: Array, gate: Array) -> Array:
    """Returns x * gate, except that -inf * 0 is 0."""
    return xp.maximum(x, float(xp.finfo(x.dtype).min)) * gate


def _softplus(xp: ArrayModule, x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def _swish(xp: ArrayModule, x: Array, alpha: float) -> Array:
    if alpha < 0:
        return -_swish(xp, -x, -alpha)
    return _gated(xp, x, logistic(xp, x if alpha == 1 else alpha * x)) if alpha else x / 2


def _gelu(xp: ArrayModule, x: Array, approximate: str) -> Array:
    """Returns GELU of x. Neither form adds 1 to something near -1, which would lose the negative tail."""
    if approximate == "tanh":
        return _gated(xp, x, logistic(xp, math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)))
    distance = xp.abs(_finite(xp, x))
    return xp.maximum(x, 0) - 0.5 * distance * erfc(xp, distance * math.sqrt(0.5))


@array_kernel("Sigmoid")
@in_float32
def sigmoid(xp: ArrayModule, op: ops.Sigmoid, x: Array) -> Array:
    return logistic(xp, x)


@array_kernel("Softplus")
@in_float32
def softplus(xp: ArrayModule, op: ops.Softplus, x: Array) -> Array:
    return _softplus(xp, x)


@array_kernel("Softsign")
@in_float32
def softsign(xp: ArrayModule, op: ops.Softsign, x: Array) -> Array:
    x = _finite(xp, x)
    return x / (1 + xp.abs(x))


@array_kernel("Mish")
@in_float32
def mish(xp: ArrayModule, op: ops.Mish, x: Array) -> Array:
    return _gated(xp, x, xp.tanh(_softplus(xp, x)))


@array_kernel("HardSigmoid")
@in_float32
def hard_sigmoid(xp: ArrayModule, op: ops.HardSigmoid, x: Array) -> Array:
    return xp.clip(op.alpha * x + op.beta, 0, 1)


@array_kernel("HardSwish")
@in_float32
def hard_swish(xp: ArrayModule, op: ops.HardSwish, x: Array) -> Array:
    return _gated(xp, x, xp.clip(x / 6 + 0.5, 0, 1))


@array_kernel("Swish")
@in_float32
def swish(xp: ArrayModule, op: ops.Swish, x: Array) -> Array:
    return _swish(xp, x, op.alpha)


@array_kernel("SwiGLU")
@in_float32
def swiglu(xp: ArrayModule, op: ops.SwiGLU, gate: Array, value: Array) -> Array:
    return _swish(xp, gate, op.alpha) * value


@array_kernel("Gelu")
@in_float32
def gelu(xp: ArrayModule, op: ops.Gelu, x: Array) -> Array:
    return _gelu(xp, x, op.approximate)


@array_kernel("GeGLU")
@in_float32
def geglu(xp: ArrayModule, op: ops.GeGLU, gate: Array, value: Array) -> Array:
    return _gelu(xp, gate, op.approximate) * value


@array_kernel("LeakyRelu")
@in_float32
def leaky_relu(xp: ArrayModule, op: ops.LeakyRelu, x: Array) -> Array:
    """Takes the maximum or minimum of x and alpha * x, which is much faster than `where`."""
    scaled = op.alpha * x if op.alpha else 0
    return xp.minimum(x, scaled) if op.alpha > 1 else xp.maximum(x, scaled)


@array_kernel("PRelu")
@in_float32
def prelu(xp: ArrayModule, op: ops.PRelu, x: Array, slope: Array) -> Array:
    return xp.where(x < 0, x * slope, x)


@array_kernel("ThresholdedRelu")
@in_float32
def thresholded_relu(xp: ArrayModule, op: ops.ThresholdedRelu, x: Array) -> Array:
    return xp.where(x <= op.alpha, 0, x)


@array_kernel("Elu", "Selu", "Celu")
@in_float32
def elu(xp: ArrayModule, op: ops.Elu | ops.Selu | ops.Celu, x: Array) -> Array:
    below = xp.minimum(x, 0)
    y = xp.maximum(x, 0) + op.alpha * xp.expm1(below / op.alpha if isinstance(op, ops.Celu) else below)
    return op.gamma * y if isinstance(op, ops.Selu) else y


@array_kernel("Shrink")
@in_float32
def shrink(xp: ArrayModule, op: ops.Shrink, x: Array) -> Array:
    real = x if x.dtype in FLOATS else x.astype(FLOAT64)
    y = xp.where(real < -op.lambd, real + op.bias, xp.where(real <= op.lambd, 0, real - op.bias))
    return y.astype(x.dtype, copy=False)
