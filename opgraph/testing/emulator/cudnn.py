"""Stands in for the part of cuDNN's front end that opgraph calls. NumPy computes from what the graph says.

Float32 is rounded to TF32 unless the engines with tensor cores are deselected.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import Any, Self

import attrs
import numpy as np

from opgraph.backends.device import HostArray
from opgraph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HALVES
from opgraph.testing.emulator import streams
from opgraph.testing.emulator.addresses import EmulationError
from opgraph.testing.emulator.library_memory import as_tf32, scribble, tensor_at

__version__ = "emulated"
BLIND_GIVES = 0.0  # for a query that sees no key; cuDNN does not say
_ALIGNMENT = 16
_WORKSPACE = 512

data_type = Enum("data_type", {"HALF": FLOAT16, "BFLOAT16": BFLOAT16, "FLOAT": FLOAT32, "DOUBLE": FLOAT64})
heur_mode = Enum("heur_mode", "A FALLBACK")
numerical_note = Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD"
)


class cudnnGraphNotSupportedError(Exception):
    pass


@attrs.define
class Handle:
    stream: int = 0


def backend_version_string() -> str:
    return "0.0.0"


def create_handle() -> Handle:
    return Handle()


def set_stream(handle: Handle, stream: int) -> None:
    handle.stream = stream


@attrs.define(eq=False)
class Tensor:
    """An input, or what `compute` makes of the values of `sources`."""

    dim: Sequence[int] = ()
    stride: Sequence[int] = ()
    data_type: Any = None
    uid: int = -1
    compute: Callable[..., HostArray] | None = None
    sources: Sequence[Tensor] = ()
    is_output: bool = False

    def set_output(self, is_output: bool) -> Self:
        self.is_output = is_output
        return self

    def set_dim(self, dim: list[int]) -> Self:
        self.dim = dim
        return self

    def set_stride(self, stride: list[int]) -> Self:
        self.stride = stride
        return self

    def set_data_type(self, data_type: Any) -> Self:
        self.data_type = data_type
        return self

    def set_uid(self, uid: int) -> Self:
        self.uid = uid
        return self


@attrs.frozen
class _Windows:
    pre_padding: list[int]
    post_padding: list[int]
    stride: list[int]
    dilation: list[int]

    def pad(self, image: HostArray) -> HostArray:
        return np.pad(image, [(0, 0), (0, 0), *zip(self.pre_padding, self.post_padding, strict=True)])

    def counts(self, padded: HostArray, kernel: Sequence[int]) -> list[int]:
        axes = zip(padded.shape[2:], kernel, self.stride, self.dilation, strict=True)
        return [(length - (size - 1) * dilation - 1) // stride + 1 for length, size, stride, dilation in axes]

    def taps(self, padded: HostArray, filters: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
        """Yield for each tap two views: what it reads, as [N, groups, C, *counts], and its [groups, filters, C]."""
        channels, kernel = filters.shape[1], filters.shape[2:]
        grouped: Any = padded.reshape(len(padded), -1, channels, *padded.shape[2:])
        by_group: Any = filters.reshape(grouped.shape[1], -1, channels, *kernel)
        for tap in itertools.product(*map(range, kernel)):
            axes = zip(tap, self.dilation, self.stride, self.counts(padded, kernel))
            yield grouped[..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes)], by_group[..., *tap]


def _rows(x: HostArray, groups: int) -> HostArray:
    """Return [N, C, *counts] or [N, groups, C, *counts] as [N, groups, C, cells]."""
    return x.reshape(len(x), groups, x.shape[1] // groups, -1)


class pygraph:
    def __init__(self, *, io_data_type: Any, intermediate_data_type: Any, compute_data_type: Any, handle: Handle):
        self._wide = compute_data_type.value
        self._tensors: list[Tensor] = []
        self._is_attention, self._notes, self._stage = False, set[Any](), 0

    def tensor(self, dim: list[int], stride: list[int], data_type: Any, *, uid: int) -> Tensor:
        return Tensor(dim, stride, data_type, uid)

    def conv_fprop(self, image: Tensor, weight: Tensor, **geometry: list[int]) -> Tensor:
        def compute(x: HostArray, w: HostArray) -> HostArray:
            padded = windows.pad(x)
            y: Any = sum(tap @ read.reshape(*read.shape[:3], -1) for read, tap in windows.taps(padded, w))
            return y.reshape(len(x), len(w), *windows.counts(padded, w.shape[2:]))  # type: ignore[no-any-return]

        windows = _Windows(**geometry)
        return self._product(compute, image, weight)

    def conv_dgrad(self, loss: Tensor, filter: Tensor, **geometry: list[int]) -> Tensor:
        def compute(dy: HostArray, w: HostArray) -> HostArray:
            padded: Any = windows.pad(np.zeros(shape := self._result.dim, dy.dtype))
            for read, tap in windows.taps(padded, w):
                read += (tap.mT @ _rows(dy, len(tap))).reshape(read.shape)
            return np.asarray(padded[..., *(slice(p, p + size) for p, size in zip(windows.pre_padding, shape[2:]))])

        windows = _Windows(**geometry)
        return self._product(compute, loss, filter)

    def conv_wgrad(self, image: Tensor, loss: Tensor, **geometry: list[int]) -> Tensor:
        def compute(x: HostArray, dy: HostArray) -> HostArray:
            dw = np.zeros(self._result.dim, x.dtype)
            for read, tap in windows.taps(windows.pad(x), dw):
                tap[...] = (_rows(dy, len(tap)) @ read.reshape(*read.shape[:3], -1).mT).sum(axis=0)
            return dw

        windows = _Windows(**geometry)
        return self._product(compute, image, loss)

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._node(np.add, a, b)

    def bias(self, input: Tensor, bias: Tensor) -> Tensor:
        return self._node(np.add, input, bias)

    def relu(self, input: Tensor, *, lower_clip: float = 0.0, upper_clip: float = math.inf) -> Tensor:
        return self._node(lambda x: np.clip(x, lower_clip, upper_clip), input)

    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, *,
        attn_scale: float, generate_stats: bool, bias: Tensor | None = None, use_causal_mask: bool = False,
    ) -> tuple[Tensor, None]:  # fmt: skip
        """As in flash attention, the weights are rounded to halves."""

        def compute(queries: HostArray, keys: HostArray, values: HostArray, mask: Any = 0) -> HostArray:
            keys, values = (np.repeat(x, queries.shape[1] // x.shape[1], axis=1) for x in (keys, values))
            scores = queries @ keys.mT * attn_scale + mask
            if use_causal_mask:
                scores = np.where(np.tri(*scores.shape[2:], dtype=np.bool_), scores, -np.inf)
            peak = scores.max(axis=-1, keepdims=True)
            weights = np.exp(scores - peak)
            y = weights.astype(q.data_type.value).astype(values.dtype) @ values / weights.sum(axis=-1, keepdims=True)
            return np.where(peak == -np.inf, BLIND_GIVES, y)

        self._is_attention = True
        return self._node(compute, q, k, v, *[bias] if bias else []), None

    def validate(self) -> None:
        self._advance(0)
        [self._result] = [tensor for tensor in self._tensors if tensor.is_output]
        if self._is_attention:
            q, k, v, *_ = given = self._result.sources
            heads = (q, k, v, self._result)
            if q.data_type.value not in HALVES or any(x.dim[3] % 8 or x.dim[3] > 256 for x in heads):
                raise cudnnGraphNotSupportedError("sdpa takes halves, in heads of a multiple of 8, up to 256")
            if any(x.stride[3] != 1 for x in (*given, self._result)):
                raise cudnnGraphNotSupportedError("sdpa needs a stride of 1 in the last axis")
            if any(size > 1 and step % 8 for x in (*given, self._result) for size, step in zip(x.dim[:3], x.stride)):
                raise EmulationError("sdpa loads 16 bytes at a time, but a stride is no multiple of that")

    def build_operation_graph(self) -> None:
        self._advance(1)

    def create_execution_plans(self, modes: list[Any]) -> None:
        self._advance(2)

    def deselect_numeric_notes(self, notes: list[Any]) -> None:
        """As in cuDNN, this marks only the plans that have been listed."""
        self._notes.update(notes if self._stage == 3 else ())

    def deselect_workspace_greater_than(self, limit: int) -> None:
        if limit < _WORKSPACE:
            raise cudnnGraphNotSupportedError("every engine needs more workspace")

    def check_support(self) -> None:
        self._advance(3)

    def build_plans(self) -> None:
        self._advance(4)

    def get_workspace_size(self) -> int:
        return _WORKSPACE

    def execute(self, tensor_to_device_buffer: dict[int, int], workspace: int, handle: Handle) -> None:
        addresses = dict(tensor_to_device_buffer)
        if self._stage != 5:
            raise RuntimeError("the graph has no plan")

        def memory(x: Tensor) -> HostArray:
            return tensor_at(addresses[x.uid], x.data_type.value, x.dim, x.stride, _ALIGNMENT)

        def value(x: Tensor) -> HostArray:
            return x.compute(*map(value, x.sources)) if x.compute else memory(x).astype(self._wide, order="C")

        @np.errstate(all="ignore")
        def work() -> None:
            scribble(workspace, _WORKSPACE)
            y = value(self._result)
            if list(y.shape) != list(self._result.dim):
                raise RuntimeError(f"the result is {list(y.shape)}, but was declared as {self._result.dim}")
            memory(self._result)[...] = y

        streams.enqueue(work, handle.stream)

    def _node(self, compute: Callable[..., HostArray], *sources: Tensor) -> Tensor:
        self._tensors.append(Tensor(compute=compute, sources=sources))
        return self._tensors[-1]

    def _product(self, compute: Callable[..., HostArray], *sources: Tensor) -> Tensor:
        def on_any_cores(*values: HostArray) -> HostArray:
            rounds = sources[0].data_type.value == FLOAT32 and numerical_note.TENSOR_CORE not in self._notes
            return compute(*map(as_tf32, values) if rounds else values)

        if len(sources[0].dim) not in (4, 5):
            raise RuntimeError("a convolution has two or three spatial axes")
        return self._node(on_any_cores, *sources)

    def _advance(self, stage: int) -> None:
        if self._stage != stage:
            raise RuntimeError("the steps that build a graph were called out of order")
        self._stage += 1
