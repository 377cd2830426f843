"""The exported models on each device, in single and half precision: the same rewrites, and onnxruntime's values."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from scoring import make_inputs, plain_session

import opgraph as og
from opgraph.testing.emulator import count_transfers

PATHS = sorted((Path(__file__).parents[1] / "data/models").glob("*.onnx"))
QUICK = ("llama_past_ts18", "resnet_ts15")
CASES = [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem not in QUICK)) for path in PATHS]
WARM = 4  # runs, after which any shape is replayed
FULLY_TUNED = ("bert", "gpt2", "llama", "resnet", "vit")
HEAVY_ON_ARRAYS = re.compile(
    r"\S*(MatMul|Gemm|Linear|Einsum|Conv|Attention|Softmax|Normalization)\w* .*: (array|formula)"
)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")


def model_in(path, dtype):
    model = onnx.load(path)
    return model if dtype == "float32" else convert_float_to_float16(model, max_finite_val=6e4)


def launches(graph, device, feeds):
    executable = og.compile(graph, device, threads=1)
    return executable.run(feeds), len(executable.profile(feeds, runs=1).launches)


def assert_like_onnxruntime(results, expected, path, dtype, where):
    for (name, ours), theirs in zip(results.items(), expected, strict=True):
        if (path.stem, dtype) == ("detect_post_ts17", "float16"):  # boxes whose scores tie come in any order
            ours, theirs = np.sort(ours, axis=0), np.sort(theirs, axis=0)
        tolerance = 0 if theirs.dtype.kind != "f" else 1e-4 if dtype == "float32" else 1e-2
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"{name} {where}", strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("path", CASES)
def test_the_gpu_takes_about_the_steps_of_the_cpu_and_both_match_onnxruntime(path, dtype):
    model, spec = model_in(path, dtype), json.loads(path.with_suffix(".json").read_text())
    feeds, graph = make_inputs(model, spec, spec["bindings"][0]), og.load(model)
    expected, steps = plain_session(model).run(None, feeds), {}
    for device in ("cpu", "gpu-emulated"):
        results, steps[device] = launches(graph, device, feeds)
        assert_like_onnxruntime(results, expected, path, dtype, f"on {device}")
    assert steps["gpu-emulated"] <= 1.25 * steps["cpu"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("path", CASES)
def test_a_warm_run_on_the_gpu_is_one_graph_of_tuned_kernels_and_matches_onnxruntime(path, dtype):
    model, spec = model_in(path, dtype), json.loads(path.with_suffix(".json").read_text())
    executable, session = og.compile(og.load(model), "gpu-emulated"), plain_session(model)
    recorded = make_inputs(model, spec, spec["bindings"][0])
    others = {name: np.roll(x, 1) for name, x in recorded.items()}
    for _ in range(WARM):
        executable.run(recorded)
    with count_transfers() as transfers:
        results = executable.run(others)
    assert_like_onnxruntime(results, session.run(None, others), path, dtype, "in a replay")
    assert transfers.replays
    if path.stem.startswith(FULLY_TUNED):
        assert (transfers.replays, transfers.launches, transfers.waits) == (1, 0, 1), executable.explain()
        assert transfers.uploads == len(others)
        assert not [line for line in executable.explain().splitlines() if HEAVY_ON_ARRAYS.match(line)]
