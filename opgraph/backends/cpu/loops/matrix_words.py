"""Numbers that the matrix loops share with the kernels that plan them. Imports no Numba."""

TILE_ROWS = 6  # of two vectors each: with their operands, as much as 16 registers hold
CLIP, GELU, GELU_TANH, SILU, HARDSWISH = range(5)
UNGUARDED, NAN_TO_ZERO, BLIND_TO_ZERO = range(3)  # which rows of attention count as zeros
TILE_PIXELS = 4  # of a depthwise convolution
