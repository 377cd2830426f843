"""The Numba loops of the tuned kernels. They are imported only to be compiled."""
