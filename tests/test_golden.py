"""The reference cases of the founding operators, whose values came from MindSpore 2.10 and PyTorch 2.13."""

import json
import pathlib

import numpy as np
import pytest

import opgraph as og
from opgraph.testing.contenders import default_devices, every_kernel

CASES = list(map(json.loads, (pathlib.Path(__file__).parent / "data" / "operators.jsonl").read_text().splitlines()))
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def marks(case, kernel):
    """A tuned kernel is compiled for each dtype."""
    return [pytest.mark.slow] * (kernel in ("numba", "cuda") and case["inputs"][0]["dtype"] != "float32")


RUNS = [
    pytest.param(case, device, kernel, id=f"{case['name']}-{device}-{kernel}", marks=marks(case, kernel))
    for case in CASES
    for device, kernel in every_kernel(case["op"], default_devices())
]


def array(tensor):
    dtype = og.dtypes.as_dtype(tensor["dtype"])
    data = [float(value) for value in tensor["data"]] if dtype in og.dtypes.FLOATS else tensor["data"]
    return np.array(data, dtype).reshape(tensor["shape"])


def run(case, device, kernel, declare):
    g = og.Graph()
    feeds = {f"x{i}": array(tensor) for i, tensor in enumerate(case["inputs"])}
    results = g.apply(case["op"], *(g.input(k, v.dtype, declare(v.shape)) for k, v in feeds.items()), **case["attrs"])
    g.output(*results if isinstance(results, tuple) else [results])
    return list(og.compile(g, device, threads=2, kernels={case["op"]: kernel}).run(feeds).values())


def test_all_cases_are_there():
    assert len(CASES) == 153


@pytest.mark.parametrize(("case", "device", "kernel"), RUNS)
def test_golden(case, device, kernel):
    for declare in (lambda shape: shape, lambda shape: [None] * len(shape), lambda shape: None):
        if "error" in case:
            with pytest.raises(og.OpGraphError):
                run(case, device, kernel, declare)
            continue
        is_average = "Avg" in case["op"] or "avg" in case["attrs"].get("mode", "")
        for actual, tensor in zip(run(case, device, kernel, declare), case["outputs"], strict=True):
            expected = array(tensor)
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if tensor["dtype"] in TOLERANCE:
                tolerance = TOLERANCE[tensor["dtype"]] * is_average
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, tolerance)
            else:
                np.testing.assert_array_equal(actual, expected)
