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
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._run = _Loop(address_of(f"{_SCHEDULER}:run", ("int64", "int64")))
        self._state = (ctypes.c_int64 * (UNCLAIMED + threads * LINE))()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._state))  # a worker may still be reading it as Python exits
        self._arguments = _Pair(0, ctypes.addressof(self._state))
        self._busy = threading.Lock()
        self._asleep: list[threading.Lock] = []
        self._started = False

    def run(self, tasks: int, count: int) -> int:
        """A caller that finds the pool busy does the work alone."""
        if self._threads == 1 or not self._busy.acquire(blocking=False):
            return int(self._run(_Pair(tasks, 0), count, 1, 0))
        try:
            if not self._started:
                self._start()
            while self._asleep:
                self._asleep.pop().release()
            self._arguments[0] = tasks
            return int(self._run(self._arguments, count, self._threads, 0))
        finally:
            self._busy.release()

    def _start(self) -> None:
        self._started = True
        serve = _Loop(address_of(f"{_SCHEDULER}:serve", ("int64",)))
        with contextlib.suppress(RuntimeError):  # if no more threads can start, the rest share the work
            for worker in range(1, self._threads):
                threading.Thread(target=self._work, args=(serve, worker), name=f"opgraph-{worker}", daemon=True).start()

    def _work(self, serve: Callable[..., int], worker: int) -> None:
        arguments, alarm = _Pair(ctypes.addressof(self._state)), threading.Lock()
        alarm.acquire()
        while True:
            serve(arguments, 0, self._threads, worker)
            self._asleep.append(alarm)
            alarm.acquire()


_pools: dict[int, _Pool] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # the child has none of their threads


def run_tasks(tasks: int, count: int, threads: int) -> int:
    """Run `count` tasks from this address. Returns 0, or one more than the number of the task that failed."""
    return (_pools.get(threads) or _pools.setdefault(threads, _Pool(threads))).run(tasks, count)
