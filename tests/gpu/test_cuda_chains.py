"""Generated CUDA chains in every dtype, against the CPU's plain kernels."""

import numpy as np
import pytest

import opgraph as og
from opgraph import dtypes, ops
from opgraph.backends.choice import Settings
from opgraph.backends.cpu.fused import Chain as CpuChain
from opgraph.backends.expressions import ALL_EXPRESSIONS, code_of, value_dtypes
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.kernels.fused import generate
from opgraph.passes.pipeline import lower
from opgraph.testing.comparing import difference

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.3, 2.5, -7.75, 300.0]


def graph_of(network, arrays):
    g = og.Graph()
    g.output(y=network(*(g.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(arrays))))
    return g


def pairs(dtype):
    """Every pair of some awkward values, as a column and a row of whole packs."""
    values = SPECIAL if dtype in dtypes.FLOATS else [*dtypes.limits(dtype), 0, 1, 2, 77]
    row = np.resize(np.array(values, dtype), 16)
    return row[:, None].copy(), row


def masks(a, b):
    either = ops.Xor()(ops.Or()(a < b, ops.Equal()(a, b)), ops.And()(a >= b, ops.Not()(a > b)))
    return ops.Where()(ops.Xor()(either, b <= a), a, b)


def integers(a, b):
    return masks(ops.Max()(-(a * b), a), ops.Min()(a + b, a - b) * ops.Cast(to=a.dtype)(ops.Cast(to="bool")(b)))


def floats(a, b):
    wave = ops.Sin()(a + b) * ops.Cos()(a - b) + ops.Log()(ops.Ceil()(a * b)) + ops.Floor()(b - a)
    return ops.Where()(ops.IsNaN()(wave), ops.Gelu()(a / b), ops.LeakyRelu(alpha=0.1)(wave))


def through_halves(a, b):
    return ops.Cast(to="float32")(ops.Cast(to="float16")(a * b * b) + ops.Cast(to="float16")(a)) - a


CASES = [
    (masks, "float16"),
    (through_halves, "float32"),
    (integers, "int64"),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [(integers, "int8"), (floats, "bfloat16"), (floats, "float64")]
    ),
]


def chains(g, device):
    return [node for node in lower(g.draft.program(), Settings(device)).nodes if node.op.op_name == "_Fused"]


@pytest.mark.parametrize("kernel", ["cuda", "array"])
@pytest.mark.parametrize(("network", "dtype"), CASES)
def test_a_chain_gives_what_its_nodes_give(gpu, network, dtype, kernel):
    arrays = pairs(dtypes.as_dtype(dtype))
    g = graph_of(network, arrays)
    exe = og.compile(g, gpu.name, kernels={"_Fused": "array"}) if kernel == "array" else og.compile(g, gpu.name)
    [actual], [expected] = exe.call(arrays), og.compile(g, tuned=False).call(arrays)
    assert actual.dtype == expected.dtype and difference(actual, expected) is None
    assert exe.explain().count(f"{kernel} on gpu") == exe.explain().count(" on gpu")


def test_the_cases_cover_the_forms_that_only_cuda_has(gpu):
    graphs = [graph_of(integers, pairs(dtypes.INT64)), graph_of(floats, pairs(dtypes.FLOAT32))]
    forms = {link.form for g in graphs for node in chains(g, gpu.name) for link in node.op.links}
    assert forms >= ALL_EXPRESSIONS.keys() - CpuChain.forms


@pytest.mark.slow
@pytest.mark.parametrize("to", ["uint8", "int64"])
def test_a_float_out_of_range_is_cast_as_cupy_does_it(gpu, to):
    x = np.array([*SPECIAL, 2.0**31, -3e9, 2.0**63, 1e30, -1e30], "float32")
    g = graph_of(lambda x: ops.Cast(to=to)(-x), [x])
    assert np.array_equal(og.compile(g, gpu.name).call([x])[0], gpu.download(gpu.upload(-x).astype(to)))


def test_a_chain_beyond_32_bit_offsets_goes_in_slabs(gpu, monkeypatch):
    monkeypatch.setattr(base, "MAX_ELEMENTS", 300)
    rng = np.random.default_rng(0)
    for shapes in [((50, 1), (16,)), ((1001,), ()), ((1008,), (1008,))]:
        arrays = [np.asarray(rng.standard_normal(shape), "float16") for shape in shapes]
        exe = og.compile(g := graph_of(masks, arrays), gpu.name)
        assert np.array_equal(exe.call(arrays)[0], og.compile(g, tuned=False).call(arrays)[0])
        assert "array on" not in exe.explain()


def test_arithmetic_on_sizes_stays_on_the_host(gpu):
    g = og.Graph()
    x = g.input("x", "float32[N]")
    g.output(y=-x * ops.Sqrt()(ops.Cast(to="float32")(ops.Shape()(x))))
    assert [[link.form for link in node.op.links] for node in chains(g, gpu.name)] == [["Neg", "Mul"]]


@pytest.mark.slow
@pytest.mark.parametrize(("network", "dtype"), [(integers, "int8"), (floats, "bfloat16"), (floats, "float64")])
def test_the_generated_source_compiles_with_no_spill(gpu, network, dtype):
    for node in chains(graph_of(network, pairs(dtypes.as_dtype(dtype))), gpu.name):
        kernel = generate(code_of(node.op)[0], value_dtypes(node.op, (x.type.dtype for x in node.inputs)))
        assert {report.architecture for report in kernel.check()} == {80, 90}
