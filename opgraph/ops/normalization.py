"""Operators that rescale a tensor by its own statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, Literal

from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import FLOAT32, FLOATS, DType
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import distinct_axes, reduced_shape, require_broadcasts_to, require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import (
    all_but_channels,
    apply,
    at_full_precision,
    axes_from,
    reshape_like,
    sum_over,
    where,
)
from opgraph.ops.building_blocks.moments import Standardized, by_channel, mean_over, scale_and_bias_grad

__all__ = [
    "LRN",
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "LpNormalization",
    "MeanVarianceNormalization",
    "RMSNormalization",
]


def _require_per_channel(ctx: Context, channels: Size, *operands: Operand) -> None:
    for operand in operands:
        require_shape(ctx, operand, (channels,), "per-channel shape")


class _Stashing(Primitive):
    """Statistics are computed in float32, or in float64 if the input or `stash_type` is that."""

    epsilon: float = 1e-5
    stash_type: DTypeAttribute = FLOAT32

    def __attrs_post_init__(self) -> None:
        if self.stash_type not in FLOATS:
            raise ValueError(f"stash_type must be a float, not {self.stash_type}")


@register_op("LayerNormalization")
class LayerNormalization(_Stashing):
    """x with mean 0 and variance 1 over the axes from `axis` on, times scale, plus bias.

    The optional outputs are the mean and the inverse of the standard deviation, in `stash_type`.
    """

    axis: int = -1

    dtypes = {"x": FLOATS, "scale": "x", "bias": "x"}
    optional_outputs = 2

    def infer_shape(self, ctx: Context, x: Operand, scale: Operand, bias: Operand | None = None) -> tuple[Shape, ...]:
        statistics = reduced_shape(x.shape, range(ctx.axis(self.axis, x), x.rank), keep=True)
        require_broadcasts_to(ctx, scale, x.shape)
        require_broadcasts_to(ctx, bias, x.shape)
        return x.shape, statistics, statistics

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return x.dtype, self.stash_type, self.stash_type

    @at_full_precision
    def grad(
        self, g: Graph, dy: Sequence[Value], y: Sequence[Value], x: Value, scale: Value, bias: Value | None = None
    ) -> tuple[Value, Value, Value]:
        standard = Standardized(x, axes_from(x, self.axis), self.epsilon)
        dx = standard.back(dy[0] * scale)
        if len(dy) > 1:
            dx += standard.back_from_mean(dy[1])
        if len(dy) > 2:
            dx += standard.back_from_variance(-0.5 * dy[2] * standard.inverse**3)
        return dx, dy[0] * standard.value, dy[0]


@register_op("RMSNormalization")
class RMSNormalization(_Stashing):
    """x over its root mean square along the axes from `axis` on, times scale, in the dtype of scale."""

    axis: int = -1

    dtypes = {"x": FLOATS, "scale": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand, scale: Operand) -> Shape:
        ctx.axis(self.axis, x)
        require_broadcasts_to(ctx, scale, x.shape)
        return x.shape

    def infer_type(self, ctx: Context, x: Operand, scale: Operand) -> DType:
        return scale.dtype

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, scale: Value) -> tuple[Value, Value]:
        axes = axes_from(x, self.axis)
        root = apply("Sqrt", mean_over(x * x, axes) + self.epsilon)
        unit, dunit = x / root, dy * scale
        return (dunit - unit * mean_over(dunit * unit, axes)) / root, dy * unit


@register_op("GroupNormalization")
class GroupNormalization(_Stashing):
    """x[N, C, ...] standardised within each sample and group of channels, then scaled and shifted by channel."""

    num_groups: int

    dtypes = {"x": FLOATS, "scale": "x", "bias": "x"}

    def infer_shape(self, ctx: Context, x: Operand, scale: Operand, bias: Operand) -> Shape:
        ctx.require(self.num_groups >= 1, f"num_groups must be at least 1, not {self.num_groups}")
        require_rank(ctx, x, 2, None)
        channels = x.shape[1]
        ctx.require(channels % self.num_groups == 0, f"the {channels} channels must fill {self.num_groups} groups")
        _require_per_channel(ctx, channels, scale, bias)
        return x.shape

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, scale: Value, bias: Value) -> tuple[Value, ...]:
        members = apply("Div", apply("Shape", x, start=1, end=2), self.num_groups)
        shape = apply(
            "Concat", apply("Shape", x, end=1), [self.num_groups], members, apply("Shape", x, start=2), axis=0
        )
        groups = apply("Reshape", x, shape, allowzero=True)
        standard = Standardized(groups, axes_from(groups, 2), self.epsilon)
        dx = reshape_like(standard.back(reshape_like(dy * by_channel(scale, x), groups)), x)
        return dx, *scale_and_bias_grad(dy, reshape_like(standard.value, x), scale)


@register_op("InstanceNormalization")
class InstanceNormalization(Primitive):
    """x[N, C, ...] standardised within each sample and channel, then scaled and shifted by channel."""

    epsilon: float = 1e-5

    dtypes = {"x": FLOATS, "scale": "x", "bias": "x"}

    def infer_shape(self, ctx: Context, x: Operand, scale: Operand, bias: Operand) -> Shape:
        require_rank(ctx, x, 2, None)
        _require_per_channel(ctx, x.shape[1], scale, bias)
        return x.shape

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value, scale: Value, bias: Value) -> tuple[Value, ...]:
        standard = Standardized(x, axes_from(x, 2), self.epsilon)
        return standard.back(dy) * by_channel(scale, x), *scale_and_bias_grad(dy, standard.value, scale)


@register_op("BatchNormalization")
class BatchNormalization(Primitive):
    """(x - mean) / sqrt(variance + epsilon) * scale + bias, by channel. A vector x has one channel.

    In `training_mode`, the batch's own statistics are used, and two more outputs give the updated running ones.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    training_mode: Flag = False

    dtypes = {"x": FLOATS, "scale": FLOATS, "bias": "scale", "mean": FLOATS, "variance": "mean"}
    optional_outputs = 2

    def infer_shape(
        self, ctx: Context, x: Operand, scale: Operand, bias: Operand, mean: Operand, variance: Operand
    ) -> tuple[Shape, ...]:
        ctx.require(bool(self.training_mode) or (ctx.outputs or 1) == 1, "only training_mode gives running statistics")
        require_rank(ctx, x, 1, None)
        channels = x.shape[1] if x.rank > 1 else 1
        _require_per_channel(ctx, channels, scale, bias, mean, variance)
        return x.shape, (channels,), (channels,)

    def infer_type(
        self, ctx: Context, x: Operand, scale: Operand, bias: Operand, mean: Operand, variance: Operand
    ) -> tuple[DType, ...]:
        return x.dtype, mean.dtype, mean.dtype

    @at_full_precision
    def grad(self, g: Graph, dy: Sequence[Value], y: Sequence[Value], *inputs: Value) -> tuple[Value | None, ...]:
        x, scale, _, mean, variance = inputs
        if not self.training_mode:
            inverse = 1 / apply("Sqrt", variance + self.epsilon)
            dfactor, dbias = scale_and_bias_grad(dy[0], x - by_channel(mean, x), scale)
            factor, dscale = scale * inverse, dfactor * inverse
            return dy[0] * by_channel(factor, x), dscale, dbias, -dbias * factor, -0.5 * dscale * factor * inverse
        standard = Standardized(x, all_but_channels(x), self.epsilon)
        dx = standard.back(dy[0]) * by_channel(scale, x)
        dstatistics: list[Value | None] = [None, None]
        for index, (drunning, back) in enumerate(zip(dy[1:], (standard.back_from_mean, standard.back_from_variance))):
            dx += back(by_channel(drunning * (1 - self.momentum), x))
            dstatistics[index] = drunning * self.momentum
        return dx, *scale_and_bias_grad(dy[0], standard.value, scale), *dstatistics


class _Unweighted(Primitive):
    dtypes: ClassVar[DTypeTable] = {"x": FLOATS}


@register_op("LpNormalization")
class LpNormalization(_Unweighted):
    """x over its 1-norm or 2-norm along an axis; 0 where that norm is 0."""

    axis: int = -1
    p: Literal[1, 2] = 2

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.axis(self.axis, x)
        return x.shape

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        norm = apply(f"ReduceL{self.p}", x, [self.axis])
        slope = apply("Sign", x) if self.p == 1 else y
        return (dy - slope * sum_over(dy * y, [self.axis])) / where(norm == 0, math.inf, norm)


@register_op("LRN")
class LRN(_Unweighted):
    """x / (bias + alpha / size * s) ** beta, where s sums the squares in a window of `size` channels."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.require(self.size >= 1, f"size must be at least 1, not {self.size}")
        require_rank(ctx, x, 2, None)
        return x.shape

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        back, ahead, rate = (self.size - 1) // 2, self.size // 2, self.alpha / self.size
        base = self.bias + rate * self._window_sums(x * x, back, ahead)
        return dy * base**-self.beta - 2 * rate * self.beta * x * self._window_sums(dy * y / base, ahead, back)

    def _window_sums(self, x: Value, back: int, ahead: int) -> Value:
        padded, channels = apply("Pad", x, [back, ahead], None, [1]), apply("Shape", x, start=1, end=2)
        shifted = (apply("Slice", padded, [start], channels + start, [1]) for start in range(self.size))
        return apply("Sum", *shifted)


@register_op("MeanVarianceNormalization")
class MeanVarianceNormalization(_Unweighted):
    """(x - mean) / (standard deviation + epsilon), over `axes`, or over all axes if that is empty."""

    axes: Sequence[int] = (0, 2, 3)
    epsilon: float = 1e-9

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        distinct_axes(ctx, self.axes, x)
        return x.shape

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        axes = list(self.axes) or axes_from(x, 0)
        centered = x - mean_over(x, axes)
        variance = mean_over(centered * centered, axes)
        constant = variance == 0  # where the root has no slope, but y is 0
        deviation = apply("Sqrt", where(constant, 1, variance))
        dx = dy - mean_over(dy, axes) - centered / deviation * mean_over(dy * y, axes)
        return dx / (where(constant, 0, deviation) + self.epsilon)
