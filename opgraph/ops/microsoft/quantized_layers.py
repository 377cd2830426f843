"""What dynamic quantisation makes of the layers that onnxruntime's transformer optimiser wrote."""

from __future__ import annotations

from typing import Any

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOAT32, FLOATS, INT32, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.ops.building_blocks.basics import apply, recast
from opgraph.ops.microsoft.attention import Attention
from opgraph.ops.microsoft.normalization import EmbedLayerNormalization
from opgraph.ops.microsoft.qlinear import dequantized
from opgraph.ops.quantization import BYTES

__all__ = ["QAttention", "QEmbedLayerNormalization"]


@register_op("com.microsoft::QAttention")
class QAttention(Primitive):
    """This domain's Attention, of quantised x and w. The parameters of w may differ by column."""

    num_heads: int
    scale: float = 0.0
    mask_filter_value: float = -10000.0
    unidirectional: Flag = False
    do_rotary: Flag = False
    past_present_share_buffer: Flag = False

    dtypes = {
        "x": BYTES, "w": BYTES, "bias": FLOATS, "x_scale": "bias", "w_scale": "bias",
        "mask": (INT32,), "x_zero_point": "x", "w_zero_point": "w", "past": "bias",
    }  # fmt: skip
    optional_outputs = 1

    def __attrs_post_init__(self) -> None:
        recast(self, Attention)  # checks the attributes

    def infer_type(self, ctx: Context, x: Operand, w: Operand, bias: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return bias.dtype, bias.dtype

    def expand(
        self,
        g: Graph,
        x: Value,
        w: Value,
        bias: Value,
        x_scale: Value,
        w_scale: Value,
        mask: Value | None = None,
        x_zero_point: Value | None = None,
        w_zero_point: Value | None = None,
        past: Value | None = None,
    ) -> Any:
        operands = dequantized("x", x, x_scale, x_zero_point), apply("DequantizeLinear", w, w_scale, w_zero_point)
        return recast(self, Attention)(*operands, bias, mask, past, outputs=2)


@register_op("com.microsoft::QEmbedLayerNormalization")
class QEmbedLayerNormalization(Primitive):
    """EmbedLayerNormalization, whose three tables, gain and shift are quantised. It also gives the mask's counts."""

    epsilon: float = 1e-12
    mask_index_type: int | None = None

    dtypes = {
        **dict.fromkeys(("ids", "segment_ids", "mask"), (INT32,)),
        **dict.fromkeys(("words", "positions", "segments", "gain", "shift"), BYTES),
        **dict.fromkeys(("words_scale", "positions_scale", "segments_scale", "gain_scale", "shift_scale"), (FLOAT32,)),
    }

    def infer_type(self, ctx: Context, *_: Operand | None) -> tuple[DType, ...]:
        return FLOAT32, INT32

    def expand(
        self,
        g: Graph,
        ids: Value,
        segment_ids: Value | None = None,
        words: Value | None = None,
        positions: Value | None = None,
        segments: Value | None = None,
        gain: Value | None = None,
        shift: Value | None = None,
        mask: Value | None = None,
        words_scale: Value | None = None,
        positions_scale: Value | None = None,
        segments_scale: Value | None = None,
        gain_scale: Value | None = None,
        shift_scale: Value | None = None,
        words_zero_point: Value | None = None,
        positions_zero_point: Value | None = None,
        segments_zero_point: Value | None = None,
        gain_zero_point: Value | None = None,
        shift_zero_point: Value | None = None,
    ) -> Any:
        weights = (
            dequantized("words", words, words_scale, words_zero_point),
            dequantized("positions", positions, positions_scale, positions_zero_point),
            None if segments is None else dequantized("segments", segments, segments_scale, segments_zero_point),
            dequantized("gain", gain, gain_scale, gain_zero_point),
            dequantized("shift", shift, shift_scale, shift_zero_point),
        )
        return recast(self, EmbedLayerNormalization)(ids, segment_ids, *weights, mask, outputs=2)
