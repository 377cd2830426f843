"""Internal operators: products whose weights stay in the few bits that a file gave them."""

from __future__ import annotations

from opgraph.dtypes import FLOAT32, FLOATS, INT8, SIGNED, UINT8, DType
from opgraph.infer import Context, DTypeAttribute, Operand, register_op
from opgraph.infer.rules import require_rank, require_scalar, require_shape
from opgraph.ir import Shape
from opgraph.ops.tuned import ChannelsLastConv, Epilogue, Linear

BYTES = (INT8, UINT8)


@register_op("_BlockLinear")
class BlockLinear(Epilogue):
    """The product is x @ W.T, where W[n, k] = (code - zeros[n, block]) * scales[n, block].

    w is [N, blocks, bytes], and holds the codes of `bits` bits, 4 or 8, the first in a byte's low half. A block has a
    multiple of 16 codes, and the last one may reach past `depth`. All but x and the residual are constants.
    """

    depth: int
    bits: int = 4

    dtypes = {"x": FLOATS, "w": (UINT8,), "scales": FLOATS, "zeros": "w", "bias": FLOATS, "residual": "x"}

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        scales: Operand,
        zeros: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
    ) -> Shape:
        require_rank(ctx, x, 1, None)
        require_rank(ctx, w, 3)
        columns, blocks, _ = w.shape
        ctx.require(x.shape[-1] == self.depth, f"the last size of x must be {self.depth}")
        for each in (scales, zeros):
            require_shape(ctx, each, (columns, blocks))
        require_shape(ctx, bias, (columns,))
        shape = (*x.shape[:-1], columns)
        return shape if residual is None else ctx.broadcast(shape, residual)


class Quantized(Epilogue):
    """The product is that of x - x_zero with w, summed exactly in int32, times x_scale * w_scale.

    w is a constant whose zero point is already taken off, and w_scale has one element for each column of the result.
    If `to` is a byte, the epilogue ends in a QuantizeLinear by `y_scale` and `y_zero`. If it is int32, the result is
    the bare sums.
    """

    to: DTypeAttribute = FLOAT32
    y_scale: float = 1.0
    y_zero: int = 0

    dtypes = {
        "x": BYTES, "w": SIGNED[:2], "x_scale": (FLOAT32,), "x_zero": "x",
        "w_scale": "x_scale", "bias": "x_scale", "residual": "x_scale",
    }  # fmt: skip

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        x_scale: Operand,
        x_zero: Operand,
        w_scale: Operand,
        bias: Operand | None = None,
        residual: Operand | None = None,
    ) -> Shape:
        require_scalar(ctx, x_scale, x_zero)
        shape: Shape = super().infer_shape(ctx, x, w, bias, residual)
        require_shape(ctx, w_scale, shape[-1:])
        return shape

    def infer_type(self, ctx: Context, *_: Operand | None) -> DType:
        dtype: DType = self.to
        return dtype


@register_op("_QuantizedLinear")
class QuantizedLinear(Quantized, Linear):  # type: ignore[misc]
    """`_Linear` on integers."""


@register_op("_QuantizedConv")
class QuantizedConv(Quantized, ChannelsLastConv):  # type: ignore[misc]
    """`_Conv` on integers. The padding stands for 0."""
