"""Convolutions as matrix products, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from opgraph import ops
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.array.interpolation import Images, linear_taps
from opgraph.backends.array.tiling import boxes, tiles
from opgraph.backends.device import Array, ArrayModule, HostArray, Stream
from opgraph.dtypes import INT64, DType, accumulator
from opgraph.infer.windows import Window
from opgraph.ops.convolution import Convolution


@array_kernel("Conv")
def conv(xp: ArrayModule, op: Convolution, x: Array, w: Array, bias: Array | None, *, out: Array) -> None:
    _correlate(xp, x, w, bias, out, op.windows(x.shape[2:], w.shape[2:]), op.group)


@array_kernel("ConvTranspose")
def conv_transpose(
    xp: ArrayModule, op: ops.ConvTranspose, x: Array, w: Array, bias: Array | None, *, out: Array
) -> None:
    _spread(xp, x, w, bias, out, op.output_windows(x.shape[2:], w.shape[2:]), op.group)


@array_kernel("ConvGradInput")
def conv_grad_input(xp: ArrayModule, op: ops.ConvGradInput, x: Array, w: Array, dy: Array, *, out: Array) -> None:
    adjoint = _correlate if op.transposed else _spread
    adjoint(xp, dy, w, None, out, op.image_windows(x.shape[2:], w.shape[2:]), op.group)


@array_kernel("ConvGradFilter")
def conv_grad_filter(xp: ArrayModule, op: ops.ConvGradFilter, x: Array, w: Array, dy: Array) -> Array:
    image, cells = (dy, x) if op.transposed else (x, dy)
    image, cells, windows = _laid_out(xp, image, cells, op.image_windows(x.shape[2:], w.shape[2:]), op.group)
    dw = xp.zeros((op.group, math.prod(w.shape[1:]), w.shape[0] // op.group), accumulator(w.dtype))
    for group, columns, part in _columns(xp, image, cells, windows):
        products = xp.matmul(columns, _matrices(xp, part, dw.dtype).swapaxes(2, 3))
        dw[group] += products[0] if len(products) == 1 else products.sum(axis=0)
    return dw.swapaxes(1, 2).reshape(w.shape).astype(w.dtype, copy=False)


def _correlate(
    xp: ArrayModule, x: Array, w: Array, bias: Array | None, out: Array, windows: Sequence[Window], groups: int
) -> None:
    """Fills each cell of `out` with its window of x times the filters."""
    dtype, filters = accumulator(x.dtype), w.shape[0] // groups
    w = w.astype(dtype, copy=False).reshape(groups, filters, math.prod(w.shape[1:]))
    for group, columns, target in _columns(xp, *_laid_out(xp, x, out, windows, groups)):
        product = xp.matmul(w[group], columns)
        if bias is not None:
            product += bias.reshape(groups, filters, 1)[group].astype(dtype, copy=False)
        target[...] = product.reshape(target.shape)


def _spread(
    xp: ArrayModule, x: Array, w: Array, bias: Array | None, out: Array, windows: Sequence[Window], groups: int
) -> None:
    """Adds to each window of `out` a copy of the filter, scaled by that window's cell of x."""
    dtype, depth = accumulator(x.dtype), math.prod(w.shape[1:])
    out, x, windows = _laid_out(xp, out, x, windows, groups)
    image, patches = _canvas(xp, out.shape[:3], windows, dtype)
    w = w.astype(dtype, copy=False).reshape(groups, x.shape[2], depth).swapaxes(1, 2)
    product = xp.multiply if x.shape[2] == 1 else xp.matmul  # matmul is slow where there is nothing to sum
    for batch, group, *box in tiles(xp, (*x.shape[:2], *x.shape[3:]), depth):
        target = patches[batch, group, ..., *box]
        columns = product(w[group], _matrices(xp, x[batch, group, :, *box], dtype))
        _add_patches(target, columns.reshape(target.shape), windows)
    if bias is not None:
        image += bias.astype(dtype, copy=False).reshape(*out.shape[1:3], *[1] * len(windows))
    out[...] = image


def _laid_out(
    xp: ArrayModule, image: Array, cells: Array, windows: Sequence[Window], groups: int
) -> tuple[Array, Array, Sequence[Window]]:
    """Returns the image and its `cells`, one for each window, as [N, groups, channels, ...]; and the windows.

    Many small images become one, with the batch as its last axis. That makes one large product, and long rows to copy.
    """
    batch = len(image)
    if batch > max(windows[-1].count, 1):
        image, cells = (xp.moveaxis(x, 0, -1)[None] for x in (image, cells))
        windows = [*windows, Window(length=batch, kernel=1, stride=1, dilation=1, before=0, after=0, count=batch)]
    return _grouped(image, groups), _grouped(cells, groups), windows


def _columns(
    xp: ArrayModule, image: Array, cells: Array, windows: Sequence[Window]
) -> Iterator[tuple[slice, Array, Array]]:
    """Yields each tile's groups, its windows of the image as the columns of matrices, and its part of `cells`.

    Groups are an axis to tile like any other, so a depthwise tile is a few whole planes, and stays in cache.
    """
    dtype, depth = accumulator(image.dtype), image.shape[2] * math.prod(window.kernel for window in windows)
    is_ready = image.size and image.dtype == dtype and image.flags.c_contiguous
    if is_ready and not any(window.before or window.after for window in windows):
        patches = _patches(xp, image, windows)
    else:
        padded, patches = _canvas(xp, image.shape[:3], windows, dtype)
        padded[...] = image
    pointwise = all(window.kernel == window.stride == 1 for window in windows)  # the image is its own columns
    cost = cells.shape[2] + (0 if pointwise else depth)
    for batch, group, *box in tiles(xp, (*cells.shape[:2], *cells.shape[3:]), cost):
        columns, part = patches[batch, group, ..., *box], cells[batch, group, :, *box]
        if not pointwise:
            columns = xp.ascontiguousarray(columns)
        yield group, columns.reshape(*part.shape[:2], depth, math.prod(part.shape[3:])), part


def _matrices(xp: ArrayModule, cells: Array, dtype: DType) -> Array:
    """Returns [N, groups, channels, ...] with the axes after the channels joined into one."""
    return xp.ascontiguousarray(cells, dtype).reshape(*cells.shape[:3], math.prod(cells.shape[3:]))


@array_kernel("DeformConv")
@in_float32
def deform_conv(
    xp: ArrayModule, op: ops.DeformConv, x: Array, w: Array, offset: Array, bias: Array | None, mask: Array | None
) -> Array:
    windows = op.windows(x.shape[2:], w.shape[2:])
    (batch, channels), counts = x.shape[:2], offset.shape[2:]
    rank, taps, cells, parts = len(windows), math.prod(w.shape[2:]), math.prod(counts), op.offset_group
    # Each offset group of each image is read as an image of its own.
    images = Images(xp, x.reshape(batch * parts, channels // parts, *x.shape[2:]), x.dtype)
    numbers = xp.arange(batch * parts).reshape(batch, parts, 1, 1)
    tap_at = xp.indices(w.shape[2:]).reshape(rank, taps, 1)
    window_at = xp.indices(counts).reshape(rank, cells)
    offset = offset.reshape(batch, parts, taps, rank, cells)
    filters = w.reshape(op.group, w.shape[0] // op.group, w.shape[1] * taps)
    y = xp.empty((batch, *filters.shape[:2], cells), x.dtype)
    for some, box in tiles(xp, (batch, cells), 3 * channels * taps + w.shape[0]):
        reads = []
        for axis, window in enumerate(windows):
            rest = tap_at[axis] * window.dilation + window_at[axis, box] * window.stride - window.before
            position = rest.astype(x.dtype) + offset[some, :, :, axis, box]
            reads.append(linear_taps(xp, xp.clip(position, -1, window.length)))
        samples = images.blend(numbers[some], reads)  # [images, parts, taps, cells, channels of a part]
        if mask is not None:
            samples *= mask.reshape(batch, parts, taps, cells, 1)[some, :, :, box]
        columns = xp.moveaxis(samples, -1, 2).reshape(len(samples), op.group, filters.shape[2], samples.shape[3])
        y[some, :, :, box] = xp.matmul(filters, columns)
    if bias is not None:
        y += bias.reshape(op.group, -1, 1)
    return y.reshape(batch, w.shape[0], *counts)


@array_kernel("Col2Im")
@in_float32
def col2im(xp: ArrayModule, op: ops.Col2Im, x: Array, image_shape: HostArray, block_shape: HostArray) -> Array:
    block = block_shape.tolist()
    windows = op.windows(image_shape.tolist(), block)
    image, patches = _canvas(xp, (x.shape[0], x.shape[1] // math.prod(block)), windows, x.dtype)
    _add_patches(patches, x.reshape(patches.shape), windows)
    return image


@array_kernel("MaxUnpool")
def max_unpool(
    xp: ArrayModule, op: ops.MaxUnpool, x: Array, indices: Array, _: HostArray | None, *, out: Array, stream: Stream
) -> None:
    wrong = (indices < 0) | (indices >= out.size)
    stream.fail_if(wrong, f"an index must be in [0, {out.size - 1}]", indices)
    # Of equal indices the last wins. A GPU's plain scatter would pick any.
    sources = xp.zeros(out.size, INT64)
    xp.maximum.at(sources, xp.where(wrong, 0, indices).ravel(), xp.arange(1, x.size + 1))
    out[...] = xp.take(xp.concatenate([xp.zeros(1, x.dtype), x.ravel()]), sources).reshape(out.shape)


def _grouped(x: Array, groups: int) -> Array:
    """Returns a view with the channels split into [groups, channels of a group]."""
    return x.reshape(x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])


def _canvas(xp: ArrayModule, leading: Sequence[int], windows: Sequence[Window], dtype: DType) -> tuple[Array, Array]:
    """Makes a padded image of zeros, and returns two views of it: the part within the padding, and its patches."""
    padded = xp.zeros((*leading, *(w.before + w.length + max(w.after, 0) for w in windows)), dtype)
    return padded[..., *(slice(w.before, w.before + w.length) for w in windows)], _patches(xp, padded, windows)


def _patches(xp: ArrayModule, padded: Array, windows: Sequence[Window]) -> Array:
    """Returns the windows of [..., *padded lengths] as a view [..., *kernel, *counts], whose elements may overlap."""
    lead = padded.ndim - len(windows)
    steps = list(zip(windows, padded.strides[lead:]))
    return xp.lib.stride_tricks.as_strided(
        padded,
        (*padded.shape[:lead], *(w.kernel for w in windows), *(w.count for w in windows)),
        (*padded.strides[:lead], *(w.dilation * step for w, step in steps), *(w.stride * step for w, step in steps)),
    )


def _add_patches(patches: Array, values: Array, windows: Sequence[Window]) -> None:
    """Does `patches += values`, a few taps at a time, so that no addition writes one element twice."""
    for taps in boxes([w.kernel for w in windows], [-(-w.stride // w.dilation) for w in windows]):
        index = (..., *taps, *[slice(None)] * len(windows))
        part = patches[index]
        part += values[index]
