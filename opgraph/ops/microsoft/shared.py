"""What onnxruntime's attention operators share."""

from __future__ import annotations

from collections.abc import Mapping

import ml_dtypes

from opgraph.builder import Value
from opgraph.dtypes import DType
from opgraph.errors import UnsupportedError
from opgraph.infer import Context, Operand
from opgraph.infer.rules import require_broadcasts_to, require_rank, require_shape
from opgraph.ir import Shape


def refuse(forms: Mapping[str, object]) -> None:
    """Refuse the first of these forms of an operator whose value is true. A model with such a node still loads."""
    for form, is_used in forms.items():
        if is_used:
            raise UnsupportedError(f"{form} is not supported")


def require_score_bias(ctx: Context, bias: Operand | None, scores: Shape) -> None:
    """A bias may be shared by the samples, and by the heads."""
    if bias is not None:
        require_rank(ctx, bias, 4)
        require_shape(ctx, bias, (*bias.shape[:2], *scores[2:]))
        require_broadcasts_to(ctx, bias, scores)


def scaled_queries(q: Value, scale: float) -> Value:
    """q times the scale, or for a scale of 0, over the root of the size of a head."""
    scaled: Value = q * (scale or q.shape[3] ** -0.5)
    return scaled


def lowest(dtype: DType) -> float:
    """The lowest finite number of a float dtype."""
    return float(ml_dtypes.finfo(dtype).min)  # type: ignore[no-untyped-call]
