"""Arithmetic and casts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32, ufunc_kernels
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.dtypes import FLOATS, INT64, NIBBLES, limits

ufunc_kernels(Add="add", Sub="subtract", Mul="multiply", Neg="negative", Abs="absolute", Floor="floor", Ceil="ceil")


def truncated_quotient(a: Array, b: Array | int) -> Array:
    """Of integers. Not by `fmod`, which CuPy computes in float64."""
    floored = a // b
    return floored + ((floored < 0) & (floored * b != a))


@array_kernel("Div")
def div(xp: ArrayModule, op: ops.Div, a: Array, b: Array, *, out: Array, stream: Stream) -> None:
    if a.dtype in FLOATS:
        xp.divide(a, b, out=out)
    else:
        stream.fail_if(b == 0, "an integer cannot be divided by 0")
        out[...] = truncated_quotient(a, b)


@array_kernel("Mod")
@in_float32
def mod(xp: ArrayModule, op: ops.Mod, a: Array, b: Array, *, stream: Stream) -> Array:
    if a.dtype not in FLOATS:
        stream.fail_if(b == 0, "an integer cannot be divided by 0")
        return a - truncated_quotient(a, b) * b if op.fmod else a % b
    rest = xp.fmod(a, b)  # exact, which CuPy's `remainder` is not
    return rest if op.fmod else xp.copysign(xp.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest), b)


@array_kernel("Min", "Max")
def extremum(xp: ArrayModule, op: ops.Min | ops.Max, *inputs: Array) -> Array:
    return functools.reduce(xp.maximum if isinstance(op, ops.Max) else xp.minimum, inputs)


@array_kernel("Relu")
class Relu(KernelMod):
    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._zero = self.device.upload(np.zeros((), inputs[0].dtype))  # NumPy converts a Python 0 on every call

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        stream.xp.maximum(inputs[0], self._zero, out=outputs[0])

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        maximum, [x], zero, [y] = stream.xp.maximum, inputs, self._zero, outputs
        return lambda: maximum(x, zero, out=y)


@array_kernel("Cast")
def cast(xp: ArrayModule, op: ops.Cast, x: Array, *, out: Array) -> None:
    if op.to in NIBBLES:  # the low 4 bits, also where a byte holds them
        lowest, _ = limits(op.to)
        x = ((x.astype(INT64) - lowest) & 15) + lowest
    xp.copyto(out, x, casting="unsafe")
