"""Whole models in float32, beside onnxruntime with all its optimisations and PyTorch eager.

    python benchmarks/models.py [NAME ...] [--threads 2 1]

A name picks the rows whose titles contain it, as in `minilm`, `resnet`, `start` or `memory`. Memory needs Linux.
"""

import functools
import statistics
import time
from pathlib import Path

import numpy as np
import onnx
import torch
import zoo
from onnx import helper, numpy_helper
from timing import chosen_rows, onnx_model, onnxruntime_session, process, race, warm_processes

import opgraph as og
from opgraph.backends.cpu.native import library

TOLERANCE = 1e-4
ENGINES = ("opgraph", "onnxruntime", "PyTorch")
TINY_LLAMA = Path(__file__).parents[1] / "tests" / "data" / "models" / "llama_past_ts18.onnx"

module = functools.lru_cache(maxsize=1)(zoo.module)


def engines(model, eager, threads):
    """Functions from feeds to a list of arrays."""
    executable, session = og.compile(og.load(model), threads=threads), onnxruntime_session(model, threads)

    @torch.inference_mode()
    def pytorch(feeds):
        return [y.numpy() for y in eager(*map(torch.from_numpy, feeds.values()))]

    torch.set_num_threads(threads)
    return {
        "opgraph": lambda feeds: list(executable.run(feeds).values()),
        "onnxruntime": functools.partial(session.run, None),
        "PyTorch": pytorch,
    }


def speed(contenders, per=1, rounds=7):
    expected = contenders["onnxruntime"]()
    for name in contenders.keys() - {"onnxruntime"}:
        for result, wanted in zip(contenders[name](), expected, strict=True):
            assert result.shape == wanted.shape, f"{name} gave the shape {result.shape}, not {wanted.shape}"
            error = np.linalg.norm((result - wanted).astype("float64")) / np.linalg.norm(wanted.astype("float64"))
            assert error <= TOLERANCE, f"{name} differs from onnxruntime by {error:.1e}"
    seconds = race(contenders, rounds, seconds=0.3)
    ratio = seconds["onnxruntime"] / seconds["opgraph"]
    times = [f"{seconds[name] / per * 1e3:.2f} ms" if name in seconds else "" for name in ENGINES]
    return *times, f"{ratio:.2f}x"


def forward(name, feeds, threads):
    runs = engines(zoo.onnx_file(name), module(name), threads)
    return speed({engine: functools.partial(run, feeds) for engine, run in runs.items()})


def decoding(threads):
    runs, feeds = engines(zoo.onnx_file("gpt2"), module("gpt2"), threads), zoo.decoding_feeds("gpt2")
    return speed({engine: functools.partial(zoo.decode, run, feeds) for engine, run in runs.items()}, zoo.DECODED, 5)


def tiny_decoding(threads):
    """A model so small that planning for each token's new shapes is most of the work."""
    model, rng, tokens = onnx.load(TINY_LLAMA), np.random.default_rng(0), 200
    executable, session = og.compile(og.load(model), threads=threads), onnxruntime_session(model, threads)
    names = [value.name for value in model.graph.input]
    prompt = [rng.standard_normal((1, 2, 8, 8), "float32") for _ in names[2:]]
    masks = [np.ones((1, 9 + token), "int64") for token in range(tokens)]

    def decode(run):
        cache, ids = prompt, np.array([[7]])
        for mask in masks:
            logits, *cache = run(dict(zip(names, [ids, mask, *cache])))
        return [logits, *cache]

    runs = {
        "opgraph": lambda feeds: executable.run(feeds).values(),
        "onnxruntime": functools.partial(session.run, None),
    }
    return speed({engine: functools.partial(decode, run) for engine, run in runs.items()}, tokens)


def chain(threads):
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal(1 << 24, "float32") for name in "xy"}
    steps = ["Mul x y a", "Add a half b", "Relu b c", "Sub c x d", "Tanh d e", "Mul e y f", "Abs f g", "Add g x z"]
    nodes = [helper.make_node(op, inputs, [output]) for op, *inputs, output in map(str.split, steps)]
    model = onnx_model(nodes, feeds, ["z"], [numpy_helper.from_array(np.array(0.5, "float32"), "half")])
    runs = engines(model, lambda x, y: [(((x * y + 0.5).relu() - x).tanh() * y).abs() + x], threads)
    return speed({engine: functools.partial(run, feeds) for engine, run in runs.items()})


def new_length(start, lengths, threads):
    """After a run at `start`, what the first run at each length takes beyond the runs after it."""
    runs, extras = engines(zoo.onnx_file("minilm"), module("minilm"), threads), {}
    for engine, run in runs.items():
        run(zoo.token_feeds(1, start))
        loops, extras[engine] = len(library._addresses), []
        for length in lengths:
            feeds = zoo.token_feeds(1, length)
            first, *later = (elapsed(run, feeds) for _ in range(6))
            extras[engine].append(first - statistics.median(later))
        if engine == "opgraph":
            compiles = len(library._addresses) - loops
    medians = [statistics.median(seconds) * 1e3 for seconds in extras.values()]
    return *(f"{ms:+.2f} ms" for ms in medians), f"{compiles} compiles"


def elapsed(run, feeds):
    start = time.perf_counter()
    run(feeds)
    return time.perf_counter() - start


def warm_start(threads):
    ours, theirs = warm_processes(zoo.onnx_file("minilm"), zoo.token_feeds(1, 128), threads, rounds=3)[0]
    return f"{ours:.2f} s", f"{theirs:.2f} s", "", f"{ours / theirs:.1f}x as long"


def cold_start(threads):
    seconds, _ = process("opgraph", zoo.onnx_file("minilm"), zoo.token_feeds(1, 128), threads, cold=True)
    return f"{seconds:.1f} s", "", "", ""


def memory(name, feeds, threads):
    ours, theirs = warm_processes(zoo.onnx_file(name), feeds, threads, rounds=1)[1]
    return f"{ours:.0f} MB", f"{theirs:.0f} MB", "", f"{ours - theirs:+.0f} MB"


ROWS = {
    **{
        f"MiniLM {batch}x{length}": functools.partial(forward, "minilm", zoo.token_feeds(batch, length))
        for batch, length in [(1, 16), (1, 128), (8, 128)]
    },
    "MiniLM at a new length, after a longer one": functools.partial(new_length, 128, range(17, 60, 3)),
    "MiniLM at a new length, the longest so far": functools.partial(new_length, 16, range(24, 144, 8)),
    "ResNet-50": functools.partial(forward, "resnet50", zoo.image_feeds()),
    "MobileNetV2": functools.partial(forward, "mobilenetv2", zoo.image_feeds()),
    "GPT-2, a token with a growing cache": decoding,
    "A tiny Llama, a token at a length not seen before": tiny_decoding,
    "Chain of 8 ops on 16M elements": chain,
    "MiniLM, start to first result, warm cache": warm_start,
    "MiniLM, start to first result, empty cache": cold_start,
    "Peak memory, MiniLM 8x128": functools.partial(memory, "minilm", zoo.token_feeds(8, 128)),
    "Peak memory, ResNet-50": functools.partial(memory, "resnet50", zoo.image_feeds()),
}


def main():
    rows = chosen_rows(ROWS, __doc__)
    print("| Work | Threads | opgraph | onnxruntime | PyTorch | Against onnxruntime |")
    print("| --- |" + " ---: |" * 5)
    for title, threads in rows:
        print(f"| {title} | {threads} | {' | '.join(ROWS[title](threads))} |", flush=True)


if __name__ == "__main__":
    main()
