"""Checks and readings that the rules of many operators share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from opgraph import dims
from opgraph.dims import Size
from opgraph.dims.expr import weight_of
from opgraph.infer.context import Context
from opgraph.infer.operand import Operand
from opgraph.ir import Element, Shape
from opgraph.ir.types import format_shape


def require_rank(ctx: Context, x: Operand, low: int, high: int | None = -1) -> None:
    """Refuse x unless its rank is `low`; or, with `high`, from `low` to `high`, where None is no limit."""
    high = low if high == -1 else high
    if x.rank < low or (high is not None and x.rank > high):
        wanted = low if low == high else f"at least {low}" if high is None else f"{low} to {high}"
        ctx.fail(f"{x.name} must have rank {wanted}, not {x.rank}")


def match(ctx: Context, a: Size, b: Size, why: str) -> Size:
    """Require two sizes to be equal, and return the shorter formula."""
    if not dims.same(a, b):
        ctx.require(a == b, why)
    return min(a, b, key=weight_of)


def match_axes(ctx: Context, a: Operand, a_axis: int, b: Operand, b_axis: int) -> Size:
    x, y = a.shape[a_axis], b.shape[b_axis]
    if dims.same(x, y):
        return x
    return match(
        ctx, x, y, f"{a.name}[{a_axis % a.rank}] is {x} and {b.name}[{b_axis % b.rank}] is {y}; they must match"
    )


def require_shape(ctx: Context, x: Operand | None, shape: Sequence[Size], what: str = "shape") -> None:
    """Require x to have this shape. An operand that is left out, or of unknown rank, passes for now."""
    if x is not None and x.has_rank:
        why = f"{x.name} must have the {what} {format_shape(shape)}"
        ctx.require(x.rank == len(shape), why)
        for size, wanted in zip(x.shape, shape):
            match(ctx, size, wanted, why)


def require_broadcasts_to(ctx: Context, x: Operand | None, shape: Sequence[Size], whose: str = "") -> None:
    """One-way broadcasting: x may stretch, but `shape` may not. One left out, or of unknown rank, passes for now."""
    if x is not None and x.has_rank:
        why = f"{x.name} must broadcast to {whose}{format_shape(shape)}"
        ctx.require(x.rank <= len(shape), why)
        for size, wanted in zip(reversed(x.shape), reversed(shape)):
            if not dims.same(size, wanted):
                ctx.require((size == wanted) | (size == 1), why)


def distinct_axes(ctx: Context, axes: Iterable[int], x: Operand | int) -> list[int]:
    """Axes counted from the front, none of them twice."""
    given = list(axes)
    result = [ctx.axis(axis, x) for axis in given]
    ctx.require(len(set(result)) == len(result), f"the axes {given} name one axis twice")
    return result


def int_values(ctx: Context, x: Operand) -> tuple[int, ...] | None:
    """The elements of an operand such as `axes`, or None unless all are plain ints."""
    values = ctx.values(x)
    if values is not None and all(isinstance(value, int) for value in values):
        return values
    ctx.wanted.append(x.tensor)
    return None


def vector_values(ctx: Context, x: Operand) -> tuple[Element, ...] | None:
    """The elements of a 1-D operand such as `shape`, with None for each unknown one. None if its length is unknown."""
    require_rank(ctx, x, 1)
    return ctx.values(x, partial=True)


def require_scalar(ctx: Context, *operands: Operand | None) -> None:
    """Require each to hold one element, at any rank. One that is left out, or of unknown rank, passes for now."""
    for x in operands:
        if x is not None and x.has_rank:
            ctx.require(x.size == 1, f"{x.name} must hold one element")


def scalar_value(ctx: Context, x: Operand) -> Element:
    """The only element of an operand, or None if it is unknown."""
    require_scalar(ctx, x)
    values = ctx.values(x)
    return values[0] if values else None


def size_from_values(ctx: Context, x: Operand, low: Size = 0, high: Size | None = None) -> Size:
    """A fresh size that depends on the values of x, which are unknown. Resize, which has them, settles it."""
    return ctx.fresh_size(low, high, f"it depends on the values of {x.tensor.name!r}")


def sizes_from_vector(ctx: Context, x: Operand, count: int | None = None) -> Shape | None:
    """The sizes that a 1-D operand lists, fresh where unknown. None if neither it nor `count` says how many."""
    values = vector_values(ctx, x)
    if values is None and count is None:
        return None
    sizes = tuple(size_from_values(ctx, x) if size is None else size for size in values or (None,) * (count or 0))
    ctx.require(dims.all_of(size >= 0 for size in sizes), f"the sizes in {x.name} cannot be negative")
    return sizes


def replace_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """The shape with these sizes, or none, in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def reduced_shape(shape: Shape, axes: Iterable[int], keep: int) -> Shape:
    gone = set(axes)
    return tuple(1 if axis in gone else size for axis, size in enumerate(shape) if keep or axis not in gone)
