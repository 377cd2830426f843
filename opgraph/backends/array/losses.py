"""Losses for classification."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.array.softmax import log_softmax
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.dtypes import INT64
from opgraph.ops.losses import ClassLoss

_OVER_CLASSES = ops.LogSoftmax(axis=1)


def _loss(xp: ArrayModule, op: ClassLoss, x: Array, labels: Array, weights: Array | None, stream: Stream) -> Array:
    labels, last = labels.astype(INT64, copy=False), x.shape[1] - 1
    counted = xp.ones(labels.shape, bool) if op.ignore_index is None else labels != op.ignore_index
    stream.fail_if(counted & ((labels < 0) | (labels > last)), f"a label must be in [0, {last}]", labels)
    classes = xp.clip(labels, 0, last)
    weight = counted.astype(x.dtype) if weights is None else xp.where(counted, xp.take(weights, classes), 0)
    losses = xp.where(counted, -xp.take_along_axis(x, classes[:, None], 1)[:, 0] * weight, 0)
    if op.reduction == "none":
        return losses
    return losses.sum() if op.reduction == "sum" else losses.sum() / weight.sum()


@array_kernel("NegativeLogLikelihoodLoss")
@in_float32
def negative_log_likelihood_loss(
    xp: ArrayModule, op: ClassLoss, x: Array, labels: Array, weights: Array | None, *, stream: Stream
) -> Array:
    return _loss(xp, op, x, labels, weights, stream)


@array_kernel("SoftmaxCrossEntropyLoss")
@in_float32
def softmax_cross_entropy_loss(
    xp: ArrayModule, op: ClassLoss, x: Array, labels: Array, weights: Array | None, *, stream: Stream
) -> tuple[Array, Array]:
    log_probabilities = log_softmax(xp, _OVER_CLASSES, x)
    return _loss(xp, op, log_probabilities, labels, weights, stream), log_probabilities
