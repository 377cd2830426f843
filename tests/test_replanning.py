"""An executable revises its latest plan for new shapes. Whatever came before, a run must equal a first run."""

import inspect
import random
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.executor.arena import Arena
from opgraph.testing.contenders import default_devices

WEIGHTS = np.random.default_rng(0).standard_normal((64, 64), "float32") / 8


def decoder(g, x, past):
    cache = ops.Concat(axis=0)(past, ops.Tanh()(x @ WEIGHTS))
    y = ops.Softmax()(x @ ops.Transpose()(cache) / 8.0) @ cache
    return cache, ops.Relu()(y @ WEIGHTS) @ WEIGHTS + x


def residuals(g, x, past):
    for _ in range(3):
        x = ops.Softmax()(ops.Tanh()(x @ np.tile(WEIGHTS, 2)) @ np.tile(WEIGHTS, (2, 1)) + x) + past
    return [x]


def values_from_sizes(g, x, past):
    n, m = x.shape[0], past.shape[0]
    joined = ops.Concat(axis=0)(x, past)
    return ops.Slice()(joined, [m // 2], [n + m], [0]) * ops.Cast(to="float32")(g.constant(n)), ops.Shape()(joined)


def a_view_of_sizes(g, x, past):
    g.require("N % 2 == 1")
    length = x.shape[0] % 4 // 2 + 1
    return [ops.Reshape()(ops.Shape()(past), [length, 2 // length]) * 3]


def views_and_copies(g, x, past):
    flat = ops.Reshape(allowzero=True)(x, [x.shape[0] * 2, 32])
    return x, flat, ops.Flatten(axis=0)(flat + 1.0), x + x * x - ops.Sin()(x) / ops.Exp()(x), ops.Pad()(past, [1] * 4)


def sizes_that_depend_on_data(g, x, past):
    return [ops.Compress(axis=0)(x, ops.ReduceSum(keepdims=False)(x, [1]) > 0.0) * 2.0]


def built(network):
    g = og.Graph()
    results = network(g, g.input("x", "float32[N, 64]"), g.input("past", "float32[M, 64]"))
    g.output(**{f"y{index}": y for index, y in enumerate(results)})
    return g


def drawn_feeds(seed, count):
    pick, rng, n, m = random.Random(seed), np.random.default_rng(seed), 9, 9
    for _ in range(count):
        n = pick.choice([n, n, 1, 3, 7, 71, 85])
        m = pick.choice([m, m + 1, m + 1, 0, 1, 2, 80])
        yield {"x": rng.standard_normal((n, 64), "float32"), "past": rng.standard_normal((m, 64), "float32")}


def assert_as_first_runs(g, feeds, results):
    for given, result in zip(feeds, results, strict=True):
        for name, expected in og.compile(g, tuned=False).run(given).items():
            np.testing.assert_allclose(result[name], expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("device", default_devices())
@pytest.mark.parametrize(
    "network", [decoder, values_from_sizes, a_view_of_sizes, views_and_copies, sizes_that_depend_on_data]
)
def test_any_order_of_shapes(network, device):
    g, feeds = built(network), list(drawn_feeds(0, 40 if device == "cpu" else 12))
    assert_as_first_runs(g, feeds, list(map(og.compile(g, device).run, feeds)))


@pytest.mark.parametrize("device", default_devices())
def test_the_arena_grows_with_the_sizes(device):
    g, rng = built(residuals), np.random.default_rng(0)
    feeds = [
        {name: rng.standard_normal((n, 64), "float32") for name in g.inputs} for n in (9, 12, 17, 10, 70, 3, 71, 200, 9)
    ]
    assert_as_first_runs(g, feeds, list(map(og.compile(g, device).run, feeds)))


def test_threads_that_revise_at_once():
    g, feeds = built(decoder), list(drawn_feeds(1, 80))
    with ThreadPoolExecutor(4) as pool:
        assert_as_first_runs(g, feeds, list(pool.map(og.compile(g).run, feeds)))


def test_a_growing_cache_seldom_moves_the_arena_and_resizes_only_what_it_reaches(monkeypatch):
    layouts, resized, lay_out = [], [], Arena.lay_out
    monkeypatch.setattr(Arena, "lay_out", lambda *arguments: layouts.append(1) or lay_out(*arguments))

    @og.register_kernel("Tanh", priority=99)
    class Counting(og.KernelMod):
        def resize(self, inputs, outputs):
            resized.append(1)

        def launch(self, inputs, workspace, outputs, stream):
            np.tanh(inputs[0], out=outputs[0])

    exe = og.compile(built(decoder))
    for length in range(100, 200):
        exe.run({"x": np.ones((1, 64), "float32"), "past": np.ones((length, 64), "float32")})
    assert len(resized) == 1
    assert len(layouts) <= 5  # each leaves room for a quarter more


@pytest.mark.parametrize("where", ["an intermediate", "workspace"])
def test_shapes_too_large_to_allocate_do_not_spoil_later_plans(where):
    @og.register_kernel("Neg", priority=99)
    class Greedy(og.KernelMod):
        def resize(self, inputs, outputs):
            return [og.TensorType("float32", (inputs[0].size,) * 4)]

        def launch(self, inputs, workspace, outputs, stream):
            np.negative(inputs[0], out=outputs[0])

    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.output(y=-x if where == "workspace" else ops.ReduceMin()(ops.Expand()(x - 2.0, [x.shape[0]] * 4), [0, 1, 2]))
    exe = og.compile(g)
    for length in (2, 3, 4):
        assert exe.run({"x": np.ones(length, "float32")})["y"].ravel().tolist() == [-1] * length
        with pytest.raises(og.KernelError, match="cannot allocate"):
            exe.run({"x": np.ones(20_000, "float32")})


def test_a_users_kernel_may_have_any_names_and_slots_and_may_change_what_it_gets():
    asked = []

    @og.register_kernel("Neg", priority=99)
    @attrs.define(eq=False)
    class Meddling(og.KernelMod):
        factor: float = -1.0

        def join(self, *parts):
            raise AssertionError("not the executor's to call")

        def resize(self, inputs, outputs):
            asked[:] = [og.TensorType("float32", inputs[0].shape)]
            self.seen = inputs[0]
            inputs[0].shape, outputs[0].shape = (inputs[0].size,), ()
            return asked

        def launch(self, inputs, workspace, outputs, stream):
            assert self.seen.shape == (inputs[0].size,) and workspace[0].shape == inputs[0].shape
            np.multiply(inputs[0], self.factor, out=outputs[0])

    def negations(g, x, past):
        y = ops.Neg()(-(x @ WEIGHTS))
        return -y, -past, ops.Softmax()(y)

    g, feeds = built(negations), list(drawn_feeds(2, 20))
    assert_as_first_runs(g, feeds, list(map(og.compile(g).run, feeds)))


def test_the_stack_does_not_grow_with_the_nodes_that_decline_late():
    depths = []

    @og.register_kernel("Neg", priority=99)
    def unwilling(xp, op, x):
        depths.append(len(inspect.stack(0)))
        raise og.Decline("not these")

    g = og.Graph()
    y = g.input("x", "float32[N]")
    for _ in range(9):
        y = -y
    g.output(y=y)
    assert og.compile(g).run({"x": np.ones(1, "float32")})["y"].tolist() == [-1]
    assert len(depths) == 9 and max(depths) - min(depths) <= 3


@pytest.mark.parametrize("is_constant", [False, True])
def test_an_empty_intermediate_whose_sizes_no_array_can_have_is_refused_by_name(is_constant):
    g = og.Graph()
    x, empty = g.input("x", "float32[N]"), np.zeros(0, "float32")
    huge = ops.Reshape(allowzero=1)(g.constant(empty) if is_constant else ops.Relu()(x), [0, 2**40, 2**40])
    g.output(y=ops.ReduceSum(keepdims=0)(huge))
    with pytest.raises(og.KernelError, match=r"cannot allocate .* \[0, 1099511627776, 1099511627776\]"):
        og.compile(g).run({"x": empty})
