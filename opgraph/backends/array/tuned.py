"""The plain kernels of the internal operators. Half floats are computed in float32, and rounded once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opgraph import ops
from opgraph.backends.array.activations import gelu, hard_swish, swish
from opgraph.backends.array.common import array_kernel, in_float32, widened
from opgraph.backends.array.convolution import conv
from opgraph.backends.array.linalg import product
from opgraph.backends.array.normalization import layer_normalization, rms_normalization
from opgraph.backends.array.pooling import average_pool, max_pool_nd
from opgraph.backends.array.softmax import softmax
from opgraph.backends.array.tiling import tiles
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.kernel import Decline, KernelMod, TensorInfo
from opgraph.dtypes import accumulator
from opgraph.infer.windows import Window
from opgraph.ops import tuned

_SOFTMAX = ops.Softmax()


@array_kernel("_Gelu", "_Swish", "_HardSwish")
@in_float32
def gated(xp: ArrayModule, op: Any, x: Array) -> Array:
    kernel = gelu if isinstance(op, ops.Gelu) else swish if isinstance(op, ops.Swish) else hard_swish
    return kernel(xp, op, xp.where(x == -math.inf, math.nan, x) if isinstance(op, tuned.SpelledOut) else x)


class Product(KernelMod):
    """Computes a product of x and w, and then the operator's epilogue."""

    shape: tuple[int, ...]  # the product's, set in `resize`. A residual broadcasts it if an assumption is broken

    def multiply(self, xp: ArrayModule, x: Array, w: Array, y: Array) -> None:
        raise NotImplementedError

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        xp, op, (x, w, bias, residual), [out] = stream.xp, self.op, inputs, outputs
        wide = accumulator(out.dtype)
        y = out if out.dtype == wide and out.shape == self.shape else xp.empty(self.shape, wide)
        self.multiply(xp, x, w, y)
        if (y := ended(xp, op, y, bias, residual)) is not out:
            xp.copyto(out, y, casting="unsafe")


def ended(xp: ArrayModule, op: tuned.Epilogue, y: Array, bias: Array | None, residual: Array | None) -> Array:
    """Applies the operator's epilogue to a product y, in place where it can."""
    if bias is not None:
        y += widened(bias)
    if residual is not None:
        y = xp.add(y, widened(residual), out=y if y.shape == np.broadcast_shapes(y.shape, residual.shape) else None)
    if op.activation == "clip":
        for bound, limit in ((op.low, xp.maximum), (op.high, xp.minimum)):
            if bound != (-math.inf if limit is xp.maximum else math.inf):
                limit(y, bound, out=y)
    elif op.activation != "none":
        y = gated(xp, tuned.GATED[op.activation, op.spelled_out], y)
    return y


@array_kernel("_Linear")
class Linear(Product):
    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self.shape = (*inputs[0].shape[:-1], inputs[1].shape[not self.op.transposed])

    def multiply(self, xp: ArrayModule, x: Array, w: Array, y: Array) -> None:
        product(xp, widened(x), widened(w).T if self.op.transposed else widened(w), y)


@array_kernel("_Conv")
class ChannelsLastConv(Product):
    """Without groups, each window is a row of one matrix, whose product with the filters is the result as it lies."""

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        if inputs[1].data is None:
            raise Decline("the weights are not constant")
        self._filters: list[Array] = []  # filled by the first resize, and shared by all

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        x, w = inputs[:2]
        self._windows = self.op.windows(x.shape[1:-1], w.shape[2:])
        self.shape = (x.shape[0], *(window.count for window in self._windows), w.shape[0])
        if self.op.group == 1 and not self._filters and w.data is not None:
            by_tap = np.moveaxis(w.data, (0, 1), (-1, -2)).reshape(math.prod(w.shape[1:]), w.shape[0])
            self._filters.append(self.device.upload(np.ascontiguousarray(by_tap, accumulator(w.dtype))))

    def multiply(self, xp: ArrayModule, x: Array, w: Array, y: Array) -> None:
        if self.op.group > 1 or not x.size:
            conv(xp, self.op, xp.moveaxis(x, -1, 1), w, None, out=xp.moveaxis(y, -1, 1))
            return
        filters, patches = self._filters[0], _patches(xp, x, self._windows)
        for box in tiles(xp, y.shape[:-1], len(filters)):
            rows = xp.ascontiguousarray(patches[box]).reshape(-1, len(filters))
            xp.matmul(rows, filters, out=y[box].reshape(len(rows), y.shape[-1]))


def _patches(xp: ArrayModule, x: Array, windows: Sequence[Window]) -> Array:
    """The view [N, *counts, *kernel, C] of x, widened and padded. Its elements overlap where the windows do."""
    if any(w.before or w.after > 0 for w in windows):
        lengths = [w.before + w.length + max(w.after, 0) for w in windows]
        padded = xp.zeros((len(x), *lengths, x.shape[-1]), accumulator(x.dtype))
        padded[:, *(slice(w.before, w.before + w.length) for w in windows)] = x
    else:
        padded = widened(x)
    image, *steps, channel = padded.strides
    starts, taps = ([getattr(w, name) * step for w, step in zip(windows, steps)] for name in ("stride", "dilation"))
    shape = (len(x), *(w.count for w in windows), *(w.kernel for w in windows), x.shape[-1])
    return xp.lib.stride_tricks.as_strided(padded, shape, (image, *starts, *taps, channel))


@array_kernel("_MaxPool")
def channels_last_max_pool(xp: ArrayModule, op: tuned.ChannelsLastMaxPool, x: Array) -> Array:
    return xp.moveaxis(max_pool_nd(xp, op, xp.moveaxis(x, -1, 1), outputs=1), 1, -1)


@array_kernel("_AveragePool")
@in_float32
def channels_last_average_pool(xp: ArrayModule, op: tuned.ChannelsLastAveragePool, x: Array) -> Array:
    return xp.moveaxis(average_pool(xp, op, xp.moveaxis(x, -1, 1)), 1, -1)


@array_kernel("_GlobalAveragePool")
@in_float32
def channels_last_global_average_pool(xp: ArrayModule, op: tuned.ChannelsLastGlobalAveragePool, x: Array) -> Array:
    # NumPy sums pairwise only along the innermost axis, and so would lose digits over many pixels.
    planes = xp.ascontiguousarray(xp.moveaxis(x, -1, 1)).reshape(len(x), x.shape[-1], -1)
    return (planes.sum(axis=2) / op.divisor(x.shape[1:-1])).reshape(len(x), *[1] * (x.ndim - 2), x.shape[-1])


@array_kernel("_ResidualNorm")
def residual_norm(
    xp: ArrayModule, op: tuned.ResidualNorm, x: Array, residual: Array, scale: Array, bias: Array | None
) -> tuple[Array, Array]:
    total, norm = x + residual, ops.LayerNormalization if op.centres else ops.RMSNormalization
    plain = norm(axis=op.axis, epsilon=op.epsilon)
    if isinstance(plain, ops.LayerNormalization):
        return layer_normalization(xp, plain, total, scale, bias)[0], total
    return rms_normalization(xp, plain, total, scale), total


@array_kernel("_Attention")
@in_float32
def scaled_attention(
    xp: ArrayModule, op: tuned.ScaledAttention, q: Array, k: Array, v: Array, mask: Array | None
) -> Array:
    def by_head(a: Array, b: Array) -> Array:
        if op.share == 1:
            return xp.matmul(a, b)
        batch, heads, rows, inner = a.shape
        stacked = a.reshape(batch, heads // op.share, op.share * rows, inner)
        return xp.matmul(stacked, b).reshape(batch, heads, rows, b.shape[3])

    q, k, v = (x.transpose(perm) for x, perm in zip((q, k, v), (op.q_perm, op.k_perm, op.v_perm)))
    scores = by_head(q if op.scale == 1 else q * op.scale, k)
    if mask is not None:
        scores = xp.add(
            scores, mask, out=scores if np.broadcast_shapes(scores.shape, mask.shape) == scores.shape else None
        )
    weights = softmax(xp, _SOFTMAX, scores) if scores.size else scores
    if op.nan_to_zero:
        xp.copyto(weights, 0, where=xp.isnan(weights))
    return by_head(weights, v).transpose(op.out_perm)


@array_kernel("_Rotary")
def rotary(xp: ArrayModule, op: tuned.Rotary, x: Array, cos: Array, sin: Array, *, out: Array) -> None:
    x, half = widened(x).transpose(op.perm), out.shape[-1] // 2
    turned = xp.concatenate((-x[..., half:], x[..., :half]), axis=-1)
    turned *= widened(sin)
    turned += x * widened(cos)
    xp.copyto(out, turned, casting="unsafe")
