"""Bounds on what a file can ask for. Each is far above what real models need."""

MAX_NESTING = 64  # of function calls and subgraphs, together
MAX_INLINED_NODES = 100_000  # that a model's functions come to, and as many more for each node of the file:
MAX_INLINED_PER_NODE = 100
MAX_JOINED_PARTS = 2**13  # of all the sequences that a model joins, each of which takes a few nodes
MAX_PREFIX = 1000  # characters that the calls around a function's tensor add to its name
MAX_SPARSE_BYTES = 2**31  # of all a model's sparse tensors, once they are dense
