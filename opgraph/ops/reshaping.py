"""Operators that read a shape, or give the same elements another."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph import dims, ir
from opgraph.builder import Graph, Value
from opgraph.dtypes import INT64, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.folding import elements_of
from opgraph.infer.rules import distinct_axes, int_values, require_rank, size_from_values, vector_values
from opgraph.ir import Element
from opgraph.ir.elements import Elements
from opgraph.ops.building_blocks.basics import apply, reshape_like, zero_gradient

__all__ = ["Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "StopGradient", "Transpose", "Unsqueeze"]


@register_op("Shape")
class Shape(Primitive):
    """The sizes of x, from axis `start` up to `end`, which count and clamp as in a Python slice."""

    start: int = 0
    end: int | None = None

    def infer_shape(self, ctx: Context, x: Operand) -> ir.Shape:
        return (len(self.infer_values(ctx, x)) if x.has_rank else ctx.fresh_size(why="it is a rank that is unknown"),)

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return INT64

    def infer_values(self, ctx: Context, x: Operand) -> ir.Shape:
        return x.shape[self.start : self.end]


@register_op("Size")
class Size(Primitive):
    """The number of elements of x."""

    def infer_shape(self, ctx: Context, x: Operand) -> ir.Shape:
        return ()

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return INT64

    def infer_values(self, ctx: Context, x: Operand) -> ir.Shape:
        return (x.size,)


@register_op("Identity")
class Identity(Primitive):
    """x itself. A constant of any size stays one: exporters share weights this way."""

    infers_tensors = True

    def infer_shape(self, ctx: Context, x: Operand) -> list[ir.Tensor]:
        return [x.tensor]

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return dy


class _View(Primitive):
    """The output holds the elements of x in the same order."""

    moves = ("x",)

    def infer_values(self, ctx: Context, x: Operand, *others: Operand | None) -> Elements | None:
        return elements_of(x.tensor)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, *others: Value | None) -> Value | None:
        return reshape_like(dy, x)


@register_op("StopGradient")
class StopGradient(_View):
    """x itself, but a constant to `og.grad`: no gradient flows back through it."""

    grad = zero_gradient

    def infer_shape(self, ctx: Context, x: Operand) -> ir.Shape:
        return x.shape

    def expand(self, g: Graph, x: Value) -> Value:
        return apply("Identity", x)


@register_op("Flatten")
class Flatten(_View):
    """x as a matrix, whose rows are the axes before `axis`."""

    axis: int = 1

    def infer_shape(self, ctx: Context, x: Operand) -> ir.Shape:
        if not x.has_rank:
            why = "the rank of x is unknown"
            return (ctx.fresh_size(why=why) if self.axis else 1, ctx.fresh_size(why=why))
        ctx.require(abs(self.axis) <= x.rank, f"axis {self.axis} must be in [{-x.rank}, {x.rank}]")
        return (dims.product(x.shape[: self.axis]), dims.product(x.shape[self.axis :]))


@register_op("Squeeze")
class Squeeze(_View):
    """x without `axes`, which must have size 1. By default, without every axis of size 1."""

    dtypes = {"axes": (INT64,)}
    host_inputs = ("axes",)

    def infer_shape(self, ctx: Context, x: Operand, axes: Operand | None = None) -> ir.Shape | None:
        if axes is None:
            kept = tuple(size for size in x.shape if not ctx.known(size == 1))
            return kept if all(ctx.known(size != 1) for size in kept) else None
        require_rank(ctx, axes, 0, 1)
        chosen = int_values(ctx, axes)
        if chosen is None:
            return _shape_for_unknown(ctx, axes, x.rank - axes.size)
        gone = distinct_axes(ctx, chosen, x)
        for axis in gone:
            ctx.require(x.shape[axis] == 1, f"axis {axis} of x must have size 1 to be removed, not {x.shape[axis]}")
        return tuple(size for axis, size in enumerate(x.shape) if axis not in gone)


@register_op("Unsqueeze")
class Unsqueeze(_View):
    """x with new axes of size 1, which `axes` places in the output."""

    dtypes = {"axes": (INT64,)}
    host_inputs = ("axes",)

    def infer_shape(self, ctx: Context, x: Operand, axes: Operand) -> ir.Shape | None:
        require_rank(ctx, axes, 0, 1)
        chosen = int_values(ctx, axes)
        if chosen is None:
            return _shape_for_unknown(ctx, axes, x.rank + axes.size)
        shape = list(x.shape)
        for axis in sorted(distinct_axes(ctx, chosen, x.rank + len(chosen))):
            shape.insert(axis, 1)
        return tuple(shape)


def _shape_for_unknown(ctx: Context, axes: Operand, rank: dims.Size) -> ir.Shape | None:
    """The number of axes gives the output's rank, even while their values are unknown."""
    ctx.require((rank >= 0) & (rank <= ir.types.MAX_RANK), f"{axes.size} axes are too many for x")
    return tuple(size_from_values(ctx, axes) for _ in range(rank)) if isinstance(rank, int) else None


@register_op("Reshape")
class Reshape(_View):
    """x in another shape. One size may be -1, for what is left; a 0 copies x's size, unless `allowzero`."""

    allowzero: Flag = False

    dtypes = {"shape": (INT64,)}
    host_inputs = ("shape",)

    def infer_shape(self, ctx: Context, x: Operand, shape: Operand) -> ir.Shape | None:
        target = vector_values(ctx, shape)
        if target is None:
            return None
        sizes = [None if size is None else self._read(ctx, x, axis, size) for axis, size in enumerate(target)]
        ctx.require(sum(size is not None and dims.same(size, -1) for size in sizes) <= 1, "shape has more than one -1")
        open_axes = [axis for axis, size in enumerate(sizes) if size is None or dims.same(size, -1)]
        if x.has_rank and not open_axes:
            wanted = ir.types.format_shape(sizes)
            ctx.require(dims.product(_given(sizes)) == x.size, f"x has {x.size} elements, which must fill {wanted}")
        elif x.has_rank and len(open_axes) == 1:
            sizes[open_axes[0]] = self._remaining(ctx, x, sizes, open_axes[0])
        else:
            sizes = [None if axis in open_axes else size for axis, size in enumerate(sizes)]
        return tuple(size_from_values(ctx, shape) if size is None else size for size in sizes)

    def _read(self, ctx: Context, x: Operand, axis: int, size: Element) -> dims.Size | None:
        """What an entry of the target means: a size, -1, or None if that cannot be told."""
        if isinstance(size, int):
            ctx.require(size >= -1, f"shape[{axis}] is {size}; it must be at least -1")
            if size or self.allowzero:
                return size
            if not x.has_rank:
                return None
            ctx.require(axis < x.rank, f"shape[{axis}] is 0, which copies a size, but x has no axis {axis}")
            return x.shape[axis]
        own = x.shape[axis] if x.has_rank and axis < x.rank else None
        copies_itself = own is not None and (own is size or ctx.known((size != 0) | (own == 0)))
        least = 0 if self.allowzero or copies_itself else 1
        why = "a 0 in a Reshape target copies a size" if least else "a negative size in a Reshape target is no size"
        return size if ctx.assume(size >= least, why) else None

    def _remaining(self, ctx: Context, x: Operand, sizes: list[dims.Size | None], open_axis: int) -> dims.Size | None:
        """The one size not given. Sizes that x has in the same place cancel, so an empty batch is no obstacle."""
        others = {axis: size for axis, size in enumerate(sizes) if axis != open_axis and size is not None}
        if sizes[open_axis] is None:  # the values may yet hold any size here, if the others make 0
            return x.size // dims.product(others.values()) if ctx.known(dims.product(others.values()) >= 1) else None
        kept = {axis for axis, size in others.items() if axis < x.rank and dims.same(size, ctx.simplify(x.shape[axis]))}
        total = ctx.simplify(dims.product(size for axis, size in enumerate(x.shape) if axis not in kept))
        rest = dims.product(size for axis, size in others.items() if axis not in kept)
        why = "the -1 in shape is ambiguous when another size is 0"
        if not ctx.assume(rest >= 1, why):
            ctx.require(not ctx.known(rest <= 0), why)
            return None
        ctx.require(total % rest == 0, f"x has {x.size} elements, which must fill {ir.types.format_shape(sizes)}")
        return total // rest


def _given(sizes: Sequence[dims.Size | None]) -> list[dims.Size]:
    return [size for size in sizes if size is not None]


@register_op("Transpose")
class Transpose(Primitive):
    """x with its axes in the order `perm`; by default, reversed."""

    perm: Sequence[int] | None = None

    moves = ("x",)

    def infer_shape(self, ctx: Context, x: Operand) -> ir.Shape:
        if self.perm is None:
            return x.shape[::-1]
        rank = x.rank if x.has_rank else len(self.perm)
        ctx.require(
            sorted(self.perm) == list(range(rank)), f"perm {list(self.perm)} must name each of {rank} axes once"
        )
        return tuple(x.shape[axis] for axis in self.perm)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return apply("Transpose", dy, perm=self.perm and [self.perm.index(axis) for axis in range(len(self.perm))])
