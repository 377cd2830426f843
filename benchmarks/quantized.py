"""Quantised, half and optimised files, beside onnxruntime with all its optimisations on the same file.

    python benchmarks/quantized.py [NAME ...] [--threads 2 1]

A name picks the rows whose titles contain it, as in `int4`, `resnet`, `1x16` or `memory`. Memory needs Linux.
An error is the distance of the first output from the float32 model's, relative to that one's length. A row is timed
only if opgraph's error is at most a quarter above onnxruntime's, or is no more than float32's own rounding.
"""

import functools
import logging
import sys
import types

import numpy as np
import onnx
import zoo
from timing import chosen_rows, onnxruntime_session, race, warm_processes

import opgraph as og

LEEWAY, ROUNDING = 1.25, 1e-5


def write_float16(source, path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def write_int4(source, path, **options):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(source), **options)
    quantizer.process()
    quantizer.model.save_model_to_file(path)


def write_optimised(source, path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert").save_model_to_file(path)


def write_qdq(source, path):
    from onnxruntime.quantization import quantize_static

    images = map(zoo.image_feeds, range(1, 5))
    quantize_static(source, path, types.SimpleNamespace(get_next=lambda: next(images, None)), per_channel=True)


WRITERS = {
    "float16": write_float16,
    "int4": write_int4,
    "int4-32": functools.partial(write_int4, block_size=32, is_symmetric=True),  # as language models are published
    "optimised": write_optimised,
    "qdq": write_qdq,
}


def onnx_file(name, form):
    if (name, form) == ("minilm", "int8"):
        return zoo.published_minilm("model_quantized")
    return zoo.made_once(f"{name}-{form}", lambda path: WRITERS[form](zoo.onnx_file(name), path))


@functools.lru_cache(maxsize=2)
def engines(path, threads):
    """Functions from feeds to a list of arrays."""
    executable, session = og.compile(og.load(path), threads=threads), onnxruntime_session(path, threads)
    return {
        "opgraph": lambda feeds: list(executable.run(feeds).values()),
        "onnxruntime": functools.partial(session.run, None),
    }


def speed(name, form, feeds, threads):
    """The row's cells, and whether opgraph's results are close enough."""
    is_decoder = name in zoo.CACHES

    def work(run):
        return functools.partial(zoo.decode, run, feeds) if is_decoder else functools.partial(run, feeds)

    in_float32 = functools.partial(onnxruntime_session(zoo.onnx_file(name), threads).run, None)
    if is_decoder:  # the model's own cache, since after a random one its errors are as large as its logits
        _, *cache = zoo.decode(in_float32, zoo.decoding_feeds(name, 0))
        feeds = dict(zip(feeds, [feeds["input_ids"], np.array([[zoo.DECODED]]), *cache]))
    expected = work(in_float32)()[0]
    contenders = {engine: work(run) for engine, run in engines(onnx_file(name, form), threads).items()}
    our_error, their_error = errors = [distance(call()[0], expected) for call in contenders.values()]
    errors = [f"{error:.2e}" for error in errors]
    if not our_error <= max(LEEWAY * their_error, ROUNDING):
        return ["", "", "too far from float32", *errors], False
    ours, theirs = race(contenders, rounds=5 if is_decoder else 7, seconds=0.15).values()
    times = [f"{seconds / (zoo.DECODED if is_decoder else 1) * 1e3:.2f} ms" for seconds in (ours, theirs)]
    return [*times, f"{theirs / ours:.2f}x", *errors], True


def distance(result, expected):
    assert result.shape == expected.shape, f"the shape is {result.shape}, not {expected.shape}"
    return np.linalg.norm(result.astype("float64") - expected) / np.linalg.norm(expected)


def memory(name, form, feeds, threads):
    ours, theirs = warm_processes(onnx_file(name, form), feeds, threads, rounds=1)[1]
    return [f"{ours:.0f} MB", f"{theirs:.0f} MB", f"{ours - theirs:+.0f} MB", "", ""], True


SMOLLM2 = "smollm2", "int4-32", zoo.decoding_feeds("smollm2")
ROWS = {
    **{
        f"MiniLM {form} {batch}x{length}": functools.partial(speed, "minilm", form, zoo.token_feeds(batch, length))
        for form in ("int8", "float16", "int4", "optimised")
        for batch, length in [(1, 16), (1, 128), (8, 128)]
    },
    "ResNet-50 QDQ int8": functools.partial(speed, "resnet50", "qdq", zoo.image_feeds()),
    "SmolLM2-135M int4, a token with a growing cache": functools.partial(speed, *SMOLLM2),
    "SmolLM2-135M int4, peak memory": functools.partial(memory, *SMOLLM2),
}


def main():
    logging.disable(logging.WARNING)  # the quantisers report on each node
    rows, all_are_close = chosen_rows(ROWS, __doc__), True
    print("| Work | Threads | opgraph | onnxruntime | Against onnxruntime | opgraph's error | onnxruntime's error |")
    print("| --- |" + " ---: |" * 6)
    for title, threads in rows:
        cells, is_close = ROWS[title](threads)
        all_are_close &= is_close
        print(f"| {title} | {threads} | {' | '.join(cells)} |", flush=True)
    sys.exit(not all_are_close)


if __name__ == "__main__":
    main()
