"""Tuned attention, which reads its operands in whatever order of axes they come, and its cache."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from opgraph.backends.cpu.loops import matrix_words as words
from opgraph.backends.cpu.matrix import panel_count, panel_width, row_starts
from opgraph.backends.cpu.moving import copy_tasks
from opgraph.backends.cpu.native.kernel import NativeKernel, Task, numba_kernel, round_up, strides_of
from opgraph.backends.kernel import Decline, TensorInfo
from opgraph.dtypes import BOOL, FLOAT32, FLOAT64

_NO_FLAGS = np.zeros(1, bool)
_IN_ORDER, _KEYS_LAST = (0, 1, 2, 3), (0, 1, 3, 2)


@attrs.define
class _Heads:
    """A tensor seen as [batch, heads, rows, columns]."""

    tensor: TensorInfo
    shape: Sequence[int]
    strides: Sequence[int]
    start: int = 0

    @classmethod
    def of(cls, x: TensorInfo, perm: Iterable[int], heads: int | None = None) -> _Heads:
        """With `heads`, a tensor of rank 3 is [batch, length, heads * size]."""
        shape: Sequence[int] = x.shape
        if heads and len(shape) == 3:
            shape, perm = (*shape[:2], heads, shape[2] // heads), [(0, 2, 1, 3)[axis] for axis in perm]
        _, second, third, last = shape
        pick = operator.itemgetter(*perm)
        return cls(x, pick(shape), pick((second * third * last, third * last, last, 1)))


class _Attending(NativeKernel):
    smallest = 1 << 10
    is_layer = True

    def attend(
        self,
        q: _Heads,
        k: _Heads,
        v: _Heads,
        mask: TensorInfo | None,
        y: _Heads,
        scale: float,
        guard: int,
        horizon: int,
    ) -> Task:
        """k has its keys last. The first query sees `horizon` keys, and each next one sees one more."""
        (batch, heads, queries, depth), (keys, width) = q.shape, v.shape[2:]
        mask_shape = (1, 1, 1, keys) if mask is None else (1,) * (4 - len(mask.shape)) + mask.shape
        mask_strides = [stride * (size > 1) for size, stride in zip(mask_shape, strides_of(mask_shape))]
        if not (keys and depth and y.tensor.size) or q.strides[3] != 1 or y.strides[3] != 1 or mask_shape[3] != keys:
            raise Decline("it needs contiguous rows, and none empty, in q, the mask and the output")
        steps = [*q.strides[:2], *k.strides[:2], *v.strides[:2], *mask_strides[:2], *y.strides[:2]]
        table = np.array([heads, heads // k.shape[1], *steps, k.start, v.start])
        bias, flags = (mask, None) if mask and mask.dtype == FLOAT32 else (None, mask)
        operands = (q.tensor, k.tensor, v.tensor, bias or q.tensor, flags or _NO_FLAGS, y.tensor, table)
        options = (bias is not None, flags is not None, horizon, guard, float(scale))
        cost = batch * heads * max(queries, 16) * keys * (depth + width) // 4
        if queries == 1 and k.strides[2] == v.strides[3] == 1:
            sizes, scores = (keys, depth, width, k.strides[3], v.strides[2]), self.scratch_each(FLOAT32, keys)
            return Task("attention:attend_once", batch * heads, cost, (*operands, *sizes, *options, *scores))
        block = round_up(-(-queries // -(-2 * self.workers // (batch * heads))), words.TILE_ROWS)
        pitch = panel_count(keys) * panel_width()
        size = (words.TILE_ROWS + depth + 1) * pitch + panel_count(width) * panel_width() * (keys + 1)
        arguments = (
            *(*operands, row_starts(queries, q.strides[2]), row_starts(words.TILE_ROWS, pitch)),
            *(queries, block, keys, depth, width),
            *(*k.strides[2:], *v.strides[2:], mask_strides[2], y.strides[2]),
            *(*options, *self.scratch_each(FLOAT32, size)),
        )
        return Task("attention:attend", batch * heads * -(-queries // block), cost, arguments)


@numba_kernel("_Attention", dtypes=[FLOAT32])
class Recognised(_Attending):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        op = self.op
        q, k, v = map(_Heads.of, inputs, (op.q_perm, op.k_perm, op.v_perm))
        y, keys = _Heads.of(outputs[0], map(op.out_perm.index, range(4))), v.shape[2]
        batch, heads = k.shape[:2]
        shares_heads = q.shape[0] == batch and k.shape[:2] == v.shape[:2] and heads and not q.shape[1] % heads
        if not shares_heads or y.shape[:3] != q.shape[:3] or k.shape[3] != keys:
            raise Decline("its operands are broadcast")
        guard = words.NAN_TO_ZERO if op.nan_to_zero else words.UNGUARDED
        return [self.attend(q, k, v, inputs[3], y, op.scale, guard, keys)]


@numba_kernel("_PackedAttention", dtypes=[FLOAT32])
class Packed(_Attending):
    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (qkv, mask), heads = inputs, self.op.heads

        def part(index: int, perm: Sequence[int]) -> _Heads:
            whole = _Heads.of(qkv, perm, 3 * heads)
            return _Heads(qkv, (whole.shape[0], heads, *whole.shape[2:]), whole.strides, index * qkv.shape[2] // 3)

        q, k, v = map(part, range(3), (_IN_ORDER, _KEYS_LAST, _IN_ORDER))
        y = _Heads.of(outputs[0], _IN_ORDER, heads)
        return [self.attend(q, k, v, mask, y, self.op.scale, words.UNGUARDED, qkv.shape[1])]


@numba_kernel("_Appended", dtypes=[FLOAT32])
class Appended(NativeKernel):
    is_layer = True

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        (new, starts, _, old), [y] = inputs, outputs
        sizes = (*new.shape[1:], old.shape[2] if old else 0, y.shape[2])
        return [Task("cache:append", y.shape[0] * y.shape[1], y.size, (new, starts, old or new, y, *sizes))]


@numba_kernel("Attention", dtypes=[(FLOAT32, FLOAT32, FLOAT32, mask) for mask in (FLOAT32, BOOL)])
class Attention(_Attending):
    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        super().init(inputs, outputs)
        op, valid_keys = self.op, inputs[6]
        has_window = max(op.left_window_size, op.right_window_size) >= 0
        if op.softcap or has_window or valid_keys or op.softmax_precision is FLOAT64 or len(outputs) > 3:
            raise Decline("it has no cap, window, valid_keys, float64 softmax or output of scores")

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[Task]:
        op, (query, key, value, mask, past_key, past_value, _), tasks = self.op, inputs, []
        if past_key or len(outputs) > 1:
            if len(key.shape) == 3:
                raise Decline("it keeps a cache only for operands of rank 4")
            cached = []
            for index, pieces in enumerate(([past_key, key], [past_value, value]), 1):
                pieces, (batch, heads, _, size) = [x for x in pieces if x], pieces[1].shape
                shape = (batch, heads, sum(x.shape[2] for x in pieces), size)
                cached.append(outputs[index] if index < len(outputs) else self.scratch(FLOAT32, *shape))
                tasks += copy_tasks(cached[-1], pieces, axis=2, joins=True)
            key, value = cached
        q, y = (_Heads.of(x, _IN_ORDER, op.q_num_heads) for x in (query, outputs[0]))
        k, v = _Heads.of(key, _KEYS_LAST, op.kv_num_heads), _Heads.of(value, _IN_ORDER, op.kv_num_heads)
        scale = max(q.shape[3], 1) ** -0.5 if op.scale is None else op.scale
        horizon = (past_key.shape[2] if past_key else 0) + 1 if op.is_causal else v.shape[2]
        return [*tasks, self.attend(q, k, v, mask, y, scale, words.BLIND_TO_ZERO, horizon)]
