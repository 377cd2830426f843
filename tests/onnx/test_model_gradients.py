"""The gradients of whole models, for their inputs and for every weight."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from scoring import make_inputs

import opgraph as og
from opgraph.testing.contenders import default_devices
from opgraph.testing.gradients import gradient_fault

MODELS = Path(__file__).parents[1] / "data" / "models"
NAMES = sorted(path.stem for path in MODELS.glob("*.onnx") if not path.stem.startswith("detect"))
QUICK = ("bert_dynamo18", "resnet_ts15", "unet_ts16")


def loaded(name):
    """The graph, the names of its float inputs and weights, and feeds at each size to try, the smallest first."""
    model, spec = onnx.load(MODELS / f"{name}.onnx"), json.loads((MODELS / f"{name}.json").read_text())
    g = og.load(model)
    # A scalar is no weight: it may be an exponent, or a stand-in for -inf. Nor are the few scales of a Resize.
    weights = [w.name for w in model.graph.initializer if w.data_type == onnx.TensorProto.FLOAT and np.prod(w.dims) > 4]
    assert set(weights) <= g.constants.keys()
    floats = [name for name, x in g.inputs.items() if x.dtype == np.float32]
    feeds = [make_inputs(model, spec, binding) for binding in spec["bindings"]]
    return g, floats + weights, sorted(feeds, key=lambda given: sum(x.size for x in given.values()))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_match_finite_differences(name):
    g, wrt, feeds = loaded(name)
    assert gradient_fault(g, feeds[0], wrt=wrt, probes=2) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "op"), [("bert_dynamo18", "Softmax"), ("resnet_ts15", "Relu"), ("unet_ts16", "Concat")]
)
def test_finite_differences_notice_a_rule_that_is_a_tenth_off(name, op, monkeypatch):
    inferer = og.registry.lookup(op).inferer
    rule = inferer.grad
    monkeypatch.setattr(inferer, "grad", lambda self, g, dy, *others: rule(self, g, dy * 1.1, *others))
    g, wrt, feeds = loaded(name)
    assert "finite differences give" in gradient_fault(g, feeds[0], wrt=wrt, probes=2)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in NAMES])
def test_have_the_types_of_what_they_are_for(name):
    g, wrt, _ = loaded(name)
    derived = og.grad(g, of=next(iter(g.outputs)), wrt=wrt)
    for value in wrt:
        assert derived[f"grad_{value}"].type == g[value].type
    assert not derived.draft.knowledge.unknowns
    assert {str(r.condition) for r in derived.requirements} == {str(r.condition) for r in g.requirements}


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_run_tuned_on_every_device_and_after_saving(name, tmp_path):
    g, wrt, feeds = loaded(name)
    y = next(iter(g.outputs.values()))
    loss = og.ops.Sin()(y * 3)  # the plain sum of a normalised output is a constant
    derived = og.grad(g, of=loss, wrt=wrt)
    og.save(derived, tmp_path / "derived.onnx")
    for given in feeds[:2]:
        expected = og.compile(derived, tuned=False).run(given)
        floor = 1e-5 * max(np.linalg.norm(value) for key, value in expected.items() if key.startswith("grad_"))
        for graph, device in [(og.load(tmp_path / "derived.onnx"), "cpu"), *((derived, d) for d in default_devices())]:
            for key, result in og.compile(graph, device).run(given).items():
                error = np.linalg.norm(result - expected[key])
                assert error <= 1e-3 * np.linalg.norm(expected[key]) + floor, (key, device)
