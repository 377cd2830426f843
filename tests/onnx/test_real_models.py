"""Whole models against onnxruntime: the type of every tensor, and the values of the outputs."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from scoring import ground_truth, judge, make_inputs, plain_session

import opgraph as og
from opgraph.cli import main

DATA = Path(__file__).parents[1] / "data"
PATHS = sorted([*DATA.glob("models/*.onnx"), *DATA.glob("pitfalls/*.onnx")])
# How many tensors have a shape that no formula of the input sizes gives.
UNKNOWABLE = {
    "detect_post_ts17": 18,
    "if_branch_lengths_differ": 1,
    "squeeze_without_axes": 1,
    "unique_first_seen_order": 3,
}
QUICK = ("detect_post_ts17", "gpt2_past_ts17", "llama_past_dynamo23")


def cases(slow_models=True):
    return [
        pytest.param(
            path,
            id=path.stem,
            marks=[pytest.mark.slow] * (slow_models and path.parent.name == "models" and path.stem not in QUICK),
        )
        for path in PATHS
    ]


def read_spec(path):
    return json.loads(path.with_suffix(".json").read_text())


def test_all_the_models_are_there():
    assert len(PATHS) >= 13 + 22


@pytest.mark.parametrize("path", cases(slow_models=False))
def test_every_tensor_is_exact_that_can_be(path):
    spec = read_spec(path)
    verdicts = judge(og.onnx.annotate(path), ground_truth(onnx.load(path), spec), spec["bindings"])
    misses = {name: verdict for name, verdict in verdicts.items() if verdict.status != "exact"}
    assert verdicts
    assert [verdict.status for verdict in misses.values()] == ["unresolved"] * UNKNOWABLE.get(path.stem, 0), misses


def test_the_judge_notices_a_false_formula():
    path = DATA / "models/resnet_ts15.onnx"
    spec, annotated = read_spec(path), og.onnx.annotate(path)
    victim = annotated.graph.value_info[0]
    victim.type.tensor_type.shape.dim[2].dim_param = "height"
    assert judge(annotated, ground_truth(onnx.load(path), spec), spec["bindings"])[victim.name].status == "wrong"


def test_formulas_are_short():
    graph = og.onnx.annotate(DATA / "models/resnet_ts15.onnx").graph
    shapes = [value.type.tensor_type.shape.dim for value in graph.value_info]
    heights = [dims[2].dim_param for dims in shapes if len(dims) == 4 and dims[2].dim_param]
    assert heights[-1] == "(height + 31)//32"


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("gpu-emulated", marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only"))],
)
@pytest.mark.parametrize("path", cases())
def test_values_are_those_of_onnxruntime(path, device):
    model, spec = onnx.load(path), read_spec(path)
    session, executable = plain_session(model), og.compile(og.load(path), device)
    for binding in spec["bindings"]:
        feeds = make_inputs(model, spec, binding)
        for (name, ours), theirs in zip(executable.run(feeds).items(), session.run(None, feeds), strict=True):
            tolerance = 1e-4 if theirs.dtype.kind == "f" else 0
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"{name} at {binding}", strict=True)


@pytest.mark.parametrize("path", cases())
def test_the_command_verifies_it_and_runs_it_on_random_inputs(path, capsys):
    assert main(["infer", str(path), "--verify", "--json"]) == 0
    trials = json.loads(capsys.readouterr().out)["verification"]
    assert any(trial["checked"] and not trial["stopped"] for trial in trials), trials
    assert main(["run", str(path), "--random"]) == 0
