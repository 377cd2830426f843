"""Operators on the bits of each element."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel, ufunc_kernels
from opgraph.backends.device import Array, ArrayModule
from opgraph.dtypes import BOOL, SIGNED, UINT8

ufunc_kernels(BitwiseAnd="bitwise_and", BitwiseOr="bitwise_or", BitwiseXor="bitwise_xor", BitwiseNot="invert")


@array_kernel("BitShift")
def bit_shift(xp: ArrayModule, op: ops.BitShift, a: Array, b: Array) -> Array:
    """Shifts each element. It never shifts by the dtype's whole width, where C leaves the result open."""
    last = 8 * a.dtype.itemsize - 1
    within = (b >= 0) & (b <= last)
    shifted = (xp.left_shift if op.direction == "LEFT" else xp.right_shift)(a, xp.where(within, b, last))
    return shifted if op.direction == "RIGHT" and a.dtype in SIGNED else shifted * within


@array_kernel("BitCast")
def bit_cast(xp: ArrayModule, op: ops.BitCast, x: Array) -> Array:
    return x.view(UINT8) != 0 if op.to == BOOL else x.view(op.to)  # a bool's byte must be 0 or 1
