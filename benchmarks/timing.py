"""How every benchmark here times its contenders."""

import argparse
import math
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from opgraph.cli.timing import race  # noqa: F401


def geometric_mean(ratios):
    return math.prod(ratios) ** (1 / len(ratios))


def processor():
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    return names[0] if names else platform.processor()


def chosen_rows(titles, description):
    """The pairs of a title and a count of threads that the command line asks for. Prints the processor's name."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], metavar="NAME")
    parser.add_argument("--threads", type=int, nargs="+", default=[2, 1])
    arguments = parser.parse_args()
    chosen = [title for title in titles if any(name.lower() in title.lower() for name in arguments.names)]
    if not chosen:
        parser.error(f"no row matches; the rows are: {'; '.join(titles)}")
    print(f"{processor()}\n")
    return [(title, threads) for title in chosen for threads in arguments.threads]


def process(engine, path, feeds, threads, cold=False):
    """The seconds from its start to its first result, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "feeds.npz"), **feeds)
        script = Path(__file__).with_name("first_run.py")
        command = [sys.executable, script, engine, path, file, str(threads)]
        environment = os.environ | ({"OPGRAPH_CACHE_DIR": folder} if cold else {})
        start = time.time()
        first, peak = map(float, subprocess.check_output(command, env=environment).split())
    return first - start, peak / 1e6


def warm_processes(path, feeds, threads, rounds):
    """The medians of `process` for opgraph and onnxruntime, after a round that fills the caches."""
    samples = [[process(e, path, feeds, threads) for e in ("opgraph", "onnxruntime")] for _ in range(1 + rounds)]
    return np.median(samples[1:], axis=0).T


def onnxruntime_session(model, threads):
    """With all its optimisations."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    source = model if isinstance(model, str) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def onnx_model(nodes, feeds, outputs, initializers=()):
    import onnx
    from onnx import helper

    inputs = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()
    ]
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
