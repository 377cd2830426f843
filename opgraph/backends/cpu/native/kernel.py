"""The base of the tuned kernels: `plan` says which compiled loops to run, and on what."""

from __future__ import annotations

import array
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import attrs
import numpy as np

from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.layout import HEADER
from opgraph.backends.cpu.native.library import address_of
from opgraph.backends.cpu.native.pool import MAX_THREADS, run_tasks
from opgraph.backends.device import Array, Stream
from opgraph.backends.kernel import Decline, JoinableCall, KernelMod, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.dtypes import FLOAT16, DType, DTypeLike
from opgraph.errors import KernelError
from opgraph.ir import TensorType

_LOOPS = "opgraph.backends.cpu.loops"
_SMALL = 1 << 12  # elements; below this, NumPy is done before a loop could be loaded
_CHUNK_COST = 1 << 14  # in elements touched: enough to be worth handing to another thread
_CHUNKS_PER_THREAD = 8

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def numba_kernel(
    *ops: str, dtypes: Sequence[DTypeLike | Sequence[DTypeLike]] | None = None
) -> Callable[[_Kernel], _Kernel]:
    return register_kernel(ops, device="cpu", dtypes=dtypes, priority=TUNED, name="numba")


@attrs.frozen
class Static:
    """An argument that the loop is compiled for, one value at a time. Sizes are never static."""

    value: int


@attrs.frozen(eq=False)
class Task:
    """`loop(start, stop, worker, *arguments)`, for ranges that cover `units` independent pieces of work.

    An argument is an input, an output, scratch, an array that never changes, a number, or `Static`.
    """

    loop: str  # "module:function", within the loops package
    units: int
    cost: int  # of all the units, in elements touched
    arguments: Sequence[Any]
    fault: str = ""  # what it means if the loop returns other than 0
    source: str = ""  # of the loop's module, if that is generated


class NativeKernel(KernelMod):
    smallest: ClassVar[int] = _SMALL

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Sequence[Task]:
        raise NotImplementedError

    def scratch(self, dtype: DType, size: int) -> TensorInfo:
        """For `plan`: workspace."""
        self._scratch.append(TensorInfo(dtype, (size,)))
        return self._scratch[-1]

    def scratch_each(self, dtype: DType, size: int) -> tuple[TensorInfo, int]:
        """For `plan`: workspace for each worker, and the distance from one's to the next's."""
        pitch = round_up(size, 64)
        return self.scratch(dtype, pitch * self.workers), pitch

    @property
    def workers(self) -> int:
        return min(self.threads, MAX_THREADS)

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> list[TensorType]:
        if not self.forced and max(x.size for x in (*inputs, *outputs) if x and x.shape is not None) < self.smallest:
            raise Decline("the tensors are too small to be worth compiling for")
        if any(x and x.dtype == FLOAT16 for x in inputs) and not host().converts_float16:
            raise Decline("this processor cannot convert float16")
        self._scratch: list[TensorInfo] = []
        self._tasks = [task for task in self.plan(inputs, outputs) if task.units]  # also keeps their arrays alive
        places = {id(x): place for place, x in enumerate((*inputs, *self._scratch, *outputs))}
        self._words = array.array("q")
        self._holes: list[tuple[int, int]] = []  # (word, place): addresses that only a launch knows
        self._parallel = False
        for task in self._tasks:
            self._encode(task, places)
        return [TensorType(x.dtype, x.shape) for x in self._scratch]

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        self.prepare(inputs, workspace, outputs)()

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        return self.prepare(inputs, workspace, outputs)

    def prepare(self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array]) -> NativeCall:
        arrays, words = [*inputs, *workspace, *outputs], self._words[:]
        for word, place in self._holes:
            words[word] = arrays[place].ctypes.data
        return NativeCall(words, self._tasks[:], self.workers if self._parallel else 1, arrays)

    def _encode(self, task: Task, places: dict[int, int]) -> None:
        kinds: list[str | int] = []
        values: list[int] = []
        for argument in task.arguments:
            kind, value = _describe(argument)
            if type(argument) is TensorInfo:
                self._holes.append((len(self._words) + HEADER + len(values), places[id(argument)]))
            kinds.append(kind)
            values.append(value)
        most = min(task.units, task.cost // _CHUNK_COST, self.workers * _CHUNKS_PER_THREAD)
        chunks = max(most - most % self.workers if most > self.workers else most, 1)
        self._parallel |= chunks > 1
        address = address_of(f"{_LOOPS}.{task.loop}", tuple(kinds), task.source)
        self._words.extend([address, task.units, chunks, HEADER + len(values)])
        self._words.extend(values)


@attrs.define(eq=False)
class NativeCall(JoinableCall):
    """Tasks whose addresses are all filled in."""

    words: array.array[int]
    tasks: list[Task]
    threads: int
    arrays: list[Array]  # kept alive, since the words point into them

    def absorb(self, later: object) -> bool:
        """A task that can fail stays by itself, so that its node gets the blame."""
        if not isinstance(later, NativeCall) or any(task.fault for task in (*self.tasks[-1:], *later.tasks)):
            return False
        self.words += later.words
        self.tasks += later.tasks
        self.arrays += later.arrays
        self.threads = max(self.threads, later.threads)
        return True

    def __call__(self) -> None:
        if failed := run_tasks(self.words.buffer_info()[0], len(self.tasks), self.threads):
            raise KernelError(self.tasks[failed - 1].fault)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def strides_of(shape: Sequence[int]) -> list[int]:
    """In elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _describe(argument: Any) -> tuple[str | int, int]:
    """An argument's kind, and its word."""
    if isinstance(argument, int):
        return "int", argument
    if isinstance(argument, TensorInfo):
        return _name(argument.dtype), 0
    if isinstance(argument, np.ndarray):
        return _name(argument.dtype), argument.ctypes.data
    if isinstance(argument, Static):
        return int(argument.value), int(argument.value)
    return "float", struct.unpack("q", struct.pack("d", argument))[0]


def _name(dtype: DType) -> str:
    return str(dtype.type.__name__) if dtype.kind not in "iu" else f"{'u' * (dtype.kind == 'u')}int{8 * dtype.itemsize}"
