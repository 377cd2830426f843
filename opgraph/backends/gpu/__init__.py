"""The CuPy device, and the launcher for CUDA source. CuPy is imported only when a GPU is first used."""

from opgraph.backends.gpu.flags import ErrorFlag
from opgraph.backends.gpu.launcher import CudaKernel, cap_grid

__all__ = ["CudaKernel", "ErrorFlag", "cap_grid"]
