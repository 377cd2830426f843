"""The plain kernels of the internal operators, each in terms of the kernels that it stands for."""

from __future__ import annotations

from typing import Any

from opgraph import ops
from opgraph.backends.array.activations import gelu, hard_swish, swish
from opgraph.backends.array.convolution import conv
from opgraph.backends.array.linalg import product
from opgraph.backends.array.pooling import max_pool_nd
from opgraph.backends.array.softmax import softmax
from opgraph.backends.device import Array, ArrayModule
from opgraph.backends.registration import register_kernel
from opgraph.ops import tuned

_SMOOTH: dict[str, tuple[Any, Any]] = {
    "gelu": (gelu, ops.Gelu()),
    "gelu_tanh": (gelu, ops.Gelu(approximate="tanh")),
    "silu": (swish, ops.Swish()),
    "hardswish": (hard_swish, ops.HardSwish()),
}
_SOFTMAX = ops.Softmax()


def _finish(xp: ArrayModule, op: tuned.Epilogue, y: Array, residual: Array | None) -> Array:
    if residual is not None:
        y = y + residual
    if op.activation in _SMOOTH:
        kernel, activation = _SMOOTH[op.activation]
        return kernel(xp, activation, y)
    return xp.minimum(xp.maximum(y, op.low), op.high) if op.activation == "clip" else y


@register_kernel("_Linear", name="array")
def linear(xp: ArrayModule, op: tuned.Linear, x: Array, w: Array, bias: Array | None, residual: Array | None) -> Array:
    y = product(xp, x, w.T if op.transposed else w)
    if bias is not None:
        y += bias
    return _finish(xp, op, y, residual)


@register_kernel("_Conv", name="array")
def channels_last_conv(
    xp: ArrayModule, op: tuned.ChannelsLastConv, x: Array, w: Array, bias: Array | None, residual: Array | None
) -> Array:
    counts = [window.count for window in op.windows(x.shape[1:-1], w.shape[2:])]
    y = xp.empty((len(x), len(w), *counts), x.dtype)
    conv(xp, op, xp.ascontiguousarray(xp.moveaxis(x, -1, 1)), w, bias, out=y)
    return _finish(xp, op, xp.moveaxis(y, 1, -1), residual)


@register_kernel("_MaxPool", name="array")
def channels_last_max_pool(xp: ArrayModule, op: tuned.ChannelsLastMaxPool, x: Array) -> Array:
    return xp.moveaxis(max_pool_nd(xp, op, xp.moveaxis(x, -1, 1), outputs=1), 1, -1)


@register_kernel("_GlobalAveragePool", name="array")
def channels_last_global_average_pool(xp: ArrayModule, op: tuned.ChannelsLastGlobalAveragePool, x: Array) -> Array:
    return x.sum(axis=tuple(range(1, x.ndim - 1)), keepdims=True) / op.divisor(x.shape[1:-1])


@register_kernel("_Attention", name="array")
def scaled_attention(
    xp: ArrayModule, op: tuned.ScaledAttention, q: Array, k: Array, v: Array, mask: Array | None
) -> Array:
    scores = xp.matmul(q.transpose(op.q_perm), k.transpose(op.k_perm)) * op.scale
    if mask is not None:
        scores = scores + mask
    weights = softmax(xp, _SOFTMAX, scores) if scores.size else scores
    if op.nan_to_zero:
        weights = xp.where(xp.isnan(weights), 0, weights)
    return xp.matmul(weights, v.transpose(op.v_perm)).transpose(op.out_perm)
