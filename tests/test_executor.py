import multiprocessing
import random
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.backends.device import find_device
from opgraph.testing.contenders import default_devices

X = np.arange(6, dtype="float32").reshape(2, 3)


@pytest.fixture
def adder():
    g = og.Graph()
    g.output(total=g.input("a", "float32[N, 3]") + g.input("b", "float32[N, 3]"))
    return og.compile(g)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "feed",
    [
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(2, 3),
        X.astype(">f4"),
        OnlyDLPack(X),
        X.tolist(),
    ],
)
def test_feeds_of_any_layout(adder, feed):
    np.testing.assert_array_equal(adder.run({"a": feed, "b": X})["total"], 2 * X)


def test_a_bfloat16_tensor_of_pytorch():
    torch = pytest.importorskip("torch")
    y = ops.Relu()(torch.tensor([-1.5, 2.5], dtype=torch.bfloat16))
    assert (y.dtype, y.tolist()) == (og.dtypes.BFLOAT16, [0, 2.5])


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"a": X}, "input 'b'.* is missing"),
        ({"a": X, "bb": X}, "did you mean 'b'"),
        ({"a": X, "b": X, "c": X}, "no input 'c'"),
        ({"a": X, "b": X.astype("float64")}, r"input 'b' is float32\[N, 3\], but the feed is float64\[2, 3\]"),
        ({"a": X, "b": X[0]}, "must have rank 2"),
        ({"a": X, "b": X.T}, "axis 0 must be N .N is 2 in 'a'"),
        ({"a": X[:, :2], "b": X}, "axis 1 must be 3"),
        ({"a": X, "b": "text"}, "input 'b'"),
        ([X, X], "takes a dict"),
    ],
)
def test_bad_feeds_are_refused_and_do_no_harm(adder, feeds, message):
    with pytest.raises(og.FeedError, match=message):
        adder.run(feeds)
    np.testing.assert_array_equal(adder.run({"a": X, "b": X})["total"], 2 * X)


def test_a_broken_requirement_is_refused_before_any_kernel_runs():
    launched = []
    og.register_kernel("Relu")(lambda xp, op, x: launched.append(x) or x)
    g = og.Graph()
    values, _ = ops.Unique()(ops.Relu()(g.input("ids", "int64[K]")))
    g.output(values=values, best=ops.ArgMaxWithValue()(g.input("x", "float32[N]"))[1])
    with pytest.raises(og.RequirementError, match="N >= 1, needed by node 'ArgMaxWithValue_0'"):
        og.compile(g).run({"ids": np.arange(3), "x": X[0, :0]})
    assert not launched


@pytest.mark.parametrize("size", [6, 600_000])
def test_every_result_is_the_callers_own(size):
    g = og.Graph()
    x = g.input("x", "float32[N]")
    y = x + 1
    g.output(x=x, view=ops.Reshape()(x, [2, -1]), y=y, again=y, reshaped=ops.Reshape()(y, [-1, 2]), c=g.constant([1.0]))
    exe, feed = og.compile(g), np.zeros(size, "float32")
    kept = [array[:1] for array in exe.run({"x": feed}).values()]
    arrays = [feed, *kept, *exe.run({"x": feed + 5}).values(), *exe.run({"x": feed + 9}).values()]
    assert [part.flat[0] for part in kept] == [0, 0, 1, 1, 1, 1]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
    assert all(array.flags.writeable for array in arrays)


def test_resize_goes_on_after_data_dependent_nodes():
    g = og.Graph()
    x = g.input("x", "int64[N]")
    doubled = x * 2
    values, _ = ops.Unique()(x)
    grid = ops.Reshape()(values, [values.shape[0], 1]) + doubled
    g.output(grid=grid, best=ops.ArgMaxWithValue()(ops.Unique()(ops.Div()(values, 2))[0])[1])
    assert str(grid.type) == "int64[u0, N]"
    exe = og.compile(g)
    for feed in ([3, 3, 8], [5, 6, 7], [3, 3, 9], [4]):
        out = exe.run({"x": np.array(feed)})
        np.testing.assert_array_equal(out["grid"], np.array(list(dict.fromkeys(feed)))[:, None] + 2 * np.array(feed))
        assert out["best"] == max(feed) // 2
    with pytest.raises(og.RequirementError, match="ArgMaxWithValue_0"):
        exe.run({"x": np.arange(0)})


@pytest.mark.parametrize("computed", [False, True])
def test_values_that_decide_shapes_are_part_of_the_plan(computed):
    g = og.Graph()
    target = g.input("target", "int64[2]")
    g.output(y=ops.Transpose()(ops.Reshape()(g.input("x", "float32[2, 3]"), target * 1 if computed else target)))
    exe, target = og.compile(g), np.zeros(2, "int64")
    for shape in ([3, 2], [1, 6], [3, 2], [-1, 1]):
        target[:] = shape
        np.testing.assert_array_equal(exe.run({"x": X, "target": target})["y"], X.reshape(shape).T)
    with pytest.raises(og.InferenceError, match="6 elements"):
        exe.run({"x": X, "target": [4, 2]})


def test_a_broken_assumption_is_no_error():
    g = og.Graph()
    x, other = g.input("x", "float32[N, 3]"), g.input("other", "bool[M]")
    y = ops.Reshape()(x, [other.shape[0], -1])
    g.output(y=y + 1, shape=ops.Shape()(y))
    assert [str(a.condition) for a in g.assumptions] == ["M >= 1"]
    exe = og.compile(g)
    for m, shape in [(3, [3, 2]), (0, [2, 3]), (1, [1, 6])]:
        out = exe.run({"x": X, "other": np.zeros(m, bool)})
        assert list(out["y"].shape) == out["shape"].tolist() == shape


def test_inexact_float_arithmetic_on_sizes_is_settled_at_resize():
    g = og.Graph()
    x = g.input("x", "float32[N]")
    for name, scale in (("half", 0.5), ("most", 0.7)):
        end = ops.Cast(to="int64")(ops.Cast(to="float32")(ops.Shape()(x)) * scale)
        g.output(**{name: ops.Slice()(x, [0], end)})
    assert [str(value.type) for value in g.outputs.values()] == ["float32[N//2]", "float32[u0]"]
    exe = og.compile(g)
    assert [y.size for y in exe.run({"x": np.ones(10, "float32")}).values()] == [5, 7]
    assert "Mul 'Mul_1': computed from sizes" in exe.explain()


def test_inputs_declared_by_formulas():
    g = og.Graph()
    g.output(y=ops.Concat(axis=0)(g.input("a", "int64[P + S]"), g.input("b", "int64[2*S]"), g.input("c", "int64[Q*R]")))
    exe = og.compile(g)
    assert exe.run({"a": np.arange(5), "b": np.arange(4), "c": np.arange(6)})["y"].size == 15
    for a, b in [(5, 3), (1, 4)]:
        with pytest.raises(og.FeedError):
            exe.run({"a": np.arange(a), "b": np.arange(b), "c": np.arange(6)})


def test_any_value_can_be_asked_for_and_defaults_need_no_feed():
    g = og.Graph()
    hidden = g.apply(
        "Mul", g.input("x", "float32[2, 3]"), g.input("gain", "float32[]", default=np.float32(2)), name="h"
    )
    g.output(y=hidden + 1)
    exe = og.compile(g, outputs=["h", "y"])
    assert [y[0, 1] for y in exe.run({"x": X}).values()] == [2, 3]
    assert exe.run({"x": X, "gain": 3})["h"][0, 1] == 3


@pytest.mark.parametrize("seed", range(10))
def test_sharing_the_arena_never_changes_a_result(seed):
    rng, g = random.Random(seed), og.Graph()
    feed = np.arange(24)
    pairs = [(g.input("x", "int64[N]"), feed)]
    for _ in range(60):
        (a, x), (b, y) = rng.choice(pairs), rng.choice(pairs[-5:])
        choice = rng.randrange(5)
        if choice == 0 and x.size + y.size < 3000:
            pairs.append((ops.Concat(axis=0)(a, b), np.concatenate([x, y])))
        elif choice == 1:
            pairs.append((ops.Reshape()(a, [-1]), x))
        elif choice == 2 and seed % 2:
            pairs.append((ops.Unique()(a)[0], np.array(list(dict.fromkeys(x.tolist())))))
        else:
            pairs.append((a * 3 + ops.Gather()(b, 0), x * 3 + y[0]))
    chosen = rng.sample(pairs, 6)
    g.output(**{f"y{i}": value for i, (value, _) in enumerate(chosen)})
    exe = og.compile(g)
    for _ in range(2):
        for actual, (_, expected) in zip(exe.run({"x": feed}).values(), chosen):
            np.testing.assert_array_equal(actual, expected)


def pooling_executable():
    g = og.Graph()
    y, _ = ops.MaxPoolWithArgmaxV2(kernel_size=2)(g.input("x", "float32[N, 8, 64, 64]"))
    g.output(y=ops.ArgMaxWithValue(axis=1)(y)[1])
    return og.compile(g, threads=3)


def pools_correctly(exe, seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        x = rng.random((rng.integers(1, 9), 8, 64, 64), "float32")
        np.testing.assert_array_equal(exe.run({"x": x})["y"], x.reshape(-1, 8, 32, 2, 32, 2).max(axis=(1, 3, 5)))
    assert "numba" in exe.explain()


def test_eight_threads_share_one_executable():
    exe = pooling_executable()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: pools_correctly(exe, seed), range(16)))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_child_after_a_threaded_run(method):
    exe = pooling_executable()
    pools_correctly(exe, 0)
    child = multiprocessing.get_context(method).Process(target=pools_correctly, args=(exe, 1), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    pools_correctly(exe, 2)


def test_dropped_results_of_ever_new_sizes_do_not_pile_up():
    g = og.Graph()
    g.output(y=-g.input("x", "int8[N]"))
    exe, data = og.compile(g), np.ones(4_000_000, "int8")
    tracemalloc.start()
    try:
        for size in np.geomspace(100_000, data.size, 200).astype(int):
            exe.run({"x": data[:size]})
        assert tracemalloc.get_traced_memory()[0] < 8 * data.size
    finally:
        tracemalloc.stop()


def test_memory_stays_flat_over_many_shapes():
    """In a new process: here, one rebuild of the table of all formulas, which other tests have filled, would count."""
    code = """
import gc, tracemalloc, numpy as np, opgraph as og
g = og.Graph()
g.output(y=og.ops.Unique()(g.input("x", "int64[N]") + 1)[0] * 2)
exe, data = og.compile(g, tuned=False), np.arange(2000)
tracemalloc.start()
for sizes in (range(2000, 1200, -1), range(1200, 200, -1)):
    for size in sizes:
        exe.run({"x": data[:size]})
    gc.collect()
    print(tracemalloc.get_traced_memory()[0])
"""
    before, after = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert after - before < 50_000


def test_what_is_compiled_late_uses_the_kernels_that_were_registered_at_compile():
    """Such are subgraphs, the version for runs that break an assumption, and the links of a small fused chain."""
    with og.registry.scope():

        @og.register_op("Twice")
        class Twice(og.Primitive):
            def infer_shape(self, ctx, x):
                return x.shape

        og.register_kernel("Twice")(lambda xp, op, x: x * 2)
        branch, g = og.Graph(), og.Graph()
        branch.output(y=Twice()(branch.input("x", "float32[N]")))
        x, other = g.input("x", "float32[N]"), g.input("other", "float32[M]")
        [chosen] = g.apply(
            "If", g.input("c", "bool[]", default=True), x, then_branch=branch, else_branch=branch, captured=1
        )
        g.output(chosen=chosen, reshaped=Twice()(ops.Reshape()(x, [other.shape[0], -1])), fused=abs(-x))
        assert g.assumptions
        exe = og.compile(g)
    og.register_kernel("Abs", name="mine")(lambda xp, op, x: x * 0)
    for length in (2, 0):
        results = exe.run({"x": np.ones(2, "float32"), "other": np.ones(length, "float32")})
        assert [y.ravel().tolist() for y in results.values()] == [[2, 2], [2, 2], [1, 1]]


def test_the_result_that_was_dropped_last_lends_its_memory_first():
    g = og.Graph()
    g.output(y=-g.input("x", "float64[N]"))
    exe, feeds = og.compile(g), {"x": np.ones(54_321)}
    held = [exe.run(feeds)["y"] for _ in range(4)]
    latest = held[-1].ctypes.data
    del held
    assert [exe.run(feeds)["y"].ctypes.data for _ in range(3)] == [latest] * 3


def test_inputs_that_the_chosen_outputs_do_not_read_need_no_feed():
    g = og.Graph()
    a, b = g.input("a", "float32[N]"), g.input("b", "float32[M]")
    both = ops.Concat(axis=0)(ops.Unsqueeze()(a, [0]), ops.Unsqueeze()(b, [0]))  # requires N == M
    g.output(best=ops.ArgMaxWithValue()(b)[1], both=both)
    g.apply("ArgMax", a, name="first")  # in the whole graph, N >= 1 follows from what the others require
    exe = og.compile(g, outputs=["first"])
    assert exe.run({"a": X[1]})["first"] == exe.run({"a": X[1], "b": X[0]})["first"] == exe.call([X[1], X[0]])[0] == 2
    with pytest.raises(og.RequirementError, match="N >= 1"):
        exe.run({"a": X[0, :0]})
    with pytest.raises(og.FeedError, match=r"input 'a'.* is missing"):
        exe.run({"b": X[0]})


@pytest.mark.parametrize("phase", ["bind", "launch"])
def test_a_late_decline_hands_over_its_own_step_and_nothing_starts_again(phase):
    launched, declined = [], []

    def decline(self, *arrays):
        declined.append(1)
        raise og.Decline("not these")

    @og.register_kernel("Neg", priority=98)
    class NeedsWorkspace(og.KernelMod):
        def resize(self, inputs, outputs):
            return [og.TensorType("float32", (1000, *inputs[0].shape))]

        def launch(self, inputs, workspace, outputs, stream):
            workspace[0][...] = -inputs[0]
            outputs[0][...] = workspace[0][-1]

    og.register_kernel("Neg", priority=99)(type("Unwilling", (og.KernelMod,), {"launch": decline, phase: decline}))
    og.register_kernel("Abs", priority=99)(lambda xp, op, x: launched.append(1) or abs(x) + 1)
    g = og.Graph()
    y = g.input("x", "float32[N]")
    for _ in range(5):
        y = ops.Neg()(ops.Abs()(y))
    g.output(y=y)
    exe = og.compile(g)
    for runs in (1, 2):
        assert exe.run({"x": X[0]})["y"].tolist() == [-5, -6, -7]
        assert (len(launched), len(declined)) == (5 * runs, 5)
    assert exe.explain().count("Unwilling declined: not these") == 5


def test_an_assumption_that_data_breaks_launches_nothing_twice():
    launched = []
    og.register_kernel("Relu", priority=99)(lambda xp, op, x: launched.append(1) or xp.maximum(x, 0))
    g = og.Graph()
    x = g.input("x", "float32[2, 3]")
    count = ops.NonZero()(ops.Relu()(x)).shape[1]
    y = ops.Reshape()(x, [count, -1])
    g.output(y=-y, shape=ops.Shape()(y))
    assert g.assumptions
    exe = og.compile(g)
    for feed, shape in ((X - 2, [3, 2]), (-X, [2, 3]), (X - 4, [1, 6])):
        out = exe.run({"x": feed})
        np.testing.assert_array_equal(out["y"], -feed.reshape(shape), strict=True)
        assert out["shape"].tolist() == shape
    assert len(launched) == 3


@pytest.mark.parametrize("phase", ["resize", "launch"])
def test_with_fallback_the_cpu_takes_what_the_gpu_kernels_decline(phase):
    @og.register_op("Positives")
    class Positives(og.Primitive):
        def infer_shape(self, ctx, x):
            return (ctx.fresh_size(),)

    def decline(self, *arguments):
        raise og.Decline("not these")

    og.register_kernel("Positives")(lambda xp, op, x: x[x > 0])
    og.register_kernel("Positives", device="gpu")(type("Unwilling", (og.KernelMod,), {phase: decline}))
    g = og.Graph()
    g.output(y=-Positives()(g.input("x", "int64[N]") - 1))
    exe = og.compile(g, "gpu-emulated", fallback=True)
    assert exe.run({"x": np.arange(4)})["y"].tolist() == [-1, -2]
    assert "<lambda> on cpu\n    Unwilling declined: not these" in exe.explain()


@pytest.mark.parametrize("source", ["a constant", "sizes"])
def test_a_view_whose_rank_only_a_run_can_tell(source):
    g = og.Graph()
    x, data = g.input("x", "float32[A, B]"), np.arange(600)
    y = ops.Reshape()(g.constant(data) if source == "a constant" else ops.Shape()(x), g.input("target", "int64[R]"))
    g.output(y=y, negated=-y)
    exe = og.compile(g)
    for target in ([-1], [2, -1], [1, -1, 2]):
        expected = (data if source == "a constant" else np.array(X.shape)).reshape(target)
        out = exe.run({"x": X, "target": target})
        np.testing.assert_array_equal(out["y"], expected, strict=True)
        np.testing.assert_array_equal(out["negated"], -expected, strict=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_arena_that_could_not_grow_leaves_the_executable_usable(error, monkeypatch):
    g = og.Graph()
    g.output(y=ops.Abs()(-g.input("x", "int64[N]")))
    exe, cpu = og.compile(g), find_device("cpu")
    exe.run({"x": np.arange(10)})
    empty = cpu.empty

    def scarce(shape, dtype):
        if dtype == np.uint8 and shape[0] > 8192:  # enough for 1,000 elements, but not for a quarter more
            raise error
        return empty(shape, dtype)

    monkeypatch.setattr(cpu, "empty", scarce)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            exe.run({"x": np.arange(1000)})
    for length in (1000, 10, 20):
        assert exe.run({"x": np.arange(length)})["y"].tolist() == list(range(length))


@pytest.mark.parametrize("device", default_devices())
def test_views_of_views_of_sizes_and_constants(device):
    g = og.Graph()
    x, target = g.input("x", "float32[N, M]"), g.input("target", "int64[2]")
    sizes, constant = ops.Cast(to="float32")(ops.Shape()(x)), g.constant([3, 2])
    g.output(sizes=ops.Unsqueeze()(ops.Reshape()(sizes, target), [0]))
    g.output(y=ops.Reshape()(x, ops.Reshape()(ops.Reshape()(constant, target), [2])))
    out = og.compile(g, device).run({"x": X, "target": [1, 2]})
    assert out["sizes"].tolist() == [[[2, 3]]]
    np.testing.assert_array_equal(out["y"], X.reshape(3, 2), strict=True)


def test_a_rule_may_ask_for_values_only_once_it_sees_concrete_sizes():
    @og.register_op("Positives")
    class Positives(og.Primitive):
        def infer_shape(self, ctx, x):
            values = ctx.values(x) if ctx.known(x.size <= 4) else None
            return (ctx.fresh_size(high=x.size) if values is None else sum(value > 0 for value in values),)

    og.register_kernel("Positives")(lambda xp, op, x: x[x > 0])
    g = og.Graph()
    g.output(y=Positives()(g.input("x", "int64[N]") - 1))
    exe = og.compile(g)
    assert [exe.run({"x": np.arange(length)})["y"].tolist() for length in (6, 4)] == [[1, 2, 3, 4], [1, 2]]


def test_a_kernel_that_declined_some_data_is_asked_again_when_its_stand_in_declines():
    def only(sign):
        def kernel(xp, op, x):
            if x[0] * sign < 0:
                raise og.Decline("the other sign")
            return x * sign

        return kernel

    @og.register_op("Magnitude")
    class Magnitude(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

    for name, sign in (("negative", -1), ("positive", 1)):
        og.register_kernel("Magnitude", name=name)(only(sign))
    assert [Magnitude()(np.array([x])).item() for x in (1, -2, 3, -4)] == [1, 2, 3, 4]


def test_a_formula_that_no_feed_solves_is_still_one_size():
    g = og.Graph()
    g.output(y=ops.Concat(axis=0)(g.input("a", "int64[Q*R]"), g.input("b", "int64[Q*R]")))
    with pytest.raises(og.FeedError, match=r"input 'b'.* must be Q\*R, which is 2 elsewhere"):
        og.compile(g).run({"a": np.arange(2), "b": np.arange(3)})


@pytest.mark.parametrize("tuned", [True, False])
def test_init_takes_no_value_for_a_constant_that_rests_on_an_assumption(tuned):
    g = og.Graph()
    x = g.input("x", "float32[N, 2, M]")
    matrix = ops.Reshape()(x, [x.shape[0] * x.shape[2], -1])
    width = ops.Cast(to="float32")(ops.Shape(start=1)(matrix))  # 2, unless a 0 in the target copies N
    g.output(y=ops.Pow()(g.input("base", "float32[K]"), width))
    exe = og.compile(g, tuned=tuned)
    for m, expected in ((1, 9), (0, 1)):
        assert exe.run({"x": np.ones((3, 2, m), "float32"), "base": [3.0]})["y"].tolist() == [expected]
