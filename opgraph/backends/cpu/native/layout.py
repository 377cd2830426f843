"""The words of a task, and of a pool's shared state. Python writes them, and compiled code reads them."""

# A task is a header, and then its loop's arguments. Tasks follow one another in one array.
LOOP, UNITS, CHUNKS, LENGTH, HEADER = range(5)

# What different threads write lies on different cache lines.
LINE = 16
GENERATION, TASK = 0, 1  # counts the tasks handed out; the address of the latest
UNFINISHED, FAULT = LINE, LINE + 1
UNCLAIMED = 2 * LINE  # then a line for each thread: the chunks that are left of its share
