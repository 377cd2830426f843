"""Comparisons, logic and Where."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel, select, ufunc_kernels
from opgraph.backends.device import Array, ArrayModule

ufunc_kernels(Equal="equal", Less="less", LessOrEqual="less_equal", Greater="greater", GreaterOrEqual="greater_equal")
ufunc_kernels(And="logical_and", Or="logical_or", Xor="logical_xor", Not="logical_not")


@array_kernel("Where")
def where(xp: ArrayModule, op: ops.Where, condition: Array, x: Array, y: Array) -> Array:
    return select(xp, condition, x, y)
