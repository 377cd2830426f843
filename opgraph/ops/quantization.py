"""Linear quantisation, where an integer q stands for (q - zero_point) * scale, and products of such integers."""

from __future__ import annotations

from typing import Any, Literal

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import FLOAT32, FLOATS, INT32, NIBBLES, SIGNED, UINT8, UNSIGNED, DType, describe
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_broadcasts_to, require_scalar, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    cast_like,
    full_like,
    known,
    reshape_like,
    sizes_at,
    sum_over,
)
from opgraph.ops.building_blocks.moving import gathered_back
from opgraph.ops.building_blocks.pullback import pullback
from opgraph.ops.convolution import Convolution
from opgraph.ops.linalg import product_shape

__all__ = [
    "ConvInteger",
    "DequantizeLinear",
    "DynamicQuantizeLinear",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
    "QuantizeLinear",
]

BYTES = (SIGNED[0], UNSIGNED[0])
_CODES = (*NIBBLES, *SIGNED[:2], *UNSIGNED[:2])
_Y_ZERO_POINT = 7  # its place among the inputs of QLinearMatMul and QLinearConv


def _require_one_or_each(ctx: Context, count: Size, *parameters: Operand | None) -> None:
    for parameter in parameters:
        require_broadcasts_to(ctx, parameter, (count,))


class Scaling(Primitive):
    """There is one scale; or one for each place along `axis`; or one for each `block_size` elements along it."""

    axis: int = 1
    block_size: int = 0
    output_dtype: Literal[0] | DTypeAttribute = 0

    def infer_shape(self, ctx: Context, x: Operand, scale: Operand, zero_point: Operand | None = None) -> Shape:
        ctx.require(self.block_size >= 0, f"block_size must be at least 0, not {self.block_size}")
        if not scale.has_rank:
            return x.shape
        if scale.rank <= 1 and ctx.known(scale.size == 1):
            require_scalar(ctx, zero_point)
            return x.shape
        has_one_zero = zero_point is not None and zero_point.has_rank and zero_point.rank == 0
        if scale.rank == 1 and not self.block_size and (has_one_zero or not -x.rank <= self.axis < x.rank):
            why = "zero_point is a scalar" if has_one_zero else f"x has no axis {self.axis}"
            ctx.require(scale.size == 1, f"{why}, so there must be one scale")
            require_scalar(ctx, zero_point)
            return x.shape
        axis = ctx.axis(self.axis, x)
        if self.block_size:
            blocks = (x.shape[axis] + self.block_size - 1) // self.block_size
            require_shape(ctx, scale, replace_axis(x.shape, axis, blocks), "blocked shape")
        else:
            _require_one_or_each(ctx, x.shape[axis], scale)
        require_shape(ctx, zero_point, scale.shape)
        return x.shape

    def chosen_dtype(self, ctx: Context, default: DType, allowed: tuple[DType, ...]) -> DType:
        dtype: DType = self.output_dtype or default
        ctx.require(dtype in allowed, f"output_dtype must be among {describe(allowed)}, not {dtype}")
        return dtype


@register_op("QuantizeLinear")
class QuantizeLinear(Scaling):
    """x / scale, rounded to even, plus zero_point, and held within the output's range. NaN gives the lowest code.

    The output has the dtype of zero_point, or `output_dtype`, or else uint8. The division is done in `precision`,
    which is by default the dtype of scale.
    """

    precision: Literal[0] | DTypeAttribute = 0
    saturate: Flag = True  # concerns only ONNX's 8-bit floats

    dtypes = {"x": (*FLOATS, INT32), "scale": (*FLOATS, INT32), "zero_point": _CODES}

    def infer_type(self, ctx: Context, x: Operand, scale: Operand, zero_point: Operand | None) -> DType:
        dtype = self.chosen_dtype(ctx, UINT8 if zero_point is None else zero_point.dtype, _CODES)
        ctx.require(zero_point is None or zero_point.dtype == dtype, f"zero_point must have output_dtype, {dtype}")
        return dtype


@register_op("DequantizeLinear")
class DequantizeLinear(Scaling):
    """(x - zero_point) * scale, in `output_dtype` or else the dtype of scale."""

    dtypes = {"x": (*_CODES, INT32), "scale": FLOATS, "zero_point": "x"}

    def infer_type(self, ctx: Context, x: Operand, scale: Operand, zero_point: Operand | None) -> DType:
        return self.chosen_dtype(ctx, scale.dtype, FLOATS)

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, scale: Value, zero_point: Value | None) -> list[Any]:
        steps = apply(
            "DequantizeLinear", x, full_like(scale, 1), zero_point, axis=self.axis, block_size=self.block_size
        )
        terms = dy * steps
        if len(scale.shape) <= 1 and known(scale, dims.product(scale.shape) == 1):
            return [None, reshape_like(apply("ReduceSum", terms), scale)]
        axis = self.axis if self.axis < 0 else self.axis - len(x.shape)
        if self.block_size:
            blocks = apply("Div", apply("Range", 0, sizes_at(x, axis), 1), self.block_size)
            return [None, gathered_back(terms, scale, blocks, axis)]
        return [None, sum_over(terms, [other for other in range(-len(x.shape), 0) if other != axis], keepdims=False)]


@register_op("DynamicQuantizeLinear")
class DynamicQuantizeLinear(Primitive):
    """x as uint8, with the float32 scale and the zero point that just cover x and 0."""

    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> tuple[Shape | None, ...]:
        return x.type.shape, (), ()

    def infer_type(self, ctx: Context, x: Operand) -> tuple[DType, ...]:
        return UINT8, FLOAT32, UINT8

    def grad(self, g: Graph, dy: Any, y: Any, x: Value) -> list[Value]:
        def scale(g: Graph, x: Value) -> list[Value]:
            high, low = (apply(reduction, x, keepdims=False) for reduction in ("ReduceMax", "ReduceMin"))
            return [(apply("Relu", high) + apply("Relu", -low)) / 255]

        return pullback(g, scale, [x], [cast_like(dy[1], x)])


def _require_per_line(ctx: Context, x: Operand, inner: Literal[-1, -2], *parameters: Operand | None) -> None:
    """Parameters of a matrix may vary along any axis but the one that the product sums over."""
    shape = (1, 1) if x.rank == 1 else replace_axis(x.shape, x.rank + inner, 1)
    for parameter in parameters:
        is_vector = parameter is not None and parameter.has_rank and parameter.rank == 1
        require_broadcasts_to(ctx, parameter, (shape[-3 - inner],) if is_vector else shape)


@register_op("MatMulInteger")
class MatMulInteger(Primitive):
    """(a - a_zero_point) @ (b - b_zero_point) in int32. A zero point may differ by row of a, or by column of b."""

    dtypes = {"a": BYTES, "b": BYTES, "a_zero_point": "a", "b_zero_point": "b"}

    def infer_shape(
        self,
        ctx: Context,
        a: Operand,
        b: Operand,
        a_zero_point: Operand | None = None,
        b_zero_point: Operand | None = None,
    ) -> Shape:
        shape = product_shape(ctx, a, b)
        _require_per_line(ctx, a, -1, a_zero_point)
        _require_per_line(ctx, b, -2, b_zero_point)
        return shape

    def infer_type(self, ctx: Context, *_: Operand | None) -> DType:
        return INT32


@register_op("QLinearMatMul")
class QLinearMatMul(Primitive):
    """The product of two quantised matrices, quantised. Parameters may differ by row of a, or by column of b."""

    dtypes = {
        "a": BYTES, "a_scale": FLOATS, "a_zero_point": "a",
        "b": BYTES, "b_scale": "a_scale", "b_zero_point": "b",
        "y_scale": "a_scale", "y_zero_point": BYTES,
    }  # fmt: skip

    def infer_shape(
        self,
        ctx: Context,
        a: Operand,
        a_scale: Operand,
        a_zero_point: Operand,
        b: Operand,
        b_scale: Operand,
        b_zero_point: Operand,
        y_scale: Operand,
        y_zero_point: Operand,
    ) -> Shape:
        require_scalar(ctx, y_scale, y_zero_point)
        shape = product_shape(ctx, a, b)
        _require_per_line(ctx, a, -1, a_scale, a_zero_point)
        _require_per_line(ctx, b, -2, b_scale, b_zero_point)
        return shape

    def infer_type(self, ctx: Context, *inputs: Operand) -> DType:
        return inputs[_Y_ZERO_POINT].dtype


@register_op("ConvInteger")
class ConvInteger(Convolution):
    """Conv of x - x_zero_point with w - w_zero_point, in int32. The zero point of w may differ by filter."""

    dtypes = {"x": BYTES, "w": BYTES, "x_zero_point": "x", "w_zero_point": "w"}

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        x_zero_point: Operand | None = None,
        w_zero_point: Operand | None = None,
    ) -> Shape:
        shape = self.convolved_shape(ctx, x, w, None)
        require_scalar(ctx, x_zero_point)
        _require_one_or_each(ctx, shape[1], w_zero_point)
        return shape

    def infer_type(self, ctx: Context, *_: Operand | None) -> DType:
        return INT32


@register_op("QLinearConv")
class QLinearConv(Convolution):
    """Conv of quantised tensors, quantised. Parameters of w may differ by filter; bias has x_scale * w_scale."""

    dtypes = {
        "x": BYTES, "x_scale": FLOATS, "x_zero_point": "x",
        "w": BYTES, "w_scale": "x_scale", "w_zero_point": "w",
        "y_scale": "x_scale", "y_zero_point": BYTES, "bias": (INT32,),
    }  # fmt: skip

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        x_scale: Operand,
        x_zero_point: Operand,
        w: Operand,
        w_scale: Operand,
        w_zero_point: Operand,
        y_scale: Operand,
        y_zero_point: Operand,
        bias: Operand | None = None,
    ) -> Shape:
        shape = self.convolved_shape(ctx, x, w, bias)
        require_scalar(ctx, x_scale, x_zero_point, y_scale, y_zero_point)
        _require_one_or_each(ctx, shape[1], w_scale, w_zero_point)
        return shape

    def infer_type(self, ctx: Context, *inputs: Operand) -> DType:
        return inputs[_Y_ZERO_POINT].dtype
