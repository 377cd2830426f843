"""The tuned GPU kernels: each module chooses launches at resize for the CUDA source beside it."""

from opgraph.backends.gpu.kernels import fused, fused_products, normalize, pool, reduce, unique  # noqa: F401
