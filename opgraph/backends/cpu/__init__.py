"""The NumPy device, and its tuned Numba kernels."""

from opgraph.backends.cpu import argmax, global_pooling, pooling, unique  # noqa: F401
