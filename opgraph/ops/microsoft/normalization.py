"""onnxruntime's layer norms, with the sums and the embeddings before them."""

from __future__ import annotations

from typing import Any, ClassVar

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOAT32, FLOATS, INT32, DType, accumulator
from opgraph.infer import Context, DTypeAttribute, Operand, Primitive, register_op
from opgraph.infer.rules import require_broadcasts_to, require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, axes_from, cast_to, full_like, plus, recast, sum_over
from opgraph.ops.normalization import RMSNormalization

__all__ = [
    "EmbedLayerNormalization",
    "SimplifiedLayerNormalization",
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
]


def _inverse_root_mean_square(x: Value, axis: int, epsilon: float, dtype: DType) -> Value:
    wide = cast_to(x, accumulator(x.dtype))
    return cast_to(1 / apply("Sqrt", apply("ReduceMean", wide * wide, axes_from(x, axis)) + epsilon), dtype)


@register_op("SimplifiedLayerNormalization")  # onnxruntime writes it in ONNX's own domain
class SimplifiedLayerNormalization(Primitive):
    """RMSNormalization. The optional output is the inverse of the root mean square, in `stash_type`."""

    axis: int = -1
    epsilon: float = 1e-5
    stash_type: DTypeAttribute = FLOAT32

    dtypes = {"x": FLOATS, "scale": FLOATS}
    optional_outputs = 1

    def infer_type(self, ctx: Context, x: Operand, scale: Operand) -> tuple[DType, ...]:
        return scale.dtype, self.stash_type

    def expand(self, g: Graph, x: Value, scale: Value) -> tuple[Value, Value]:
        y = recast(self, RMSNormalization)(x, scale)
        return y, _inverse_root_mean_square(x, self.axis, self.epsilon, self.stash_type)


class _Skipping(Primitive):
    """The operands after x and skip are vectors along the last axis."""

    epsilon: float = 1e-12

    dtypes: ClassVar[DTypeTable] = {"x": FLOATS, "skip": "x", "scale": "x", "bias": "x"}
    optional_outputs = 3

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return x.dtype, FLOAT32, FLOAT32, x.dtype

    def shapes(self, ctx: Context, x: Operand, skip: Operand, *vectors: Operand | None) -> tuple[Shape, ...]:
        require_rank(ctx, x, 2, 3)
        if skip.has_rank:
            require_rank(ctx, skip, 2, x.rank)
            require_shape(ctx, skip, (*skip.shape[:-2], *x.shape[-2:]))
            require_broadcasts_to(ctx, skip, x.shape)
        for vector in vectors:
            require_shape(ctx, vector, x.shape[-1:])
        statistics = (*x.shape[:-1], 1)
        return x.shape, statistics, statistics, x.shape


@register_op("com.microsoft::SkipLayerNormalization")
class SkipLayerNormalization(_Skipping):
    """LayerNormalization of x + bias + skip along the last axis, times scale, plus shift.

    The optional outputs are the mean, the inverse of the standard deviation, and that sum.
    """

    dtypes = {**_Skipping.dtypes, "shift": "x"}

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        skip: Operand,
        scale: Operand,
        shift: Operand | None = None,
        bias: Operand | None = None,
    ) -> tuple[Shape, ...]:
        return self.shapes(ctx, x, skip, scale, shift, bias)

    def expand(self, g: Graph, x: Value, skip: Value, scale: Value, shift: Any, bias: Any) -> tuple[Value, ...]:
        total = plus(x, bias) + skip
        # The statistics come from a node of their own, which is dropped unless they are read.
        _, *statistics = g.apply("LayerNormalization", total, scale, epsilon=self.epsilon, outputs=3)
        return apply("LayerNormalization", total, scale, shift, epsilon=self.epsilon), *statistics, total


@register_op("com.microsoft::SkipSimplifiedLayerNormalization")
class SkipSimplifiedLayerNormalization(_Skipping):
    """RMSNormalization of x + bias + skip along the last axis.

    The optional outputs are zeros in place of a mean, the inverse of the root mean square, and that sum.
    """

    def infer_shape(
        self, ctx: Context, x: Operand, skip: Operand, scale: Operand, bias: Operand | None = None
    ) -> tuple[Shape, ...]:
        return self.shapes(ctx, x, skip, scale, bias)

    def expand(self, g: Graph, x: Value, skip: Value, scale: Value, bias: Value | None) -> tuple[Value, ...]:
        total = plus(x, bias) + skip
        inverse = _inverse_root_mean_square(total, -1, self.epsilon, FLOAT32)
        return apply("RMSNormalization", total, scale, epsilon=self.epsilon), full_like(inverse, 0), inverse, total


@register_op("com.microsoft::EmbedLayerNormalization")
class EmbedLayerNormalization(Primitive):
    """LayerNormalization of the sum of each token's rows in the tables of words, positions and segments.

    The ids are [batch, length]. `position_ids` count from 0 by default. The optional outputs are the number of ones
    in each row of `mask`, or zeros without one, and the sum.
    """

    epsilon: float = 1e-12
    mask_index_type: int | None = None  # it only guides onnxruntime's inference

    dtypes = {
        **dict.fromkeys(("ids", "segment_ids", "mask", "position_ids"), (INT32,)),
        **dict.fromkeys(("positions", "segments", "scale", "shift"), "words"),
        "words": FLOATS,
    }
    optional_outputs = 2

    def infer_shape(
        self,
        ctx: Context,
        ids: Operand,
        segment_ids: Operand | None = None,
        words: Any = None,
        positions: Any = None,
        segments: Operand | None = None,
        scale: Any = None,
        shift: Any = None,
        mask: Operand | None = None,
        position_ids: Operand | None = None,
    ) -> tuple[Shape, ...]:
        ctx.require((segment_ids is None) == (segments is None), "segment_ids and segments must be given together")
        for x in filter(None, (ids, words, positions, segments, position_ids)):
            require_rank(ctx, x, 2)
        (batch, length), hidden = ids.shape, words.shape[1]
        for x in filter(None, (positions, segments)):
            require_shape(ctx, x, (x.shape[0], hidden))
        for vector in (scale, shift):
            require_shape(ctx, vector, (hidden,))
        for alike in (segment_ids, mask):
            require_shape(ctx, alike, ids.shape)
        if position_ids is None:
            ctx.require(length <= positions.shape[0], f"positions must have a row for each of the {length} tokens")
        else:
            require_shape(ctx, position_ids, (position_ids.shape[0], length))
            require_broadcasts_to(ctx, position_ids, ids.shape)
        return (batch, length, hidden), (batch,), (batch, length, hidden)

    def infer_type(self, ctx: Context, ids: Operand, *inputs: Any) -> tuple[DType, ...]:
        _, words, positions, _, scale, shift, *_ = inputs
        ctx.require(all((words, positions, scale, shift)), "words, positions, scale and shift must all be given")
        return words.dtype, INT32, words.dtype

    def expand(self, g: Graph, ids: Value, *inputs: Any) -> tuple[Value, ...]:
        segment_ids, words, positions, segments, scale, shift, mask, position_ids = inputs
        if position_ids is None:
            places = apply("Slice", positions, [0], [ids.shape[1]])
        else:
            places = apply("Gather", positions, position_ids)
        total = apply("Gather", words, ids) + places
        if segments is not None:
            total += apply("Gather", segments, segment_ids)
        ones = full_like(ids, 0) if mask is None else cast_to(mask == 1, INT32)
        y = apply("LayerNormalization", total, scale, shift, epsilon=self.epsilon)
        return y, sum_over(ones, [1], keepdims=False), total
