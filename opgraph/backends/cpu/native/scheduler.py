"""The compiled half of the thread pool: handing out chunks of a task, and waiting for the next.

Each thread owns a run of neighbouring chunks, and takes from the others when its own are gone. A chunk is claimed
before its task is read, and a task outlives its chunks, so no thread can act on a stale one.
"""

from __future__ import annotations

import os
from typing import Any

from llvmlite import ir
from numba import types

from opgraph.backends.cpu.native.host import host
from opgraph.backends.cpu.native.layout import (
    BUSY,
    CHUNKS,
    FAULT,
    GENERATION,
    HEADER,
    LENGTH,
    LINE,
    LOOP,
    TASK,
    UNCLAIMED,
    UNFINISHED,
    UNITS,
)
from opgraph.backends.cpu.native.numba_types import I32, I64, Pointer, address
from opgraph.backends.cpu.native.simd import Function, Ptr, builtin, call_llvm, inline, loop

_SPINS = 1 << 17  # a few milliseconds: long enough to bridge the planning of a new shape


@builtin
def _read(words: Any, index: Any) -> Any:
    return types.int64, lambda c, b, s, args: b.load_atomic(address(c, b, s, args), "acquire", 8)


@builtin
def _fetch_add(words: Any, index: Any, value: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, args: Any) -> Any:
        return b.atomic_rmw("add", address(c, b, s, args), c.cast(b, args[2], value, types.int64), "acq_rel")

    return types.int64, emit


@builtin
def _replace(words: Any, index: Any, old: Any, new: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, args: Any) -> Any:
        return b.extract_value(b.cmpxchg(address(c, b, s, args), args[2], args[3], "acq_rel", "acquire"), 1)

    return types.boolean, emit


def _instruction(name: str, result: Any, exists: bool) -> Function:
    def emit(context: Any, builder: Any, *_: Any) -> Any:
        if exists:
            call_llvm(builder, name, result)
        return context.get_dummy_value()

    @builtin
    def instruction() -> Any:
        return types.none, emit

    return instruction


_pause = _instruction("llvm.x86.sse2.pause", ir.VoidType(), host().is_x86)
_yield = _instruction("sched_yield", I32, os.name == "posix")


@inline
def _wait(spins: int) -> int:
    """Does one turn of a busy wait. Now and then it yields, as the thread waited for may need this very core."""
    if spins % 128 == 127:
        _yield()
    else:
        _pause()
    return spins + 1


@builtin
def _words_at(word: Any) -> Any:
    return Pointer("int64"), lambda c, b, s, args: b.inttoptr(args[0], I64.as_pointer())


@builtin
def _address_of(words: Any) -> Any:
    return types.int64, lambda c, b, s, args: b.ptrtoint(args[0], I64)


@builtin
def _call(function: Any, arguments: Any, start: Any, stop: Any, worker: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = ir.FunctionType(I64, [I64.as_pointer(), I64, I64, I64]).as_pointer()
        numbers = [context.cast(builder, v, t, types.int64) for v, t in zip(args[2:], signature.args[2:])]
        return builder.call(builder.inttoptr(args[0], pointer), [args[1], *numbers])

    return types.int64, emit


@inline
def _drain(state: Ptr, threads: int, worker: int) -> None:
    """Claims and runs chunks until none is left: this worker's own first, and then the others'."""
    for turn in range(threads):
        owner = (worker + turn) % threads
        left = _read(state, UNCLAIMED + owner * LINE)
        while left > 0:
            if _replace(state, UNCLAIMED + owner * LINE, left, left - 1):
                task = _words_at(state[TASK])
                chunks, units = task[CHUNKS], task[UNITS]
                chunk = (owner + 1) * chunks // threads - left
                if _call(task[LOOP], task + HEADER, chunk * units // chunks, (chunk + 1) * units // chunks, worker):
                    _fetch_add(state, FAULT, 1)
                _fetch_add(state, UNFINISHED, -1)
            left = _read(state, UNCLAIMED + owner * LINE)


@loop
def run(count: int, threads: int, _: int, task: Ptr, state: Ptr) -> int:
    """Runs tasks in turn. Returns 0, or one more than the number of the task that reported a fault.

    A caller that finds the pool busy works alone. The pool is taken and given back here, where Ctrl-C cannot strike.
    """
    has_pool, failed = threads > 1 and _replace(state, BUSY, 0, 1), 0
    for number in range(count):
        chunks = task[CHUNKS]
        if not has_pool or chunks == 1:
            fault = _call(task[LOOP], task + HEADER, 0, task[UNITS], 0)
        else:
            state[TASK], state[UNFINISHED], state[FAULT] = _address_of(task), chunks, 0
            for owner in range(threads):
                share = (owner + 1) * chunks // threads - owner * chunks // threads
                _fetch_add(state, UNCLAIMED + owner * LINE, share)
            _fetch_add(state, GENERATION, 1)
            _drain(state, threads, 0)
            spins = 0
            while _read(state, UNFINISHED):
                spins = _wait(spins)
            fault = state[FAULT]
        if fault:
            failed = number + 1
            break
        task += task[LENGTH]
    if has_pool:
        _fetch_add(state, BUSY, -1)
    return failed


@loop
def serve(_: int, threads: int, worker: int, state: Ptr) -> int:
    """Helps with each task that comes, and returns when none has come for a while."""
    seen, spins = -1, 0
    while spins < _SPINS:
        generation = _read(state, GENERATION)
        if generation != seen:
            _drain(state, threads, worker)
            seen, spins = generation, 0
        spins = _wait(spins)
    return 0
