"""Operators that read an image at positions that are data: a grid, or regions of interest."""

from __future__ import annotations

import math
from typing import Literal

from opgraph.dtypes import BOOL, FLOATS, INDICES, INT64
from opgraph.infer import Context, Flag, Operand, Primitive, register_op
from opgraph.infer.rules import (
    match,
    match_axes,
    require_rank,
    require_shape,
    size_from_values,
    vector_values,
)
from opgraph.ir import Shape

__all__ = ["AffineGrid", "GridSample", "MaxRoiPool", "RoiAlign"]


@register_op("GridSample")
class GridSample(Primitive):
    """x, which is [N, C, *lengths], read at the points in `grid`, which is [N, *output, len(lengths)].

    A point lists its coordinates from the last axis to the first, and each runs from -1 to 1 across x.
    """

    align_corners: Flag = False
    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"

    dtypes = {"grid": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand, grid: Operand) -> Shape:
        ctx.require(x.dtype != BOOL or self.mode == "nearest", f"the mode {self.mode!r} cannot blend bool")
        require_rank(ctx, x, 3, None)
        require_rank(ctx, grid, x.rank)
        match(ctx, grid.shape[-1], x.rank - 2, f"a point in grid must have {x.rank - 2} coordinates")
        if self.padding_mode != "zeros":
            for axis, length in enumerate(x.shape[2:], 2):
                ctx.require(length >= 1, f"axis {axis} of x is empty, so it has no border to pad with")
        return (match_axes(ctx, x, 0, grid, 0), x.shape[1], *grid.shape[1:-1])


@register_op("AffineGrid")
class AffineGrid(Primitive):
    """The grid for GridSample that maps the cells of an image of shape `size` by each affine matrix in theta."""

    align_corners: Flag = False

    dtypes = {"theta": FLOATS, "size": (INT64,)}
    host_inputs = ("size",)

    def infer_shape(self, ctx: Context, theta: Operand, size: Operand) -> Shape | None:
        require_rank(ctx, theta, 3)
        given = vector_values(ctx, size)
        axes = theta.shape[1] if given is None else len(given) - 2
        if not isinstance(axes, int):
            return None
        ctx.require(axes in (2, 3), "size must be [N, C, H, W] or [N, C, D, H, W]")
        require_shape(ctx, size, (axes + 2,))
        batch, _, *lengths = given or (None,) * (axes + 2)
        require_shape(ctx, theta, (theta.shape[0] if batch is None else batch, axes, axes + 1))
        return (theta.shape[0], *(size_from_values(ctx, size) if n is None else n for n in lengths), axes)


class RoiPool(Primitive):
    """Cuts each region of x, which is [N, C, H, W], into bins. `spatial_scale` turns its corners into cells."""

    spatial_scale: float = 1.0

    def pooled(self, ctx: Context, x: Operand, rois: Operand, columns: int, bins: tuple[int, int]) -> Shape:
        ctx.require(min(bins) >= 1, f"the output needs at least one bin on each axis, not {bins}")
        ctx.require(math.isfinite(self.spatial_scale), f"spatial_scale must be finite, not {self.spatial_scale}")
        require_rank(ctx, x, 4)
        require_rank(ctx, rois, 2)
        match(ctx, rois.shape[1], columns, f"each row of rois must have {columns} entries")
        ctx.require((x.shape[0] >= 1) | (rois.shape[0] == 0), "x has no image for the regions to lie in")
        return (rois.shape[0], x.shape[1], *bins)


@register_op("RoiAlign")
class RoiAlign(RoiPool):
    """Pools linear samples in each bin of the regions [x1, y1, x2, y2], in the images that `batch_indices` name.

    A bin has `sampling_ratio` samples on each axis or, if that is 0, about one for each cell.
    """

    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"
    mode: Literal["avg", "max"] = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0

    dtypes = {"x": FLOATS, "rois": "x", "batch_indices": INDICES}

    def infer_shape(self, ctx: Context, x: Operand, rois: Operand, batch_indices: Operand) -> Shape:
        ctx.require(self.sampling_ratio >= 0, f"sampling_ratio cannot be negative, and is {self.sampling_ratio}")
        shape = self.pooled(ctx, x, rois, 4, (self.output_height, self.output_width))
        require_shape(ctx, batch_indices, shape[:1])
        return shape


@register_op("MaxRoiPool")
class MaxRoiPool(RoiPool):
    """The largest cell in each bin of the regions [image, x1, y1, x2, y2], or 0 in a bin that has none."""

    pooled_shape: tuple[int, int]

    dtypes = {"x": FLOATS, "rois": "x"}

    def infer_shape(self, ctx: Context, x: Operand, rois: Operand) -> Shape:
        return self.pooled(ctx, x, rois, 5, self.pooled_shape)
