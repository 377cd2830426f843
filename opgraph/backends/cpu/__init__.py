"""The NumPy device, and its tuned Numba kernels."""

from opgraph.backends.cpu import (  # noqa: F401
    argmax,
    attention,
    channels_last,
    convolution,
    fused,
    global_pooling,
    matrix,
    moving,
    narrow,
    normalization,
    pooling,
    resampling,
    rotary,
    unique,
    winograd,
)
