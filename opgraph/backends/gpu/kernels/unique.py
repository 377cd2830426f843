"""Unique and UniqueWithPad: the launches of unique.cu."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from opgraph.backends.device import Array, Stream
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, cuda_kernel
from opgraph.backends.gpu.launcher import MAX_THREADS, Instance
from opgraph.backends.kernel import Decline, PendingOutput
from opgraph.dtypes import FLOATS, INT64, UNSIGNED
from opgraph.ir import TensorType

_TILE = base.BLOCK
_VACANT = 2**32 - 1

_FIND_SLOTS = base.from_file("unique.cu", "find_slots", UNSIGNED)
_RANK = base.from_file("unique.cu", "rank_in_tiles")
_SUM_TILES = base.from_file("unique.cu", "sum_tiles")
_WRITE = base.from_file("unique.cu", "write_unique", [(dtype, _TILE) for dtype in UNSIGNED])


def _tiles(size: int) -> int:
    return size // _TILE + 1  # they cover one place past the last element


class _Distinct(SlabKernel):
    """The base of the kernels that find each row's distinct values, with a hash table."""

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        x = inputs[0]
        if not x.size:
            raise Decline("x is empty")
        length = x.shape[-1]
        self.set_rows(x.size // length, 2 * length)
        self.bits, self.by_length = base.unsigned(x.dtype), base.struct(*base.divisor(length))
        self.infinity = int(np.array(np.inf, x.dtype).view(self.bits)) if x.dtype in FLOATS else 0
        size = self.slab * length
        arrays = [("uint32", 2 * size), ("uint32", size), ("uint16", size + 1), ("uint32", _tiles(size) + 1)]
        return [TensorType(np.dtype(dtype), (count,)) for dtype, count in arrays]

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        bits = base.unsigned(inputs[0].dtype)
        return [_FIND_SLOTS[bits], _RANK[()], _SUM_TILES[()], _WRITE[bits, _TILE]]

    def warm_up(self, inputs: Infos, outputs: Infos) -> None:
        super().warm_up(inputs, outputs)
        self.device.empty((1,), np.dtype(np.uint32)).fill(_VACANT)  # CuPy compiles this too

    def count(self, x: Array, workspace: Arrays) -> Iterator[Launch]:
        """Yield the launches that number the distinct values. Their count ends up at `workspace[-1][-1]`."""
        (table, slots, ranks, tile_counts), tiles = workspace, _tiles(x.size)
        yield functools.partial(table.fill, _VACANT)
        yield _FIND_SLOTS[self.bits].bind(
            *base.per_item(x.size), x.view(self.bits), table, slots, x.size, self.by_length, self.infinity
        )
        yield _RANK[()].bind(tiles, _TILE, table, slots, ranks, tile_counts, x.size)
        yield _SUM_TILES[()].bind(1, min(base.ceil_div(tiles, base.WARP) * base.WARP, MAX_THREADS), tile_counts, tiles)

    def write(self, x: Array, pads: Array | None, workspace: Arrays, y: Array, idx: Array) -> Launch:
        x, pads, y = (None if array is None else array.view(self.bits) for array in (x, pads, y))
        return _WRITE[self.bits, _TILE].bind(
            *base.per_item(idx.size), x, pads, *workspace[1:], y, idx, idx.dtype == INT64, idx.size, self.by_length
        )


@cuda_kernel("UniqueWithPad")
class UniqueWithPad(_Distinct):
    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        [x, pads], [y, idx] = inputs, outputs
        yield from self.count(x, workspace)
        yield self.write(x, pads, workspace, y, idx)


@cuda_kernel("Unique")
class Unique(_Distinct):
    def bind(self, inputs: Arrays, workspace: Arrays, outputs: Arrays, stream: Stream) -> Launch:
        [x], [y, idx] = inputs, outputs

        def launch_all() -> None:
            for launch in self.count(x, workspace):
                launch()
            # The rule gives y a static shape where x has one element.
            values = y.allocate([int(workspace[-1][-1])]) if isinstance(y, PendingOutput) else y
            self.write(x, None, workspace, values, idx)()

        return launch_all
