"""Operators that read an image at positions that are data: a grid, or regions of interest."""

from __future__ import annotations

import math
from typing import Any, Literal

import attrs
import numpy as np

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, BOOL, FLOATS, INDICES, INT64, DType, accumulator
from opgraph.errors import GradientError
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
from opgraph.ops.building_blocks.basics import (
    apply,
    at_full_precision,
    cast_like,
    flat,
    full_like,
    recast,
    reshape_like,
    reshaped,
    size_as_float,
    where,
)
from opgraph.ops.building_blocks.interpolation import Reading, Taps, near
from opgraph.ops.building_blocks.moving import added_at

__all__ = ["AffineGrid", "GridSample", "MaxRoiPool", "MaxRoiPoolArgmax", "RoiAlign", "RoiAlignGrad"]


@register_op("GridSample")
class GridSample(Primitive):
    """x, which is [N, C, *lengths], read at the points in `grid`, which is [N, *output, len(lengths)].

    A point lists its coordinates from the last axis to the first, and each runs from -1 to 1 across x.
    """

    align_corners: Flag = False
    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"

    dtypes = {"x": ALL, "grid": FLOATS}

    def infer_shape(self, ctx: Context, x: Operand, grid: Operand) -> Shape:
        ctx.require(x.dtype != BOOL or self.mode == "nearest", f"the mode {self.mode!r} cannot blend bool")
        require_rank(ctx, x, 3, None)
        require_rank(ctx, grid, x.rank)
        match(ctx, grid.shape[-1], x.rank - 2, f"a point in grid must have {x.rank - 2} coordinates")
        if self.padding_mode != "zeros":
            for axis, length in enumerate(x.shape[2:], 2):
                ctx.require(length >= 1, f"axis {axis} of x is empty, so it has no border to pad with")
        return (match_axes(ctx, x, 0, grid, 0), x.shape[1], *grid.shape[1:-1])

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, grid: Value) -> Any:
        (batch, _, *lengths), rank, dtype = x.shape, len(x.shape), accumulator(x.dtype)
        # The kernel's precision, so that the same cell is the nearest.
        precision = accumulator(grid.dtype) if self.mode == "nearest" else max(dtype, accumulator(grid.dtype))
        points = apply("Cast", grid, to=precision)
        taps = [self._taps(apply("Gather", points, -1 - axis, axis=-1), length) for axis, length in enumerate(lengths)]
        images = apply("Unsqueeze", g.apply("Range", 0, batch, 1), list(range(1, rank - 1)))
        reading = Reading(apply("Cast", x, to=dtype), images, taps)
        dy = apply("Transpose", apply("Cast", dy, to=dtype), perm=[0, *range(2, rank), 1])
        dx = cast_like(reading.image_gradient(dy), x)
        if self.mode == "nearest":
            return dx, None
        coordinates = [apply("Unsqueeze", part, [-1]) for part in reversed(reading.position_gradients(dy))]
        return dx, cast_like(apply("Concat", *coordinates, axis=-1), grid)

    def _taps(self, coordinate: Value, cells: Size) -> Taps:
        """With slopes for the coordinate."""
        length = size_as_float(cells, coordinate)
        last = length - 1
        position = (coordinate + 1) / 2 * last if self.align_corners else ((coordinate + 1) * length - 1) / 2
        taps: Taps = getattr(Taps, self.mode)(position if self.padding_mode == "reflection" else near(position, cells))
        scale = (last if self.align_corners else length) / 2
        if self.mode == "linear" and self.padding_mode != "zeros":  # at the kink in an outer cell, PyTorch takes 0
            scale = apply("Unsqueeze", where((position == 0) | (position == last), 0, scale), [-1])
        taps = attrs.evolve(taps, slopes=taps.slopes * scale)
        if self.padding_mode == "border":
            return attrs.evolve(taps, cells=apply("Clip", taps.cells, 0, last))
        if self.padding_mode == "reflection":
            period = apply("Max", 2 * last, 1) if self.align_corners else 2 * length
            phase = apply("Mod", abs(taps.cells + (0 if self.align_corners else 0.5)), period, fmod=True)
            return attrs.evolve(taps, cells=apply("Floor", apply("Min", phase, period - phase)))
        return taps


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

    @at_full_precision
    def grad(self, g: Graph, dy: Value, y: Value, theta: Value, size: Value) -> Value:
        (batch, *lengths), axes = dy.shape[:-1], len(dy.shape) - 2
        count = dims.product(lengths)
        identity = g.constant(np.eye(axes, axes + 1)[None], dy.dtype)
        points = apply("Pad", reshaped(self(identity, [1, 1, *lengths]), count, axes), [0, 0, 0, 1], 1)
        return apply("Transpose", reshaped(dy, batch, count, axes), perm=[0, 2, 1]) @ points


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


class RoiAligning(RoiPool):
    """The attributes and the rule that RoiAlign and its gradient share."""

    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"
    mode: Literal["avg", "max"] = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0

    dtypes = {"x": FLOATS, "rois": "x", "batch_indices": INDICES}

    def aligned_shape(self, ctx: Context, x: Operand, rois: Operand, batch_indices: Operand) -> Shape:
        ctx.require(self.sampling_ratio >= 0, f"sampling_ratio cannot be negative, and is {self.sampling_ratio}")
        shape = self.pooled(ctx, x, rois, 4, (self.output_height, self.output_width))
        require_shape(ctx, batch_indices, shape[:1])
        return shape


@register_op("RoiAlign")
class RoiAlign(RoiAligning):
    """Pools linear samples in each bin of the regions [x1, y1, x2, y2], in the images that `batch_indices` name.

    A bin has `sampling_ratio` samples on each axis or, if that is 0, about one for each cell.
    """

    def infer_shape(self, ctx: Context, x: Operand, rois: Operand, batch_indices: Operand) -> Shape:
        return self.aligned_shape(ctx, x, rois, batch_indices)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, rois: Value, batch_indices: Value) -> Any:
        return [recast(self, RoiAlignGrad, wrt=name)(x, rois, batch_indices, dy) for name in ("x", "rois")]


@register_op("RoiAlignGrad")
class RoiAlignGrad(RoiAligning):
    """The gradient of RoiAlign for the input that `wrt` names."""

    wrt: Literal["x", "rois"] = "x"

    dtypes = {**RoiAligning.dtypes, "dy": "x"}

    def infer_shape(self, ctx: Context, x: Operand, rois: Operand, batch_indices: Operand, dy: Operand) -> Shape:
        if x.has_rank and rois.has_rank:
            require_shape(ctx, dy, self.aligned_shape(ctx, x, rois, batch_indices), "pooled shape")
        return x.shape if self.wrt == "x" else rois.shape

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, rois: Value, batch_indices: Value, dy: Value) -> Any:
        if (self.mode, self.wrt) != ("avg", "x"):
            raise GradientError("RoiAlign has a second derivative only of its gradient for x, in the mode 'avg'")
        drois = recast(self, RoiAlignGrad, wrt="rois")(ddx, rois, batch_indices, dy)
        return None, drois, None, recast(self, RoiAlign)(ddx, rois, batch_indices)


class RoiMaximum(RoiPool):
    """The attributes and the rule that MaxRoiPool and its argmax share."""

    pooled_shape: tuple[int, int]

    dtypes = {"x": FLOATS, "rois": "x"}

    def infer_shape(self, ctx: Context, x: Operand, rois: Operand) -> Shape:
        return self.pooled(ctx, x, rois, 5, self.pooled_shape)


@register_op("MaxRoiPool")
class MaxRoiPool(RoiMaximum):
    """The largest cell in each bin of the regions [image, x1, y1, x2, y2], or 0 in a bin that has none."""

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, rois: Value) -> Any:
        zeros = apply("Pad", flat(full_like(x, 0)), [0, 1])  # an index of -1 lands in the last
        dx = added_at(zeros, recast(self, MaxRoiPoolArgmax)(x, rois), dy)
        return reshape_like(apply("Pad", dx, [0, -1]), x), None


@register_op("MaxRoiPoolArgmax")
class MaxRoiPoolArgmax(RoiMaximum):
    """The position, through the whole of x, of each cell that MaxRoiPool takes; or -1. Ties go to the earliest cell."""

    def infer_type(self, ctx: Context, x: Operand, rois: Operand) -> DType:
        return INT64
