"""Non-maximum suppression of boxes."""

from __future__ import annotations

from opgraph import dims
from opgraph.dims import Size
from opgraph.dtypes import FLOATS, INT64, DType
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import require_rank, require_scalar, require_shape, scalar_value
from opgraph.ir import Shape

__all__ = ["NonMaxSuppression"]

_NO_LIMIT = 2**31 - 1  # from here up, exporters mean "all"


@register_op("NonMaxSuppression")
class NonMaxSuppression(Primitive):
    """Rows of [image, class, box]: for each class, the best boxes that do not overlap a better one too much.

    `boxes` is [N, boxes, 4] and `scores` is [N, classes, boxes]. A box must score above `score_threshold`.
    """

    center_point_box: Flag = False

    dtypes = {
        "boxes": FLOATS,
        "scores": "boxes",
        "max_output_boxes_per_class": (INT64,),
        "iou_threshold": FLOATS,
        "score_threshold": FLOATS,
    }
    # Each choice depends on the one before, and the count must reach the host anyway.
    host_inputs = ("boxes", "scores", "max_output_boxes_per_class", "iou_threshold", "score_threshold")

    def infer_shape(
        self,
        ctx: Context,
        boxes: Operand,
        scores: Operand,
        max_output_boxes_per_class: Operand | None = None,
        iou_threshold: Operand | None = None,
        score_threshold: Operand | None = None,
    ) -> Shape:
        require_scalar(ctx, iou_threshold, score_threshold)
        limit = scalar_value(ctx, max_output_boxes_per_class) if max_output_boxes_per_class else 0
        if not scores.has_rank:
            return (ctx.fresh_size(), 3)
        require_rank(ctx, scores, 3)
        batch, classes, count = scores.shape
        require_shape(ctx, boxes, (batch, count, 4))
        if limit is not None and not ctx.known(limit >= _NO_LIMIT):
            count = dims.minimum(count, dims.maximum(limit, 0))
        most: Size = batch * classes * count
        return (0 if ctx.known(most == 0) else ctx.fresh_size(high=most), 3)

    def infer_type(self, ctx: Context, *inputs: Operand | None) -> DType:
        return INT64
