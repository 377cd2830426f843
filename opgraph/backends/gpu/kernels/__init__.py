"""The tuned GPU kernels: each module chooses launches at resize for the CUDA source beside it."""

from opgraph.backends.gpu.kernels import fused, normalize, pool, reduce, unique  # noqa: F401
