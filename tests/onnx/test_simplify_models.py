"""`og.simplify` on the exported models and the pitfalls: onnxruntime gives the same results for what it saves."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from scoring import make_inputs, plain_session

import opgraph as og

DATA = Path(__file__).parents[1] / "data"
PATHS = sorted([*DATA.glob("models/*.onnx"), *DATA.glob("pitfalls/*.onnx")])
QUICK = ("detect_post_ts17", "llama_past_ts18")
CASES = [
    pytest.param(
        path, id=path.stem, marks=[pytest.mark.slow] * (path.parent.name == "models" and path.stem not in QUICK)
    )
    for path in PATHS
]


@pytest.mark.parametrize("fixed", [False, True], ids=["symbolic", "fixed"])
@pytest.mark.parametrize("path", CASES)
def test_the_results_stay(path, fixed, tmp_path):
    model, spec = onnx.load(path), json.loads(path.with_suffix(".json").read_text())
    all_feeds = [make_inputs(model, spec, binding) for binding in spec["bindings"][: 1 if fixed else None]]
    types = {name: f"{x.dtype}{list(x.shape)}" for name, x in all_feeds[0].items() if fixed}
    original = og.load(path, inputs=types)
    graph = og.simplify(original)
    og.save(graph, tmp_path / "simple.onnx")
    before, after = plain_session(model), plain_session(onnx.load(tmp_path / "simple.onnx"))
    for feeds in all_feeds:
        for ours, theirs in zip(after.run(None, feeds), before.run(None, feeds), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
    assert len(graph.nodes) <= len(original.nodes) or any(node.op.op_name == "If" for node in original.nodes)
    if fixed:
        assert not [node for node in graph.nodes if node.op.op_name == "Shape" and node.inputs[0].type.is_static]


@pytest.mark.parametrize("path", [case for case in CASES if case.values[0].parent.name == "models"])
def test_the_cost_as_a_formula_is_the_cost_at_fixed_sizes(path):
    binding = json.loads(path.with_suffix(".json").read_text())["bindings"][0]
    symbolic, fixed = og.cost(og.load(path)), og.cost(og.load(path, dims=binding))
    if path.stem == "detect_post_ts17":
        assert ["NonMaxSuppression" in name for name in fixed.uncounted] == [True]
    else:
        sizes = og.dims.Binding(binding)
        assert (sizes.size(symbolic.flops), sizes.size(symbolic.peak_bytes)) == (fixed.flops, fixed.peak_bytes)
        assert not fixed.uncounted
