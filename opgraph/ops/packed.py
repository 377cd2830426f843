"""Weights stored as GGUF's blocks of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from opgraph.dtypes import FLOAT32, FLOATS, UINT8, DType
from opgraph.infer import Context, DTypeAttribute, Operand, Primitive, register_op
from opgraph.infer.rules import require_shape
from opgraph.ir import Shape

__all__ = ["DequantizePacked"]

# Format -> the elements and the bytes of a block.
BLOCKS = {
    "gguf:q4_0": (32, 18),
    "gguf:q4_1": (32, 20),
    "gguf:q5_0": (32, 22),
    "gguf:q5_1": (32, 24),
    "gguf:q8_0": (32, 34),
    "gguf:q8_1": (32, 36),
    "gguf:q2_k": (256, 84),
    "gguf:q3_k": (256, 110),
    "gguf:q4_k": (256, 144),
    "gguf:q5_k": (256, 176),
    "gguf:q6_k": (256, 210),
    "gguf:q8_k": (256, 292),
    "gguf:iq4_nl": (32, 18),
    "gguf:mxfp4": (32, 17),
}


@register_op("DequantizePacked")
class DequantizePacked(Primitive):
    """The floats of the given `shape` that the bytes x encode. A `format` that is not supported is refused."""

    format: str
    shape: Sequence[int]
    output_dtype: DTypeAttribute = FLOAT32

    dtypes = {"x": (UINT8,)}

    def __attrs_post_init__(self) -> None:
        if self.format not in BLOCKS:
            raise ValueError(f"the format {self.format!r} is not supported; these are: {', '.join(BLOCKS)}")
        if self.output_dtype not in FLOATS:
            raise ValueError(f"output_dtype must be a float, not {self.output_dtype}")

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        elements, size = BLOCKS[self.format]
        ctx.require(min(self.shape, default=-1) >= 0, "shape needs at least one size, and none negative")
        ctx.require(self.shape[-1] % elements == 0, f"the last size in shape must fill blocks of {elements}")
        require_shape(ctx, x, (math.prod(self.shape) // elements * size,))
        return tuple(self.shape)

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        dtype: DType = self.output_dtype
        return dtype
