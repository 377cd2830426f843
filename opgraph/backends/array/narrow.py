"""The plain kernels of the products with narrow weights. They widen the weights in each run."""

from __future__ import annotations

from typing import Any

from opgraph.backends.array.common import array_kernel, widened
from opgraph.backends.array.convolution import conv
from opgraph.backends.array.linalg import product
from opgraph.backends.array.tuned import ended
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOAT32, FLOAT64, INT32, INT64, accumulator, limits
from opgraph.ops import narrow


@array_kernel("_BlockLinear")
def block_linear(xp: ArrayModule, op: narrow.BlockLinear, *inputs: Array, out: Array) -> None:
    (x, w, scales, zeros, bias, residual), wide = inputs, accumulator(out.dtype)
    codes = xp.stack([w & 15, w >> 4], axis=-1).reshape(*w.shape[:2], -1) if op.bits == 4 else w
    weights = (codes.astype(wide) - zeros[..., None]) * scales.astype(wide)[..., None]
    y = product(xp, widened(x), weights.reshape(len(w), -1)[:, : x.shape[-1]].T)
    out[...] = ended(xp, op, y, bias, residual)


@array_kernel("_QuantizedLinear", "_QuantizedConv")
def quantized_product(xp: ArrayModule, op: Any, *inputs: Array, out: Array) -> None:
    x, w, x_scale, x_zero, w_scale, bias, residual = inputs
    x, w = x.astype(FLOAT64) - x_zero.reshape(()), w.astype(FLOAT64)  # where BLAS sums integers exactly
    if isinstance(op, narrow.QuantizedLinear):
        sums = product(xp, x, w.T if op.transposed else w)
    else:
        counts = [window.count for window in op.windows(x.shape[1:-1], w.shape[2:])]
        sums = xp.empty((len(x), *counts, len(w)), FLOAT64)
        conv(xp, op, xp.moveaxis(x, -1, 1), w, None, out=xp.moveaxis(sums, -1, 1))
    if out.dtype == INT32:
        out[...] = sums.astype(INT64)
        return
    y = ended(xp, op, sums.astype(FLOAT32) * (x_scale.reshape(()) * w_scale), bias, residual)
    if out.dtype != FLOAT32:
        y = xp.where(xp.isnan(y), 0, xp.clip(xp.rint(y / op.y_scale) + op.y_zero, *limits(out.dtype)))
    out[...] = y
