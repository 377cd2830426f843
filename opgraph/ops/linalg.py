"""Matrix products and determinants."""

from __future__ import annotations

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, NUMBERS
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import match_axes, require_broadcasts_to, require_rank
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, at_full_precision, reshape_like, sizes_at, sum_to, where

__all__ = ["Det", "Gemm", "MatMul"]


def product_shape(ctx: Context, a: Operand, b: Operand) -> Shape:
    """The shape of `a @ b`."""
    for x in (a, b):
        if x.has_rank:
            require_rank(ctx, x, 1, None)
    match_axes(ctx, a, -1, b, -min(b.rank, 2))
    columns = b.shape[-1:] if b.rank > 1 else ()
    return (*ctx.broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


def transposed(x: Value) -> Value:
    """x with its last two axes swapped."""
    if x.type.shape is None:
        return apply("Einsum", x, equation="...ij->...ji")
    *batch, rows, columns = range(len(x.shape))
    return apply("Transpose", x, perm=(*batch, columns, rows))


def identity_matrix(x: Value, axis: int) -> Value:
    """In the dtype of x, and as large as that axis."""
    square = sizes_at(x, [axis, axis])
    return apply("EyeLike", apply("Expand", x.graph.constant(0, x.dtype), square))


def _has_rank(x: Value, rank: int) -> bool:
    return x.type.shape is not None and len(x.shape) == rank


def _linear_grad(dy: Value, a: Value, b: Value, alpha: float = 1, swapped: bool = False) -> tuple[Value, Value]:
    """For a matrix b, all the rows of a make one matrix too, so each gradient is a single product."""
    dy, rows = (x if _has_rank(x, 2) else apply("Flatten", x, axis=-1) for x in (dy, a))
    da = apply("Gemm", dy, b, alpha=alpha, transB=not swapped)
    db = apply("Gemm", *((dy, rows) if swapped else (rows, dy)), alpha=alpha, transA=True)
    return da if rows is a else reshape_like(da, a), db


def _with_axis_for(vector: Value, x: Value, axis: int) -> Value:
    """x with a new axis, if `vector` is one. Where its rank is unknown, the run decides."""
    if vector.type.shape is None:
        return apply("Unsqueeze", x, apply("Compress", [axis], apply("Shape", apply("Shape", vector)) == 1))
    return apply("Unsqueeze", x, [axis]) if _has_rank(vector, 1) else x


@register_op("MatMul")
class MatMul(Primitive):
    """a @ b, as in NumPy: leading axes broadcast, and a vector loses its axis in the result."""

    dtypes = {"a": NUMBERS, "b": "a"}

    def infer_shape(self, ctx: Context, a: Operand, b: Operand) -> Shape:
        return product_shape(ctx, a, b)

    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value) -> tuple[Value, Value]:
        if _has_rank(b, 2):
            return _linear_grad(dy, a, b)
        left, right = _with_axis_for(a, a, -2), _with_axis_for(b, b, -1)
        dy = _with_axis_for(a, _with_axis_for(b, dy, -1), -2)
        da, db = sum_to(dy @ transposed(right), left), sum_to(transposed(left) @ dy, right)
        return da if left is a else reshape_like(da, a), db if right is b else reshape_like(db, b)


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

    def grad(self, g: Graph, dy: Value, y: Value, a: Value, b: Value, c: Value | None = None) -> tuple[Value, ...]:
        left = transposed(_with_axis_for(a, a, -1)) if self.transA else a
        da, db = _linear_grad(dy, left, b, self.alpha, bool(self.transB))
        gradients = reshape_like(transposed(da), a) if self.transA else da, db
        return gradients if c is None else (*gradients, dy if self.beta == 1 else dy * self.beta)


@register_op("Det")
class Det(Primitive):
    """The determinant of each square matrix in the last two axes."""

    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        require_rank(ctx, x, 2, None)
        match_axes(ctx, x, -2, x, -1)
        return x.shape[:-2]

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        """Cofactor (i, j) is the determinant with row i replaced by unit vector j. So x need not have an inverse."""
        eye = identity_matrix(x, -1)
        replaced = where(
            apply("Unsqueeze", eye == 1, [1, 3]), apply("Unsqueeze", eye, [1]), apply("Unsqueeze", x, [-4, -3])
        )
        return apply("Unsqueeze", dy, [-2, -1]) * apply("Det", replaced)
