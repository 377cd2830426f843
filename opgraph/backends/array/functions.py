"""Mathematical functions, element by element."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32, select, ufunc_kernels
from opgraph.backends.array.erf import erf
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.dtypes import FLOAT64, FLOATS, accumulator

ufunc_kernels(Reciprocal="reciprocal", Sqrt="sqrt", Exp="exp", Expm1="expm1", Log="log", Log1p="log1p")
ufunc_kernels(Sin="sin", Cos="cos", Tan="tan", Asin="arcsin", Acos="arccos", Atan="arctan")
ufunc_kernels(Sinh="sinh", Cosh="cosh", Tanh="tanh", Asinh="arcsinh", Acosh="arccosh", Atanh="arctanh")
ufunc_kernels(Sign="sign", Round="rint", IsNaN="isnan")


@array_kernel("Erf")
@in_float32
def error_function(xp: ArrayModule, op: ops.Erf, x: Array) -> Array:
    return erf(xp, x)


@array_kernel("Pow")
class Pow(KernelMod):
    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        exponents = inputs[1].data
        self._exponent = exponents.item() if exponents is not None and exponents.size == 1 else None

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        xp, (a, b), [out] = stream.xp, inputs, outputs
        if self._exponent == 2:
            xp.multiply(a, a, out=out)
        elif self._exponent == 3:
            a = a.astype(accumulator(a.dtype), copy=False)
            xp.copyto(out, a * a * a, casting="unsafe")
        elif self._exponent == 0.5 and a.dtype in FLOATS:
            xp.sqrt(_as_base_of_root(xp, a), out=out)
        else:
            xp.copyto(out, _power(xp, a, b), casting="unsafe")


def _as_base_of_root(xp: ArrayModule, a: Array, is_half: Array | bool = True) -> Array:
    """The base a, with 0 for -0 and inf for -inf, where the exponent is a half. Its square root is then C's pow."""
    return select(xp, is_half & ((a == 0) | (a == -math.inf)), xp.abs(a), a)


def _power(xp: ArrayModule, a: Array, b: Array) -> Array:
    if a.dtype in FLOATS or b.dtype in FLOATS:
        dtype = accumulator(a.dtype) if a.dtype == b.dtype else FLOAT64
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
        return xp.power(_as_base_of_root(xp, a, b == 0.5), b)  # NumPy takes a square root for a broadcast 0.5
    # Unsigned powers wrap to the same bits, and a negative exponent keeps its parity, which is all that -1 needs.
    wrapped = xp.power(a.astype(xp.uint64), b.astype(xp.uint64))
    return wrapped * ((b >= 0) | (xp.abs(a) == 1))


@array_kernel("Clip")
def clip(xp: ArrayModule, op: ops.Clip, x: Array, low: Array | None, high: Array | None, *, out: Array) -> None:
    if low is not None:
        x = xp.maximum(x, low.reshape(()), out=out)
    if high is not None:
        xp.minimum(x, high.reshape(()), out=out)
    elif low is None:
        out[...] = x


@array_kernel("IsInf")
def is_inf(xp: ArrayModule, op: ops.IsInf, x: Array) -> Array:
    return xp.isinf(x) & xp.where(xp.signbit(x), op.detect_negative, op.detect_positive)


@array_kernel("Sum", "Mean")
@in_float32
def total(xp: ArrayModule, op: ops.Sum | ops.Mean, *inputs: Array) -> Array:
    result = functools.reduce(xp.add, inputs)
    return result / len(inputs) if isinstance(op, ops.Mean) else result
