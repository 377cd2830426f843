"""Where the largest or the least element along an axis is."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.backends.kernel import KernelMod, TensorInfo
from opgraph.dtypes import BFLOAT16, FLOAT32, FLOATS


def first_winner(xp: ArrayModule, x: Array, axis: int, largest: bool) -> Array:
    """The index of the first NaN, or failing that of the first extreme."""
    if x.dtype == BFLOAT16:
        x = x.astype(FLOAT32)
    index = x.argmax(axis) if largest else x.argmin(axis)
    if xp is np or x.dtype not in FLOATS:
        return index
    nans = x != x  # CuPy may pick any of several
    return xp.where(nans.any(axis), nans.argmax(axis), index)


def take_winner(xp: ArrayModule, x: Array, index: Array, axis: int) -> Array:
    return xp.take_along_axis(x, xp.expand_dims(index, axis), axis)


def split_at_axis(shape: Sequence[int], axis: int) -> tuple[int, int, int]:
    """How many elements come before an axis, along it, and after it. A scalar counts as one element."""
    axis %= max(len(shape), 1)
    return math.prod(shape[:axis]), math.prod(shape[axis : axis + 1]), math.prod(shape[axis + 1 :])


@array_kernel("ArgMaxWithValue", "ArgMinWithValue")
class WithValue(KernelMod):
    """Reads each value by its flat offset, at a fraction of the fixed cost of take_along_axis."""

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        self._shape = outer, length, inner = split_at_axis(inputs[0].shape, self.op.axis)
        starts = np.arange(outer)[:, None] * (length * inner) + np.arange(inner)
        self._starts = self.device.upload(starts.reshape(outputs[0].shape))

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        [x], [index, value], inner = inputs, outputs, self._shape[2]
        winner = first_winner(stream.xp, x.reshape(self._shape), 1, self.op.largest).reshape(index.shape)
        index[...] = winner  # perhaps narrowed to int32, in which an offset could overflow
        value[...] = x.take((winner if inner == 1 else winner * inner) + self._starts)


@array_kernel("ArgMax", "ArgMin")
def index_only(xp: ArrayModule, op: ops.ArgMax | ops.ArgMin, x: Array) -> Array:
    if op.select_last_index:
        index = x.shape[op.axis] - 1 - first_winner(xp, xp.flip(x, op.axis), op.axis, op.largest)
    else:
        index = first_winner(xp, x, op.axis, op.largest)
    return xp.expand_dims(index, op.axis) if op.keepdims else index
