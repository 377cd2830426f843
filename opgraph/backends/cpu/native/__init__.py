"""Compiles Numba loops to machine code, keeps that on disk, and runs it on a thread pool.

Only `numba_types`, `simd`, `compiler` and `scheduler` import Numba, and only a cold cache imports them.
"""
