"""The last step of a matrix product or a convolution: the residual, the activation and the store."""

from __future__ import annotations

import math

from opgraph.backends.cpu.loops.functions import clip, gated, gelu, gelu_tanh, sigmoid
from opgraph.backends.cpu.loops.matrix_words import GELU, GELU_TANH, HARDSWISH, SILU
from opgraph.backends.cpu.loops.rows import load_part, store_part
from opgraph.backends.cpu.native.simd import Ptr, Vec, fma, inline, where


@inline
def finish(
    y: Ptr,
    index: int,
    count: int,
    sums: Vec,
    residual: Ptr,
    has_residual: int,
    activation: int,
    low: float,
    high: float,
) -> None:
    if has_residual:
        sums += load_part(residual, index, count)
    if not activation:
        store_part(y, index, count, clip(sums, low, high))
        return
    sums = where(sums == -math.inf, low, sums)  # `low` is NaN if the graph spelled the activation out, and else -inf
    if activation == GELU:
        sums = gelu(sums)
    elif activation == GELU_TANH:
        sums = gelu_tanh(sums)
    elif activation == SILU:
        sums = gated(sums, sigmoid(sums))
    elif activation == HARDSWISH:
        sums = gated(sums, clip(fma(sums, 1 / 6, 0.5), 0.0, 1.0))
    store_part(y, index, count, sums)
