"""A cache of keys or values in which each sample has a length of its own."""

from __future__ import annotations

from opgraph.backends.array.common import array_kernel
from opgraph.backends.device import Array, ArrayModule, Stream
from opgraph.ops import cache


@array_kernel("_CacheStarts")
def cache_starts(xp: ArrayModule, op: cache.CacheStarts, last: Array, sizes: Array, *, stream: Stream) -> Array:
    length, past, slots = sizes.tolist()
    end = min(past + length, slots)
    stream.fail_if((last < 0) | (last >= end), f"the position of a sample's last token must be in [0, {end - 1}]", last)
    return xp.maximum(xp.minimum(last + 1, end) - length, 0)  # within bounds, since a GPU reports a failure late


@array_kernel("_Appended")
def appended(
    xp: ArrayModule, op: cache.Appended, new: Array, starts: Array, slots: Array, old: Array | None, *, out: Array
) -> None:
    out.fill(0)
    if old is not None:
        kept = min(old.shape[2], len(slots))
        xp.copyto(out[:, :, :kept], old[:, :, :kept], where=(slots[:kept] < starts)[:, None, :, None])
    out.swapaxes(1, 2)[xp.arange(len(new))[:, None], starts + slots[: new.shape[1]]] = new
