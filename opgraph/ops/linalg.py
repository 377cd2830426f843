"""Matrix products and determinants."""

from __future__ import annotations

from opgraph.dtypes import FLOATS, NUMBERS
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import match_axes, require_broadcasts_to, require_rank
from opgraph.ir import Shape

__all__ = ["Det", "Gemm", "MatMul"]


def product_shape(ctx: Context, a: Operand, b: Operand) -> Shape:
    """The shape of `a @ b`."""
    for x in (a, b):
        if x.has_rank:
            require_rank(ctx, x, 1, None)
    match_axes(ctx, a, -1, b, -min(b.rank, 2))
    columns = b.shape[-1:] if b.rank > 1 else ()
    return (*ctx.broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


@register_op("MatMul")
class MatMul(Primitive):
    """a @ b, as in NumPy: leading axes broadcast, and a vector loses its axis in the result."""

    dtypes = {"a": NUMBERS, "b": "a"}

    def infer_shape(self, ctx: Context, a: Operand, b: Operand) -> Shape:
        return product_shape(ctx, a, b)


@register_op("Gemm")
class Gemm(Primitive):
    """alpha * a @ b + beta * c, for a matrix b. `transA` and `transB` first swap the last two axes of a and of b."""

    alpha: float = 1.0
    beta: float = 1.0
    transA: Flag = False
    transB: Flag = False

    dtypes = {"a": NUMBERS, "b": "a", "c": "a"}

    def infer_shape(self, ctx: Context, a: Operand, b: Operand, c: Operand | None = None) -> Shape:
        require_rank(ctx, b, 2)
        require_rank(ctx, a, 1, None)
        swapped = self.transA and a.rank > 1
        match_axes(ctx, a, -2 if swapped else -1, b, 1 if self.transB else 0)
        rows = (*a.shape[:-2], a.shape[-1]) if swapped else a.shape[:-1]
        shape = (*rows, b.shape[0 if self.transB else 1])
        require_broadcasts_to(ctx, c, shape)
        return shape


@register_op("Det")
class Det(Primitive):
    """The determinant of each square matrix in the last two axes."""

    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        require_rank(ctx, x, 2, None)
        match_axes(ctx, x, -2, x, -1)
        return x.shape[:-2]
