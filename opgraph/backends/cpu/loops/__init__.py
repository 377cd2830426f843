"""The Numba loops of the tuned kernels. They are imported only to be compiled.

A loop does the *units* of work from `start` to `stop`. Units are independent, so threads share them out.
"""
