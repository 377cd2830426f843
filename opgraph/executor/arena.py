"""The memory for intermediates and workspace: one allocation on each device, which the segments take turns with."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from opgraph.backends.device import Array, Device
from opgraph.dtypes import DType
from opgraph.passes.schedule import Block

_ALIGNMENT = 256


def aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) & -_ALIGNMENT


class Arena:
    """A *need* is a block, and the bytes that something takes in it."""

    def __init__(self) -> None:
        self.memory: dict[Device, Array] = {}
        self._rooms: dict[Block, int] = {}
        self._offsets: dict[Block, int] = {}

    def has_room(self, needs: Iterable[tuple[Block, int]]) -> bool:
        rooms = self._rooms
        return all(size <= rooms.get(block, -1) for block, size in needs)

    def lay_out(self, blocks: Iterable[Block], needs: Iterable[tuple[Block, int]]) -> dict[Device, int]:
        """Put a segment's blocks side by side. Returns the bytes that each device's memory must grow to, if it must.

        From the second time on, each block gets a quarter to spare, so that a growing size seldom needs a new layout.
        """
        sizes, ends = dict.fromkeys(blocks, 0), collections.defaultdict[Device, int](int)
        for block, size in needs:
            sizes[block] = max(sizes[block], size)
        for block, size in sizes.items():
            room = aligned(max(self._rooms[block], size + size // 4) if block in self._rooms else size)
            self._rooms[block], self._offsets[block] = room, ends[block.device]
            ends[block.device] += room
        return {device: end for device, end in ends.items() if end > len(self.memory.get(device, ()))}

    def carve(self, block: Block, shape: tuple[int, ...], dtype: DType, offset: int = 0) -> Array:
        """The array that starts `offset` bytes into a block."""
        if 0 in shape:
            return block.device.empty(shape, dtype)
        return block.device.carve(self.memory[block.device], self._offsets[block] + offset, shape, dtype)
