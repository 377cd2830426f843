"""Operators that reorder the elements of images and of sequences."""

from __future__ import annotations

from opgraph import ops
from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule, Stream


def _as_blocks(image: Array, side: int) -> Array:
    """Returns a view with the axes (batch, depth, row in block, column in block, row, column)."""
    batch, depth, height, width = image.shape
    return image.reshape(batch, depth, height // side, side, width // side, side).transpose(0, 1, 3, 5, 2, 4)


def _channels_as_blocks(image: Array, side: int, mode: str) -> Array:
    """Returns the same view as `_as_blocks`, of an image that holds the blocks in its channels."""
    batch, _, height, width = image.shape
    if mode == "CRD":
        return image.reshape(batch, -1, side, side, height, width)
    return image.reshape(batch, side, side, -1, height, width).transpose(0, 3, 1, 2, 4, 5)


@array_kernel("DepthToSpace")
def depth_to_space(xp: ArrayModule, op: ops.DepthToSpace, x: Array, *, out: Array) -> None:
    _as_blocks(out, op.blocksize)[...] = _channels_as_blocks(x, op.blocksize, op.mode)


@array_kernel("SpaceToDepth")
def space_to_depth(xp: ArrayModule, op: ops.SpaceToDepth, x: Array, *, out: Array) -> None:
    _channels_as_blocks(out, op.blocksize, op.mode)[...] = _as_blocks(x, op.blocksize)


@array_kernel("ReverseSequence")
def reverse_sequence(xp: ArrayModule, op: ops.ReverseSequence, x: Array, lengths: Array, *, stream: Stream) -> Array:
    longest = x.shape[op.time_axis]
    stream.fail_if((lengths < 0) | (lengths > longest), f"a sequence's length must be in [0, {longest}]", lengths)
    steps = xp.arange(longest)[:, None]
    sources = xp.where(steps < lengths, lengths - 1 - steps, steps)
    return xp.swapaxes(xp.swapaxes(x, 0, op.time_axis)[sources, xp.arange(lengths.size)], 0, op.time_axis)
