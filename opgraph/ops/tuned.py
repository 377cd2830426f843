"""Internal operators: what the passes turn runs of nodes into.

The passes make one only where the formulas prove the simple case that its docstring gives. A run that breaks an
assumption may bring other shapes, so the rules and the array kernels broadcast as the replaced nodes did; a tuned
kernel declines all but the simple case.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

from opgraph.dtypes import FLOATS, DType
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import match, match_axes, require_broadcasts_to, require_rank, require_shape
from opgraph.ir import Shape, Tensor, TensorType
from opgraph.ops.activations import Gelu, HardSwish, Swish
from opgraph.ops.convolution import Convolution
from opgraph.ops.global_pooling import GlobalAveragePool
from opgraph.ops.pooling import AveragePool, MaxPoolND

Activation = Literal["none", "clip", "gelu", "gelu_tanh", "silu", "hardswish"]


class SpelledOut(Primitive):
    """An activation that the graph wrote as x times a gate. So -inf gives NaN, where the operator itself gives 0."""


@register_op("_Gelu")
class SpelledGelu(Gelu, SpelledOut):
    pass


@register_op("_Swish")
class SpelledSwish(Swish, SpelledOut):
    pass


@register_op("_HardSwish")
class SpelledHardSwish(HardSwish, SpelledOut):
    pass


# The operator for each `activation` and `spelled_out` of an epilogue.
GATED: dict[tuple[str, bool], Primitive] = {
    ("gelu", False): Gelu(),
    ("gelu", True): SpelledGelu(),
    ("gelu_tanh", False): Gelu(approximate="tanh"),
    ("gelu_tanh", True): SpelledGelu(approximate="tanh"),
    ("silu", False): Swish(),
    ("silu", True): SpelledSwish(),
    ("hardswish", False): HardSwish(),
    ("hardswish", True): SpelledHardSwish(),
}


def to_channels_last(rank: int) -> tuple[int, ...]:
    """The permutation from (N, C, *spatial) to (N, *spatial, C)."""
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def _permuted(shape: Shape, perm: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in perm)


def _as_written(x: Operand) -> Operand:
    """A channels-last operand as the rules of ONNX's operators expect it."""
    shape = _permuted(x.shape, to_channels_first(x.rank))
    return Operand(x.name, Tensor(x.tensor.name, TensorType(x.dtype, shape)))


def _channels_last(shape: Shape) -> Shape:
    return _permuted(shape, to_channels_last(len(shape)))


class Epilogue(Primitive):
    """Ends in activation(product + bias + residual), where the residual has the product's shape.

    "clip" is min(max(y, low), high). Every activation keeps NaN. For `spelled_out`, see `SpelledOut`.
    The bias and the residual are the last inputs. With x in float32, w and the bias may be half floats.
    """

    activation: Activation = "none"
    spelled_out: bool = False
    low: float = -math.inf
    high: float = math.inf

    dtypes = {"x": FLOATS, "w": FLOATS, "bias": "w", "residual": "x"}


@register_op("_Linear")
class Linear(Epilogue):
    """The product is x @ w, for a constant w of [K, N]; or of [N, K], if `transposed`. The bias is a constant [N]."""

    transposed: bool = False

    def infer_shape(
        self, ctx: Context, x: Operand, w: Operand, bias: Operand | None = None, residual: Operand | None = None
    ) -> Shape:
        require_rank(ctx, x, 1, None)
        require_rank(ctx, w, 2)
        match_axes(ctx, x, -1, w, int(self.transposed))
        shape = (*x.shape[:-1], w.shape[not self.transposed])
        require_shape(ctx, bias, shape[-1:])
        return shape if residual is None else ctx.broadcast(shape, residual)


@register_op("_Conv")
class ChannelsLastConv(Convolution, Epilogue):
    """Conv on (N, *spatial, C), with 1 or 2 spatial axes. w is a constant of [filters, C/group, *kernel]."""

    dtypes = Epilogue.dtypes

    def infer_shape(
        self, ctx: Context, x: Operand, w: Operand, bias: Operand | None = None, residual: Operand | None = None
    ) -> Shape:
        require_rank(ctx, x, 3, 4)
        shape = _channels_last(self.convolved_shape(ctx, _as_written(x), w, bias))
        return shape if residual is None else ctx.broadcast(shape, residual)


@register_op("_MaxPool")
class ChannelsLastMaxPool(MaxPoolND):
    """MaxPoolND on (N, *spatial, C), with one output."""

    dtypes = {"x": FLOATS}
    optional_outputs = 0

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:  # type: ignore[override]
        require_rank(ctx, x, 3, 4)
        return _channels_last(self.pooled(ctx, _as_written(x), real_cells=True))

    infer_type = Primitive.infer_type


@register_op("_AveragePool")
class ChannelsLastAveragePool(AveragePool):
    """AveragePool on (N, *spatial, C)."""

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        require_rank(ctx, x, 3, 4)
        return _channels_last(super().infer_shape(ctx, _as_written(x)))


@register_op("_GlobalAveragePool")
class ChannelsLastGlobalAveragePool(GlobalAveragePool):
    """GlobalAveragePool from (N, *spatial, C) to (N, 1, ..., C)."""

    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        require_rank(ctx, x, 3, 4)
        return _channels_last(super().infer_shape(ctx, _as_written(x)))


@register_op("_ResidualNorm")
class ResidualNorm(Primitive):
    """LayerNormalization of x + residual if it `centres`, and else RMSNormalization. The second output is that sum."""

    axis: int = -1
    epsilon: float = 1e-5
    centres: bool = True

    dtypes = {"x": FLOATS, "residual": "x", "scale": "x", "bias": "x"}

    def infer_shape(
        self, ctx: Context, x: Operand, residual: Operand, scale: Operand, bias: Operand | None = None
    ) -> tuple[Shape, Shape]:
        shape = ctx.broadcast(x, residual)
        require_broadcasts_to(ctx, scale, shape)
        require_broadcasts_to(ctx, bias, shape)
        return shape, shape

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, DType]:
        return x.dtype, x.dtype


@register_op("_Attention")
class ScaledAttention(Primitive):
    """Transpose(Softmax(scale * Q @ K + mask) @ V, out_perm), along the last axis.

    Q, K and V are q, k and v transposed by their permutations, to [B, H, S, D], [B, H, D, T] and [B, H, T, E].
    The mask broadcasts to [B, H, S, T]. With `nan_to_zero`, a row of the Softmax that is NaN (all its scores are
    -inf, or one is NaN or inf) counts as zeros: PyTorch exports its attention with that guard.
    With `share`, that many heads of Q in a row use each head of K and V.
    """

    scale: float = 1.0
    nan_to_zero: bool = False
    share: int = 1
    q_perm: Sequence[int] = (0, 1, 2, 3)
    k_perm: Sequence[int] = (0, 1, 2, 3)
    v_perm: Sequence[int] = (0, 1, 2, 3)
    out_perm: Sequence[int] = (0, 1, 2, 3)

    dtypes = {"q": FLOATS, "k": "q", "v": "q", "mask": "q"}

    def infer_shape(self, ctx: Context, q: Operand, k: Operand, v: Operand, mask: Operand | None = None) -> Shape:
        for x in (q, k, v):
            require_rank(ctx, x, 4)
        query, key, value = map(_permuted, (q.shape, k.shape, v.shape), (self.q_perm, self.k_perm, self.v_perm))
        key, value = ((batch, heads * self.share, *rest) for batch, heads, *rest in (key, value))
        match(ctx, query[3], key[2], f"q has heads of size {query[3]} and k of {key[2]}; they must match")
        scores = (*ctx.broadcast(query[:2], key[:2]), query[2], key[3])
        if mask is not None:
            require_rank(ctx, mask, 0, 4)
            scores = ctx.broadcast(scores, mask)
        match(ctx, scores[3], value[2], f"there are {scores[3]} keys and {value[2]} values; they must match")
        return _permuted((*ctx.broadcast(scores[:2], value[:2]), scores[2], value[3]), self.out_perm)


@register_op("_Rotary")
class Rotary(Primitive):
    """X * cos + Concat(-high, low) * sin, for the halves of the last axis of X = Transpose(x, perm).

    `perm` leaves the last axis in place. cos and sin are as wide as X, and broadcast to it along the other axes.
    """

    perm: Sequence[int] = (0, 1, 2, 3)

    dtypes = {"x": FLOATS, "cos": "x", "sin": "x"}

    def infer_shape(self, ctx: Context, x: Operand, cos: Operand, sin: Operand) -> Shape:
        require_rank(ctx, x, 4)
        shape = _permuted(x.shape, self.perm)
        ctx.require(self.perm[3] == 3, "perm must leave the last axis in place")
        ctx.require(shape[3] % 2 == 0, "the last size of x must be even")
        for table in (cos, sin):
            require_broadcasts_to(ctx, table, shape)
            match_axes(ctx, x, -1, table, -1)
        return shape
