"""The exported models on each device, in single and half precision: the same rewrites, and onnxruntime's values."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16
from scoring import make_inputs, plain_session

import opgraph as og

PATHS = sorted((Path(__file__).parents[1] / "data/models").glob("*.onnx"))
QUICK = ("llama_past_ts18", "resnet_ts15")
CASES = [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem not in QUICK)) for path in PATHS]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")


def model_in(path, dtype):
    model = onnx.load(path)
    return model if dtype == "float32" else convert_float_to_float16(model, max_finite_val=6e4)


def launches(graph, device, feeds):
    executable = og.compile(graph, device, threads=1)
    return executable.run(feeds), len(executable.profile(feeds, runs=1).launches)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("path", CASES)
def test_the_gpu_takes_about_the_steps_of_the_cpu_and_both_match_onnxruntime(path, dtype, tmp_path):
    model, spec = model_in(path, dtype), json.loads(path.with_suffix(".json").read_text())
    onnx.save(model, tmp_path / "model.onnx")
    feeds, graph = make_inputs(model, spec, spec["bindings"][0]), og.load(tmp_path / "model.onnx")
    expected, steps = plain_session(model).run(None, feeds), {}
    for device in ("cpu", "gpu-emulated"):
        results, steps[device] = launches(graph, device, feeds)
        for (name, ours), theirs in zip(results.items(), expected, strict=True):
            if (path.stem, dtype) == ("detect_post_ts17", "float16"):  # boxes whose scores tie come in any order
                ours, theirs = np.sort(ours, axis=0), np.sort(theirs, axis=0)
            tolerance = 0 if theirs.dtype.kind != "f" else 1e-4 if dtype == "float32" else 1e-2
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"{name} on {device}", strict=True)
    assert steps["gpu-emulated"] <= 1.25 * steps["cpu"]
