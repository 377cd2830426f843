"""Where each field lies in the int64 arrays that Python and compiled code share: a task, and a pool's state."""

# A task is a header, and then its loop's arguments. Tasks follow one another in one array.
LOOP, UNITS, CHUNKS, LENGTH, HEADER = range(5)

# What different threads write lies on different cache lines.
LINE = 16
GENERATION, TASK = 0, 1  # counts the tasks handed out; the address of the latest
UNFINISHED, FAULT = LINE, LINE + 1
BUSY = 2 * LINE  # 1 while a caller has the workers
UNCLAIMED = 3 * LINE  # then a line for each thread: the chunks that are left of its share
