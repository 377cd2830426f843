"""Convolutions, and the operators that spread windows back over an image."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from opgraph import dims
from opgraph.builder import Graph, Value
from opgraph.dims import Size
from opgraph.dtypes import ALL, FLOATS, INT64
from opgraph.errors import InferenceError
from opgraph.infer import Context, Operand, register_op
from opgraph.infer.rules import match, match_axes, require_rank, require_shape, sizes_from_vector
from opgraph.infer.windows import OnnxWindowed, Window, window_counts
from opgraph.ir import Shape
from opgraph.ops.building_blocks.basics import (
    all_but_channels,
    apply,
    at_full_precision,
    cast_like,
    full_like,
    recast,
    reshape_like,
    reshaped,
    sum_over,
    typed_like,
    where,
)
from opgraph.ops.building_blocks.interpolation import Reading, Taps, near
from opgraph.ops.building_blocks.windows import correlated, filter_gradient, spread

__all__ = ["Col2Im", "Conv", "ConvGradFilter", "ConvGradInput", "ConvTranspose", "DeformConv", "MaxUnpool"]


class Convolution(OnnxWindowed):
    """x is [N, C, *lengths], and w ends in the kernel's shape. Each group of channels is convolved on its own."""

    group: int = 1
    kernel_shape: Sequence[int] | None = None

    dtypes = {"x": FLOATS, "w": "x", "bias": "x"}

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.group < 1:
            raise InferenceError(f"group must be at least 1, not {self.group}")

    def kernel(self, ctx: Context, x: Operand, w: Operand) -> Shape:
        require_rank(ctx, w, 3, None)
        if x.has_rank:
            require_rank(ctx, x, w.rank)
        if self.kernel_shape:
            require_shape(ctx, w, (*w.shape[:2], *self.kernel_shape), "kernel_shape, and so the shape")
        ctx.require(dims.all_of(size >= 1 for size in w.shape[2:]), "the kernel in w cannot be empty")
        ctx.require(w.shape[0] % self.group == 0, f"w[0], which is {w.shape[0]}, must divide into {self.group} groups")
        return tuple(self.kernel_shape or w.shape[2:])

    def convolved_shape(self, ctx: Context, x: Operand, w: Operand, bias: Operand | None) -> Shape:
        kernel = self.kernel(ctx, x, w)
        require_shape(ctx, bias, w.shape[:1])
        if not x.has_rank:
            return _only_channels(ctx, w.shape[0], len(kernel))
        channels = w.shape[1] * self.group
        match(ctx, x.shape[1], channels, f"x has {x.shape[1]} channels, and must have w[1]*group, which is {channels}")
        return (x.shape[0], w.shape[0], *window_counts(ctx, self.windows(x.shape[2:], kernel), "x"))


_Gradients = tuple[Value | None, ...]


def _only_channels(ctx: Context, channels: Size, axes: int) -> Shape:
    batch, *lengths = (ctx.fresh_size(why="the rank of x is unknown") for _ in range(axes + 1))
    return (batch, channels, *lengths)


@register_op("Conv")
class Conv(Convolution):
    """Each window of x times each filter in w, which is [filters, C/group, *kernel], plus a bias for each filter."""

    def infer_shape(self, ctx: Context, x: Operand, w: Operand, bias: Operand | None = None) -> Shape:
        return self.convolved_shape(ctx, x, w, bias)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, w: Value, bias: Value | None = None) -> _Gradients:
        return _gradients(self, dy, x, w, bias)


@register_op("DeformConv")
class DeformConv(Convolution):
    """A convolution in which each tap of each window is moved by `offset`, read linearly, and scaled by `mask`."""

    auto_pad: Literal["NOTSET"] = "NOTSET"
    offset_group: int = 1

    dtypes = {**Convolution.dtypes, "offset": "x", "mask": "x"}

    def infer_shape(
        self,
        ctx: Context,
        x: Operand,
        w: Operand,
        offset: Operand,
        bias: Operand | None = None,
        mask: Operand | None = None,
    ) -> Shape:
        ctx.require(self.offset_group >= 1, f"offset_group must be at least 1, not {self.offset_group}")
        batch, filters, *counts = self.convolved_shape(ctx, x, w, bias)
        why = f"the channels of x must divide into {self.offset_group} offset groups"
        ctx.require(w.shape[1] * self.group % self.offset_group == 0, why)
        taps = self.offset_group * dims.product(w.shape[2:])
        require_shape(ctx, offset, (batch, taps * len(counts), *counts))
        require_shape(ctx, mask, (batch, taps, *counts))
        return (batch, filters, *counts)

    @at_full_precision
    def grad(
        self, g: Graph, dy: Value, y: Value, x: Value, w: Value, offset: Value, bias: Value | None, mask: Value | None
    ) -> _Gradients:
        (batch, filters, *counts), parts, groups = dy.shape, self.offset_group, self.group
        images, channels = batch * parts, w.shape[1] * groups // parts  # each offset group is an image of its own
        taps, cells = dims.product(w.shape[2:]), dims.product(counts)
        reading = self._reading(reshaped(x, images, channels, *x.shape[2:]), offset, w.shape[2:], counts)
        samples = reading.values()  # [images, taps, cells, channels]
        scale = 1 if mask is None else reshaped(mask, images, taps, cells, 1)
        depth, dbias = w.shape[1] * taps, _bias_gradient(dy, bias)

        dy = reshaped(dy, batch, groups, filters // groups, cells)
        columns = reshaped(apply("Transpose", samples * scale, perm=[0, 3, 1, 2]), batch, groups, depth, cells)
        dw = sum_over(dy @ apply("Transpose", columns, perm=[0, 1, 3, 2]), [0])
        dcolumns = apply("Transpose", reshaped(w, groups, filters // groups, depth), perm=[0, 2, 1]) @ dy
        dscaled = apply("Transpose", reshaped(dcolumns, images, channels, taps, cells), perm=[0, 2, 3, 1])
        dsamples = dscaled * scale
        doffset = apply("Concat", *reading.position_gradients(dsamples), axis=2)
        dmask = None if mask is None else reshape_like(sum_over(dscaled * samples, [3]), mask)
        return *map(reshape_like, (reading.image_gradient(dsamples), dw, doffset), (x, w, offset)), dbias, dmask

    def _reading(self, x: Value, offset: Value, kernel: Shape, counts: Sequence[Size]) -> Reading:
        g, images, reads = x.graph, x.shape[0], []
        offset = reshaped(offset, images, dims.product(kernel), len(kernel), dims.product(counts))

        def coordinate(shape: Sequence[Size], axis: int) -> Value:
            """Of each cell of a block, in row-major order."""
            cells: Value = g.apply("Range", 0, dims.product(shape), 1)
            return apply("Mod", apply("Div", cells, dims.product(shape[axis + 1 :])), shape[axis])

        for axis, window in enumerate(self.windows(x.shape[2:], kernel)):
            taps = apply("Unsqueeze", coordinate(kernel, axis) * window.dilation - window.before, [1])
            unmoved = cast_like(taps + coordinate(counts, axis) * window.stride, x)
            position = unmoved + apply("Gather", offset, axis, axis=2)
            reads.append(Taps.linear(near(position, window.length)))
        return Reading(x, apply("Unsqueeze", g.apply("Range", 0, images, 1), [1, 2]), reads)


@register_op("ConvTranspose")
class ConvTranspose(Convolution):
    """The adjoint of Conv: each cell of x adds a scaled copy of w, which is [C, filters/group, *kernel], to the output.

    `pads` are cut from the result and `output_padding` is added to its end. `output_shape` overrides both.
    """

    output_padding: Sequence[int] | None = None
    output_shape: Sequence[int] | None = None

    def infer_shape(self, ctx: Context, x: Operand, w: Operand, bias: Operand | None = None) -> Shape:
        kernel, filters = self.kernel(ctx, x, w), w.shape[1] * self.group
        ctx.require(min(self.output_padding or [0]) >= 0, f"output_padding cannot be negative: {self.output_padding}")
        require_shape(ctx, bias, (filters,))
        if not x.has_rank:
            return _only_channels(ctx, filters, len(kernel))
        match_axes(ctx, x, 1, w, 0)
        return (x.shape[0], filters, *(window.length for window in self.output_windows(x.shape[2:], kernel)))

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, w: Value, bias: Value | None = None) -> _Gradients:
        return _gradients(self, dy, x, w, bias)

    def output_windows(self, counts: Sequence[Any], kernel: Sequence[Any]) -> list[Window]:
        """The windows on the output: one for each cell of x."""
        rank, windows = len(counts), []
        pads = self.per_axis("pads", 2 * rank, 0) if self.auto_pad == "NOTSET" else (0,) * (2 * rank)
        strides, dilations = self.per_axis("strides", rank, 1), self.per_axis("dilations", rank, 1)
        extras = self.per_axis("output_padding", rank, 0)
        lengths = None
        if self.output_shape:  # some exporters put the batch and the channels in front
            whole = len(self.output_shape) == rank + 2
            lengths = self.output_shape[2:] if whole else self.per_axis("output_shape", rank, 0)
        elif self.auto_pad.startswith("SAME"):
            lengths = [count * stride for count, stride in zip(counts, strides)]
        for axis, (count, size, stride, dilation) in enumerate(zip(counts, kernel, strides, dilations)):
            full = stride * (count - 1) + dilation * (size - 1) + 1 + extras[axis]
            length = lengths[axis] if lengths else full - pads[axis] - pads[rank + axis]
            before = (dims.maximum(full - length, 0) + (self.auto_pad != "SAME_UPPER")) // 2 if lengths else pads[axis]
            windows.append(Window(length, size, stride, dilation, before, full - length - before, count))
        return windows


class ConvolutionGrad(Convolution):
    """A gradient of Conv(x, w) or, if `transposed`, of ConvTranspose(x, w), with the same attributes."""

    transposed: bool = False
    output_padding: Sequence[int] | None = None
    output_shape: Sequence[int] | None = None

    dtypes = {"x": FLOATS, "w": "x", "dy": "x"}

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if not self.transposed and (self.output_padding or self.output_shape):
            raise InferenceError("output_padding and output_shape need transposed=True")

    @property
    def forward(self) -> Conv | ConvTranspose:
        return recast(self, ConvTranspose) if self.transposed else recast(self, Conv)

    def image_windows(self, lengths: Sequence[Any], kernel: Sequence[Any]) -> list[Window]:
        """The windows on x or, if `transposed`, on dy, given the lengths of x."""
        if self.transposed:
            return recast(self, ConvTranspose).output_windows(lengths, kernel)
        return self.windows(lengths, kernel)

    def require_operands(self, ctx: Context, x: Operand, w: Operand, dy: Operand) -> None:
        if x.has_rank and w.has_rank:
            require_shape(ctx, dy, self.forward.infer_shape(ctx, x, w), "convolved shape")


@register_op("ConvGradInput")
class ConvGradInput(ConvolutionGrad):
    """The gradient of Conv, or with `transposed` of ConvTranspose, for x. Of x it uses only the shape."""

    def infer_shape(self, ctx: Context, x: Operand, w: Operand, dy: Operand) -> Shape:
        self.require_operands(ctx, x, w, dy)
        return x.shape

    def expand(self, g: Graph, x: Value, w: Value, dy: Value) -> Value:
        adjoint = correlated if self.transposed else spread
        return adjoint(dy, w, self.image_windows(x.shape[2:], w.shape[2:]), self.group)

    def grad(self, g: Graph, ddx: Value, dx: Value, x: Value, w: Value, dy: Value) -> _Gradients:
        return None, recast(self, ConvGradFilter)(ddx, w, dy), self.forward(ddx, w)


@register_op("ConvGradFilter")
class ConvGradFilter(ConvolutionGrad):
    """The gradient of Conv, or with `transposed` of ConvTranspose, for w. Of w it uses only the shape."""

    def infer_shape(self, ctx: Context, x: Operand, w: Operand, dy: Operand) -> Shape:
        self.require_operands(ctx, x, w, dy)
        return w.shape

    def expand(self, g: Graph, x: Value, w: Value, dy: Value) -> Value:
        image, cells = (dy, x) if self.transposed else (x, dy)
        return filter_gradient(image, cells, self.image_windows(x.shape[2:], w.shape[2:]), self.group)

    def grad(self, g: Graph, ddw: Value, dw: Value, x: Value, w: Value, dy: Value) -> _Gradients:
        return recast(self, ConvGradInput)(x, ddw, dy), None, self.forward(x, ddw)


def _gradients(op: Conv | ConvTranspose, dy: Value, x: Value, w: Value, bias: Value | None) -> _Gradients:
    transposed = isinstance(op, ConvTranspose)
    dx = recast(op, ConvGradInput, transposed=transposed)(x, w, dy)
    dw = recast(op, ConvGradFilter, transposed=transposed)(x, w, dy)
    return dx, dw, _bias_gradient(dy, bias)


def _bias_gradient(dy: Value, bias: Value | None) -> Value | None:
    return None if bias is None else typed_like(sum_over(dy, all_but_channels(dy), keepdims=False), bias)


@register_op("Col2Im")
class Col2Im(OnnxWindowed):
    """Sums the blocks in x, which is [N, C*cells of a block, blocks], into an image of [N, C, *image_shape]."""

    auto_pad: Literal["NOTSET"] = "NOTSET"

    dtypes = {"x": ALL, "image_shape": (INT64,), "block_shape": (INT64,)}
    host_inputs = ("image_shape", "block_shape")

    def infer_shape(self, ctx: Context, x: Operand, image_shape: Operand, block_shape: Operand) -> Shape | None:
        require_rank(ctx, x, 3)
        require_rank(ctx, block_shape, 1)
        image, block = sizes_from_vector(ctx, image_shape), ctx.values(block_shape)
        ctx.require(match_axes(ctx, image_shape, 0, block_shape, 0) >= 1, "image_shape cannot be empty")
        if image is None:
            return None
        if block is None:
            return (x.shape[0], ctx.fresh_size(high=x.shape[1], why="it depends on block_shape"), *image)
        ctx.require(dims.all_of(size >= 1 for size in block), "the sizes in block_shape must be at least 1")
        cells, blocks = dims.product(block), dims.product(window_counts(ctx, self.windows(image, block), "the image"))
        ctx.require(x.shape[1] % cells == 0, f"x[1], which is {x.shape[1]}, must divide by the block's {cells} cells")
        match(ctx, x.shape[2], blocks, f"x[2] is {x.shape[2]}, but the image has {blocks} blocks")
        return (x.shape[0], x.shape[1] // cells, *image)

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, image_shape: Value, block_shape: Value) -> Value:
        """Gathers each block from the padded image, one axis at a time."""
        rank = len(dy.shape) - 2
        pads = self.per_axis("pads", 2 * rank, 0)
        strides, dilations = self.per_axis("strides", rank, 1), self.per_axis("dilations", rank, 1)
        blocks = apply("Pad", dy, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
        for axis in reversed(range(rank)):
            reach = (apply("Gather", block_shape, axis) - 1) * dilations[axis]
            taps = apply("Unsqueeze", apply("Range", 0, reach + 1, dilations[axis]), [1])
            starts = apply("Range", 0, g.constant(blocks.shape[2 + axis]) - reach, strides[axis])
            blocks = apply("Gather", blocks, taps + starts, axis=2 + axis)
        taps_first = [0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2)]
        return reshape_like(apply("Transpose", blocks, perm=taps_first), x)


@register_op("MaxUnpool")
class MaxUnpool(OnnxWindowed):
    """Zeros, with each element of x put back at its flat index.

    The output has `output_shape`, or else the smallest shape that pools to x's.
    """

    auto_pad: Literal["NOTSET"] = "NOTSET"
    dilations: None = None
    kernel_shape: Sequence[int]

    dtypes = {"x": FLOATS, "indices": (INT64,), "output_shape": (INT64,)}
    host_inputs = ("output_shape",)

    def infer_shape(
        self, ctx: Context, x: Operand, indices: Operand, output_shape: Operand | None = None
    ) -> Shape | None:
        rank = len(self.kernel_shape)
        require_rank(ctx, x, rank + 2)
        require_shape(ctx, indices, x.shape)
        if output_shape is not None:
            require_shape(ctx, output_shape, (x.rank,))
            return sizes_from_vector(ctx, output_shape, x.rank)
        strides, pads = self.per_axis("strides", rank, 1), self.per_axis("pads", 2 * rank, 0)
        axes = zip(x.shape[2:], strides, self.kernel_shape, pads, pads[rank:])
        return (*x.shape[:2], *((count - 1) * stride + size - a - b for count, stride, size, a, b in axes))

    def grad(self, g: Graph, dy: Value, y: Value, x: Value, indices: Value, output_shape: Value | None) -> Value:
        """Of equal indices the last wins, and only it gets a gradient."""
        places = apply("Flatten", indices, axis=0)
        turns = apply("CumSum", full_like(places, 1), 1)
        dy = apply("Flatten", dy, axis=0)
        winners = apply("ScatterElements", full_like(dy, 0, INT64), places, turns, axis=1, reduction="max")
        has_won = apply("GatherElements", winners, places, axis=1) == turns
        return reshape_like(where(has_won, apply("GatherElements", dy, places, axis=1)), x)
