"""Losses for classification."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

from opgraph.builder import Graph, Value
from opgraph.dtypes import FLOATS, INDICES, INT64, DType
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import apply, at_full_precision, cast_like, full_like, where
from opgraph.ops.building_blocks.moving import added_at
from opgraph.ops.softmax import log_softmax_grad

__all__ = ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]


class ClassLoss(Primitive):
    """x is [N, classes, ...], and labels [N, ...]. A mean is weighted, and skips labels equal to `ignore_index`."""

    reduction: Literal["none", "sum", "mean"] = "mean"
    ignore_index: int | None = None

    dtypes: ClassVar[DTypeTable] = {"x": FLOATS, "labels": INDICES, "weights": "x"}

    def loss_shape(self, ctx: Context, x: Operand, labels: Operand, weights: Operand | None) -> Shape | None:
        if x.has_rank:
            require_rank(ctx, x, 2, None)
            ctx.require(x.shape[1] >= 1, "x needs at least one class")
            require_shape(ctx, labels, replace_axis(x.shape, 1))
            require_shape(ctx, weights, x.shape[1:2])
        if self.reduction != "none":
            return ()
        return replace_axis(x.shape, 1) if x.has_rank else labels.type.shape

    def loss_grad(
        self, dy: Value, y: Value, x: Value, labels: Value, weights: Value | None
    ) -> tuple[Value, Value | None]:
        """The gradients for the log-probabilities x, and for the weights."""
        labels = apply("Unsqueeze", apply("Cast", labels, to=INT64), [1])
        counted = labels >= 0 if self.ignore_index is None else labels != self.ignore_index
        classes = where(counted, labels)
        weight = cast_like(counted, x) if weights is None else where(counted, apply("Gather", weights, classes))
        if self.reduction == "none":
            dy = apply("Unsqueeze", dy, [1])
        elif self.reduction == "mean":
            dy = dy / apply("ReduceSum", weight, keepdims=False)
        dy = where(counted, dy)
        dx = apply("ScatterElements", full_like(x, 0), classes, -dy * weight, axis=1)
        if weights is None:
            return dx, None
        losses = -apply("GatherElements", x, classes, axis=1)
        dweight = where(counted, dy * (losses - y if self.reduction == "mean" else losses))
        return dx, added_at(full_like(weights, 0), classes, dweight)


@register_op("NegativeLogLikelihoodLoss")
class NegativeLogLikelihoodLoss(ClassLoss):
    """Minus the log-probability in x[N, classes, ...] of each label, times the weight of its class."""

    def infer_shape(self, ctx: Context, x: Operand, labels: Operand, weights: Operand | None = None) -> Shape | None:
        return self.loss_shape(ctx, x, labels, weights)

    @at_full_precision
    def grad(
        self, g: Graph, dy: Value, y: Value, x: Value, labels: Value, weights: Value | None = None
    ) -> tuple[Value, None, Value | None]:
        dx, dweights = self.loss_grad(dy, y, x, labels, weights)
        return dx, None, dweights


@register_op("SoftmaxCrossEntropyLoss")
class SoftmaxCrossEntropyLoss(ClassLoss):
    """NegativeLogLikelihoodLoss of the log-softmax of x over axis 1, which is the optional second output."""

    optional_outputs = 1

    def infer_shape(
        self, ctx: Context, x: Operand, labels: Operand, weights: Operand | None = None
    ) -> tuple[Shape | None, ...]:
        return self.loss_shape(ctx, x, labels, weights), x.type.shape

    def infer_type(self, ctx: Context, x: Operand, *_: Operand | None) -> tuple[DType, ...]:
        return x.dtype, x.dtype

    @at_full_precision
    def grad(
        self, g: Graph, dy: Sequence[Value], y: Sequence[Value], x: Value, labels: Value, weights: Value | None = None
    ) -> tuple[Value, None, Value | None]:
        logs = apply("LogSoftmax", x, axis=1)
        dlogs, dweights = self.loss_grad(dy[0], y[0], logs, labels, weights)
        return log_softmax_grad(dlogs + dy[1] if len(dy) > 1 else dlogs, logs, 1), None, dweights
