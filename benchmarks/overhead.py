"""What opgraph costs beside the kernels: a node, a run, building a graph, and new shapes."""

import gc
import itertools
import os
import resource
import statistics
import tempfile
import time
import timeit

import numpy as np
from onnx.helper import make_node
from timing import onnx_model, onnxruntime_session, processor, race

import opgraph as og
from opgraph import ops

FEEDS = {"x": np.linspace(-1, 1, 4, dtype="float32"), "w": np.full(4, 0.5, "float32")}
CYCLE = ("Add", "Mul", "Relu", "Sub")


def chain(length, size=4):
    g = og.Graph()
    x, w = (g.input(name, "float32", (size,)) for name in FEEDS)
    for i in range(length):
        op = CYCLE[i % len(CYCLE)]
        x = g.apply(op, x) if op == "Relu" else g.apply(op, x, w)
    g.output(y=x)
    return g


def race_chain(length):
    names = ["x", *(f"v{i}" for i in range(length))]
    kinds = [CYCLE[i % len(CYCLE)] for i in range(length)]
    nodes = [make_node(op, [a] if op == "Relu" else [a, "w"], [b]) for op, a, b in zip(kinds, names, names[1:])]
    session = onnxruntime_session(onnx_model(nodes, FEEDS, names[-1:]), threads=2)
    exe, plain = og.compile(chain(length), threads=2), og.compile(chain(length), tuned=False)
    for ours in (exe, plain):
        np.testing.assert_allclose(ours.run(FEEDS)["y"], session.run(None, FEEDS)[0], 1e-6)
    calls = {"opgraph": lambda: exe.run(FEEDS), "tuned=False": lambda: plain.run(FEEDS)}
    return race({**calls, "onnxruntime": lambda: session.run(None, FEEDS)}, rounds=15)


def show(title, times, per=1):
    print(f"{title}: " + ", ".join(f"{name} {seconds / per * 1e6:.2f} us" for name, seconds in times.items()))


def seconds_to_build(length):
    gc.collect()
    start = time.perf_counter()
    graph = chain(length, "N")
    seconds = time.perf_counter() - start
    del graph  # freeing it is no part of building it
    return seconds


def peak_megabytes_over_shapes():
    g = og.Graph()
    g.output(y=ops.Unique()(g.input("x", "int64[N]") * 3)[0] + 1)
    exe, data, peaks = og.compile(g), np.arange(20_000), []
    for count, size in enumerate(np.random.default_rng(0).permutation(10_000) + 10_000, 1):
        exe.run({"x": data[:size]})
        if count in (1000, 10_000):
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return peaks


def sizes_behind_data(length=400):
    """The seconds of a run at a new size and at a repeated one, with `length` small nodes behind a NonZero."""
    g = og.Graph()
    y = ops.Cast(to="float32")(ops.NonZero()(g.input("x", "bool[N]")))
    for _ in range(length // 2):
        y = ops.Transpose()(ops.Softmax()(y))
    g.output(y=y)
    with tempfile.TemporaryDirectory() as folder:
        og.save(g, path := os.path.join(folder, "model.onnx"))
        session = onnxruntime_session(path, threads=1)
    exe, samples = og.compile(g, threads=1), {}
    runs = {"opgraph": lambda feeds: exe.run(feeds)["y"], "onnxruntime": lambda feeds: session.run(None, feeds)[0]}
    for count in range(2, 64):
        feeds, results = {"x": np.arange(64) < count}, []
        for (name, run), size in itertools.product(runs.items(), ("new", "repeated")):
            start = time.perf_counter()
            results.append(run(feeds))
            samples.setdefault(f"{name} {size}", []).append(time.perf_counter() - start)
        np.testing.assert_allclose(results[0], results[-1], 1e-5)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def main():
    print(processor())
    print("Peak memory after 1,000 and 10,000 shapes: {:.1f} MB, {:.1f} MB".format(*peak_megabytes_over_shapes()))
    show("A node, in a chain of 1,000", race_chain(1000), per=1000)
    show("A run of one node", race_chain(1))
    show("400 nodes behind a size that depends on data", sizes_behind_data())
    x, w = FEEDS.values()
    add, search, matrix = ops.Add(), ops.ArgMaxWithValue(axis=1), np.eye(3)
    calls = {"add(x, w)": lambda: add(x, w), "ops.Relu()(x)": lambda: ops.Relu()(x), "argmax": lambda: search(matrix)}
    show("A direct call", race(calls, rounds=15))
    one = og.compile(chain(1), threads=2)
    busy = {
        name: min(timeit.repeat(call, number=20_000)) for name, call in {"run": lambda: one.run(FEEDS), **calls}.items()
    }
    show("The same in a busy loop, best of 5", busy, per=20_000)
    pairs = [(seconds_to_build(10_000), seconds_to_build(100_000)) for _ in range(9)]
    for summary in (statistics.median, min):
        small, large = map(summary, zip(*pairs))
        print(f"Building, {summary.__name__}: 10,000 nodes {small:.2f} s, 100,000 {large:.2f} s ({large / small:.1f}x)")


if __name__ == "__main__":
    main()
