"""Pooling with one window over all the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, INT32, DType, accumulator
from opgraph.errors import InferenceError
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import (
    apply,
    axes_from,
    cast_like,
    expand_like,
    recast,
    reshape_like,
    size_as_float,
    sum_over,
    where,
)
from opgraph.ops.building_blocks.windows import added_in_planes, at_winners, signed_power

__all__ = ["GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GlobalPool", "GlobalPoolGrad"]


def _pooled(ctx: Context, x: Operand, most_axes: int | None) -> Shape:
    require_rank(ctx, x, 3, most_axes)
    for axis in range(2, x.rank):
        ctx.require(x.shape[axis] >= 1, f"axis {axis} of x is pooled, so it cannot be empty")
    return (*x.shape[:2], *(1,) * (x.rank - 2))


class _ModePool(Primitive):
    mode: Literal["max", "avg_include_padding", "avg_exclude_padding"]
    pads: int | Sequence[int] = 0

    def __attrs_post_init__(self) -> None:
        if min(self._pads(1), default=0) < 0:
            raise InferenceError(f"pads must be at least 0, not {self.pads}")

    def divisor(self, spatial: Sequence[Any]) -> Any:
        """What an average divides by."""
        padding = self._pads(len(spatial)) if self.mode == "avg_include_padding" else [0] * len(spatial)
        return math.prod(length + 2 * pad for length, pad in zip(spatial, padding))

    def pooled(self, ctx: Context, x: Operand, with_workspace: bool) -> Shape:
        shape = _pooled(ctx, x, most_axes=5)
        count = x.rank - 2
        ctx.require(len(self._pads(count)) == count, f"pads must be an int, or one for each of {count} spatial axes")
        if with_workspace:
            ctx.require(dims.product(x.shape[2:]) <= 2**31, "the int32 workspace must reach every cell of a plane")
        return shape

    def _pads(self, count: int) -> Sequence[int]:
        return [self.pads] * count if isinstance(self.pads, int) else self.pads


@register_op("GlobalPool")
class GlobalPool(_ModePool):
    """The maximum or the mean of each (n, c). With `training`, max also gives each winner's offset, as int32."""

    training: bool = False

    dtypes = {"x": FLOATS}

    @property
    def has_workspace(self) -> bool:
        return self.training and self.mode == "max"

    def infer_shape(self, ctx: Context, x: Operand) -> Shape | tuple[Shape, Shape]:
        shape = self.pooled(ctx, x, self.has_workspace)
        return (shape, shape) if self.has_workspace else shape

    def infer_type(self, ctx: Context, x: Operand) -> DType | tuple[DType, DType]:
        return (x.dtype, INT32) if self.has_workspace else x.dtype

    def expand(self, g: Graph, x: Value) -> Value | tuple[Value, Value]:
        if self.mode != "max":
            total = sum_over(apply("Cast", x, to=accumulator(x.dtype)), axes_from(x, 2))
            return cast_like(total / size_as_float(self.divisor(x.shape[2:]), total), x)
        y = apply("ReduceMax", x, axes_from(x, 2))
        if not self.training:
            return y
        planes = apply("Flatten", x, axis=2)
        first, last = (reshape_like(apply("ArgMax", planes, axis=1, select_last_index=flag), y) for flag in (0, 1))
        return y, apply("Cast", where(apply("IsNaN", y), last, first), to=INT32)

    def grad(self, g: Graph, dy: Any, y: Any, x: Value) -> Any:
        backward = recast(self, GlobalPoolGrad)
        if self.has_workspace:
            return backward(x, dy[0], y[1])
        return backward(x, dy, recast(self, GlobalPool, training=True)(x)[1] if self.mode == "max" else None)


@register_op("GlobalPoolGrad")
class GlobalPoolGrad(_ModePool):
    """The gradient of GlobalPool. Max needs the forward pass's workspace, and the averages take none."""

    dtypes = {"x": FLOATS, "dy": "x", "workspace": (INT32,)}

    def infer_shape(self, ctx: Context, x: Operand, dy: Operand, workspace: Operand | None = None) -> Shape:
        is_max = self.mode == "max"
        ctx.require(
            (workspace is not None) == is_max, f"the mode {self.mode} {'needs a' if is_max else 'takes no'} workspace"
        )
        shape = self.pooled(ctx, x, with_workspace=False)
        require_shape(ctx, dy, shape, "pooled shape")
        require_shape(ctx, workspace, shape, "pooled shape")
        return x.shape

    def expand(self, g: Graph, x: Value, dy: Value, workspace: Value | None = None) -> Value:
        if workspace is not None:
            return added_in_planes(x, workspace, dy)
        wide = apply("Cast", dy, to=accumulator(x.dtype))
        return expand_like(cast_like(wide / size_as_float(self.divisor(x.shape[2:]), wide), x), x)

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, dy: Value, workspace: Value | None = None) -> Any:
        return None, recast(self, GlobalPool)(ddx) if workspace is None else at_winners(ddx, workspace, first_axis=2)


class _OnnxPool(Primitive):
    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        return _pooled(ctx, x, most_axes=None)


def _any_rank_grad(pool: GlobalPool, dy: Value, y: Value, x: Value) -> Any:
    """GlobalPool takes at most three spatial axes, so more are made into one."""
    if x.type.shape is not None and len(x.shape) <= 5:
        return pool.grad(x.graph, dy, y, x)
    planes = (apply("Unsqueeze", apply("Flatten", value, axis=2), [0]) for value in (dy, y, x))
    return reshape_like(pool.grad(x.graph, *planes), x)


@register_op("GlobalAveragePool")
class GlobalAveragePool(_OnnxPool):
    """The mean of each (n, c), with every spatial size left as 1."""

    def divisor(self, spatial: Sequence[int]) -> int:
        return math.prod(spatial)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        return _any_rank_grad(GlobalPool(mode="avg_exclude_padding"), dy, y, x)


@register_op("GlobalMaxPool")
class GlobalMaxPool(_OnnxPool):
    """The maximum of each (n, c), with every spatial size left as 1."""

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Any:
        return _any_rank_grad(GlobalPool(mode="max"), dy, y, x)


@register_op("GlobalLpPool")
class GlobalLpPool(_OnnxPool):
    """The p-norm of each (n, c), with every spatial size left as 1."""

    p: int = 2

    def __attrs_post_init__(self) -> None:
        if self.p < 1:
            raise InferenceError(f"p must be at least 1, not {self.p}")

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return dy * signed_power(x / where(y == 0, 1, y), self.p - 1)
