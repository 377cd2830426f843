"""After `warm_up`, no size makes an executable compile or load any code."""

import itertools
import json
import pathlib

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.backends.cpu.native import kernel as native
from opgraph.backends.cpu.native import library
from opgraph.cli import main

MODELS = pathlib.Path(__file__).parent / "data" / "models"


@pytest.fixture
def loaded(monkeypatch):
    """The loops that are asked for from now on, whatever earlier tests have loaded."""
    asked, address_of = set(), library.address_of
    monkeypatch.setattr(native, "address_of", lambda *key: asked.add(key) or address_of(*key))
    return asked


def assert_nothing_loads(g, loaded, bindings):
    exe = og.compile(g, threads=2)
    exe.warm_up()
    before = set(loaded)
    loaded.clear()
    for binding in map(og.dims.Binding, bindings):
        exe.run({name: np.ones(binding.shape(x.shape), x.dtype) for name, x in g.inputs.items()})
    assert loaded and loaded <= before


def grid(**sizes):
    return [dict(zip(sizes, values)) for values in itertools.product(*sizes.values())]


def test_a_size_that_first_crosses_a_threshold(loaded):
    g = og.Graph()
    g.output(y=ops.Softmax()(g.input("x", "float32[N, C]")))
    assert_nothing_loads(g, loaded, grid(N=[1, 3], C=[2, 5000]))


def test_a_users_kernel_is_warmed_up_once_with_the_formulas():
    seen = []

    @og.register_kernel("Neg", priority=99)
    class Compiling(og.KernelMod):
        def warm_up(self, inputs, outputs):
            seen.append(str(outputs[0].shape))

    g = og.Graph()
    g.output(y=-g.input("x", "int8[N, 3]"))
    og.compile(g).warm_up()
    assert seen == ["(N, 3)"]


def searches(x):
    return ops.ArgMaxWithValue(axis=1)(x)[0], ops.ArgMinWithValue(axis=0)(x)[0]


def broadcasts(x):
    rows = ops.ReduceMax()(x, [1])
    return ops.Tanh()(x * rows + 1.0), ops.Where()(x > 0.0, x, rows), ops.Transpose()(x)


def in_a_branch(x):
    branch = og.Graph()
    branch.output(y=ops.Softmax()(abs(-branch.input("x", "float32[N, C]"))))
    return ops.If(then_branch=branch, else_branch=branch, captured=1)(ops.ReduceMax(keepdims=False)(x) > 0.0, x)


def behind_data(x):
    return [ops.Softmax()(ops.Cast(to="float32")(ops.NonZero()(x)))]


@pytest.mark.slow
@pytest.mark.parametrize("network", [searches, broadcasts, in_a_branch, behind_data])
def test_every_loop_that_a_size_can_choose(network, loaded):
    g = og.Graph()
    g.output(**{f"y{index}": y for index, y in enumerate(network(g.input("x", "float32[N, C]")))})
    bindings = [*grid(N=[1, 2, 90], C=[1, 3, 300]), *grid(N=[1, 2], C=[300_000]), *grid(N=[300_000], C=[1, 2])]
    assert_nothing_loads(g, loaded, bindings)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert_ts14", "llama_past_dynamo23", "gpt2_past_ts17", "resnet_ts15", "unet_ts16"])
def test_whole_models(name, loaded):
    g, given = og.load(MODELS / f"{name}.onnx"), json.loads((MODELS / f"{name}.json").read_text())["bindings"]
    bindings = [{**binding, "batch": batch} for binding in given for batch in (1, 2, 40)]
    assert_nothing_loads(g, loaded, bindings)


def test_the_command_fills_the_cache(tmp_path, loaded, capsys):
    g = og.Graph()
    g.output(y=ops.Softmax()(g.input("x", "float32[N, C]")))
    og.save(g, tmp_path / "model.onnx")
    assert main(["warm", str(tmp_path / "model.onnx")]) == 0
    assert any("softmax" in name for name, *_ in loaded)
    assert "model.onnx" in capsys.readouterr().out
