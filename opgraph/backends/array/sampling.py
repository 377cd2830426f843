"""Operators that read an image at positions that are data: a grid, or regions of interest."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from opgraph import ops
from opgraph.backends.array.argmax import first_winner, take_winner
from opgraph.backends.array.common import array_kernel, in_float32
from opgraph.backends.array.interpolation import Images, Tap, cubic_taps, linear_taps, working_dtype
from opgraph.backends.array.tiling import tiles
from opgraph.backends.device import Array, ArrayModule, HostArray, Stream
from opgraph.dtypes import INT64
from opgraph.errors import KernelError
from opgraph.ops.sampling import RoiAligning, RoiMaximum

_MOST_SAMPLES = 2**22  # in one bin of a region


@array_kernel("GridSample")
def grid_sample(xp: ArrayModule, op: ops.GridSample, x: Array, grid: Array) -> Array:
    (batch, channels, *lengths), count = x.shape, math.prod(grid.shape[1:-1])
    dtype = x.dtype if op.mode == "nearest" else working_dtype(x.dtype)
    images, numbers = Images(xp, x, dtype), xp.arange(batch)[:, None]
    precision = working_dtype(grid.dtype) if op.mode == "nearest" else max(dtype, working_dtype(grid.dtype))
    points = grid.astype(precision, copy=False).reshape(batch, count, len(lengths))
    y = xp.empty((batch, channels, count), x.dtype)
    for some, box in tiles(xp, (batch, count), 2 * channels + 8 * len(lengths)):
        taps = [_grid_taps(xp, op, points[some, box, -1 - axis], length) for axis, length in enumerate(lengths)]
        if op.mode == "nearest":
            samples = images.read(numbers[some], [cell for ((cell, _),) in taps])
        else:
            samples = images.blend(numbers[some], taps)
        y[some, :, box] = samples.swapaxes(1, 2).astype(x.dtype, copy=False)
    return y.reshape(batch, channels, *grid.shape[1:-1])


def _grid_taps(xp: ArrayModule, op: ops.GridSample, coordinate: Array, length: int) -> list[Tap]:
    position = (coordinate + 1) / 2 * (length - 1) if op.align_corners else ((coordinate + 1) * length - 1) / 2
    if op.padding_mode != "reflection":  # nothing changes farther out, and an infinity would spoil the weights
        position = xp.clip(position, -2, length + 1)
    taps = [(xp.rint(position), None)] if op.mode == "nearest" else _TAPS[op.mode](xp, position)
    if op.padding_mode == "border":
        return [(xp.clip(cell, 0, length - 1), weight) for cell, weight in taps]
    if op.padding_mode == "reflection":  # about the middle of the outer cells, or about their far edges
        period = max(2 * length - 2, 1) if op.align_corners else 2 * length
        turn = period if op.align_corners else period - 1
        return [(xp.minimum(cell % period, turn - cell % period), weight) for cell, weight in taps]
    return taps


_TAPS = {"linear": linear_taps, "cubic": cubic_taps}


@array_kernel("AffineGrid")
@in_float32
def affine_grid(xp: ArrayModule, op: ops.AffineGrid, theta: Array, size: HostArray) -> Array:
    lengths = size.tolist()[2:]
    columns = theta.reshape(len(theta), *[1] * len(lengths), *theta.shape[1:])
    grid = columns[..., -1]
    for column, length in enumerate(reversed(lengths)):
        cell = xp.arange(length, dtype=theta.dtype)
        coordinate = (2 * cell / max(length - 1, 1) if op.align_corners else (2 * cell + 1) / length) - 1
        grid = grid + columns[..., column] * coordinate.reshape(length, *[1] * (column + 1))
    return grid


class _Samples:
    """The positions at which RoiAlign samples its regions."""

    def __init__(self, xp: ArrayModule, op: RoiAligning, x: Array, rois: Array) -> None:
        self._xp, self._op, self._lengths, self.bins = xp, op, x.shape[2:], (op.output_height, op.output_width)
        shifted = op.coordinate_transformation_mode == "half_pixel"
        corners = rois * op.spatial_scale - 0.5 * shifted
        self._starts = [corners[:, 1], corners[:, 0]]
        self._extents = [corners[:, 3] - corners[:, 1], corners[:, 2] - corners[:, 0]]
        self._least = -math.inf if shifted else 1
        self._steps = [xp.maximum(extent, self._least) / count for extent, count in zip(self._extents, self.bins)]
        self.shape = (len(rois), *self.bins, x.shape[1])

    def tiles(self) -> Iterator[tuple[Array, list[slice], list[int]]]:
        xp, ratio = self._xp, self._op.sampling_ratio
        return _region_tiles(xp, self.shape, (ratio, ratio) if ratio else xp.ceil(xp.stack(self._steps, axis=1)))

    def taps(self, axis: int, regions: Array, box: slice, samples: int) -> list[Tap]:
        xp, length, position = self._xp, self._lengths[axis], self._positions(axis, regions, box, samples)
        near = (position >= -1) & (position <= length)  # within a cell of the image, its edge is read
        return linear_taps(xp, xp.where(near, xp.clip(position, 0, length - 1), -2))

    def slopes(self, axis: int, regions: Array, box: slice, samples: int) -> tuple[Array, Array]:
        """Returns the derivatives of each sample's position by its region's start and end. At an edge they are 0."""
        xp, position = self._xp, self._positions(axis, regions, box, samples)
        inside = ((position > 0) & (position < self._lengths[axis] - 1)).astype(position.dtype) * self._op.spatial_scale
        bins, within = (xp.arange(count, dtype=position.dtype) for count in (self.bins[axis], samples))
        share = (bins[box] + (within[:, None, None] + 0.5) / samples) / self.bins[axis]
        share = _spread(share * (self._extents[axis][regions][:, None] >= self._least), axis)
        return inside * (1 - share), inside * share

    def _positions(self, axis: int, regions: Array, box: slice, samples: int) -> Array:
        xp, step = self._xp, self._steps[axis][regions][:, None]
        edges = self._starts[axis][regions][:, None] + xp.arange(self.bins[axis], dtype=step.dtype)[box] * step
        return _spread(edges + (xp.arange(samples, dtype=step.dtype)[:, None, None] + 0.5) * step / samples, axis)


@array_kernel("RoiAlign")
@in_float32
def roi_align(
    xp: ArrayModule, op: ops.RoiAlign, x: Array, rois: Array, batch_indices: Array, *, stream: Stream
) -> Array:
    images, numbers = Images(xp, x, x.dtype), _image_numbers(xp, stream, batch_indices, len(x))
    samples = _Samples(xp, op, x, rois)
    y = xp.zeros(samples.shape, x.dtype)
    for regions, boxes, counts in samples.tiles():
        reads = [samples.taps(axis, regions, boxes[axis], counts[axis]) for axis in range(2)]
        terms = images.terms(numbers[regions][:, None, None], reads)
        if op.mode == "avg":
            y[regions, *boxes] = functools.reduce(xp.add, terms).mean(axis=(0, 1))
        else:  # over the weighted corners, as ONNX's test cases have it
            y[regions, *boxes] = functools.reduce(xp.maximum, terms).max(axis=(0, 1))
    return xp.moveaxis(y, -1, 1)


@array_kernel("RoiAlignGrad")
@in_float32
def roi_align_grad(
    xp: ArrayModule, op: ops.RoiAlignGrad, x: Array, rois: Array, batch_indices: Array, dy: Array, *, stream: Stream
) -> Array:
    images, numbers = Images(xp, x, x.dtype), _image_numbers(xp, stream, batch_indices, len(x))
    samples, dy = _Samples(xp, op, x, rois), xp.moveaxis(dy, 1, -1)
    dx, drois = Images(xp, xp.zeros_like(x), x.dtype), xp.zeros_like(rois)
    for regions, boxes, counts in samples.tiles():
        places = [(axis, regions, boxes[axis], counts[axis]) for axis in range(2)]
        image, reads = numbers[regions][:, None, None], [samples.taps(*place) for place in places]
        if op.mode == "avg":
            dterms = [dy[regions, *boxes] / math.prod(counts)] * 4
        else:
            terms = xp.stack(list(images.terms(image, reads)))
            winner = first_winner(xp, terms.reshape(-1, *terms.shape[3:]), 0, largest=True)
            turns = xp.arange(4 * math.prod(counts)).reshape(4, *counts, 1, 1, 1, 1)
            dterms = xp.where(turns == winner, dy[regions, *boxes], 0)
        for corner, dterm in zip(itertools.product((0, 1), repeat=2), dterms):
            cells, weights = zip(*(taps[side] for taps, side in zip(reads, corner)))
            if op.wrt == "x":
                dx.add(image, cells, dterm * (weights[0] * weights[1])[..., None])
                continue
            pull = (dterm * images.read(image, cells)).sum(axis=-1)
            for axis, side in enumerate(corner):
                dposition = pull * weights[1 - axis] * (2 * side - 1)
                for column, slope in zip((1 - axis, 3 - axis), samples.slopes(*places[axis])):
                    drois[:, column][regions] += (dposition * slope).sum(axis=(0, 1, 3, 4))
    return dx.planes() if op.wrt == "x" else drois


@array_kernel("MaxRoiPool")
@in_float32
def max_roi_pool(xp: ArrayModule, op: ops.MaxRoiPool, x: Array, rois: Array, *, stream: Stream) -> Array:
    images, y = Images(xp, x, x.dtype), xp.zeros((len(rois), *op.pooled_shape, x.shape[1]), x.dtype)
    for tile, image, cells in _bin_cells(xp, op, x, rois, stream):
        y[tile] = images.read(image, cells).max(axis=(0, 1))
    return xp.moveaxis(y, -1, 1)


@array_kernel("MaxRoiPoolArgmax")
@in_float32
def max_roi_pool_argmax(xp: ArrayModule, op: ops.MaxRoiPoolArgmax, x: Array, rois: Array, *, stream: Stream) -> Array:
    images, y = Images(xp, x, x.dtype), xp.zeros((len(rois), *op.pooled_shape, x.shape[1]), INT64)
    counted = Images(xp, xp.arange(1, x.size + 1).reshape(x.shape), INT64)  # from 1, since 0 is outside
    for tile, image, cells in _bin_cells(xp, op, x, rois, stream):
        values, positions = (source.read(image, cells) for source in (images, counted))
        winner = first_winner(xp, values.reshape(-1, *values.shape[2:]), 0, largest=True)
        y[tile] = take_winner(xp, positions.reshape(-1, *winner.shape), winner, 0)[0]
    return xp.moveaxis(y - 1, -1, 1)


def _bin_cells(
    xp: ArrayModule, op: RoiMaximum, x: Array, rois: Array, stream: Stream
) -> Iterator[tuple[tuple[Array, ...], Array, list[Array]]]:
    """Yields, for each tile of [regions, bins, bins], its index, its images, and its bins' cells on each axis."""
    numbers = _image_numbers(xp, stream, rois[:, 0], len(x))
    scaled = rois[:, 1:] * op.spatial_scale
    corners = xp.trunc(scaled + xp.copysign(0.5, scaled))
    firsts, stops = [], []
    for bins, length, column in zip(op.pooled_shape, x.shape[2:], (1, 0)):
        start, end = corners[:, column, None], corners[:, column + 2, None]
        edges = xp.arange(bins + 1, dtype=x.dtype) * (xp.maximum(end - start + 1, 1) / bins)
        firsts.append(xp.clip(xp.floor(edges[:, :-1]) + start, 0, length))
        stops.append(xp.clip(xp.ceil(edges[:, 1:]) + start, 0, length))

    def cells(axis: int, regions: Array, box: slice, samples: int) -> Array:
        """Returns each bin's cells. A short bin repeats its last one, and an empty bin reads outside the image."""
        first, stop = firsts[axis][regions][:, box], stops[axis][regions][:, box]
        cell = xp.minimum(first + xp.arange(samples, dtype=x.dtype)[:, None, None], stop - 1)
        return _spread(xp.where(first < stop, cell, -1), axis)

    counts = xp.stack([(stop - first).max(axis=1) for first, stop in zip(firsts, stops)], axis=1)
    for regions, boxes, samples in _region_tiles(xp, (len(rois), *op.pooled_shape, x.shape[1]), counts):
        reads = [cells(axis, regions, boxes[axis], samples[axis]) for axis in range(2)]
        yield (regions, *boxes), numbers[regions][:, None, None], reads


def _image_numbers(xp: ArrayModule, stream: Stream, numbers: Array, batch: int) -> Array:
    valid = (numbers >= 0) & (numbers < batch)
    stream.fail_if(~valid, f"a region's image must be in [0, {batch - 1}]", numbers)
    return xp.where(valid, numbers, 0).astype(INT64)


def _spread(positions: Array, axis: int) -> Array:
    """Reshapes one axis's [samples, regions, bins] to broadcast as [samples, samples, regions, bins, bins]."""
    return positions[:, None, :, :, None] if axis == 0 else positions[None, :, :, None, :]


def _region_tiles(
    xp: ArrayModule, shape: Sequence[int], counts: tuple[int, ...] | Array
) -> Iterator[tuple[Array, list[slice], list[int]]]:
    """Yields tiles of [regions, bins, bins, C] whose bins have equal numbers of samples, with those numbers.

    `counts` is one pair for all regions, or a pair for each. The latter size the work, so the host reads them.
    """
    if isinstance(counts, tuple):
        groups = {counts: xp.arange(shape[0])}
    else:
        members = collections.defaultdict(list)
        for region, pair in enumerate(counts.tolist()):
            members[tuple(pair)].append(region)
        groups = {pair: xp.asarray(regions) for pair, regions in members.items()}
    for (rows, columns), regions in groups.items():
        if rows <= 0 or columns <= 0:
            continue
        if not rows * columns <= _MOST_SAMPLES:
            raise KernelError(f"a bin of a region needs {rows} by {columns} samples; the limit is {_MOST_SAMPLES}")
        for some, *boxes in tiles(xp, (len(regions), *shape[1:3]), int(rows * columns) * (3 * shape[3] + 4)):
            yield regions[some], boxes, [int(rows), int(columns)]
