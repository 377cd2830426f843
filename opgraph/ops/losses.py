"""Losses for classification."""

from __future__ import annotations

from typing import ClassVar, Literal

from opgraph.dtypes import FLOATS, INDICES, DType
from opgraph.infer import Context, Operand, Primitive, register_op
from opgraph.infer.rules import replace_axis, require_rank, require_shape
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Shape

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


@register_op("NegativeLogLikelihoodLoss")
class NegativeLogLikelihoodLoss(ClassLoss):
    """Minus the log-probability in x[N, classes, ...] of each label, times the weight of its class."""

    def infer_shape(self, ctx: Context, x: Operand, labels: Operand, weights: Operand | None = None) -> Shape | None:
        return self.loss_shape(ctx, x, labels, weights)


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
