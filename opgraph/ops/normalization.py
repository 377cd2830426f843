"""Operators that rescale a tensor by its own statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

from opgraph.dims import Size
from opgraph.dtypes import FLOAT32, FLOATS, DType
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import distinct_axes, reduced_shape, require_broadcasts_to, require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Shape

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


@register_op("InstanceNormalization")
class InstanceNormalization(Primitive):
    """x[N, C, ...] standardised within each sample and channel, then scaled and shifted by channel."""

    epsilon: float = 1e-5

    dtypes = {"x": FLOATS, "scale": "x", "bias": "x"}

    def infer_shape(self, ctx: Context, x: Operand, scale: Operand, bias: Operand) -> Shape:
        require_rank(ctx, x, 2, None)
        _require_per_channel(ctx, x.shape[1], scale, bias)
        return x.shape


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


@register_op("MeanVarianceNormalization")
class MeanVarianceNormalization(_Unweighted):
    """(x - mean) / (standard deviation + epsilon), over `axes`, or over all axes if that is empty."""

    axes: Sequence[int] = (0, 2, 3)
    epsilon: float = 1e-9

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        distinct_axes(ctx, self.axes, x)
        return x.shape
