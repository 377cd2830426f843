"""Where the largest or the least element along an axis is. NaN wins in both, and the first of equals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from opgraph.builder import Graph, Value
from opgraph.dtypes import INDICES, INT64, NUMBERS, DType
from opgraph.errors import InferenceError
from opgraph.infer import Context, DTypeAttribute, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import reduced_shape
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, full_like

__all__ = ["ArgMax", "ArgMaxWithValue", "ArgMin", "ArgMinWithValue"]


class _Search(Primitive):
    axis: int = 0

    dtypes = {"x": NUMBERS}
    largest: ClassVar[bool] = True

    def searched(self, ctx: Context, x: Operand, keep: int) -> Shape:
        axis = ctx.axis(self.axis, x)
        ctx.require(x.shape[axis] >= 1, f"axis {axis} of x is searched, so it cannot be empty")
        return reduced_shape(x.shape, [axis], keep)


class _WithValue(_Search):
    keep_dims: bool = False
    index_type: DTypeAttribute = INT64

    def __attrs_post_init__(self) -> None:
        if self.index_type not in INDICES:
            raise InferenceError(f"index_type must be int32 or int64, not {self.index_type}")

    def infer_shape(self, ctx: Context, x: Operand) -> tuple[Shape, Shape]:
        if x.rank == 0 and self.axis in (0, -1):
            return (), ()
        shape = self.searched(ctx, x, self.keep_dims)
        if self.index_type != INT64:
            ctx.require(x.shape[self.axis] <= 2**31, "an int32 index must reach every position along the axis")
        return shape, shape

    def infer_type(self, ctx: Context, x: Operand) -> tuple[DType, DType]:
        return self.index_type, x.dtype

    def grad(self, g: Graph, dy: Sequence[Value], y: Sequence[Value], x: Value) -> Value:
        """All of it goes to the element that the index names."""
        zeros, index, dvalue = full_like(x, 0), y[0], dy[1]
        if not self.keep_dims:
            index, dvalue = (apply("Unsqueeze", each, [self.axis]) for each in (index, dvalue))
        if not x.type.shape:  # a scalar has no axis to write along
            zeros, index, dvalue = (apply("Expand", each, [1]) for each in (zeros, index, dvalue))
        return apply("ScatterElements", zeros, index, dvalue, axis=self.axis)


@register_op("ArgMaxWithValue")
class ArgMaxWithValue(_WithValue):
    """The index of the largest element along an axis, and that element."""


@register_op("ArgMinWithValue")
class ArgMinWithValue(_WithValue):
    """The index of the least element along an axis, and that element."""

    largest = False


class _IndexOnly(_Search):
    keepdims: Flag = True
    select_last_index: Flag = False

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        return self.searched(ctx, x, self.keepdims)

    def infer_type(self, ctx: Context, x: Operand) -> DType:
        return INT64


@register_op("ArgMax")
class ArgMax(_IndexOnly):
    """The index of the largest element along an axis."""


@register_op("ArgMin")
class ArgMin(_IndexOnly):
    """The index of the least element along an axis."""

    largest = False
