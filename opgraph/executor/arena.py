"""Places memory in one arena per device, so that what is never alive together overlaps."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence

from opgraph.backends.device import Device
from opgraph.executor.plan import Memory, Step

_ALIGNMENT = 256


def place(steps: Sequence[Step]) -> dict[Device, int]:
    """Set the offset of each memory that is neither constant nor loose. Returns the arenas' sizes."""
    last_use: dict[Memory, int] = {}
    born: list[list[Memory]] = []
    for index, step in enumerate(steps):
        born.append([])
        for buffer in (*step.inputs, *step.workspace, *step.outputs):
            if buffer is not None and not (memory := buffer.memory).loose and memory.data is None:
                if memory not in last_use:
                    born[index].append(memory)
                last_use[memory] = index
    dying = defaultdict(list)
    for memory, index in last_use.items():
        dying[index].append(memory)

    arenas: dict[Device, _Arena] = defaultdict(_Arena)
    for index, memories in enumerate(born):
        for memory in memories:
            memory.offset = arenas[memory.device].take(_padded(memory))
        for memory in dying.get(index, ()):
            arenas[memory.device].give(memory.offset, _padded(memory))
    return {device: arena.size for device, arena in arenas.items()}


def _padded(memory: Memory) -> int:
    return max(-(-memory.size // _ALIGNMENT), 1) * _ALIGNMENT


class _Arena:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (start, stop), sorted, none touching another

    def take(self, size: int) -> int:
        """The start of the smallest gap that fits; failing that, the arena grows."""
        fitting = [(stop - start, index) for index, (start, stop) in enumerate(self._gaps) if stop - start >= size]
        if fitting:
            index = min(fitting)[1]
            start, stop = self._gaps[index]
            self._gaps[index : index + 1] = [(start + size, stop)] if start + size < stop else []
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
