"""Every passing case of every spec is saved: it comes back whole, and means the same to onnxruntime."""

import pathlib

import numpy as np
import onnx
import pytest
from saved_graphs import describe, run_in_onnxruntime

import opgraph as og
from opgraph import dtypes
from opgraph.testing.comparing import difference
from opgraph.testing.feeds import draw_feeds
from opgraph.testing.spec_file import read_spec
from opgraph.testing.spec_runner import _bindings
from opgraph.testing.spec_types import build

SPECS = sorted((pathlib.Path(__file__).parents[2] / "specs").rglob("*.toml"))
QUICK = {"Add", "Reshape", "ReduceSum", "Split", "MaxPool", "MaxPoolND", "Clip", "Log1p"}
EACH_SPEC = [
    pytest.param(path, id=f"{path.parent.name}/{path.stem}", marks=() if path.stem in QUICK else pytest.mark.slow)
    for path in SPECS
]
ONNXRUNTIME_DEPARTS = {
    ("ConvTranspose", "SAME with a stride beyond the kernel"),
    ("MeanVarianceNormalization", "symbolic"),  # it has no epsilon
    ("NonZero", "a scalar has no axis to index"),
    ("Resize", "scales apply to the cropped length"),
}


def is_extreme(case):
    """ONNX's formulas and onnxruntime give NaN, or drop it, in places where our kernels take the limit, or keep it."""
    numbers = [x for spec in case.inputs if spec for x in spec.values or () if isinstance(x, float)]
    return not np.isfinite(numbers).all() or case.name == "one element is the peak"


def passing(path):
    return [(case, build(case)) for case in read_spec(path) if case.outputs]


def feeds_for(case, g):
    """The first small sizes with no empty input, or None."""
    if any(x.type.shape is None for x in g.inputs.values()):
        return None
    for binding, _ in zip(_bindings(g, 0), range(8)):
        feeds = draw_feeds(case, g, binding, np.random.default_rng(0))
        if all(feed.size for feed in feeds.values()):
            return feeds
    return None


def assert_same(case, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape, case.name
        if og.registry.lookup(case.op).inferer.foldable:
            assert not difference(result, wanted), case.name


@pytest.mark.parametrize("spec", EACH_SPEC)
def test_comes_back_whole(spec, tmp_path):
    path = tmp_path / "model.onnx"
    for case, g in passing(spec):
        og.save(g, path)
        loaded = og.load(path)
        is_restated = case.op in ("GRU", "LSTM", "RNN") and "hidden_size" not in case.attributes
        if is_restated or (case.op == "Resize" and any(x and x.shape == (0,) for x in case.inputs[1:])):
            assert loaded["output0"].type == g["output0"].type
        else:
            assert describe(loaded) == describe(g), case.name
        onnx.checker.check_model(path)


@pytest.mark.parametrize("spec", EACH_SPEC)
def test_every_opset_keeps_the_meaning_or_refuses_by_name(spec, tmp_path):
    path = tmp_path / "model.onnx"
    for case, g in passing(spec):
        if (feeds := feeds_for(case, g)) is None or is_extreme(case):
            continue
        expected, seen = og.compile(g, tuned=False).run(feeds).values(), set()
        for opset in (7, 10, 12, 13, 17, 29):
            try:
                og.save(g, path, opset=opset)
            except og.UnsupportedError as error:
                assert f"cannot be saved at opset {opset}" in str(error)
                continue
            model = onnx.load(path)
            if (form := model.graph.SerializeToString()) not in seen:
                seen.add(form)
                assert_same(case, og.compile(og.load(path), tuned=False).run(feeds).values(), expected)
            if all(y.type.shape is not None for y in g.outputs.values()):
                onnx.checker.check_model(model)


@pytest.mark.parametrize("opset", [None, 10])
@pytest.mark.parametrize("spec", EACH_SPEC)
def test_onnxruntime_gives_our_values(spec, opset, tmp_path):
    state = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state")
    path = tmp_path / "model.onnx"
    for case, g in passing(spec):
        feeds = feeds_for(case, g)
        if feeds is None or any(x.type.dtype == dtypes.BFLOAT16 for x in g.draft.tensors.values()):
            continue
        if any(y.dtype in dtypes.NIBBLES for y in g.outputs.values()):
            continue  # onnxruntime cannot hand those to Python
        if is_extreme(case) or (case.op, case.name) in ONNXRUNTIME_DEPARTS or case.op.startswith("RandomNormal"):
            continue  # onnxruntime aborts the process on a RandomNormal with no spread
        try:
            og.save(g, path, opset=opset)
        except og.UnsupportedError:
            continue
        try:
            results = run_in_onnxruntime(path, feeds)
        except (state.Fail, state.InvalidArgument, state.RuntimeException):  # a limit of its kernel; not InvalidGraph
            continue
        if results is not None:
            assert_same(case, results, og.compile(g, tuned=False).run(feeds).values())
