"""Operators on 8-bit codes. Each dequantises its operands, applies the float operator, and quantises the result.

A scale and its zero point are scalars, unless an operator says otherwise. A zero point that is left out is 0.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dtypes import BOOL, FLOAT32, FLOATS, INT32, DType
from opgraph.errors import InferenceError
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.signature import DTypeTable
from opgraph.infer.windows import OnnxWindowed
from opgraph.ops import quantization
from opgraph.ops.building_blocks.basics import apply, cast_to, known, recast, reshape_like, reshaped
from opgraph.ops.convolution import Convolution
from opgraph.ops.pooling import AveragePool, MaxPoolND
from opgraph.ops.quantization import BYTES

__all__ = [
    "DequantizeLinear",
    "NhwcMaxPool",
    "QGemm",
    "QLinearAdd",
    "QLinearAveragePool",
    "QLinearConcat",
    "QLinearConv",
    "QLinearGlobalAveragePool",
    "QLinearLeakyRelu",
    "QLinearMul",
    "QLinearReduceMean",
    "QLinearSigmoid",
    "QLinearSoftmax",
    "QLinearWhere",
    "QuantizeLinear",
]

_SCALE = (FLOAT32,)


def _scalar(x: Value | None, name: str) -> Any:
    """The one element of x, which may have any rank."""
    if x is None or x.type.shape == ():
        return x
    if x.type.shape is not None and known(x, dims.product(x.shape) != 1):
        raise InferenceError(f"{name} must hold one element")
    return reshaped(x)


def _parameters(name: str, scale: Value | None, zero_point: Value | None) -> tuple[Value, Value | None]:
    if scale is None:
        raise InferenceError(f"{name}_scale is missing")
    return _scalar(scale, f"{name}_scale"), _scalar(zero_point, f"{name}_zero_point")


def dequantized(name: str, x: Value | None, scale: Value | None, zero_point: Value | None) -> Value:
    """The floats that the operand of this name stands for."""
    if x is None:
        raise InferenceError(f"{name} is missing")
    return apply("DequantizeLinear", x, *_parameters(name, scale, zero_point))


def _quantized(y: Value, scale: Value | None, zero_point: Value | None, dtype: DType) -> Value:
    attributes = {"output_dtype": dtype} if zero_point is None else {}
    return apply("QuantizeLinear", y, *_parameters("y", scale, zero_point), **attributes)


@register_op("com.microsoft::QuantizeLinear")
class QuantizeLinear(Primitive):
    """ONNX's QuantizeLinear, which lets a model of an old opset have codes of 4 or 16 bits."""

    axis: int = 1

    dtypes = quantization.QuantizeLinear.dtypes

    def expand(self, g: Graph, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        return apply("QuantizeLinear", x, scale, zero_point, axis=self.axis)


@register_op("com.microsoft::DequantizeLinear")
class DequantizeLinear(Primitive):
    """ONNX's DequantizeLinear, which lets a model of an old opset have codes of 4 or 16 bits."""

    axis: int = 1

    dtypes = quantization.DequantizeLinear.dtypes

    def expand(self, g: Graph, x: Value, scale: Value, zero_point: Value | None = None) -> Value:
        return apply("DequantizeLinear", x, scale, zero_point, axis=self.axis)


class _Unary(Primitive):
    dtypes: ClassVar[DTypeTable] = {
        "x": BYTES, "x_scale": _SCALE, "x_zero_point": "x", "y_scale": _SCALE, "y_zero_point": "x",
    }  # fmt: skip

    def on_floats(self, x: Value) -> Value:
        raise NotImplementedError

    def step(self, y_scale: Value) -> Value:
        """What the floats are divided by."""
        return y_scale

    def expand(
        self,
        g: Graph,
        x: Value,
        x_scale: Value,
        x_zero_point: Value | None = None,
        y_scale: Value | None = None,
        y_zero_point: Value | None = None,
    ) -> Value:
        y = self.on_floats(dequantized("x", x, x_scale, x_zero_point))
        return _quantized(y, None if y_scale is None else self.step(y_scale), y_zero_point, x.dtype)


@register_op("com.microsoft::QLinearLeakyRelu")
class QLinearLeakyRelu(_Unary):
    """LeakyRelu of quantised x, quantised."""

    alpha: float = 0.01

    def on_floats(self, x: Value) -> Value:
        return apply("LeakyRelu", x, alpha=self.alpha)


@register_op("com.microsoft::QLinearSigmoid")
class QLinearSigmoid(_Unary):
    """Sigmoid of quantised x, quantised."""

    def on_floats(self, x: Value) -> Value:
        return apply("Sigmoid", x)


@register_op("com.microsoft::QLinearSoftmax")
class QLinearSoftmax(_Unary):
    """Softmax of quantised x, quantised. Before `opset` 13, it takes all axes from `axis` on as one.

    As in onnxruntime, 1 / y_scale is first rounded down to a whole number.
    """

    opset: int
    axis: int = -1

    def step(self, y_scale: Value) -> Value:
        return apply("Reciprocal", apply("Floor", apply("Reciprocal", y_scale)))

    def on_floats(self, x: Value) -> Value:
        if self.opset >= 13 or self.axis == -1:
            return apply("Softmax", x, axis=self.axis)
        if self.axis >= x.ndim:
            raise InferenceError(f"axis {self.axis} is out of range for x, of rank {x.ndim}")
        return reshape_like(apply("Softmax", apply("Flatten", x, axis=self.axis)), x)


def _in_layout(op: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    """Apply an operator that takes and gives its channels first."""
    if not channels_last:
        return op(x)
    if (last := x.ndim - 1) < 1:
        raise InferenceError(f"x must have an axis of samples and one of channels, but has rank {x.ndim}")
    y = op(apply("Transpose", x, perm=(0, last, *range(1, last))))
    return apply("Transpose", y, perm=(0, *range(2, last + 1), 1))


@register_op("com.microsoft::QLinearAveragePool")
class QLinearAveragePool(_Unary, OnnxWindowed):
    """AveragePool of quantised x, quantised. With `count_include_pad`, a window's overhang counts as padding too."""

    kernel_shape: Sequence[int]
    ceil_mode: Flag = False
    count_include_pad: Flag = False
    channels_last: Flag = False

    def on_floats(self, x: Value) -> Value:
        return _in_layout(self._averaged, x, self.channels_last)

    def _averaged(self, x: Value) -> Value:
        y: Value = recast(self, AveragePool)(x)
        if not (self.ceil_mode and self.count_include_pad):
            return y
        windows = self.windows(x.shape[2:], self.kernel_shape)
        padded = apply("Pad", x, [0, 0, *(w.before for w in windows), 0, 0, *(w.after + w.stride - 1 for w in windows)])
        means = recast(self, AveragePool, auto_pad="NOTSET", pads=None, ceil_mode=False)(padded)
        return reshape_like(apply("Slice", means, [0] * y.ndim, y.shape), y)


@register_op("com.microsoft::QLinearGlobalAveragePool")
class QLinearGlobalAveragePool(_Unary):
    """GlobalAveragePool of quantised x, quantised."""

    channels_last: Flag = False

    def on_floats(self, x: Value) -> Value:
        return _in_layout(lambda x: apply("GlobalAveragePool", x), x, self.channels_last)


@register_op("com.microsoft::QLinearReduceMean")
class QLinearReduceMean(_Unary):
    """ReduceMean of quantised x, quantised."""

    axes: Sequence[int]
    keepdims: Flag

    def on_floats(self, x: Value) -> Value:
        return apply("ReduceMean", x, list(self.axes) or None, keepdims=self.keepdims)


@register_op("com.microsoft::NhwcMaxPool")
class NhwcMaxPool(OnnxWindowed):
    """ONNX's MaxPool of codes whose channels come last."""

    kernel_shape: Sequence[int]
    ceil_mode: Flag = False

    dtypes = {"x": BYTES}

    def expand(self, g: Graph, x: Value) -> Value:
        return _in_layout(recast(self, MaxPoolND), x, channels_last=True)


@register_op("com.microsoft::QLinearConv")
class QLinearConv(Convolution):
    """ONNX's QLinearConv, whose x and result may have their channels last."""

    channels_last: Flag = False

    dtypes = quantization.QLinearConv.dtypes

    def infer_type(self, ctx: Context, *inputs: Any) -> DType:
        return recast(self, quantization.QLinearConv).infer_type(ctx, *inputs)

    def expand(
        self,
        g: Graph,
        x: Value,
        x_scale: Value,
        x_zero_point: Value,
        w: Value,
        w_scale: Value,
        w_zero_point: Value,
        y_scale: Value,
        y_zero_point: Value,
        bias: Value | None = None,
    ) -> Value:
        others = x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias
        return _in_layout(lambda x: recast(self, quantization.QLinearConv)(x, *others), x, self.channels_last)


class _Binary(Primitive):
    on_floats: ClassVar[str]

    dtypes: ClassVar[DTypeTable] = {
        "a": BYTES, "a_scale": _SCALE, "a_zero_point": "a",
        "b": "a", "b_scale": _SCALE, "b_zero_point": "a",
        "y_scale": _SCALE, "y_zero_point": "a",
    }  # fmt: skip

    def expand(
        self,
        g: Graph,
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None = None,
        b: Value | None = None,
        b_scale: Value | None = None,
        b_zero_point: Value | None = None,
        y_scale: Value | None = None,
        y_zero_point: Value | None = None,
    ) -> Value:
        operands = dequantized("a", a, a_scale, a_zero_point), dequantized("b", b, b_scale, b_zero_point)
        return _quantized(apply(self.on_floats, *operands), y_scale, y_zero_point, a.dtype)


@register_op("com.microsoft::QLinearAdd")
class QLinearAdd(_Binary):
    """The sum of two quantised tensors, quantised."""

    on_floats = "Add"


@register_op("com.microsoft::QLinearMul")
class QLinearMul(_Binary):
    """The product of two quantised tensors, element by element, quantised."""

    on_floats = "Mul"


@register_op("com.microsoft::QLinearWhere")
class QLinearWhere(Primitive):
    """Quantised a where the condition holds, and quantised b elsewhere, quantised."""

    dtypes = {"condition": (BOOL,), **_Binary.dtypes}

    def infer_type(self, ctx: Context, condition: Operand, a: Operand, *_: Operand) -> DType:
        return a.dtype

    def expand(
        self,
        g: Graph,
        condition: Value,
        a: Value,
        a_scale: Value,
        a_zero_point: Value,
        b: Value,
        b_scale: Value,
        b_zero_point: Value,
        y_scale: Value,
        y_zero_point: Value,
    ) -> Value:
        operands = dequantized("a", a, a_scale, a_zero_point), dequantized("b", b, b_scale, b_zero_point)
        return _quantized(apply("Where", condition, *operands), y_scale, y_zero_point, a.dtype)


@register_op("com.microsoft::QLinearConcat")
class QLinearConcat(Primitive):
    """Quantised tensors joined along an axis, quantised. In `parts`, each is followed by its scale and zero point."""

    axis: int

    dtypes = {"y_scale": FLOATS, "y_zero_point": BYTES}

    def infer_type(self, ctx: Context, y_scale: Operand, y_zero_point: Operand, *_: Operand) -> DType:
        return y_zero_point.dtype

    def expand(self, g: Graph, y_scale: Value, y_zero_point: Value, *parts: Value) -> Value:
        dtype = y_zero_point.dtype
        if not parts or [part.dtype for part in parts] != [dtype, y_scale.dtype, dtype] * (len(parts) // 3):
            raise InferenceError(f"parts must come in threes: {dtype} codes, a {y_scale.dtype} scale and a zero point")
        floats = [dequantized(f"parts[{start}]", *parts[start : start + 3]) for start in range(0, len(parts), 3)]
        return _quantized(apply("Concat", *floats, axis=self.axis), y_scale, y_zero_point, dtype)


@register_op("com.microsoft::QGemm")
class QGemm(Primitive):
    """alpha * (a @ b + c), for quantised matrices. It is quantised if y_scale and y_zero_point are given.

    b may have a scale and a zero point for each column. The scale of c is a_scale * b_scale.
    """

    alpha: float = 1.0
    transA: Flag = False
    transB: Flag = False

    dtypes = {**_Binary.dtypes, "b": BYTES, "b_zero_point": "b", "c": (INT32,), "y_zero_point": BYTES}

    def infer_type(self, ctx: Context, *inputs: Operand | None) -> DType:
        return FLOAT32 if inputs[-1] is None else inputs[-1].dtype

    def expand(
        self,
        g: Graph,
        a: Value,
        a_scale: Value,
        a_zero_point: Value,
        b: Value,
        b_scale: Value,
        b_zero_point: Value,
        c: Value | None = None,
        y_scale: Value | None = None,
        y_zero_point: Value | None = None,
    ) -> Value:
        if (y_scale is None) != (y_zero_point is None):
            raise InferenceError("y_scale and y_zero_point must be given together")
        if a.ndim != 2:
            raise InferenceError(f"a must have rank 2, not {a.ndim}")
        left = dequantized("a", a, a_scale, a_zero_point)
        right = apply("DequantizeLinear", b, b_scale, b_zero_point, axis=0 if self.transB else 1)
        if c is not None:
            scale = _scalar(a_scale, "a_scale") * b_scale
            fits = known(c, scale.size == 1) or (c.ndim == scale.ndim == 1 and known(c, c.size == scale.size))
            c = apply("DequantizeLinear", c, scale, axis=0) if fits else cast_to(c, FLOAT32) * scale
        y = apply("Gemm", left, right, c, alpha=self.alpha, beta=self.alpha, transA=self.transA, transB=self.transB)
        return y if y_zero_point is None else _quantized(y, y_scale, y_zero_point, y_zero_point.dtype)
