"""Operators that weigh the entries along an axis against each other."""

from __future__ import annotations

import math

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOAT64, FLOATS
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, at_full_precision, cast_like, sum_over, where, zero_gradient

__all__ = ["Hardmax", "LogCumSumExp", "LogSoftmax", "Softmax"]


class _AlongAxis(Primitive):
    axis: int = -1

    dtypes = {"x": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand) -> Shape:
        ctx.axis(self.axis, x)
        return x.shape


def log_softmax_grad(dy: Value, y: Value, axis: int) -> Value:
    return dy - apply("Exp", y) * sum_over(dy, [axis])


@register_op("Softmax")
class Softmax(_AlongAxis):
    """exp(x), scaled to add up to 1 along the axis."""

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return y * (dy - sum_over(dy * y, [self.axis]))


@register_op("LogSoftmax")
class LogSoftmax(_AlongAxis):
    """The logarithm of Softmax, accurate where that would round to 0 or 1."""

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        return log_softmax_grad(dy, y, self.axis)


@register_op("Hardmax")
class Hardmax(_AlongAxis):
    """1 at the first greatest entry along the axis, and 0 elsewhere."""

    grad = zero_gradient


@register_op("LogCumSumExp")
class LogCumSumExp(_AlongAxis):
    """log(cumsum(exp(x))) along the axis, without overflow."""

    axis: int = 0

    def grad(self, g: Graph, dy: Value, y: Value, x: Value) -> Value:
        """The sum of dy[j] * exp(x - y[j]) over later j, in logarithms, and so for each sign of dy apart."""
        wide, dy = (apply("Cast", each, to=FLOAT64) for each in (x, dy))  # a large y would swallow log(dy)
        y = self(wide)

        def flipped(x: Value) -> Value:
            return apply("Slice", x, [-1], [-(2**63)], [self.axis], [-1])

        def total(weights: Value) -> Value:
            counts = (weights > 0) & (y > -math.inf)
            terms = where(counts, apply("Log", where(counts, weights, 1)) - y, -math.inf)
            return apply("Exp", wide + flipped(self(flipped(terms))))

        return cast_like(total(dy) - total(-dy), x)
