"""Operators that read a shape, or give the same elements another."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import View, array_kernel
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import INT64

array_kernel("Flatten", "Identity", "Reshape", "Squeeze", "StopGradient", "Unsqueeze")(View)


@array_kernel("Shape")
def shape(xp: ArrayModule, op: ops.Shape, x: Array) -> Array:
    return xp.asarray(x.shape[op.start : op.end], INT64)


@array_kernel("Size")
def size(xp: ArrayModule, op: ops.Size, x: Array) -> Array:
    return xp.full((), x.size, INT64)


@array_kernel("Transpose")
def transpose(xp: ArrayModule, op: ops.Transpose, x: Array) -> Array:
    return xp.transpose(x, op.perm)
