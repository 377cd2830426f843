"""A small file loads with work in line with its size, or is refused at once. Work is counted in Python's calls."""

import sys
import tracemalloc

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper

import opgraph as og

HEAD = '<ir_version: 10, opset_import: ["": 21, "my": 1]> g '
FUNCTION = ' <domain: "my", opset_import: ["": 21, "my": 1]> '
MOST_CALLS = 5_000_000


class TooMuchWork(BaseException):
    """Not an Exception, which the importer would report as a rule's fault."""


def load_counting(model):
    """The graph, and the calls that loading it took. A load that runs away is stopped."""
    model, calls = onnx.parser.parse_model(HEAD + model) if isinstance(model, str) else model, 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")
        if calls > MOST_CALLS:
            raise TooMuchWork

    sys.setprofile(count)
    try:
        return og.load(model), calls
    finally:
        sys.setprofile(None)


def doubling(depth, leaf, label=""):
    calls = (f"F{i}(p) => (q) {{ {label} t = my.F{i + 1}(p) {label} q = my.F{i + 1}(t) }}" for i in range(depth))
    return FUNCTION.join(["(float[N] x) => (float[] y) { y = my.F0(x) }", *calls, f"F{depth}(p) => (q) {{ {leaf} }}"])


def passing_a_graph(depth):
    branch = "b () => (float[] r) { r = Constant<value_float=1.0>() " + " ".join(f"t{i} = Neg(r)" for i in range(200))
    forward = "F{0}<g>(c) => (q) {{ t = my.F{1}<g: graph = @g>(c) q = my.F{1}<g: graph = @g>(c) }}"
    last = f"F{depth}<g>(c) => (q) {{ q = If(c) <then_branch: graph = @g, else_branch: graph = @g> }}"
    main = f"(bool c) => (float[] y) {{ y = my.F0<g = {branch} }}>(c) }}"
    return FUNCTION.join([main, *(forward.format(i, i + 1) for i in range(depth)), last])


@pytest.mark.parametrize(
    "model",
    [
        doubling(17, "q = Neg(p)"),
        doubling(13, f"q = Constant<value = int64[9000] {{{', '.join(['-1'] * 9000)}}}>()"),
        doubling(13, f"q = Sum({', '.join(['p'] * 500)})"),
        doubling(13, "q = Neg(p)", f"[{'n' * 20_000}]"),
        passing_a_graph(11),
    ],
    ids=["many nodes", "a large constant", "many inputs", "long names", "a subgraph as an attribute"],
)
def test_functions_that_multiply_the_file_are_refused_at_once(model):
    with pytest.raises(og.ModelError, match=r"expand to .* past the limit"):
        load_counting(model)


def test_the_names_of_calls_do_not_pile_up():
    chain = (f"F{i}(p) => (q) {{ [{'n' * 900}] t = my.F{i + 1}(p) q = Neg(t) }}" for i in range(40))
    text = FUNCTION.join(["(float[N] x) => (float[] y) { y = my.F0(x) }", *chain, "F40(p) => (q) { q = Neg(p) }"])
    assert max(map(len, load_counting(text)[0].draft.tensors)) < 2000


def with_dims(dims, rank=8):
    values = [helper.make_tensor_value_info(f"x{i}", 1, dims[i : i + rank]) for i in range(0, len(dims), rank)]
    return helper.make_model(
        helper.make_graph([], "g", values, values[:1]), opset_imports=[helper.make_opsetid("", 21)]
    )


def chain_of_ifs(count):
    node = """t{1} = If(c) <then_branch = a () => (float[] p) {{ p = Add(t{0}, k) }},
                            else_branch = b () => (float[] q) {{ q = Abs(t{0}) }}>"""
    nodes = " ".join(node.format(i, i + 1) for i in range(count))
    return f"(float[N] t0, bool c) => (float[] t{count}) <float k = {{1}}> {{ {nodes} }}"


@pytest.mark.parametrize(
    ("make", "count"),
    [
        pytest.param(chain_of_ifs, 100, marks=pytest.mark.slow),
        (lambda count: with_dims([*(f"a{i} + a{i + 1}" for i in reversed(range(count))), "a0"]), 200),
        (lambda count: with_dims([f"a{i:b}".replace("0", "!").replace("1", "@") for i in range(count)]), 200),
    ],
    ids=["subgraphs", "dims that each need the next", "dims that come to one name"],
)
def test_four_times_the_file_is_four_times_the_work(make, count):
    (_, small), (_, large) = load_counting(make(count)), load_counting(make(4 * count))
    assert large < 4.5 * small


def test_a_rank_past_the_limit_is_refused_before_its_dims_are_read():
    with pytest.raises(og.ModelError, match="'x0' has rank 5000, past the limit of 64"):
        load_counting(with_dims([f"a{i}" for i in range(5000)], rank=5000))
    model = with_dims([1])
    model.graph.initializer.add(name="w", data_type=1, dims=[2**62] * 5000)
    for read in (og.load, og.onnx.annotate):
        with pytest.raises(og.ModelError, match=r"'w'.*rank is 5000, past the limit of 64"):
            read(model)


def test_sparse_tensors_share_one_limit():
    model, one = with_dims([1]), onnx.numpy_helper.from_array(np.int64([0]))
    for name in "abc":
        values = onnx.numpy_helper.from_array(np.float32([1]), name)
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, one, [2**28]))
    with pytest.raises(og.ModelError, match=r"'c'.*limit"):
        og.load(model)


def test_a_join_of_too_many_parts_is_refused_by_name():
    g, _ = load_counting(
        "(float[9000, 1] x) => (float[] y) { s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s) }"
    )
    with pytest.raises(og.UnsupportedError):
        og.compile(g)
    assert "limit of 8,192" in g.draft.nodes[-1].op.why


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Constant<value_ints=[{n}, 8]>() y = ConstantOfShape(s)",
        "a = Constant<value_int=1>() b = Constant<value_int={n}>() y = Range(a, b, a)",
        "k = Constant<value_floats=[1.0]>() s = Constant<value_ints=[{n}]>() y = Tile(k, s)",
        "k = Constant<value_floats=[1.0]>() s = Constant<value_ints=[{n}, {n}]>() y = Pad(k, s)",
        "y = MaxPool<kernel_shape=[{n}], pads=[5, 5], dilations=[3]>(x)",
        "y = AveragePool<kernel_shape=[{n}], strides=[{n}], ceil_mode=1>(x)",
    ],
)
def test_a_huge_number_costs_no_more_than_a_small_one(nodes):
    tracemalloc.start()
    try:
        graph = f"(float[1, 1, {10**10}] x) => (float[] y) {{ {nodes.format(n=10**9)} }}"
        g, calls = load_counting(graph)
        assert g["y"].type.is_static and calls < 50_000 and tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def nested_loops(depth, trips, step):
    inner = "r0 = Neg(x)"
    for i in range(1, depth + 1):
        body = f"b{i} (int64 i{i}, bool c{i}, float[] a{i}) => (bool c{i}, float[] o{i})"
        nodes = f"k{i} = Neg(i{i}) {inner} o{i} = {step}(a{i}, r{i - 1})"
        inner = f"r{i} = Loop({trips}, c, x) <body = {body} {{ {nodes} }}>"
    return f"(float[N] x, bool c, int64 n) => (float[] r{depth}) <int64 zero = {{0}}> {{ {inner} }}"


@pytest.mark.slow
@pytest.mark.parametrize(("trips", "step"), [("n", "Concat<axis=0>"), ("zero", "Add")], ids=["growing", "never run"])
def test_nested_loops_do_not_multiply_their_passes(trips, step):
    assert len(load_counting(nested_loops(4, trips, step))[0]["r4"].shape) == 1
    g, _ = load_counting(nested_loops(14, trips, step))
    assert g["r14"].dtype == "float32"


@pytest.mark.slow
def test_loops_past_the_limit_of_passes_still_run():
    g, _ = load_counting(nested_loops(7, "n", "Concat<axis=0>"))
    assert g["r7"].type.shape is None
    assert og.compile(g, tuned=False).run({"x": [1], "c": True, "n": 1})["r7"].tolist() == [1] * 7 + [-1]
