"""The last step of a matrix product or a convolution: the residual, the activation and the store."""

from __future__ import annotations

import math
from typing import Any

from opgraph.backends.cpu.loops.functions import clip, gated, gelu, gelu_tanh, sigmoid
from opgraph.backends.cpu.loops.matrix_words import GELU, GELU_TANH, SILU
from opgraph.backends.cpu.loops.rows import load_part, store_part
from opgraph.backends.cpu.native.simd import Ptr, Vec, fma, inline, where


@inline
def ended(
    sums: Vec, index: int, count: int, residual: Ptr, has_residual: int, activation: int, low: float, high: float
) -> Vec:
    if has_residual:
        sums += load_part(residual, index, count)
    if not activation:
        return clip(sums, low, high)
    sums = where(sums == -math.inf, low, sums)  # `low` is NaN if the graph spelled the activation out, and else -inf
    if activation == GELU:
        return gelu(sums)
    if activation == GELU_TANH:
        return gelu_tanh(sums)
    return gated(sums, sigmoid(sums) if activation == SILU else clip(fma(sums, 1 / 6, 0.5), 0.0, 1.0))


@inline
def finish(y: Ptr, index: int, count: int, sums: Vec, *epilogue: Any) -> None:
    """Stores the first `count` lanes of `ended`, whose last arguments are the epilogue."""
    store_part(y, index, count, ended(sums, index, count, *epilogue))
