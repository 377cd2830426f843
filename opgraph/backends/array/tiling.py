"""Cuts work into tiles, so that scratch memory stays bounded however large the tensors are."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from opgraph.backends.device import ArrayModule

# Scratch elements for one tile. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_SCRATCH = 2**21
_GPU_SCRATCH = 2**26


def tiles(xp: ArrayModule, shape: Sequence[int], cost: int) -> Iterator[tuple[slice, ...]]:
    """Returns boxes that cover `shape`, given that a cell needs `cost` scratch elements. Later axes are cut last."""
    room = (_CPU_SCRATCH if xp is np else _GPU_SCRATCH) // max(cost, 1)
    steps = []
    for size in reversed(shape):
        steps.append(max(min(room, size), 1))
        room //= max(size, 1)
    return boxes(shape, steps[::-1])


def boxes(shape: Sequence[int], steps: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Returns boxes of the shape `steps`, or smaller at the far edges, that cover `shape`."""
    cuts = ([slice(start, start + step) for start in range(0, size, step)] for size, step in zip(shape, steps))
    return itertools.product(*cuts)
