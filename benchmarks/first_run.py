"""One process of a benchmark: `first_run.py ENGINE MODEL FEEDS.npz THREADS`. It imports only that engine.

Prints the clock at its first result, and the process's peak memory in bytes after a few more, or after decoding.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np
import zoo

engine, model, feeds, threads = sys.argv[1], sys.argv[2], dict(np.load(sys.argv[3])), int(sys.argv[4])
if engine == "opgraph":
    import opgraph as og

    executable = og.compile(og.load(model), threads=threads)

    def run(feeds):
        return executable.run(feeds).values()
else:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def run(feeds):
        return session.run(None, feeds)


run(feeds)
first = time.time()
for _ in range(3):
    run(feeds)
if "position_ids" in feeds:
    zoo.decode(run, feeds)
# getrusage would count the parent's memory too.
print(first, 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
