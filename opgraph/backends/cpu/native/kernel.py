"""The base of the tuned kernels: `plan` says which compiled loops to run, and on what."""

from __future__ import annotations

import array
import contextlib
import copy
import ctypes
import functools
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import attrs
import numpy as np

from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.layout import HEADER
from opgraph.backends.cpu.native.library import address_of
from opgraph.backends.cpu.native.pool import MAX_THREADS, run_tasks
from opgraph.backends.device import Array, HostArray, Stream
from opgraph.backends.kernel import SMALL_TENSOR, Decline, Join, KernelMod, TensorInfo
from opgraph.backends.registration import TUNED, register_kernel
from opgraph.backends.sampling import sample_operands
from opgraph.dims import symbols_of
from opgraph.dtypes import FLOAT16, FLOAT32, DType, DTypeLike
from opgraph.errors import KernelError, OpGraphError
from opgraph.ir import TensorType

_LOOPS = "opgraph.backends.cpu.loops"
_CHUNK_COST = 1 << 14  # in elements touched: enough to be worth handing to another thread
_CHUNKS_PER_THREAD = 8

# An array's address is its first field, in NumPy's ABI. Reading that takes a tenth of the time of `ctypes.data`.
_DATA_FIELD, _word_at = object.__basicsize__, ctypes.c_ssize_t.from_address

PACKED = TensorInfo(FLOAT32)  # as an argument: the weights that the kernel packed

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def numba_kernel(
    *ops: str, dtypes: Sequence[DTypeLike | Sequence[DTypeLike]] | None = None
) -> Callable[[_Kernel], _Kernel]:
    return register_kernel(ops, device="cpu", dtypes=dtypes, priority=TUNED, name="numba")


@attrs.frozen
class Static:
    """An argument that the loop is compiled for, one value at a time. Sizes are never static."""

    value: int


@attrs.define(eq=False)
class Task:
    """`loop(start, stop, worker, *arguments)`, for ranges that cover `units` independent pieces of work.

    An argument is an input, an output, scratch, `PACKED`, a table, a number, or `Static`.
    """

    loop: str  # "module:function", within the loops package
    units: int
    cost: int  # of all the units, in elements touched
    arguments: Sequence[Any]
    fault: str = ""  # what it means if the loop returns other than 0
    source: str = ""  # of the loop's module, if that is generated


class NativeKernel(KernelMod):
    """A kernel made of compiled loops. It declines if all its tensors have fewer elements than `smallest`."""

    __opgraph_keeps_constants__ = False
    smallest = SMALL_TENSOR
    packed_dtype = FLOAT32  # as which the loops read what `packed` returns
    inputs: Sequence[TensorInfo]  # what `plan` got, for the methods that it calls
    is_layer: ClassVar[bool] = False  # in a graph of many nodes it takes any size, since its array kernel is many calls

    def plan(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Sequence[Task]:
        """The tasks for these operands. It must not look at their `data`, since equal layers share the answer."""
        raise NotImplementedError

    def scratch(self, dtype: DType, *shape: int) -> TensorInfo:
        """For `plan`: workspace."""
        self._scratch.append(TensorInfo(dtype, shape))
        return self._scratch[-1]

    def scratch_each(self, dtype: DType, size: int) -> tuple[TensorInfo, int]:
        """For `plan`: workspace for each worker, and the distance from one's to the next's."""
        pitch = round_up(size, 64)
        return self.scratch(dtype, pitch * self.workers), pitch

    @property
    def workers(self) -> int:
        return min(self.threads, MAX_THREADS)

    def packed(self, inputs: Sequence[Array]) -> HostArray | None:
        """The array that `PACKED` stands for in this kernel's tasks."""
        return None

    def init(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        if self.forced or (self.is_layer and self.among_many):
            self.smallest = 0

    def warm_up(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> None:
        """Lay out tasks for sample sizes, which compiles their loops."""
        run_tasks(0, 0, self.workers)  # the pool has compiled code too
        trial, operands = copy.copy(self), (*inputs, *outputs)
        if any(x and symbols_of(*x.shape or ()) for x in operands):
            trial.forced, trial.smallest = True, 0  # small samples stand for larger ones
        for sample in sample_operands(operands):
            # Requirements are not known here, so a sample may be no valid problem.
            with contextlib.suppress(Decline, ArithmeticError, LookupError, ValueError, OpGraphError):
                trial._lay_out(sample[: len(inputs)], sample[len(inputs) :])

    def resize(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Sequence[TensorType]:
        self._layout = layout = self._lay_out(inputs, outputs)
        self.__opgraph_join__ = layout.join
        return layout.workspace

    def launch(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> None:
        self.prepare(inputs, workspace, outputs)()

    def bind(
        self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array], stream: Stream
    ) -> Callable[[], object]:
        return self.prepare(inputs, workspace, outputs)

    def prepare(self, inputs: Sequence[Array], workspace: Sequence[Array], outputs: Sequence[Array]) -> NativeCall:
        layout = self._layout
        arrays: list[Array] = [*inputs, *workspace, *outputs, self.packed(inputs)]
        words = layout.words[:]
        for word, place in layout.holes:
            words[word] = _word_at(id(arrays[place]) + _DATA_FIELD).value
        return NativeCall(words, layout.faults, layout.threads, (arrays, layout))

    def _lay_out(self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> _Layout:
        if self.smallest and max([math.prod(x.shape or ()) for x in (*inputs, *outputs) if x]) < self.smallest:
            raise Decline("the tensors are too small to be worth compiling for")
        if any(x and x.dtype is FLOAT16 for x in inputs) and not host().converts_float16:
            raise Decline("this processor cannot convert float16")
        # Tasks name their operands by identity, and equal ones come as one object.
        self.inputs = inputs = [x and TensorInfo(x.dtype, x.shape, x.data) for x in inputs]
        outputs = [TensorInfo(y.dtype, y.shape) for y in outputs]
        self._scratch: list[TensorInfo] = []
        tasks, workers = self.plan(inputs, outputs), self.workers
        layout = _Layout([TensorType(x.dtype, x.shape) for x in self._scratch], [], [], array.array("q"), [])
        operands = [*inputs, *self._scratch, *outputs, PACKED]
        for task in tasks:
            if task.units:
                layout.add(task, operands, workers, self.packed_dtype)
        # A task that can fail stays by itself, so that its node gets the blame.
        layout.join = None if any(layout.faults) or type(self).bind is not NativeKernel.bind else _join
        return layout


@attrs.define(eq=False)
class _Layout:
    """A kernel's tasks as words, with holes for the operands' addresses."""

    workspace: Sequence[TensorType]
    faults: list[str]  # one for each task
    tables: list[HostArray]  # kept alive, since the words point into them
    words: array.array[int]
    holes: list[tuple[int, int]]  # (word, operand): addresses that only a launch knows
    threads: int = 1
    join: Join | None = None

    def add(self, task: Task, operands: Sequence[TensorInfo], workers: int, packed_dtype: DType) -> None:
        """Append a task's words. Each argument is one word, and its kind is part of what the loop is compiled for."""
        kinds, values, first = list[str | int](), list[int](), len(self.words) + HEADER
        for argument in task.arguments:
            kind: str | int
            if isinstance(argument, int):
                kind, value = "int", argument
            elif type(argument) is TensorInfo:
                kind, value = _name(packed_dtype if argument is PACKED else argument.dtype), 0
                self.holes.append((first + len(values), operands.index(argument)))
            elif type(argument) is np.ndarray:
                kind, value = _name(argument.dtype), _word_at(id(argument) + _DATA_FIELD).value
                self.tables.append(argument)
            elif type(argument) is Static:
                kind = value = int(argument.value)
            else:
                kind, value = "float", struct.unpack("q", struct.pack("d", argument))[0]
            kinds.append(kind)
            values.append(value)
        most = min(task.units, task.cost // _CHUNK_COST, workers * _CHUNKS_PER_THREAD)
        chunks = max(most - most % workers if most > workers else most, 1)
        self.threads = workers if chunks > 1 else self.threads
        address = address_of(f"{_LOOPS}.{task.loop}", tuple(kinds), task.source)
        self.words.extend([address, task.units, chunks, HEADER + len(values), *values])
        self.faults.append(task.fault)


@attrs.define(eq=False)
class NativeCall:
    """Tasks whose addresses are all filled in."""

    words: array.array[int]
    faults: Sequence[str]
    threads: int
    owners: object  # of all that the words point into

    def __call__(self) -> None:
        if failed := run_tasks(self.words.buffer_info()[0], len(self.faults), self.threads):
            raise KernelError(self.faults[failed - 1])


def _join(calls: Sequence[NativeCall]) -> NativeCall:
    words, faults, threads = array.array("q"), list[str](), 1
    for call in calls:
        words += call.words
        faults += call.faults
        threads = call.threads if call.threads > threads else threads
    return NativeCall(words, faults, threads, calls)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def strides_of(shape: Sequence[int]) -> list[int]:
    """In elements."""
    return [*itertools.accumulate(shape[:0:-1], operator.mul, initial=1)][::-1] if shape else []


@functools.cache
def _name(dtype: DType) -> str:
    return str(dtype.type.__name__) if dtype.kind not in "iu" else f"{'u' * (dtype.kind == 'u')}int{8 * dtype.itemsize}"
