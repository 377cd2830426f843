"""Sparsemax without sorting: raise the threshold until no more entries fall below it."""

import numba
import numpy as np


@numba.njit(cache=True, nogil=True)
def sparsemax(x, y):
    """Along the middle one of three axes."""
    for i in range(x.shape[0]):
        for j in range(x.shape[2]):
            _row(x[i, :, j], y[i, :, j])


@numba.njit(cache=True, nogil=True)
def _row(x, y):
    best = -np.inf
    for value in x:
        best = np.maximum(best, np.float64(value))  # which keeps a NaN
    if not np.isfinite(best):
        y[:] = np.nan
        return
    threshold, before = -1.0, x.size + 1  # counted from the best, whose share is at most 1
    while True:
        total, count = 0.0, 0
        for value in x:
            if value - best > threshold:
                total += value - best
                count += 1
        if count >= before:
            break
        threshold, before = (total - 1) / count, count
    for k in range(x.size):
        y[k] = max(x[k] - best - threshold, 0.0)
