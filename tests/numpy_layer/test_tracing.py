"""og.trace, og.jit, and the function forms of control flow."""

import collections
import math
import pickle

import ml_dtypes
import numpy as np
import pytest
from test_numpy_functions import assert_same

import opgraph as og

RNG = np.random.default_rng(0)


def floats(*shape, dtype="float32"):
    return RNG.normal(size=shape).astype(dtype)


def attend(q, k):
    scores = q @ k.T / q.shape[-1] ** 0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True))[:, 1:]


def counted(function, **options):
    """The jitted function, and a list that grows with each trace."""
    traces = []
    return og.jit(lambda *a, **k: (traces.append(1), function(*a, **k))[1], **options), traces


def test_a_trace_is_an_ordinary_graph(tmp_path):
    g = og.trace(attend, k="float32[M, D]", q="float32[N, D]")
    assert list(g.inputs) == ["q", "k"] and str(g.outputs["output"].type) == "float32[N, M - 1]"
    assert [str(each.condition) for each in g.requirements] == ["M >= 1"]
    og.save(g, tmp_path / "attend.onnx")
    executable = og.compile(og.load(tmp_path / "attend.onnx"))
    for n, m in [(3, 4), (0, 1)]:
        q, k = floats(n, 5), floats(m, 5)
        assert_same(executable.run({"q": q, "k": k})["output"], attend(q, k))
    with pytest.raises(og.RequirementError, match="M >= 1"):
        executable.run({"q": floats(2, 5), "k": floats(0, 5)})


def test_outputs_are_named_after_the_result():
    assert list(og.trace(lambda x: (x, x), x="int8[N]").outputs) == ["output_0", "output_1"]
    assert list(og.trace(lambda x: {"n": x.size, "y": [x, 1.0]}, x="int8[N]").outputs) == ["n", "y_0", "y_1"]


def test_operators_on_equal_floats_add_one_node_each():
    g = og.trace(lambda x, y: (-x + y - 1) * 2.5 / y**2 @ x, x="bfloat16[...]", y="bfloat16[...]")
    assert [node.op.op_name for node in g.nodes] == ["Neg", "Add", "Sub", "Mul", "Pow", "Div", "MatMul"]
    assert g.outputs["output"].dtype == ml_dtypes.bfloat16


def test_division_has_numpys_meaning_in_a_graph_built_by_hand():
    g = og.Graph()
    a = g.input("a", "int64[2]")
    g.output(true=a / 2, floor=a // 2, rest=a % 2, truncated=og.ops.Div()(a, 2))
    out = og.compile(g).run({"a": [7, -7]})
    assert [x.tolist() for x in out.values()] == [[3.5, -3.5], [3, -4], [1, 1], [3, -3]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "np.where.*og.cond.*og.while_loop"),
        (lambda x: x if x.shape[0] > 2 else -x, "whether N >= 3.*og.jit"),
        (lambda x: list(x), "size N as a plain number"),
        (lambda x: float(x[0, 0]), "not known until the graph runs"),
        (lambda x: np.linalg.svd(x), "numpy.linalg.svd is not supported"),
        (lambda x: np.gcd(x, x), "numpy.gcd is not supported"),
        (lambda x: np.add.at(x, 0, 1), "numpy.add.at is not supported"),
        (lambda x: og.numpy.fft, "numpy.fft is not supported"),
        (lambda x: x.strides, "numpy.ndarray.strides is not supported"),
        (lambda x: np.exp(x, out=x), "numpy.exp: the argument out= is not supported"),
        (lambda x: np.exp(x, where=x > 0), "numpy.exp: the argument where= is not supported"),
        (lambda x: np.pad(x, 1, "median"), "numpy.pad: the mode 'median'"),
        (lambda x: np.asarray(x), "og.numpy.asarray"),
        (lambda x: x.sum(2), "numpy.sum: axis 2 is out of range"),
        (lambda x: x[0, 0, 0], "x has 2 axes, but the index takes 3"),
        (lambda x: x[:, 3], "index 3 must be in range"),
        (lambda x: x[0.5], "an index holds"),
        (lambda x: x[x], "indices must be integers"),
        (lambda x: x * 1j, "cannot make a tensor"),
        (lambda x: x & 1, "numpy.bitwise_and: does not take float32 and int"),
        (lambda x: x.astype("int8") + 300, "int8 cannot hold 300"),
        (lambda x: x.reshape(2, 2, -1, -1), "more than one -1"),
        (lambda x: x.__setitem__(0, 1), r"x = x.at\[index\].set"),
        (lambda x: x[1:].__setitem__(0, 1), "the input x cannot be assigned to"),
        (lambda x: None, "must return a value"),
        (lambda x: "x", "the function's result"),
        (lambda y: y, "no parameter 'x'"),
        (lambda x, y: y, "'y' needs a type"),
    ],
)
def test_mistakes_are_explained(function, message):
    with pytest.raises(og.OpGraphError, match=message):
        og.trace(function, x="float32[N, 3]")


def test_assignment_works_where_it_reaches_no_other_value():
    def smooth(u):
        out, kept = u.copy(), u.astype("float64")
        out[1:-1] += kept[2:]
        out[out < 0] = 0
        out[1:] = out[:-1]
        out[0], out[-1] = out[-1], out[0]
        out[2] *= 3
        return out, u

    u = floats(6)
    for got, expected in zip(og.jit(smooth)(u), smooth(u)):
        assert_same(got, expected)

    def stale(u):
        out = u * 2
        view = out[1:]
        out[1] = 0
        return view

    def through_a_view(u):
        out = u * 2
        view = out[1:]
        view += 1
        return out

    for function in (stale, through_a_view):
        with pytest.raises(og.GraphError, match="out of date"):
            og.jit(function)(u)


def test_jit_traces_once_for_each_set_of_dtypes_and_ranks():
    fast, traces = counted(lambda x, y: x * y + x.shape[0])
    for shapes in [((3, 4), (4,)), ((5, 1), (2,)), ((0, 2), (1,)), ((3, 4), (4,)), ((2, 2), (2,))]:
        x, y = (floats(*shape) for shape in shapes)
        assert_same(fast(x, y), x * y + x.shape[0])
    assert len(traces) == 1
    fast(x.astype("float64"), y), fast(x[0], y)
    assert len(traces) == 3
    with pytest.raises(og.RequirementError, match="must broadcast"):
        fast(floats(2, 3), floats(2))


def test_jit_traces_again_for_each_answer_about_a_size():
    fast, traces = counted(lambda x: x * 2 if x.shape[0] > 2 else -x)
    for n in (5, 1, 7, 2, 3, 0):
        assert_same(fast(np.ones(n)), np.full(n, 2.0 if n > 2 else -1.0))
    assert len(traces) == 2

    def plain(x):
        return (np.ones(len(x)) @ x / math.sqrt(x.shape[1]) + sum(row for row in x)).squeeze()

    fast, traces = counted(plain)
    for shape in [(2, 3), (3, 3), (2, 1), (2, 3)]:
        assert_same(fast(x := floats(*shape)), plain(x))
    assert len(traces) == 3
    with pytest.raises(og.UndecidedError, match="depends on data"):
        og.jit(lambda x: len(x[x > 0]))(floats(3))


def test_jit_gives_plain_ints_to_code_that_cannot_do_with_symbols():
    def encoded(x):
        return x * np.exp(np.arange(x.shape[1]) / x.shape[1])

    def checked(x):
        assert isinstance(x.shape[0], int)
        return x + 1

    for function in (encoded, checked):
        fast = og.jit(function)
        for shape in [(2, 3), (4, 3), (2, 5)]:
            assert_same(fast(x := floats(*shape)), function(x))
    assert str(og.jit(encoded).graph(x).outputs["output"].type) == "float64[x_0, 5]"
    with pytest.raises(ZeroDivisionError):
        og.jit(lambda x: 1 / 0)(x)


def test_arguments_that_are_no_arrays_are_fixed_in_the_trace():
    fast, traces = counted(lambda x, by=1, *, axis=None: np.copysign(1, (x * by).sum(axis)) * by + x)
    x = np.ones((2, 2), "int8")
    for by in (1, True, 1.0, 0.0, -0.0, 1):
        assert_same(fast(x, by, axis=0), np.copysign(1, (x * by).sum(0)) * by + x)
    assert len(traces) == 5
    fast(x, np.float32(2)), fast(x, np.float32(3))
    assert len(traces) == 6
    with pytest.raises(og.FeedError, match="an array, or hashable"):
        fast(x, {1})


def test_jit_takes_and_returns_nested_containers():
    Pair = collections.namedtuple("Pair", "low high")
    fast = og.jit(lambda p, x: {"range": Pair(x.min(), x.max()), "y": [x @ p["w"] + p["b"][0], None], "x": x})
    x, p = floats(2, 3), {"w": floats(3, 4), "b": (floats(4),)}
    out = fast(p, x=x)
    assert out["range"].high == x.max() and out["y"][1] is None and not np.shares_memory(out["x"], x)
    assert_same(out["y"][0], x @ p["w"] + p["b"][0])
    assert list(fast.graph(p, x=x).inputs) == ["p_w", "p_b_0", "x"]


@og.jit
def doubled(x):
    """Twice x."""
    return 2 * x


def test_a_jitted_function_nests_binds_and_pickles():
    class Layer:
        scale = 3

        @og.jit
        def __call__(self, x):
            return doubled(x) * self.scale

    assert Layer()(np.arange(2)).tolist() == [0, 6]
    assert doubled.__doc__ == "Twice x." and pickle.loads(pickle.dumps(doubled)) is doubled
    assert_same(pickle.loads(pickle.dumps(og.jit(attend)))(q := floats(2, 3), q), attend(q, q))


def test_jit_gives_back_pytorch_tensors():
    torch = pytest.importorskip("torch")
    for dtype in (torch.float32, torch.bfloat16, torch.int16):
        x = torch.arange(6).reshape(2, 3).to(dtype).T
        assert torch.equal(doubled(x), 2 * x) and doubled(x).dtype == dtype


def test_jit_runs_where_the_arrays_are():
    from opgraph.backends.device import find_device

    device, x = find_device("gpu-emulated"), np.arange(3)
    assert_same(og.jit(abs, device="gpu-emulated", tuned=False)(-x), x)
    on_device = device.upload(x)
    result = doubled(on_device)
    assert type(result) is type(on_device) and device.download(result).tolist() == [0, 2, 4]


def branchy(x):
    y = og.cond(x.sum() > 0, lambda v: {"a": v * x, "n": 1}, lambda v: {"n": 2, "a": -v}, x + 1)
    return y["a"], y["n"], og.cond(x.shape[0] >= 2, lambda: x[1], lambda: x.sum())


def halving(x):
    return og.while_loop(lambda s: abs(s[0]).sum() > 0.1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))


def nested(x):
    def outer(i, total):
        return og.fori_loop(0, i, lambda j, inner: inner + x[i] * x[j], total)

    return (og.fori_loop(1, x.shape[0], outer, x.sum()),)


def recurrent(x):
    last, (sums, signs) = og.scan(lambda h, v: (h / 2 + v, (h + v, v > 0)), np.float32(0), x, reverse=True)
    return last, sums, signs, og.scan(lambda total, v: (total + v * x, None), 0, x)[0]


@pytest.mark.parametrize("function", [branchy, halving, nested, recurrent])
def test_control_flow_matches_pythons_own(function):
    executable = og.compile(og.trace(function, x="float32[N]"))
    for x in (abs(floats(4)), -abs(floats(3)), floats(1)):
        for got, expected in zip(executable.call([x]), function(x), strict=True):
            assert_same(got, expected)


def test_a_branch_that_is_not_taken_requires_nothing():
    first = og.jit(lambda x: og.cond(x.size > 0, lambda: x.max() + x[0], lambda: x.sum()))
    assert first(np.zeros(0)) == 0 and first(np.arange(1.0, 3)) == 3


def test_control_flow_has_gradients():
    g = og.trace(lambda x: og.scan(lambda p, v: (p * v, None), 1.0, x)[0], x="float64[N]")
    out = og.compile(og.grad(g, of="output", wrt="x")).run({"x": [2, 3, 4]})
    assert out["grad_x"].tolist() == [12, 8, 6]


def leaking(x):
    made = []
    og.cond(x[0] > 0, lambda: (made.append(x + 1), x)[1], lambda: x)
    return made[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: og.fori_loop(0, 3, lambda i, s: s > 0, x), r"starts as float32\[N\] and becomes bool\[N\]"),
        (lambda x: og.fori_loop(0, 3, lambda i, s: np.append(s, s[:0].sum()), x), "must keep its type"),
        (lambda x: og.while_loop(lambda s: s[0] > 0, lambda s: (s, s), x), r"a state like the first, \*, not"),
        (lambda x: og.cond(x[0] > 0, lambda: x, lambda: (x, x)), "must return what the first does"),
        (lambda x: og.scan(lambda s, v: s, x, x), "must return a pair"),
        (leaking, "must be returned from it"),
    ],
)
def test_mistakes_in_control_flow_are_explained(function, message):
    with pytest.raises(og.OpGraphError, match=message):
        og.trace(function, x="float32[N]")


def test_rules_are_written_as_numpy():
    @og.register_op("Ramp")
    class Ramp(og.Primitive):
        def expand(self, g, x):
            return np.tanh(x)[::-1].cumsum(0)

    g = og.trace(lambda x: Ramp()(x), x="float64[...]")
    assert_same(og.compile(g).run({"x": (x := floats(3, 2, dtype="float64"))})["output"], np.tanh(x)[::-1].cumsum(0))


def bump(a):
    a += 1
    return a


def test_another_name_for_what_was_changed_in_place_is_never_silently_stale():
    def through_a_helper(x):
        y = x * 2
        bump(y)
        return y

    with pytest.raises(og.GraphError, match="out of date"):
        og.jit(through_a_helper)(np.ones(3))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (bump, [2, 3]),
        (lambda x: og.cond(x.sum() > 9, bump, lambda a: bump(a) * 2, x), [4, 6]),
        (lambda x: og.fori_loop(0, 3, lambda i, a: bump(a), x), [4, 5]),
        (lambda x: og.scan(lambda a, row: (bump(a), bump(row)), x, np.stack([x, x]))[1], [[2, 3], [2, 3]]),
        (og.grad(lambda x: (bump(x) ** 2).sum()), [4, 6]),
        (lambda x: bump(total := x.sum()) * total, 12),
    ],
)
def test_a_function_may_change_its_own_argument_in_place(function, expected):
    x = np.array([1.0, 2.0])
    assert og.jit(function)(x).tolist() == expected
    assert x.tolist() == [1, 2]
