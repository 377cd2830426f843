"""The tuned GPU kernels: each module chooses launches at resize for the CUDA source beside it."""

from opgraph.backends.gpu.kernels import (  # noqa: F401
    attend,
    blocks,
    fused,
    fused_products,
    move,
    normalize,
    pool,
    reduce,
    resample,
    rotate,
    unique,
)
