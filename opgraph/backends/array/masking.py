"""Operators that keep some elements, and drop or clear the others."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel, select
from opgraph.backends.array.creation import diagonal_numbers
from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.dtypes import BOOL, INT64


@array_kernel("NonZero")
def non_zero(xp: ArrayModule, op: ops.NonZero, x: Array) -> Array:
    rows = xp.nonzero(xp.atleast_1d(x if x.dtype == BOOL else x != 0))
    return xp.stack(rows)[: x.ndim].astype(INT64, copy=False)


@array_kernel("Compress")
def compress(xp: ArrayModule, op: ops.Compress, x: Array, condition: Array) -> Array:
    length = x.size if op.axis is None else x.shape[op.axis]
    return xp.take(x, xp.flatnonzero(condition[:length]), axis=op.axis)


@array_kernel("Trilu")
def trilu(xp: ArrayModule, op: ops.Trilu, x: Array, k: HostArray | None) -> Array:
    diagonals, edge = diagonal_numbers(xp, x), 0 if k is None else k.item()
    return select(xp, diagonals >= edge if op.upper else diagonals <= edge, x, xp.zeros((), x.dtype))
