"""The thread pool. Its threads are Python's, and hold the GIL only to fall asleep and to wake.

Numba's own pools do not survive a fork or several calling threads, and they fight OpenBLAS's for the cores.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable

from opgraph.backends.cpu.native.layout import LINE, UNCLAIMED
from opgraph.backends.cpu.native.library import address_of

MAX_THREADS = 256
_SCHEDULER = "opgraph.backends.cpu.native.scheduler"
_Loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_Pair = ctypes.c_int64 * 2


class _Pool:
    """Workers that help whoever calls `run`. KeyboardInterrupt may cut any method short, and the next call goes on."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._run = _Loop(address_of(f"{_SCHEDULER}:run", ("int64", "int64")))
        self._state = (ctypes.c_int64 * (UNCLAIMED + threads * LINE))()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))  # a worker may still be reading it as Python exits
        self._state_address = ctypes.addressof(self._state)
        self._vacancies = list(range(threads - 1, 0, -1))  # the workers' numbers that no thread has taken yet
        self._started = threads == 1
        self._asleep: dict[int, threading.Lock] = {}

    def run(self, tasks: int, count: int) -> int:
        if not self._started:
            self._start_workers()
        if self._asleep:
            self._wake_workers()
        return int(self._run(_Pair(tasks, self._state_address), count, self._threads, 0))

    def _start_workers(self) -> None:
        serve = _Loop(address_of(f"{_SCHEDULER}:serve", ("int64",)))
        with contextlib.suppress(RuntimeError):  # if no more threads can start, the rest share the work
            for _ in range(len(self._vacancies)):
                threading.Thread(target=self._work, args=(serve,), name="opgraph-worker", daemon=True).start()
        self._started = True

    def _wake_workers(self) -> None:
        for alarm in list(self._asleep.values()):
            with contextlib.suppress(RuntimeError):  # another caller has just woken it
                alarm.release()

    def _work(self, serve: Callable[..., int]) -> None:
        try:
            worker = self._vacancies.pop()
        except IndexError:  # an interrupt, or two callers at once, started a thread too many
            return
        threading.current_thread().name = f"opgraph-{worker}"
        arguments, alarm = _Pair(self._state_address), threading.Lock()
        alarm.acquire()
        while True:
            serve(arguments, 0, self._threads, worker)
            self._asleep[worker] = alarm
            alarm.acquire()
            del self._asleep[worker]


_pools: dict[int, _Pool] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # the child has none of their threads


def run_tasks(tasks: int, count: int, threads: int) -> int:
    """Runs `count` tasks from this address. Returns 0, or one more than the number of the task that failed."""
    return (_pools.get(threads) or _pools.setdefault(threads, _Pool(threads))).run(tasks, count)
