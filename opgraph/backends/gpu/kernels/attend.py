"""Attention: the launches of attend.cu."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from opgraph.backends.broadcasting import broadcast_strides
from opgraph.backends.device import Array
from opgraph.backends.gpu.flags import ErrorFlag
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.base import Arrays, Infos, Launch, SlabKernel, ceil_div, cuda_kernel
from opgraph.backends.gpu.kernels.move import Copies, View
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import BOOL, FLOAT64, FLOATS, DType, accumulator
from opgraph.ir import TensorType

# As in attend.cu.
_THREADS, _LINES, _TILE_KEYS, _RESULT_PACKS = 128, 16, 64, 32
_UNGUARDED, _NAN_TO_ZERO, _BLIND_TO_ZERO = range(3)

_BUSY_BLOCKS = 96  # most of a card's multiprocessors have one
_FULL_BLOCKS = 512  # with about four each, their loads keep the memory busy
_MOST_PARTS = 128
_FARTHEST = 2**29  # so that a position plus a window fits an int32


def _tall(dtype: DType) -> int:
    """Return the rows of a thread when there is work enough. It is bound by shared memory with one."""
    return 2 if dtype == FLOAT64 else 4


_ATTEND = base.from_file("attend.cu", "attend", [(dtype, rows) for dtype in FLOATS for rows in (1, _tall(dtype))])
_MERGE = base.from_file("attend.cu", "merge_keys", FLOATS)


def by_head(x: TensorInfo, heads: int | None) -> View:
    """Return x as [batch, heads, length, size], if it is that or [batch, length, heads * size]."""
    if len(x.shape) == 4 or not heads:
        return View.of(x.shape)
    return View.of((*x.shape[:2], heads, x.shape[2] // heads)).permuted((0, 2, 1, 3))


def _heads(view: View, packing: int) -> list[int]:
    """Return the fields of attend.cu's Heads."""
    *outer, step = view.strides
    return [view.start, *view.strides, step == 1 and math.gcd(packing, view.start, view.shape[3], *outer) == packing]


class _Attending(SlabKernel):
    takes_small = True
    guard = _UNGUARDED
    softcap = 0.0

    def plan(
        self,
        dtype: DType,
        views: Iterable[View],
        mask: TensorInfo | None,
        scale: float,
        covered: int | None = None,
        past: int = 0,
        window: tuple[int, int] = (-1, -1),
    ) -> list[TensorType]:
        """Choose the tiles for q, k, v and y, each as [batch, heads, length, size], and return the workspace."""
        q, k, v, y = views
        (batch, heads, queries, depth), (_, shared, keys, width) = q.shape, v.shape
        if 0 in (*q.shape, *v.shape) or queries + keys >= _FARTHEST:
            raise Decline("an operand is empty, or too long for its 32-bit positions")
        packing, rows = base.pack_size(accumulator(dtype)), heads // shared * queries
        slice_width = _RESULT_PACKS * packing
        stacks = batch * shared * ceil_div(width, slice_width)
        is_tall = rows > 2 * _LINES and stacks * ceil_div(rows, _tall(dtype) * _LINES) >= _BUSY_BLOCKS
        self.thread_rows = _tall(dtype) if is_tall else 1
        tile_rows, key_tiles = self.thread_rows * _LINES, ceil_div(keys, _TILE_KEYS)
        blocks = stacks * ceil_div(rows, tile_rows)
        splits = key_tiles > 2 and not is_tall  # two tiles take less time than a second launch
        part_tiles = ceil_div(key_tiles, max(min(_FULL_BLOCKS // blocks, _MOST_PARTS), 1) if splits else 1)
        self.parts, self.scale = ceil_div(key_tiles, part_tiles), float(scale)
        self.blocks = blocks * self.parts
        walked = [(rows, tile_rows), (width, slice_width), (self.parts, 1), (shared, 1), (batch, 1)]
        units = [
            [ceil_div(size, step), *(step * (i == axis) for i in range(5))] for axis, (size, step) in enumerate(walked)
        ]
        self.attending = base.struct(
            *(*_heads(q, packing), *_heads(k, packing), *_heads(v, packing)),
            *(0, *broadcast_strides(mask.shape if mask else (), 4), False),
            *(*_heads(y, packing), *base.layout(units), self.blocks, math.prod(y.shape)),
            *(*base.divisor(heads // shared), queries, keys, depth, width, part_tiles * _TILE_KEYS),
            *(keys if covered is None else covered, past),
            *(reach if 0 <= reach < queries + keys else queries + keys for reach in window),
            self.guard,
        )
        return [TensorType(accumulator(dtype), (self.parts, math.prod(y.shape), 3))] * (self.parts > 1)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        dtype = outputs[0].dtype
        return [_ATTEND[dtype, 1], _ATTEND[dtype, _tall(dtype)], _MERGE[dtype]]

    def attend(
        self,
        qkv: Arrays,
        mask: Array,
        y: Array,
        workspace: Arrays,
        valid_keys: Array = None,
        flag: ErrorFlag | None = None,
    ) -> Iterator[Launch]:
        masks = (None, mask) if mask is not None and mask.dtype == BOOL else (mask, None)
        partials = workspace[-1] if self.parts > 1 else None
        yield _ATTEND[y.dtype, self.thread_rows].bind(
            self.blocks, _THREADS, *qkv, *masks, valid_keys, y, partials, self.attending, self.scale, self.softcap, flag
        )
        if partials is not None:
            team = base.team_size(self.parts)
            yield _MERGE[y.dtype].bind(*base.per_row(y.size, team), partials, y, y.size, self.parts, team, self.guard)


@cuda_kernel("_Attention")
class Recognised(_Attending):
    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        op, [output] = self.op, outputs
        self.set_whole(*inputs, output)
        q, k, v = (View.of(x.shape).permuted(perm) for x, perm in zip(inputs, (op.q_perm, op.k_perm, op.v_perm)))
        k, y = k.permuted((0, 1, 3, 2)), View.of(output.shape).permuted(map(op.out_perm.index, range(4)))
        if k.shape[:3] != v.shape[:3] or not q.shape[:3] == y.shape[:3] == (
            v.shape[0],
            v.shape[1] * op.share,
            q.shape[2],
        ):
            raise Decline("its operands are broadcast")
        self.guard = _NAN_TO_ZERO if op.nan_to_zero else _UNGUARDED
        return self.plan(output.dtype, (q, k, v, y), inputs[3], op.scale)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        return self.attend(inputs[:3], inputs[3], outputs[0], workspace)


@cuda_kernel("_PackedAttention")
class Packed(_Attending):
    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        (qkv, mask), [y], heads = inputs, outputs, self.op.heads
        self.set_whole(qkv, mask)
        views = *by_head(qkv, 3 * heads).pieces(1, [heads] * 3), by_head(y, heads)
        return self.plan(y.dtype, views, mask, self.op.scale)

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        return self.attend([inputs[0]] * 3, inputs[1], outputs[0], workspace)


@cuda_kernel("Attention")
class Attention(_Attending):
    """If there are past keys, or all keys are asked for, one launch before it joins those and the values."""

    guard = _BLIND_TO_ZERO

    def init(self, inputs: Infos, outputs: Infos) -> None:
        q, _, v, mask, *_ = inputs
        if v.dtype != q.dtype or (mask and mask.dtype not in (BOOL, q.dtype)):
            raise Decline("v or the mask has another dtype than q")
        if len(outputs) > 3 or (self.op.softmax_precision is FLOAT64 and q.dtype != FLOAT64):
            raise Decline("it neither keeps the scores nor widens them to float64")
        self.softcap = float(self.op.softcap)

    def resize(self, inputs: Infos, outputs: Infos) -> list[TensorType]:
        op, (query, key, value, mask, past_key, *_), dtype = self.op, inputs, outputs[0].dtype
        q, y = by_head(query, op.q_num_heads), by_head(outputs[0], op.q_num_heads)
        kv, past = [by_head(x, op.kv_num_heads) for x in (key, value)], past_key.shape[2] if past_key else 0
        self.keys, pairs = past + kv[0].shape[2], []
        self.joins = past > 0 or len(outputs) > 1
        if self.joins:
            for index, new in enumerate(kv):
                kv[index] = View.of((*new.shape[:2], self.keys, new.shape[3]))
                before, after = kv[index].pieces(2, [past, new.shape[2]])
                pairs += [(View.of(before.shape), before), (new, after)]
        self.set_whole(*inputs, *outputs, *(TensorInfo(dtype, tuple(view.shape)) for view in kv))
        self.copies = Copies(dtype, pairs)
        caches = [TensorType(dtype, tuple(view.shape)) for view in kv[len(outputs) - 1 :] if self.joins]
        scale = max(q.shape[3], 1) ** -0.5 if op.scale is None else op.scale
        covered = mask.shape[-1] if mask and mask.shape else None
        window = op.left_window_size, 0 if op.is_causal else op.right_window_size
        return caches + self.plan(dtype, (q, *kv, y), mask, scale, covered, past, window)

    def instances(self, inputs: Infos, outputs: Infos) -> Iterable[Instance]:
        return [*super().instances(inputs, outputs), *Copies.instances(outputs[0].dtype)]

    def launches(self, rows: int, inputs: Arrays, workspace: Arrays, outputs: Arrays, node: str) -> Iterator[Launch]:
        q, k, v, mask, past_key, past_value, valid_keys = inputs
        if self.joins:
            keys, values, *_ = *outputs[1:], *workspace
            yield from self.copies.launches([past_key, k, past_value, v], [keys, keys, values, values])
            k, v = keys, values
        flag = None if valid_keys is None else ErrorFlag(f"valid_keys must be in [0, {self.keys}]", node)
        yield from self.attend((q, k, v), mask, outputs[0], workspace, valid_keys, flag)
