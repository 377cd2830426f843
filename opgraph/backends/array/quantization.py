"""Linear quantisation. Integer products go through BLAS in float64, where their sums are exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opgraph import ops
from opgraph.backends.array.common import array_kernel, widened
from opgraph.backends.array.convolution import conv
from opgraph.backends.array.linalg import product
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8, DType, accumulator, as_byte, limits
from opgraph.ops.quantization import Scaling


def _along(parameter: Array, axis: int, rank: int) -> Array:
    """Reshapes a parameter, one value or one for each place along an axis, so that it broadcasts."""
    return parameter.reshape(() if parameter.size == 1 else (parameter.size, *(1,) * (rank - 1 - axis % rank)))


def _spread(xp: ArrayModule, op: Scaling, parameter: Array | None, x: Array) -> Array | None:
    if parameter is None:
        return None
    if op.block_size and parameter.size != 1:
        return xp.take(parameter, xp.arange(x.shape[op.axis]) // op.block_size, axis=op.axis)
    return _along(parameter, op.axis, x.ndim)


def _centered(x: Array, zero_point: Array | None, dtype: DType = FLOAT64) -> Array:
    return x.astype(dtype) if zero_point is None else x.astype(dtype) - zero_point.astype(dtype)


def _encoded(xp: ArrayModule, steps: Array, zero_point: Array | None, dtype: DType) -> Array:
    steps = xp.rint(steps) if zero_point is None else xp.rint(steps) + zero_point.astype(steps.dtype)
    low, high = limits(dtype)
    return xp.minimum(xp.fmax(steps, low), high).astype(as_byte(dtype))  # NaN gives `low`, as in onnxruntime


@array_kernel("QuantizeLinear")
class Quantize(KernelMod):
    op: ops.QuantizeLinear

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._dtype = outputs[0].dtype  # the array's own is wider on a device that lacks this one
        precision = self.op.precision or inputs[1].dtype
        self._precision = precision if precision in FLOATS else FLOAT64

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        xp, op, precision, (x, scale, zero_point) = stream.xp, self.op, self._precision, inputs
        steps = x.astype(precision, copy=False) / _spread(xp, op, scale.astype(precision, copy=False), x)
        outputs[0][...] = _encoded(xp, widened(steps), _spread(xp, op, zero_point, x), self._dtype)


@array_kernel("DequantizeLinear")
def dequantize(
    xp: ArrayModule, op: ops.DequantizeLinear, x: Array, scale: Array, zero_point: Array | None, *, out: Array
) -> None:
    dtype = accumulator(out.dtype)
    out[...] = _centered(x, _spread(xp, op, zero_point, x), dtype) * _spread(xp, op, scale.astype(dtype), x)


@array_kernel("DynamicQuantizeLinear")
def quantize_dynamically(xp: ArrayModule, op: ops.DynamicQuantizeLinear, x: Array) -> tuple[Array, ...]:
    x = x.astype(FLOAT32, copy=False)
    sample = x if x.size else xp.zeros(1, FLOAT32)
    low, high = xp.minimum(sample.min(), 0), xp.maximum(sample.max(), 0)
    scale = xp.where(high == low, 1, (high - low) / 255)
    zero_point = _encoded(xp, -low / scale, None, UINT8)
    return _encoded(xp, x / scale, zero_point, UINT8), scale, zero_point


def _by_row(parameter: Array | None) -> Array | None:
    return parameter[:, None] if parameter is not None and parameter.ndim == 1 else parameter


def _matrix_sums(xp: ArrayModule, a: Array, a_zero_point: Array | None, b: Array, b_zero_point: Array | None) -> Array:
    """Returns the product of a and b less their zero points. A vector counts as one row or one column."""
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return product(xp, _centered(a, _by_row(a_zero_point)), _centered(b, b_zero_point))


def _window_sums(
    xp: ArrayModule,
    op: Any,  # with the attributes of a Conv
    x: Array,
    x_zero_point: Array | None,
    w: Array,
    w_zero_point: Array | None,
    shape: tuple[int, ...],
) -> Array:
    x = _centered(x, None if x_zero_point is None else x_zero_point.reshape(()))
    w = _centered(w, None if w_zero_point is None else _along(w_zero_point, 0, w.ndim))
    sums = xp.empty(shape, FLOAT64)
    conv(xp, op, x, w, None, out=sums)
    return sums


def _wrapped(sums: Array) -> Array:
    return sums.astype(INT64).astype(INT32)  # straight from a float, an overflow would be undefined


@array_kernel("MatMulInteger")
def matmul_integer(
    xp: ArrayModule,
    op: ops.MatMulInteger,
    a: Array,
    b: Array,
    a_zero: Array | None,
    b_zero: Array | None,
    *,
    out: Array,
) -> None:
    out[...] = _wrapped(_matrix_sums(xp, a, a_zero, b, b_zero)).reshape(out.shape)


@array_kernel("ConvInteger")
def conv_integer(
    xp: ArrayModule, op: ops.ConvInteger, x: Array, w: Array, x_zero: Array | None, w_zero: Array | None, *, out: Array
) -> None:
    out[...] = _wrapped(_window_sums(xp, op, x, x_zero, w, w_zero, out.shape))


@array_kernel("QLinearMatMul")
def qlinear_matmul(xp: ArrayModule, op: ops.QLinearMatMul, *inputs: Array, out: Array) -> None:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    factor = _by_row(widened(a_scale)) * widened(b_scale) / widened(y_scale).reshape(())
    steps = _matrix_sums(xp, a, a_zero, b, b_zero) * factor
    out[...] = _encoded(xp, steps, y_zero.reshape(()), out.dtype).reshape(out.shape)


@array_kernel("QLinearConv")
def qlinear_conv(xp: ArrayModule, op: ops.QLinearConv, *inputs: Array, out: Array) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = inputs
    sums = _window_sums(xp, op, x, x_zero, w, w_zero, out.shape)
    if bias is not None:
        sums += _along(bias, 1, out.ndim)
    sums *= widened(x_scale).reshape(()) * _along(widened(w_scale), 1, out.ndim) / widened(y_scale).reshape(())
    out[...] = _encoded(xp, sums, y_zero.reshape(()), out.dtype)
