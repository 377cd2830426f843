"""Brings several arrays to the host with one wait."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opgraph.backends.device import Array, ArrayModule, HostArray

_MOST_PINNED = 2**26  # bytes. CuPy's pool keeps pinned memory for good, and beside a longer copy a wait costs nothing


def download_together(xp: ArrayModule, arrays: Sequence[Array]) -> list[HostArray]:
    """Return NumPy copies. All but the largest are queued into pinned memory, and its copy then waits for them too."""
    if not arrays:
        return []
    *others, largest = sorted(range(len(arrays)), key=lambda index: arrays[index].nbytes)
    fetched = {index: _start_download(xp, arrays[index]) for index in others}
    last = arrays[largest].get()
    return [last if index == largest else np.require(fetched[index], requirements="O") for index in range(len(arrays))]


def _start_download(xp: ArrayModule, array: Array) -> HostArray:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    if array.nbytes > _MOST_PINNED:
        return np.asarray(array.get())
    pinned = np.frombuffer(xp.cuda.alloc_pinned_memory(array.nbytes), array.dtype, array.size).reshape(array.shape)
    array.get(out=pinned, blocking=False)
    return pinned
