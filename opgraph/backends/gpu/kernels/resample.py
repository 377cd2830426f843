"""Resize: the launches of resample.cu."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from opgraph.backends.array.resizing import resizing_taps
from opgraph.backends.broadcasting import broadcast_strides, merged_axes
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, cuda_kernel
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import Decline
from opgraph.dtypes import FLOATS, accumulator

_AXES = 3  # as in resample.cu
_MOST_TAPS = 64  # for one element; beyond that, an axis at a time is less work

_RESAMPLE = base.from_file("resample.cu", "resample", base.both_packings(FLOATS))


@cuda_kernel("Resize", dtypes=FLOATS)
class Resize(SlabKernel):
    def resize(self, inputs: Infos, outputs: Infos) -> None:
        (x, _, *given), [y], dtype = inputs, outputs, accumulator(outputs[0].dtype)
        self.set_whole(x, y)
        if self.op.crops:
            raise Decline("it does not crop")
        scales, sizes = (np.array(base.values_of(each)) if each else None for each in given)
        tables = resizing_taps(self.op, x.shape, y.shape, scales, sizes, dtype)
        if len(tables) > _AXES or math.prod(cells.shape[1] for cells, _ in tables.values()) > _MOST_TAPS:
            raise Decline(f"it blends at most {_MOST_TAPS} cells, along {_AXES} axes")
        strides, places = broadcast_strides(x.shape), np.zeros((_AXES, len(y.shape)), int)
        # The tables start with a tap that changes nothing, for the axes that are not needed.
        offsets, weights, starts, taps = [np.zeros(1)], [np.ones(1)], [0] * _AXES, [1] * _AXES
        for slot, (axis, (cells, shares)) in enumerate(tables.items(), _AXES - len(tables)):
            starts[slot] = sum(map(len, offsets))
            places[slot, axis] = taps[slot] = cells.shape[1]
            offsets.append(cells.ravel() * strides[axis])
            weights.append(shares.ravel())
            strides[axis] = 0
        axes = merged_axes(y.shape, [strides, *places.tolist()])
        self.packing = base.packing(x.dtype, axes[0][0]) if axes[0][1] == 1 else 1
        self.resampling = base.struct(*base.layout(axes), *starts, *taps)
        self.offsets = self.device.upload(np.concatenate(offsets).astype(np.uint32))
        self.weights = self.device.upload(np.concatenate(weights).astype(dtype))

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [_RESAMPLE[arguments] for arguments in base.both_packings([outputs[0].dtype])]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [y], count = outputs, outputs[0].size // self.packing
        yield _RESAMPLE[y.dtype, self.packing].bind(
            *base.per_item(count), inputs[0], self.offsets, self.weights, y, count, self.resampling
        )
