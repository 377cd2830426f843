"""Fused chains against the plain run, on the array, Numba and CUDA kernels."""

import math
import sys

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.backends.broadcasting import collapsed_axes
from opgraph.backends.choice import Settings
from opgraph.backends.cpu.native import library
from opgraph.backends.expressions import EXPRESSIONS, code_of, value_dtypes
from opgraph.backends.gpu import cap_grid
from opgraph.backends.gpu.kernels.fused import generate
from opgraph.executor import Executable
from opgraph.ops import tuned
from opgraph.passes.fuse import MAX_INPUTS, MAX_LINKS, fuse_elementwise
from opgraph.passes.rewriting import Rewriter
from opgraph.passes.target import DeviceTarget

# At 100, exp(-x) is subnormal: kernels may give 0 or not, and times infinity that is NaN or not.
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 200.0, -200.0, 1e30, -1e30], "float32")
PLAIN_UNARY = ("Neg", "Abs", "Reciprocal", "Sqrt", "Exp", "Erf", "Tanh", "Sigmoid", "Relu", "HardSwish", "Gelu")
CASES = [
    *[lambda x, y, name=name: getattr(ops, name)()(x) for name in PLAIN_UNARY],
    *[lambda x, y, name=name: getattr(ops, name)()(x, y) for name in ("Add", "Sub", "Mul", "Div", "Sum", "Max", "Min")],
    *[lambda x, y, power=power: ops.Pow()(x, power) for power in (0.5, 2.0, 3.0)],
    *[lambda x, y, form=form: ops.GeGLU(approximate=form)(x, y) for form in ("none", "tanh")],
    *[lambda x, y, bounds=bounds: ops.Clip()(x, *bounds) for bounds in ((-1.0, None), (None, 2.0), (-1.0, 2.0))],
    lambda x, y: ops.PRelu()(x, y),
    lambda x, y: ops.HardSigmoid(alpha=0.3, beta=0.4)(x),
    lambda x, y: ops.Gelu(approximate="tanh")(x),
    lambda x, y: ops.LeakyRelu(alpha=0.1)(x),
    lambda x, y: ops.Swish(alpha=1.7)(x),
    lambda x, y: ops.SwiGLU()(x, y),
    *[lambda x, y, op=op: op(x) for (_, spelled_out), op in tuned.GATED.items() if spelled_out],
]
emulated = pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux")
TARGETS = [("cpu", "array"), ("cpu", "numba"), pytest.param("gpu-emulated", "cuda", marks=emulated)]


def fused(g, **settings):
    graph = Rewriter(g.draft.program(), DeviceTarget(Settings(**settings)))
    fuse_elementwise(graph)
    return graph.program()


def chains(g, **settings):
    return [[link.op.op_name for link in node.op.links] for node in fused(g, **settings).nodes if node.stands_for]


def forced(g, device, kernel):
    return Executable(fused(g), Settings(device, threads=2, tuned=False, kernels={"_Fused": kernel}))


def sample(rng, shape):
    x = np.asarray(3 * rng.standard_normal(shape), "float32")
    return np.where(rng.random(shape) < 0.1 * (x.size > 20), rng.choice(SPECIAL, shape), x)


def assert_agrees(g, executable, feeds, tolerance=1e-5):
    expected = og.compile(g, tuned=False).run(feeds)
    for name, result in executable.run(feeds).items():
        np.testing.assert_allclose(result, expected[name], rtol=tolerance, atol=tolerance, strict=True)


def one_op(case):
    g = og.Graph()
    g.output(z=case(g.input("x", "float32", ("N",)), g.input("y", "float32", ("N",))))
    return g


def broadcast_chain(shapes):
    g = og.Graph()
    x, y, z = (g.input(name, "float32", shape) for name, shape in zip("xyz", shapes))
    product = x * y
    g.output(out=ops.LeakyRelu(alpha=0.1)(ops.Clip()(product - z, -4.0, 5.0)) + product)
    return g


def test_the_cases_cover_the_table():
    assert {fused(one_op(case)).nodes[0].op.links[0].form for case in CASES} == EXPRESSIONS.keys() - {"clip"}


@pytest.mark.slow
@pytest.mark.parametrize(("device", "kernel"), TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_every_expression_agrees_with_its_plain_kernel(case, device, kernel):
    g, rng = one_op(case), np.random.default_rng(0)
    pairs = [grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)]
    x, y = (np.concatenate([special, sample(rng, 300)]) for special in pairs)
    assert_agrees(g, forced(g, device, kernel), {"x": x, "y": y})


@pytest.mark.parametrize(("device", "kernel"), TARGETS)
@pytest.mark.parametrize("others", [[("C", 1, 1), ("N", 1, "H", "W")], [("W",), ()]], ids=str)
def test_broadcasts_at_any_size(others, device, kernel):
    shapes = [("N", "C", "H", "W"), *others]
    g, rng = broadcast_chain(shapes), np.random.default_rng(1)
    assert chains(g) == [["Mul", "Sub", "Clip", "LeakyRelu", "Add"]]
    executable = forced(g, device, kernel)
    large = [(3, 7, 31, 67), (2, 3, 5000, 3)] * (device == "cpu")
    for sizes in [(2, 3, 5, 7), (3, 2, 2, 8), (1, 5, 1, 33), (2, 0, 3, 4), (1, 1, 1, 1), *large]:
        bound = dict(zip("NCHW", sizes))
        feeds = {name: sample(rng, [bound.get(size, 1) for size in shape]) for name, shape in zip("xyz", shapes)}
        with cap_grid(1):
            assert_agrees(g, executable, feeds)


@pytest.mark.parametrize(
    ("kernel", "seed"),
    [("array", seed) for seed in range(40)] + [pytest.param("numba", s, marks=pytest.mark.slow) for s in range(6)],
)
def test_random_graphs_agree(kernel, seed):
    rng, g = np.random.default_rng(seed), og.Graph()
    shapes = {"x": ("N", "M"), "row": ("M",), "column": ("N", 1)}
    values = [g.input(name, "float32", shape) for name, shape in shapes.items()]
    for _ in range(30):
        x, y = (values[-int(rng.integers(1, min(len(values), 5) + 1))] for _ in range(2))
        name = rng.choice(["Add", "Sub", "Mul", "Max", "Relu", "Tanh", "Gelu", "Sin"])
        values.append(g.apply(name, x, y) if name in ("Add", "Sub", "Mul", "Max") else g.apply(name, x))
    g.output(last=values[-1], middle=values[int(rng.integers(3, 30))])
    executable = forced(g, "cpu", kernel)
    for n, m in [(3, 5), (1, 4), (0, 2), (131, 77)]:
        feeds = {"x": sample(rng, (n, m)), "row": sample(rng, m), "column": sample(rng, (n, 1))}
        assert_agrees(g, executable, feeds, tolerance=0 if kernel == "array" else 1e-4)


def test_collapsed_axes_address_what_numpy_broadcasts():
    rng = np.random.default_rng(2)
    for _ in range(200):
        full = rng.integers(1, 4, rng.integers(0, 6))
        shapes = [tuple(np.where(rng.random(len(full)) < 0.6, full, 1)[rng.integers(0, 3) :].tolist()) for _ in "ab"]
        shape = np.broadcast_shapes(*shapes)
        axes = np.array(collapsed_axes(shape, shapes)[::-1])
        for k, given in enumerate(shapes, 1):
            offsets = np.tensordot(axes[:, k], np.indices(axes[:, 0]), 1)
            expected = np.broadcast_to(np.arange(math.prod(given)).reshape(given), shape)
            assert offsets.ravel().tolist() == expected.ravel().tolist()
    assert collapsed_axes((2, 3, 1, 4), [(2, 3, 1, 4), ()]) == [[24, 1, 0]]


def test_what_others_read_is_kept_and_what_is_broadcast_is_computed_small():
    g = og.Graph()
    x, row = g.input("x", "float32", ("N", "M")), g.input("row", "float32", ("M",))
    shown = ops.Relu()(x + ops.Exp()(ops.Neg()(row)))
    shared = ops.Tanh()(shown)
    g.output(shown=shown, a=ops.Sin()(shared), b=ops.Abs()(shared * x))
    assert chains(g) == [["Neg", "Exp"], ["Add", "Relu"], ["Tanh"], ["Mul", "Abs"]]
    assert chains(g, kernels={"Mul": "array"})[-1] == ["Abs"]


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (8, 8)), ("int32", ("N",)), ("float32", (-2,))])
def test_leaves_tiny_tensors_integers_and_unknown_ranks(dtype, shape):
    g = og.Graph()
    g.output(y=ops.Abs()(ops.Neg()(g.input("x", dtype, shape))))
    assert chains(g) == []


def test_long_and_wide_chains_are_cut():
    g = og.Graph()
    x = g.input("x", "float32", ("N",))
    for step in range(1500):
        x = ops.Neg()(x) if step < 1400 else x + float(step)
    g.output(y=x)
    nodes = fused(g).nodes
    assert max(len(node.op.links) for node in nodes) == MAX_LINKS
    assert max(len(node.inputs) for node in nodes) == MAX_INPUTS
    assert_agrees(g, forced(g, "cpu", "array"), {"x": np.arange(5, dtype="float32")})


def test_a_broken_assumption_runs_the_rules_of_the_links_again():
    g = og.Graph()
    x, like = g.input("x", "float32", ("A", "B")), g.input("like", "float32", ("C", "D"))
    g.output(y=ops.Exp()(ops.Neg()(ops.Reshape()(x, ops.Shape()(like)))))
    assert g.assumptions
    assert chains(g) == [["Neg", "Exp"]]
    feeds = {"x": np.ones((2, 3), "float32"), "like": np.ones((0, 3), "float32")}  # the 0 copies x's size
    assert forced(g, "cpu", "array").run(feeds)["y"].shape == (2, 3)
    assert_agrees(g, forced(g, "cpu", "array"), feeds)


def test_alike_chains_share_one_compile_and_explain_names_their_nodes():
    def run(name, alpha, shift, size):
        g = og.Graph()
        shifted = g.apply("Add", g.input("x", "float32", ("N",)), shift, name=name)
        g.output(y=g.apply("LeakyRelu", shifted, alpha=alpha, name="leak"))
        executable = og.compile(g, threads=1)
        assert_agrees(g, executable, {"x": sample(np.random.default_rng(size), size)})
        return executable.explain()

    assert "Add 'first' + LeakyRelu 'leak': numba on cpu" in run("first", 0.1, 1.0, 5000)
    loaded = set(library._addresses)
    assert "numba on cpu" in run("}; (", 0.7, -2.0, 7001)
    assert set(library._addresses) == loaded
    assert "array on cpu" in run("small", 0.1, 1.0, 10)


@pytest.mark.slow
@emulated
def test_the_generated_cuda_compiles_without_spills():
    g = og.Graph()
    x = g.input("x", "float32", ("N",))
    for k in range(MAX_INPUTS - 1):
        x = ops.Gelu()(x * g.input(f"factor {k}", "float32", ("N",)))
    g.output(y=x)
    for graph in (g, *map(one_op, CASES[4:8]), one_op(CASES[-5]), one_op(CASES[-4]), broadcast_chain([("N",)] * 3)):
        [node] = fused(graph).nodes
        kernel = generate(code_of(node.op)[0], value_dtypes(node.op, (x.type.dtype for x in node.inputs)))
        assert [report.stack_bytes for report in kernel.check()] == [0] * 4
