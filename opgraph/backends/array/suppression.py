"""Non-maximum suppression, on the host for every device."""

from __future__ import annotations

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import array_kernel
from opgraph.backends.array.interpolation import working_dtype
from opgraph.backends.device import Array, ArrayModule, HostArray
from opgraph.dtypes import INT64
from opgraph.errors import KernelError


@array_kernel("NonMaxSuppression")
def non_max_suppression(
    xp: ArrayModule,
    op: ops.NonMaxSuppression,
    boxes: HostArray,
    scores: HostArray,
    max_output_boxes_per_class: HostArray | None,
    iou_threshold: HostArray | None,
    score_threshold: HostArray | None,
) -> Array:
    limit = 0 if max_output_boxes_per_class is None else max_output_boxes_per_class.item()
    overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    if not 0 <= overlap <= 1:
        raise KernelError(f"iou_threshold must be in [0, 1], not {overlap}")
    boxes, scores = (array.astype(working_dtype(array.dtype), copy=False) for array in (boxes, scores))
    a, b = np.split(boxes.swapaxes(1, 2), 2, axis=1)
    lows, highs = (a - b / 2, a + b / 2) if op.center_point_box else (np.minimum(a, b), np.maximum(a, b))
    passing = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    rows = []
    for image, label in np.argwhere(passing.any(axis=2)).tolist():
        candidates = np.flatnonzero(passing[image, label])
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _suppress(lows[image][:, order], highs[image][:, order], overlap, limit)
        rows += [(image, label, box) for box in order[kept].tolist()]
    return xp.asarray(np.array(rows, INT64).reshape(-1, 3))


def _suppress(lows: HostArray, highs: HostArray, overlap: float, limit: int) -> list[int]:
    """Returns which boxes to keep. Each column has one box's corners, and the best box comes first."""
    areas, left = (highs - lows).prod(axis=0), np.arange(lows.shape[1])
    kept: list[int] = []
    while left.size and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(highs[:, left], highs[:, best, None]) - np.maximum(lows[:, left], lows[:, best, None])
        shared = np.maximum(sides, 0).prod(axis=0)
        with np.errstate(all="ignore"):  # boxes with no area give NaN, and stay
            left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
    return kept
