"""Reuses the memory of large results that their owner has dropped.

The system allocator returns such blocks to the kernel, and faulting the pages in again can cost more than the
operator that fills them.
"""

from __future__ import annotations

import collections
import sys

import attrs
import numpy as np

from opgraph.backends.device import HostArray
from opgraph.dtypes import DType

_ALIGNMENT = 64
_MAX_BLOCKS = 128
_MAX_IDLE = 6  # kept when none fits, so that ever new sizes do not pile up
_MAX_BYTES = 1 << 28


@attrs.define(eq=False)
class _Block:
    memory: HostArray  # every array that is cut from it, and every view of those, refers to it
    offset: int

    def references(self) -> int:
        return sys.getrefcount(self.memory)


_UNUSED = _Block(np.empty(0), 0).references()


class Recycler:
    """Hands out arrays in memory that nothing refers to any more. A thread takes a block off the queue to use it."""

    def __init__(self) -> None:
        self._blocks: collections.deque[_Block] = collections.deque(maxlen=_MAX_BLOCKS)

    def empty(self, size: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
        block = self._take(size + _ALIGNMENT) or self._new(size + _ALIGNMENT)
        array: HostArray = np.ndarray(shape, dtype, block.memory, block.offset)
        if size <= _MAX_BYTES:
            self._blocks.append(block)
        return array

    def _take(self, size: int) -> _Block | None:
        blocks = list(self._blocks.copy())
        # The latest two are the likeliest to be in the cache; after those, the oldest to be free.
        for block in blocks[:-3:-1] + blocks[:-2]:
            if size <= block.memory.size <= size + size // 2 and block.references() == _UNUSED and self._claim(block):
                if block.references() == _UNUSED:
                    return block
                self._blocks.append(block)
        return None

    def _new(self, size: int) -> _Block:
        total = size = size + size // 4  # with room for a result that grows from run to run
        idle = 0
        for block in reversed(self._blocks.copy()):
            total += block.memory.size
            idle += block.references() == _UNUSED
            if total > _MAX_BYTES or idle > _MAX_IDLE:
                self._claim(block)
        memory = np.empty(size, np.uint8)
        return _Block(memory, -memory.ctypes.data % _ALIGNMENT)

    def _claim(self, block: _Block) -> bool:
        try:
            self._blocks.remove(block)
        except (ValueError, IndexError):  # another thread was quicker
            return False
        return True
