"""Matrix products and determinants."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32, saturated, widened
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import FLOATS, HALVES, DType


def product(xp: ArrayModule, a: Array, b: Array, out: Array | None = None) -> Array:
    """Returns `a @ b`, in `out` if that is given. A stack of matrices times one matrix is a single call of BLAS."""
    if a.ndim <= 2 or b.ndim != 2:
        return xp.matmul(a, b, out=out)
    rows, columns = math.prod(a.shape[:-1]), b.shape[1]
    flat = xp.matmul(a.reshape(rows, a.shape[-1]), b, out=None if out is None else out.reshape(rows, columns))
    return flat.reshape(*a.shape[:-1], columns)


@array_kernel("MatMul")
def matmul(xp: ArrayModule, op: ops.MatMul, a: Array, b: Array, *, out: Array) -> None:
    if out.dtype in HALVES or not out.ndim:
        out[...] = product(xp, widened(a), widened(b))
    else:
        product(xp, a, b, out)


@array_kernel("Gemm")
def gemm(xp: ArrayModule, op: ops.Gemm, a: Array, b: Array, c: Array | None, *, out: Array) -> None:
    a, b = widened(a), widened(b)
    a = a.swapaxes(-1, -2) if op.transA and a.ndim > 1 else a
    y = product(xp, a, b.T if op.transB else b, None if out.dtype in HALVES else out)
    in_place = y if y.dtype in FLOATS else None  # integers times a fraction are floats until the end
    alpha, beta = _factors(op, y.dtype)
    if op.alpha != 1:
        y = xp.multiply(y, alpha, out=in_place)
    if c is not None and op.beta != 0:
        y = xp.add(y, widened(c) if op.beta == 1 else widened(c) * beta, out=in_place)
    if out.dtype in HALVES:
        out[...] = y.astype(out.dtype)
    elif in_place is None:
        out[...] = y if y.dtype == out.dtype else saturated(xp, y, out.dtype)


def _factors(op: ops.Gemm, dtype: DType) -> Any:
    """Returns alpha and beta. For integers, whole ones are integers too, since floats would lose the last digits."""
    factors = op.alpha, op.beta
    are_whole = dtype not in FLOATS and all(abs(factor) < 2**63 and factor % 1 == 0 for factor in factors)
    return np.array(factors, np.int64).astype(dtype) if are_whole else factors


@array_kernel("Det")
@in_float32
def det(xp: ArrayModule, op: ops.Det, x: Array) -> Array:
    return xp.linalg.det(x)
