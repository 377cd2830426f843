"""Operators that cut tensors along an axis, or join them."""

from __future__ import annotations

import numpy as np

from opgraph import ops
from opgraph.backends.array.common import along, array_kernel, check_indices
from opgraph.backends.device import Array, ArrayModule, HostArray, Stream
from opgraph.errors import KernelError


@array_kernel("Concat")
def concat(xp: ArrayModule, op: ops.Concat, *inputs: Array, out: Array) -> None:
    xp.concatenate(inputs, axis=op.axis, out=out)


@array_kernel("Split")
def split(xp: ArrayModule, op: ops.Split, x: Array, sizes: HostArray | None, *, outputs: int) -> list[Array]:
    axis, parts, start = op.axis % x.ndim, [], 0
    lengths = [-(-x.shape[axis] // outputs)] * outputs if sizes is None else sizes.tolist()
    if sizes is not None and (sum(lengths) != x.shape[axis] or min(lengths) < 0):  # too many for resize to read
        raise KernelError(f"the sizes in split must be at least 0, and add up to {x.shape[axis]}")
    for length in lengths:
        parts.append(x[along(axis, slice(start, start + length))])
        start += length
    return parts


@array_kernel("Slice")
def slice_(
    xp: ArrayModule,
    op: ops.Slice,
    x: Array,
    starts: HostArray,
    ends: HostArray,
    axes: HostArray | None,
    steps: HostArray | None,
) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(starts.size) if axes is None else axes.tolist()):
        # ONNX clamps a start before the beginning to 0 whatever the step; Python does so only going forward.
        index[axis] = slice(max(int(starts[i]), -x.shape[axis]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return x[tuple(index)]


@array_kernel("Gather")
def gather(xp: ArrayModule, op: ops.Gather, x: Array, indices: Array, *, stream: Stream) -> Array:
    if not x.shape[op.axis]:
        raise KernelError(f"no index is in range: axis {op.axis} of x is empty")
    if xp is np and x.size:
        try:
            return x.take(indices, op.axis)
        except IndexError:  # NumPy checks the indices as it goes, and the check below words the error
            pass
    check_indices(stream, indices, x.shape[op.axis])
    return xp.take(x, indices, axis=op.axis)
