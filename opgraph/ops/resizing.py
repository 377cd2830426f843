"""Resize, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar, Literal

import numpy as np

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, BOOL, FLOAT32, FLOATS, INT64, accumulator
from opgraph.errors import UnsupportedError
from opgraph.infer import Context, Flag, Operand, Primitive, arithmetic, register_op
from opgraph.infer.rules import (
    distinct_axes,
    replace_axis,
    require_shape,
    size_from_values,
    sizes_from_vector,
    vector_values,
)
from opgraph.infer.signature import DTypeTable
from opgraph.ir import Element, Ratio, Shape
from opgraph.ops.building_blocks.basics import (
    apply,
    cast_like,
    constant_of,
    known,
    recast,
    reshape_like,
    reshaped,
    where,
)
from opgraph.ops.building_blocks.moving import gathered_back

__all__ = ["Resize", "ResizeGrad"]

_LARGEST_SIZE = 2.0**63


class Resizing(Primitive):
    """The attributes and the rule that Resize and its gradient share."""

    antialias: Flag = False
    axes: Sequence[int] | None = None
    coordinate_transformation_mode: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_half_pixel_for_nn",
        "tf_crop_and_resize",
    ] = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: Flag = False
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor"

    dtypes: ClassVar[DTypeTable] = {"x": ALL, "roi": FLOATS, "scales": (FLOAT32,), "sizes": (INT64,)}
    host_inputs = ("roi", "scales", "sizes")

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def resized_shape(
        self, ctx: Context, x: Operand, roi: Operand | None, scales: Operand | None, sizes: Operand | None
    ) -> Shape | None:
        ctx.require(x.dtype != BOOL or self.mode == "nearest", f"the mode {self.mode!r} cannot blend bool")
        if scales and sizes:
            ctx.require((scales.size == 0) | (sizes.size == 0), "takes scales or sizes, not both")
        roi, scales, sizes = (None if v and ctx.known(v.size == 0) else v for v in (roi, scales, sizes))
        target = scales or sizes
        if target is None:
            ctx.fail("needs scales or sizes")
        if not x.has_rank and not self.axes and not (scales and sizes):  # there is an entry for each axis
            if sizes and self.keep_aspect_ratio_policy == "stretch":
                return sizes_from_vector(ctx, sizes)
            entries = vector_values(ctx, target)
            return entries and tuple(ctx.fresh_size(why="the rank of x is unknown") for _ in entries)

        axes = distinct_axes(ctx, self.axes or range(x.rank), x)
        lengths = [x.shape[axis] for axis in axes]
        if self.crops and roi:
            why = f"roi must have a start and an end for each of {len(axes)} axes"
            ctx.require((roi.size == 2 * len(axes)) | (roi.size == 0), why)
        if scales and sizes:  # which one is empty is not known yet
            results: Sequence[Size] = [size_from_values(ctx, target) for _ in axes]
        else:
            require_shape(ctx, target, (len(axes),))
            results = self._scaled(ctx, lengths, scales, roi) if scales else self._sized(ctx, lengths, target)
        shape = list(x.shape)
        for axis, length, size in zip(axes, lengths, results):
            if sizes and not dims.same(size, length):
                ctx.require((length >= 1) | (size == 0), f"axis {axis} of x is empty, so it has nothing to resize")
            shape[axis] = size
        return tuple(shape)

    def geometry_gradients(self, roi: Value | None, scales: Value | None, sizes: Value | None) -> list[Any]:
        """For roi and scales: zero where the result is constant in them, and otherwise lacking."""
        operands = (roi if self.crops else None, scales)
        return [None if self.mode == "nearest" or _is_left_out(operand) else NotImplemented for operand in operands]

    def common_scale(self, lengths: Sequence[int], sizes: Sequence[int]) -> Fraction:
        """The one scale for all axes, when the aspect ratio is kept."""
        scales = [Fraction(size, length) for size, length in zip(sizes, lengths)]
        return min(scales) if self.keep_aspect_ratio_policy == "not_larger" else max(scales)

    def _sized(self, ctx: Context, lengths: Sequence[Any], operand: Operand) -> Sequence[Size]:
        count = len(lengths)
        if self.keep_aspect_ratio_policy == "stretch":
            return sizes_from_vector(ctx, operand, count) or ()
        ctx.require(dims.all_of(length >= 1 for length in lengths), "x has no aspect ratio if an axis is empty")
        sizes = _elements(ctx, operand, count)
        ctx.require(dims.all_of(n >= 0 for n in sizes if n is not None), "the sizes in sizes cannot be negative")
        if all(isinstance(size, int) for size in (*lengths, *sizes)):
            scale = self.common_scale(lengths, sizes)
            return [math.floor(scale * length + Fraction(1, 2)) for length in lengths]
        why = "it keeps an aspect ratio"
        if self.keep_aspect_ratio_policy == "not_larger":
            return [ctx.fresh_size(high=size, why=why) for size in sizes]
        return [ctx.fresh_size(low=0 if size is None else size, why=why) for size in sizes]

    def _scaled(self, ctx: Context, lengths: Sequence[Size], scales: Operand, roi: Operand | None) -> list[Size]:
        count, results = len(lengths), []
        crop = roi if self.crops else None
        bounds = _elements(ctx, crop, 2 * count) if crop else (0.0,) * count + (1.0,) * count
        for length, scale, start, end in zip(lengths, _elements(ctx, scales, count), bounds, bounds[count:]):
            if scale is None:
                results.append(size_from_values(ctx, scales))
            elif crop and not (isinstance(start, float) and isinstance(end, float)):
                results.append(size_from_values(ctx, crop))
            else:
                ctx.require(0 <= end - start < math.inf, f"with scales, roi cannot run from {start} to {end}")
                results.append(_times(ctx, length, end - start, scale))
        return results


@register_op("Resize")
class Resize(Resizing):
    """x resampled along `axes`, or all axes, either by `scales` or to `sizes`. An empty tensor counts as left out.

    A size is multiplied by its scale in float32 and rounded down, so 10 by 0.7 gives 7.
    `roi` lists the starts and then the ends of the part to resample, as fractions, for "tf_crop_and_resize".
    """

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        roi: Operand | None = None,
        scales: Operand | None = None,
        sizes: Operand | None = None,
    ) -> Shape | None:
        return self.resized_shape(ctx, x, roi, scales, sizes)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, *geometry: Value | None) -> Any:
        return recast(self, ResizeGrad)(x, dy, *geometry), *self.geometry_gradients(*geometry)


@register_op("ResizeGrad")
class ResizeGrad(Resizing):
    """The gradient of Resize: each dy is shared among the cells that it was read from. Of x it uses only the shape."""

    dtypes = {**Resizing.dtypes, "x": FLOATS, "dy": "x"}

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        dy: Operand,
        roi: Operand | None = None,
        scales: Operand | None = None,
        sizes: Operand | None = None,
    ) -> Shape:
        lengths, resized = x.shape, self.resized_shape(ctx, x, roi, scales, sizes)
        if resized is not None and not ctx.unknowns:  # otherwise the rule runs again at resize
            require_shape(ctx, dy, resized, "resized shape")
        return lengths

    def expand(self, g: Graph, x: Value, dy: Value, *geometry: Value | None) -> Value:
        """One axis at a time. Resizing an identity matrix shows which cells each output reads, and their weights."""
        roi, scales, sizes = (None if _is_left_out(operand) else operand for operand in geometry)
        if sizes is not None and self.keep_aspect_ratio_policy != "stretch":
            raise UnsupportedError("it has no expansion where the aspect ratio is kept")
        rank, dx = len(x.shape), apply("Cast", dy, to=accumulator(dy.dtype))
        axes = [axis % rank for axis in self.axes or range(rank)]
        one_axis = recast(self, Resize, axes=[1], extrapolation_value=0.0)
        most_taps = {"nearest": 1, "linear": 2, "cubic": 4}[self.mode]
        for index, axis in enumerate(axes):
            length, behind = x.shape[axis], [1] * (rank - 1 - axis)
            crop = apply("Gather", roi, [index, index + len(axes)]) if self.crops and roi is not None else None
            scale, size = (None if each is None else apply("Gather", each, [index]) for each in (scales, sizes))
            if crop is None and (dims.same(length, dy.shape[axis]) if scale is None else constant_of(scale) == 1):
                continue
            cells = g.apply("Range", 0, length, 1)
            matrix = one_axis(cast_like(apply("Unsqueeze", cells, [1]) == cells, dx), crop, scale, size)
            taps = length if self.antialias else dims.minimum(length, most_taps)
            _, read = g.apply("TopK", abs(matrix), [taps], axis=0)
            weights = reshaped(apply("GatherElements", matrix, read), taps, dy.shape[axis], *behind)
            terms = where(weights == 0, 0, apply("Unsqueeze", dx, [axis]) * weights)
            target = apply("Expand", g.constant(0, dx.dtype), replace_axis(dx.shape, axis, length))
            dx = gathered_back(terms, target, read, axis - rank)
        return cast_like(dx, dy)

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, dy: Value, *geometry: Value | None) -> Any:
        resized = recast(self, Resize, extrapolation_value=0.0)(ddx, *geometry)
        return None, reshape_like(resized, dy), *self.geometry_gradients(*geometry)


def _is_left_out(operand: Value | None) -> bool:
    return operand is None or known(operand, dims.product(operand.type.shape or ()) == 0)


def _elements(ctx: Context, x: Operand, count: int) -> tuple[Element, ...]:
    return vector_values(ctx, x) or (None,) * count


def _times(ctx: Context, length: Size, extent: float, scale: Element) -> Size:
    """floor(length*extent*scale), with each product rounded to float32."""
    if isinstance(scale, Ratio):
        ctx.require(scale.numerator >= 1, f"a scale must be above 0, and is {scale}")
    else:
        ctx.require(0 < scale < math.inf, f"a scale must be finite and above 0, not {scale}")
        if scale == extent == 1:
            return length
        if isinstance(length, int):
            with np.errstate(over="ignore"):
                size = float(np.float32(length) * np.float32(extent) * np.float32(scale))
            ctx.require(size < _LARGEST_SIZE, f"{length} times {scale} is too large for a size")
            return int(size)
    product: Element = Ratio(length)
    for factor in (scale,) if extent == 1 else (extent, scale):
        product = arithmetic.multiply(product, factor) if product is not None else None
        product = arithmetic.to_ratio(arithmetic.settle(ctx, product, FLOAT32))
    if product is None:
        return ctx.fresh_size(why=f"{length} times {scale} is rounded in float32")
    floor: Size = product.numerator // product.denominator
    return floor
