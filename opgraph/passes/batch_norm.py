"""Turns a BatchNormalization with constant statistics into a scale and a shift, which a Conv before it takes over.

Half floats are widened for the arithmetic, as their kernels do, so that the new weights lose nothing to rounding.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from opgraph import ops
from opgraph.builder import Value
from opgraph.dtypes import FLOAT64, DType, accumulator
from opgraph.passes.patterns import CONSTANT, OPTIONAL, Matched
from opgraph.passes.rewriting import Rewriter, rule, shaped


def fold_batch_norm(graph: Rewriter) -> None:
    graph.apply(after_conv, _alone)


def _statistics(graph: Rewriter, norm: Matched) -> list[Any] | None:
    """The mean, factor and shift in (x - mean)*factor + shift. None unless they are finite constants."""
    x, *parameters = norm.inputs
    arrays = [data.astype(FLOAT64) for data in map(graph.constant, parameters) if data is not None]
    if norm.op.training_mode or len(arrays) < len(parameters):
        return None
    scale, shift, mean, variance = arrays
    factor = scale / np.sqrt(variance + norm.op.epsilon)
    return [mean, factor, shift] if np.isfinite(np.array([factor, mean * factor], accumulator(x.dtype))).all() else None


def _cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else ops.Cast(to=dtype)(x)


@rule(lambda x, w=CONSTANT, bias=OPTIONAL, conv=ops.Conv, norm=ops.BatchNormalization: norm(conv(x, w, bias), ...))
def after_conv(graph: Rewriter, x: Value, w: Value, bias: Value | None, conv: Matched, norm: Matched) -> Value | None:
    statistics, wide = _statistics(graph, norm), accumulator(x.dtype)
    filters: Any = graph.constant(w)
    offset: Any = 0 if bias is None else graph.constant(bias)
    if statistics is None or offset is None:
        return None
    mean, factor, shift = statistics
    filters = filters.astype(wide, copy=False) * factor.astype(wide).reshape(-1, *[1] * (filters.ndim - 1))
    if np.abs(factor).max(initial=0) > 1 and not np.isfinite(filters).all():
        return None
    shift = shift + (np.asarray(offset, FLOAT64) - mean) * factor
    return _cast(shaped(conv(_cast(x, wide), filters, shift.astype(wide)), conv.output.shape), x.dtype)


@rule(lambda x, norm=ops.BatchNormalization: norm(x, ...))
def _alone(graph: Rewriter, x: Value, norm: Matched) -> Value | None:
    statistics, wide = _statistics(graph, norm), accumulator(x.dtype)
    if statistics is None or not graph.is_exact:  # arithmetic would broadcast where the number of channels is wrong
        return None
    y = _cast(x, wide)
    for op, vector in zip((ops.Sub(), ops.Mul(), ops.Add()), statistics):  # x*factor - mean*factor would cancel
        y = shaped(op(y, vector.astype(wide).reshape(vector.size, *[1] * (len(x.shape) - 2))), x.shape)
    return _cast(y, x.dtype)
