"""Holds NumPy's BLAS to a run's threads."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any


class BlasLimits:
    """BLAS has one limit for the whole process. While kernels overlap it is their least, and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limits: list[int] = []
        self._original: list[int] = []

    def add(self, threads: int) -> None:
        with self._lock:
            if not self._limits:
                self._original = [library.num_threads for library in self._libraries]
            self._limits.append(threads)
            self._apply()

    def remove(self, threads: int) -> None:
        with self._lock:
            if threads in self._limits:  # unless a kernel has forked
                self._limits.remove(threads)
                self._apply()

    def after_fork(self) -> None:
        """The other threads' runs do not go on in a child."""
        self._lock = threading.Lock()
        if self._limits:
            self._limits.clear()
            self._apply()

    @functools.cached_property
    def _libraries(self) -> list[Any]:
        from threadpoolctl import ThreadpoolController  # it takes milliseconds to find them

        return list(ThreadpoolController().select(user_api="blas").lib_controllers)

    def _apply(self) -> None:
        for library, original in zip(self._libraries, self._original):
            library.set_num_threads(min([original, *self._limits]))


BLAS_LIMITS = BlasLimits()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=BLAS_LIMITS.after_fork)
