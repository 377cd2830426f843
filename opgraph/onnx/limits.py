"""Bounds on what a file can ask for. Each is far above what real models need."""

MAX_NESTING = 64  # of function calls and subgraphs, together
MAX_INLINED_NODES = 1_000_000  # that a model's functions come to
MAX_SPARSE_BYTES = 2**31  # of all a model's sparse tensors, once they are dense
