"""Decides which buffers share a block of the arena. Lifetimes do not change with sizes, so this is done once."""

from __future__ import annotations

import bisect
import collections
import contextlib
import math
import operator
from collections.abc import Sequence

from opgraph.backends.device import Device
from opgraph.dims import Binding
from opgraph.passes.schedule import Block, Buffer, Step

_TYPICAL_SIZE = 61  # stands for every symbol, to tell large buffers from small ones
_MOST_WASTE = 4  # a buffer takes no block over so many times its size, which the next large one would then lack


def share_blocks(steps: Sequence[Step]) -> None:
    """Give each "arena" buffer of these steps a block, which is free again after the last step that reads it."""
    last_use = {buffer.base or buffer: step for step in steps for buffer in step.buffers}
    typical = Binding(
        dict.fromkeys({name for buffer in last_use for name in buffer.tensor.type.symbols}, _TYPICAL_SIZE)
    )
    sizes: dict[Block, int] = {}
    free: dict[Device, list[tuple[int, Block]]] = collections.defaultdict(list)  # by size; the latest first of equals
    by_size = operator.itemgetter(0)
    for step in steps:
        for buffer in step.outputs:
            if buffer.base:
                buffer.block = buffer.base.block
            elif buffer.storage == "arena":
                size, blocks = _typical_bytes(buffer, typical), free[buffer.device]
                index = bisect.bisect_left(blocks, size, key=by_size)
                if index == len(blocks) or blocks[index][0] > _MOST_WASTE * size:
                    index -= 1  # the largest that is too small can grow
                buffer.block = block = blocks.pop(index)[1] if index >= 0 else Block(buffer.device)
                sizes[block] = max(sizes.get(block, 0), size)
        for buffer in dict.fromkeys(buffer.base or buffer for buffer in step.buffers):
            if buffer.block and last_use[buffer] is step:
                bisect.insort_left(free[buffer.device], (sizes[buffer.block], buffer.block), key=by_size)


def _typical_bytes(buffer: Buffer, typical: Binding) -> int:
    type = buffer.tensor.type
    with contextlib.suppress(ZeroDivisionError):
        return math.prod(max(size, 1) for size in typical.shape(type.shape or ())) * type.dtype.itemsize
    return 1
