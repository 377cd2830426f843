"""Layers with 8-bit weights and float results, as onnxruntime's dynamic quantisation leaves them."""

from __future__ import annotations

from typing import Any

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOAT32, FLOATS, INT32, DType
from opgraph.errors import InferenceError
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import require_broadcasts_to, require_scalar
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, cast_to, plus, recast, reshaped
from opgraph.ops.quantization import BYTES, MatMulInteger
from opgraph.ops.recurrent import LSTM, RecurrentAttributes

__all__ = ["DynamicQuantizeLSTM", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"]


def _product_shape(ctx: Context, a: Operand, b: Operand, b_zero_point: Operand | None, *terms: Operand | None) -> Shape:
    shape = MatMulInteger().infer_shape(ctx, a, b, None, b_zero_point)
    for term in terms:
        require_broadcasts_to(ctx, term, shape)
    return shape


def _scaled_product(a: Value, b: Value, a_scale: Value, b_scale: Value, *others: Value | None) -> Value:
    """In float32, which the sums would overflow if it were a half."""
    a_zero_point, b_zero_point, bias = others
    sums = cast_to(apply("MatMulInteger", a, b, a_zero_point, b_zero_point), FLOAT32)
    scale = cast_to(a_scale, FLOAT32) * cast_to(b_scale, FLOAT32)
    return cast_to(plus(sums * scale, None if bias is None else cast_to(bias, FLOAT32)), b_scale.dtype)


@register_op("com.microsoft::MatMulIntegerToFloat")
class MatMulIntegerToFloat(Primitive):
    """MatMulInteger of a and b, times both scales, plus bias. The parameters of b may differ by column."""

    dtypes = {
        "a": BYTES, "b": BYTES, "a_scale": FLOATS, "b_scale": "a_scale",
        "a_zero_point": "a", "b_zero_point": "b", "bias": "a_scale",
    }  # fmt: skip

    def infer_shape(
        self,
        ctx: Context,
        a: Operand,
        b: Operand,
        a_scale: Operand,
        b_scale: Operand,
        a_zero_point: Operand | None = None,
        b_zero_point: Operand | None = None,
        bias: Operand | None = None,
    ) -> Shape:
        require_scalar(ctx, a_zero_point)
        return _product_shape(ctx, a, b, b_zero_point, a_scale, b_scale, bias)

    def infer_type(self, ctx: Context, a: Operand, b: Operand, a_scale: Operand, *_: Operand | None) -> DType:
        return a_scale.dtype

    def expand(self, g: Graph, *inputs: Any) -> Value:
        return _scaled_product(*inputs)


@register_op("com.microsoft::DynamicQuantizeMatMul")
class DynamicQuantizeMatMul(Primitive):
    """MatMulIntegerToFloat of b and of what DynamicQuantizeLinear makes of a."""

    dtypes = {"a": FLOATS, "b": BYTES, "b_scale": "a", "b_zero_point": "b", "bias": "a"}

    def infer_shape(
        self,
        ctx: Context,
        a: Operand,
        b: Operand,
        b_scale: Operand,
        b_zero_point: Operand | None = None,
        bias: Operand | None = None,
    ) -> Shape:
        return _product_shape(ctx, a, b, b_zero_point, b_scale, bias)

    def expand(self, g: Graph, a: Value, b: Value, b_scale: Value, b_zero_point: Any, bias: Any) -> Value:
        codes, scale, zero_point = g.apply("DynamicQuantizeLinear", a)
        return _scaled_product(codes, b, scale, b_scale, zero_point, b_zero_point, bias)


@register_op("com.microsoft::DynamicQuantizeLSTM")
class DynamicQuantizeLSTM(RecurrentAttributes):
    """LSTM with quantised w and r, each [directions, features, 4 * hidden]. Their parameters may differ by column.

    x and the state stay floats, though onnxruntime rounds them to 8 bits at each step.
    """

    input_forget: Flag = False

    default_activations = LSTM.default_activations
    dtypes = {
        "x": FLOATS, "w": BYTES, "r": "w", "lengths": (INT32,), "w_zero_point": "w", "r_zero_point": "w",
        **dict.fromkeys(("bias", "initial_h", "initial_c", "peepholes", "w_scale", "r_scale"), "x"),
    }  # fmt: skip
    optional_outputs = 2

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return (x.dtype,) * 3

    def expand(
        self,
        g: Graph,
        x: Value,
        w: Value,
        r: Value,
        bias: Value | None = None,
        lengths: Value | None = None,
        initial_h: Value | None = None,
        initial_c: Value | None = None,
        peepholes: Value | None = None,
        w_scale: Value | None = None,
        w_zero_point: Value | None = None,
        r_scale: Value | None = None,
        r_zero_point: Value | None = None,
    ) -> Any:
        weights = _gate_weights("w", w, w_scale, w_zero_point), _gate_weights("r", r, r_scale, r_zero_point)
        return recast(self, LSTM)(x, *weights, bias, lengths, initial_h, initial_c, peepholes, outputs=3)


def _gate_weights(name: str, codes: Value, scale: Value | None, zero_point: Value | None) -> Value:
    if scale is None or zero_point is None:
        raise InferenceError(f"{name}_scale and {name}_zero_point must both be given")
    if codes.ndim != 3:
        raise InferenceError(f"{name} must have rank 3, not {codes.ndim}")
    scale, zero_point = (reshaped(cast_to(each, scale.dtype), codes.shape[0], -1, 1) for each in (scale, zero_point))
    weights: Value = (cast_to(apply("Transpose", codes, perm=(0, 2, 1)), scale.dtype) - zero_point) * scale
    return weights
