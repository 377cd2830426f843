"""The NumPy device, and its tuned Numba kernels."""
