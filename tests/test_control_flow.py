"""If, Loop and Scan: their types, and their runs on every device."""

import pickle

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.dims import Binding
from opgraph.testing.contenders import default_devices


def graph(function, *types):
    g = og.Graph()
    results = function(g, *(g.input(f"x{index}", type) for index, type in enumerate(types)))
    g.output(**{f"y{index}": y for index, y in enumerate(results if isinstance(results, tuple) else [results])})
    return g


def types(g):
    return [str(value.type) for value in g.outputs.values()]


def check(g, feeds, *expected):
    """On each device the values are as expected, and no formula is false unless an assumption is."""
    feeds = {name: np.asarray(feed, x.dtype) for (name, x), feed in zip(g.inputs.items(), feeds)}
    for device in default_devices():
        results = og.compile(g, device).run(feeds)
        assert len(results) == len(expected)
        for result, wanted in zip(results.values(), expected):
            assert result.shape == np.shape(wanted)
            np.testing.assert_array_equal(result, wanted)
    assert_no_false_shape(g, feeds, results)


def assert_no_false_shape(g, feeds, results):
    values = [*zip(g.inputs.values(), feeds.values()), *zip(g.outputs.values(), results.values())]
    pairs = [pair for x, array in values if x.type.shape is not None for pair in zip(x.shape, array.shape)]
    binding = Binding()
    binding.solve(pairs)
    if all(binding.holds(entry.condition) for entry in g.assumptions):
        assert all(x.type.shape is None or binding.shape(x.shape) == array.shape for x, array in values)
        assert all(binding.holds(unknown.bounds) for unknown in g.draft.knowledge.unknowns.values())


def choose(condition, then, otherwise, *values):
    declared = [f"{x.dtype}[...]" for x in values]
    op = ops.If(then_branch=graph(then, *declared), else_branch=graph(otherwise, *declared), captured=len(values))
    return op(condition, *values)


def loop(g, trip_count, condition, body, *values, captured=0):
    declared = [f"{x.dtype}[...]" for x in values]
    op = ops.Loop(body=graph(body, "int64[]", "bool[]", *declared), captured=captured)
    return g.apply(op, trip_count, condition, *values)


def size(x, axis=0):
    return ops.Gather()(ops.Shape()(x), axis)


def same(g, x):
    return x


def doubled(g, x):
    return ops.Concat(axis=0)(x, x)


def as_six(g, x):
    return ops.Reshape()(x, [6])


def flattened(g, x):
    return ops.Reshape()(x, [-1])


class TestIf:
    def test_sizes_that_agree_are_kept_and_others_are_fresh(self):
        g = graph(lambda g, c, x: choose(c, doubled, same, x), "bool[]", "float32[N, M]")
        assert types(g) == ["float32[u0, M]"]
        check(g, [True, [[1, 2]]], [[1, 2], [1, 2]])
        check(g, [False, [[1, 2]]], [[1, 2]])
        check(g, [True, np.ones((0, 2))], np.ones((0, 2)))

    def test_ranks_that_differ_are_unknown(self):
        g = graph(lambda g, c, x: choose(c, flattened, same, x), "bool[1]", "float32[N, M]")
        assert types(g) == ["float32[...]"]
        check(g, [[True], [[1, 2]]], [1, 2])
        check(g, [[False], [[1, 2]]], [[1, 2]])

    def test_a_decided_condition_gives_its_branch_with_the_elements(self):
        def build(g, x):
            y, shape = choose(
                ops.Equal()(size(x, 1), 1), *[lambda g, x, f=f: (f(g, x), ops.Shape()(x)) for f in ways], x
            )
            return y, ops.Reshape()(y, shape)

        ways = (flattened, same)
        g = graph(build, "float32[N, 1]")
        assert types(g) == ["float32[N]", "float32[N, 1]"]
        check(g, [[[1], [2]]], [1, 2], [[1], [2]])

    def test_a_constant_condition_gives_constants(self):
        g = graph(lambda g: choose(g.constant(False), lambda g: g.constant([1]), lambda g: g.constant([2, 3])))
        assert g["y0"].tensor.data.tolist() == [2, 3]

    def test_each_branch_knows_the_condition(self):
        def first_five(g, x):
            return ops.Slice()(x, [0], [5])

        g = graph(lambda g, x: choose(ops.Greater()(size(x), 5), first_five, same, x), "float32[N]")
        assert types(g) == ["float32[min(N, 5)]"]
        check(g, [range(7)], range(5))
        check(g, [range(2)], range(2))

    def test_the_requirements_of_a_branch_apply_only_when_it_runs(self):
        def as_pair(g, x):
            return ops.Reshape()(x, [2])

        g = graph(lambda g, c, x: choose(c, as_pair, same, x), "bool[]", "float32[N]")
        assert types(g) == ["float32[N]"]
        assert not g.requirements
        check(g, [False, [1, 2, 3]], [1, 2, 3])
        with pytest.raises(og.OpGraphError, match=r"then_branch cannot run.*3 elements"):
            check(g, [True, [1, 2, 3]])

    def test_a_refused_branch_is_not_the_one_taken(self):
        def transposed(g, x):
            return ops.Transpose(perm=[1, 0])(x)

        g = graph(lambda g, x: choose(ops.Equal()(size(x), 4), transposed, doubled, x), "float32[N]")
        assert types(g) == ["float32[2*N]"]
        assert [str(entry.condition) for entry in g.requirements] == ["N != 4"]
        check(g, [[1]], [1, 1])
        with pytest.raises(og.InferenceError, match=r"then_branch cannot run.*else_branch cannot run"):
            graph(lambda g, c, x: choose(c, transposed, transposed, x), "bool[]", "float32[N]")

    def test_the_assumptions_of_a_branch_are_listed(self):
        def swapped(g, x):
            return ops.Reshape()(x, ops.Gather()(ops.Shape()(x), [1, 0]))

        g = graph(lambda g, c, x: choose(c, swapped, swapped, x), "bool[]", "float32[N, M]")
        assert types(g) == ["float32[M, N]"]
        assert g.assumptions
        check(g, [True, np.ones((2, 3))], np.ones((3, 2)))

    def test_a_size_from_data_does_not_leave_its_branch(self):
        def head(g, x, n):
            return ops.Slice()(x, [0], n)

        g = graph(lambda g, x, n: doubled(g, choose(g.constant(True), head, head, x, n)[0]), "float32[N]", "int64[1]")
        assert types(g) == ["float32[2*u0]"]
        assert g.draft.knowledge.unknowns["u0"].node == "If_0"
        check(g, [[1, 2, 3], [2]], [1, 2, 1, 2])

    def test_what_the_user_requires_in_a_branch_is_checked(self):
        branch = graph(same, "float32[K]")
        branch.require("K <= 2", "it is a pair at most")
        op = ops.If(then_branch=branch, else_branch=graph(same, "float32[K]"), captured=1)
        assert op(np.array(False), np.ones(3, "float32"))[0].shape == (3,)
        with pytest.raises(og.OpGraphError, match="a pair at most"):
            op(np.array(True), np.ones(3, "float32"))

    def test_later_changes_to_a_branch_do_not_reach_the_operator(self):
        branch = graph(same, "float32[K]")
        op = ops.If(then_branch=branch, else_branch=branch, captured=1)
        branch.output(more=branch["x0"] + 1)
        assert len(op(np.array(True), np.ones(3, "float32"))) == 1

    @pytest.mark.parametrize(
        ("condition", "otherwise", "message"),
        [
            ("bool[2]", same, "condition must hold one element"),
            ("int64[]", same, "dtype of condition"),
            ("bool[]", lambda g, x: (x, x), "then_branch has 1 outputs, but else_branch has 2"),
            ("bool[]", lambda g, x: ops.Shape()(x), "different dtypes"),
        ],
    )
    def test_refusals(self, condition, otherwise, message):
        with pytest.raises(og.InferenceError, match=message):
            graph(lambda g, c, x: choose(c, same, otherwise, x), condition, "float32[N]")


def accumulate(g, i, c, total, step):
    return c, total + step, total


class TestLoop:
    def test_a_trip_count_that_is_a_formula_is_the_length(self):
        g = graph(lambda g, x, n: loop(g, size(n), True, accumulate, x, x, captured=1), "float32[K]", "bool[N]")
        assert types(g) == ["float32[K]", "float32[N, K]"]
        check(g, [[1, 2], [0] * 3], [4, 8], [[1, 2], [2, 4], [3, 6]])
        check(g, [[1, 2], []], [1, 2], np.ones((0, 2)))

    @pytest.mark.parametrize(("trips", "starts", "count"), [(2, True, 2), (0, True, 0), (-1, True, 0), (2, False, 0)])
    def test_a_trip_count_and_a_condition_from_data(self, trips, starts, count):
        g = graph(lambda g, m, c, x: loop(g, m, c, accumulate, x, x, captured=1), "int64[]", "bool[]", "float32[K]")
        assert types(g) == ["float32[K]", "float32[u0, K]"]
        check(g, [trips, starts, [1, 1]], [1 + count] * 2, np.arange(1, 1 + count)[:, None] * [1, 1])

    @pytest.mark.parametrize(
        ("trips", "starts", "count"), [(None, True, 3), (None, None, 3), (2, True, 2), (5, None, 5)]
    )
    def test_the_body_stops_it_unless_only_a_trip_count_is_given(self, trips, starts, count):
        g = graph(lambda g, x: loop(g, trips, starts, lambda g, i, c, x: (ops.Less()(i, 2), x + 1, i), x), "int64[]")
        assert types(g) == ["int64[]", f"int64[{trips}]" if trips else "int64[u0]"]
        check(g, [10], 10 + count, range(count))

    def test_a_size_that_grows_evenly_has_a_formula(self):
        def append(g, i, c, x, row):
            return c, ops.Concat(axis=0)(x, row)

        g = graph(lambda g, x, n: loop(g, size(n), True, append, x, x, captured=1), "float32[K, 2]", "bool[N]")
        assert g["y0"].shape[0] is og.dims.parse_size("K + K*N")
        check(g, [[[1, 2]], [0] * 2], [[1, 2]] * 3)

    def test_a_change_reaches_the_values_that_follow_it(self):
        g = graph(lambda g, x: loop(g, 3, True, lambda g, i, c, a, b: (c, doubled(g, a), a), x, x), "float32[K, 1]")
        assert types(g) == ["float32[u0, 1]", "float32[u1, 1]"]
        check(g, [[[1]]], [[1]] * 8, [[1]] * 4)

    def test_a_rank_that_changes_is_unknown(self):
        g = graph(lambda g, m, x: loop(g, m, True, lambda g, i, c, x: (c, flattened(g, x)), x), "int64[]", "int8[1, 2]")
        assert types(g) == ["int8[...]"]
        check(g, [0, [[1, 2]]], [[1, 2]])
        check(g, [2, [[1, 2]]], [1, 2])

    def test_the_iteration_number_is_below_the_trip_count(self):
        def row(g, i, c, x):
            start = ops.Reshape()(i, [1])
            return c, ops.Slice()(x, start, start + 1)

        g = graph(lambda g, x: loop(g, size(x), True, row, x, captured=1), "float32[N]")
        assert types(g) == ["float32[N, 1]"]
        check(g, [[4, 5]], [[4], [5]])
        check(g, [[]], np.ones((0, 1)))

    def test_a_body_that_never_runs_may_be_invalid(self):
        def body(g, i, c, x):
            return c, ops.Reshape()(x, [2])

        g = graph(lambda g, m, x: loop(g, m, True, body, x), "int64[]", "float32[N]")
        check(g, [0, [1, 2, 3]], [1, 2, 3])
        with pytest.raises(og.OpGraphError, match="its body cannot run"):
            check(g, [1, [1, 2, 3]])

    def test_an_empty_scan_output_does_not_mislead_later_nodes(self):
        def build(g, m, x):
            return doubled(g, loop(g, m, True, lambda g, i, c, x: (c, ops.Reshape()(x, [2])), x, captured=1)[0])

        result = og.compile(graph(build, "int64[]", "float32[N]")).run({"x0": 0, "x1": [1, 2, 3]})
        assert result["y0"].shape[0] == 0

    def test_a_loop_over_no_rows_keeps_their_width(self):
        def row(g, i, c, x):
            start = ops.Reshape()(i, [1])
            return c, ops.Squeeze()(ops.Slice()(x, start, start + 1), [0])

        g = graph(lambda g, m, x: loop(g, m, True, row, x, captured=1), "int64[]", "float32[N, D]")
        assert types(g) == ["float32[u0, D]"]
        check(g, [0, np.ones((0, 3))], np.ones((0, 3)))

    @pytest.mark.parametrize("is_fed", [False, True], ids=["a formula", "fed"])
    @pytest.mark.parametrize(
        "row",
        [
            lambda i, x: ops.Reshape()(x, [2, 3]),
            lambda i, x: ops.Gather(axis=1)(x, i + 2),
            lambda i, x: ops.Pad()(ops.Gather()(x, i), [1, 0]),
            lambda i, x: ops.Slice()(x, [0], [1]),
            lambda i, x: ops.Slice()(x, [i], [i + 1]),
            lambda i, x: ops.Pad()(ops.NonZero()(x), [0, 1, 0, 0]),
            lambda i, x: ops.Pad()(ops.Reshape()(ops.Gather(axis=1)(x, [1]), [-1]), [1, 1]),
            lambda i, x: choose(ops.Less()(ops.ReduceSum(keepdims=0)(x), 0), *[as_six] * 2, x)[0],
        ],
    )
    def test_no_iteration_gives_no_false_shape(self, row, is_fed):
        def build(g, m, x):
            return loop(g, m if is_fed else size(x), True, lambda g, i, c, x: (c, row(i, x)), x, captured=1)

        g = graph(build, "int64[]", "float32[N, D]")
        for shape in [(0, 0), (0, 1), (0, 3), *[(1, 0), (2, 1), (2, 3)] * is_fed]:
            feeds = {"x0": np.array(0), "x1": np.ones(shape, "float32")}
            results = og.compile(g).run(feeds)
            assert len(results["y0"]) == 0
            assert_no_false_shape(g, feeds, results)
            alone = g.draft.nodes[-1].op(feeds["x0"], np.array(True), feeds["x1"])
            assert_no_false_shape(g, feeds, {"y0": alone[0]})

    @pytest.mark.parametrize("row", [as_six, lambda g, x: ops.Reshape()(ops.Compress()(x, x > 0), [6])])
    def test_a_loop_that_is_known_not_to_run_gives_no_false_shape(self, row):
        def build(g, c, x):
            def never(g, x):
                return loop(g, 0, True, lambda g, i, c, x: (c, row(g, x)), x, captured=1)

            return choose(c, never, never, x)

        for length in (0, 5, 6):
            g, feeds = graph(build, "bool[]", "float32[N]"), {"x0": np.array(True), "x1": np.ones(length, "float32")}
            assert_no_false_shape(g, feeds, og.compile(g).run(feeds))

    def test_a_body_that_takes_any_sizes_needs_no_assumption(self):
        g = graph(lambda g, m, x: loop(g, m, True, accumulate, x, x, captured=1), "int64[]", "float32[K]")
        assert not g.assumptions

    def test_the_rows_of_nothing_have_the_size_of_a_row(self):
        def pair(g, i, c, x):
            return c, ops.Pad()(ops.Gather()(x, i), [1, 1])

        g = graph(lambda g, x: loop(g, size(x), True, pair, x, captured=1), "float32[N, D]")
        assert types(g) == ["float32[N, D + 2]"]
        check(g, [np.ones((0, 0))], np.ones((0, 2)))

    def test_scan_outputs_must_keep_their_shape(self):
        g = graph(lambda g, x: loop(g, 2, True, lambda g, i, c, x: (c, doubled(g, x), x), x), "float32[N]")
        with pytest.raises(og.KernelError, match="one shape in all iterations"):
            check(g, [[1]])

    @pytest.mark.parametrize(
        ("body", "message"),
        [
            (lambda g, i, c, x: (c, i), "enters the body as float32"),
            (lambda g, i, c, x: (i, x), "first output is the condition"),
            (lambda g, i, c, x: c, "at least 2 outputs"),
        ],
    )
    def test_refusals(self, body, message):
        with pytest.raises(og.InferenceError, match=message):
            graph(lambda g, x: loop(g, 2, True, body, x), "float32[]")


def running_sum(**attributes):
    body = graph(lambda g, total, row: (total + row,) * 2, "float32[K]", "float32[K]")
    return lambda g, *values: ops.Scan(body=body, **{"num_scan_inputs": 1, **attributes})(*values)


class TestScan:
    def test_types_and_values(self):
        g = graph(running_sum(), "float32[K]", "float32[N, K]")
        assert types(g) == ["float32[K]", "float32[N, K]"]
        check(g, [[0, 0], [[1, 2], [3, 4]]], [4, 6], [[1, 2], [4, 6]])
        check(g, [[7, 8], np.ones((0, 2))], [7, 8], np.ones((0, 2)))

    def test_axes_and_directions(self):
        scan = running_sum(
            scan_input_axes=[-1], scan_input_directions=[1], scan_output_axes=[-1], scan_output_directions=[1]
        )
        g = graph(scan, "float32[K]", "float32[K, N]")
        assert types(g) == ["float32[K]", "float32[K, N]"]
        check(g, [[0], [[1, 2, 3]]], [6], [[6, 5, 3]])

    def test_unknown_rank(self):
        check(graph(running_sum(), "float32[]", "float32[...]"), [0, [1, 2]], 3, [1, 3])

    def test_scan_inputs_are_equally_long(self):
        scan = ops.Scan(body=graph(lambda g, a, b: a + b, "int64[]", "int64[]"), num_scan_inputs=2)
        g = graph(lambda g, a, b: scan(a, b), "int64[N]", "int64[M]")
        with pytest.raises(og.RequirementError, match="as long as"):
            check(g, [[1], [1, 2]])

    @pytest.mark.parametrize(
        ("attributes", "message"),
        [
            ({"num_scan_inputs": 3}, "num_scan_inputs must be in"),
            ({"scan_input_axes": [2]}, "axis 2 is out of range"),
            ({"scan_output_axes": [0, 0]}, "scan_output_axes must have 1"),
            ({"scan_input_directions": [2]}, "each 0 or 1"),
            ({"captured": 3}, "captured is 3"),
        ],
    )
    def test_refusals(self, attributes, message):
        with pytest.raises(og.InferenceError, match=message):
            graph(running_sum(**attributes), "float32[K]", "float32[N, K]")


def nested():
    def body(g, i, c, x):
        return c, choose(ops.Less()(i, 1), doubled, lambda g, x: x + 1, x)[0]

    return graph(lambda g, x: loop(g, 3, True, body, x), "float32[N]")


def test_printing_shows_the_bodies():
    lines = str(nested()).splitlines()
    assert any(line.startswith(" " * 8 + "body=graph(") for line in lines)
    assert any(line.startswith(" " * 20) and "= Concat(" in line for line in lines)


def test_graphs_and_executables_with_bodies_can_be_pickled():
    g = pickle.loads(pickle.dumps(nested()))
    check(g, [[1]], [3, 3])
    assert pickle.loads(pickle.dumps(og.compile(g))).run({"x0": [1]})["y0"].tolist() == [3, 3]


@pytest.mark.parametrize("declared", ["float32[K]", "float32[2]"])
def test_a_body_that_used_its_declared_shapes_refuses_others(declared):
    branch, g = og.Graph(), og.Graph()
    a, b = branch.input("a", declared), branch.input("b", declared)
    branch.output(y=og.ops.Tile()(a, [b.shape[0]]))
    inputs = g.input("c", "bool[]"), g.input("a", "float32[N]"), g.input("b", "float32[M]")
    g.output(y=g.apply("If", *inputs, then_branch=branch, else_branch=branch, captured=2)[0])
    run = og.compile(g).run
    assert run({"c": True, "a": [1, 2], "b": [0, 0]})["y"].tolist() == [1, 2, 1, 2]
    with pytest.raises(og.OpGraphError, match=r"input b: .* must have the shape \[2\] here, not \[3\]"):
        run({"c": True, "a": [1, 2], "b": [0, 0, 0]})


@pytest.mark.parametrize("op", ["Loop", "Scan"])
def test_warming_up_reaches_the_body_and_runs_use_that_version(op):
    events = []

    @og.register_kernel("Sin", priority=99)
    class Watched(og.KernelMod):
        def init(self, inputs, outputs):
            events.append("init")

        def warm_up(self, inputs, outputs):
            events.append("warm_up")

        def launch(self, inputs, workspace, outputs, stream):
            np.sin(inputs[0], out=outputs[0])

    body, g = og.Graph(), og.Graph()
    x = g.input("x", "float32[N, C]")
    if op == "Loop":
        body.input("iteration", "int64[]")
        body.output(more=body.input("more", "bool[]"))
    body.output(y=og.ops.Sin()(body.input("x", "float32[...]")))
    inputs, attributes = ((1, None, x), {}) if op == "Loop" else ((x,), {"num_scan_inputs": 1})
    g.output(y=g.apply(op, *inputs, body=body, **attributes)[0])
    exe = og.compile(g)
    exe.warm_up()
    assert events == ["init", "warm_up"]
    for shape in ((2, 3), (1, 5)):
        np.testing.assert_allclose(exe.run({"x": np.ones(shape, "float32")})["y"], np.full(shape, np.sin(1)), 1e-6)
    assert events == ["init", "warm_up"]
