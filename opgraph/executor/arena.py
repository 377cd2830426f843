"""Places memory in one arena per device, so that what is never alive together overlaps."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from opgraph.backends.device import Device
from opgraph.executor.plan import Memory, Step

_ALIGNMENT = 256


def aligned(size: int) -> int:
    return (size + _ALIGNMENT - 1) & -_ALIGNMENT or _ALIGNMENT


def place(steps: Sequence[Step], roomy: bool) -> dict[Device, int]:
    """Set the offset of each memory that is neither constant nor loose. Returns the arenas' sizes.

    Going backwards, memory is taken at its last reader, and given back at the step that writes it. If `roomy`, each
    gets a quarter more than it needs.
    """
    arenas: dict[Device, _Arena] = defaultdict(_Arena)
    held: set[Memory] = set()
    for step in reversed(steps):
        written = (*step.outputs, *step.workspace)
        for buffer in (*written, *step.inputs):
            if buffer and (memory := buffer.memory) not in held and memory.is_in_arena:
                held.add(memory)
                memory.size = aligned(memory.size + memory.size // 4 * roomy)
                memory.offset = arenas[memory.device].take(memory.size)
        for buffer in written:
            if (memory := buffer.memory) in held:
                arenas[memory.device].give(memory.offset, memory.size)
    return {device: arena.size for device, arena in arenas.items()}


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), sorted, none touching another

    def take(self, size: int) -> int:
        """The start of the smallest gap that fits; failing that, the arena grows."""
        best, least = -1, self.size + 1
        for index, (start, stop) in enumerate(self._gaps):
            if size <= stop - start < least:
                best, least = index, stop - start
        if best >= 0:
            start, stop = self._gaps[best]
            self._gaps[best : best + 1] = [(start + size, stop)] if size < least else []
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give(self, start: int, size: int) -> None:
        stop = start + size
        index = bisect.bisect(self._gaps, (start, stop))
        if index < len(self._gaps) and self._gaps[index][0] == stop:
            stop = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, stop))
