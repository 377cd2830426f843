"""Operators that weigh the entries along an axis against each other."""

from __future__ import annotations

from opgraph.dtypes import FLOATS
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.ir import Shape

__all__ = ["Hardmax", "LogCumSumExp", "LogSoftmax", "Softmax"]


class _AlongAxis(Primitive):
    axis: int = -1

    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.axis(self.axis, x)
        return x.shape


@register_op("Softmax")
class Softmax(_AlongAxis):
    """exp(x), scaled to add up to 1 along the axis."""


@register_op("LogSoftmax")
class LogSoftmax(_AlongAxis):
    """The logarithm of Softmax, accurate where that would round to 0 or 1."""


@register_op("Hardmax")
class Hardmax(_AlongAxis):
    """1 at the first greatest entry along the axis, and 0 elsewhere."""


@register_op("LogCumSumExp")
class LogCumSumExp(_AlongAxis):
    """log(cumsum(exp(x))) along the axis, without overflow."""

    axis: int = 0
