"""Products, convolutions and attention by NVIDIA's libraries, or by their stand-ins."""

import functools
import sys

import attrs
import numpy as np
import pytest
from library_cases import BLOCK, LAYER, MASKED, PLAIN_CONV, Case, kernels, spelled_attention

from opgraph import ops
from opgraph.backends.gpu import trials
from opgraph.backends.gpu.vendor import cublaslt, cudnn, libraries
from opgraph.backends.gpu.vendor.problems import Layout
from opgraph.testing.emulator import count_transfers
from opgraph.testing.emulator import cublaslt as emulated_cublaslt
from opgraph.testing.emulator import cudnn as emulated_cudnn

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
FLOATS = ["float64", "float32", "float16", "bfloat16"]

PRODUCTS = {
    "matrices": Case(ops.MatMul(), [(3, 5), (5, 4)]),
    "batched": Case(ops.MatMul(), [(2, 3, 4, 5), (2, 3, 5, 6)]),
    "one right side": Case(ops.MatMul(), [(2, 3, 4, 5), (5, 6)]),
    "one left side": Case(ops.MatMul(), [(4, 5), (3, 5, 6)]),
    "shared by heads": Case(ops.MatMul(), [(2, 3, 4, 5), (2, 1, 5, 6)]),
    "vector first": Case(ops.MatMul(), [(5,), (3, 5, 2)]),
    "vector last": Case(ops.MatMul(), [(3, 2, 5), (5,)]),
    "transposes": Case(ops.Gemm(transA=1, transB=1, alpha=0.5), [(5, 3), (4, 5), (4,)]),
    "scaled addend": Case(ops.Gemm(beta=-2.0), [(3, 5), (5, 4), (3, 4)]),
    "layer": LAYER,
    "transposed weights": Case(ops.Gemm(transB=1), [(3, 5)], [(4, 5), (4,)]),
}
CONVOLUTIONS = {
    "plain": PLAIN_CONV,
    "grouped and dilated": Case(ops.Conv(group=2, dilations=[2, 1]), [(2, 4, 7, 6), (6, 2, 2, 3)]),
    "one axis": Case(ops.Conv(pads=[2, 2]), [(2, 3, 7), (4, 3, 3)]),
    "three axes": Case(ops.Conv(), [(1, 2, 4, 5, 3), (3, 2, 2, 3, 1)]),
    "transposed": Case(ops.ConvTranspose(strides=[2, 3], output_padding=[1, 0], group=2), [(2, 4, 3, 4), (4, 3, 3, 2)]),
    "image's gradient": Case(ops.ConvGradInput(strides=[2, 2], group=2), [(2, 4, 8, 7), (6, 2, 3, 2), (2, 6, 3, 3)]),
    "filters' gradient": Case(ops.ConvGradFilter(strides=[2, 2], group=2), [(2, 4, 8, 7), (6, 2, 3, 2), (2, 6, 3, 3)]),
}


@pytest.fixture
def fresh(emulated, monkeypatch):
    """The emulated device, as in a process that has not used the libraries yet."""
    monkeypatch.setattr(trials, "_trials", {})
    libraries.unload()
    yield emulated
    libraries.unload()


def launches(case, device, dtype):
    arrays = case.arrays(dtype)
    exe = case.compile(arrays, device.name)
    exe.call(arrays[: len(case.inputs)])
    exe = case.compile(arrays, device.name, replay=False)
    with count_transfers() as counted:
        exe.call(arrays[: len(case.inputs)])
    return counted.launches


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(gpu, name):
    for dtype in FLOATS:
        assert kernels(PRODUCTS[name].run(gpu, dtype)) == ["cublaslt"]


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(gpu, name):
    for dtype in FLOATS:
        assert kernels(CONVOLUTIONS[name].run(gpu, dtype)) == ["cudnn"]


@pytest.mark.parametrize("dtype", ["float16", slow("float32")])
def test_channels_last_convolutions_with_their_epilogue(gpu, dtype):
    assert {"cudnn", "cublaslt"} <= set(kernels(BLOCK.run(gpu, dtype, runs=4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        (Case(lambda x, w, b: ops.Gelu()(x @ w + b), [(3, 8)], [(8, 8), (8,)]), "cublaslt"),
        (Case(lambda x, w: ops.Clip()(x @ w, 0.0, 1.5), [(3, 8)], [(8, 8)]), "cublaslt"),
        (Case(ops.Gemm(), [(3, 5), (5, 4), (3, 1)]), "cublaslt"),
        (Case(ops.ConvTranspose(strides=[2, 2]), [(2, 4, 3, 4), (4, 3, 3, 2), (3,)]), "cudnn"),
        (Case(ops.Conv(group=8, pads=[1] * 4), [(2, 8, 17, 16)], [(8, 1, 3, 3), (8,)]), "cudnn"),
    ],
)
def test_a_chain_does_what_the_library_cannot(gpu, case, kernel):
    assert kernel in kernels(case.run(gpu, "float16"))


def test_a_layer_is_one_launch(emulated):
    assert launches(LAYER, emulated, "float16") == 1


@pytest.mark.parametrize("case", [PRODUCTS["batched"], PLAIN_CONV])
def test_float32_is_rounded_only_on_request(emulated, case):
    arrays = case.arrays("float32")
    exact, rounded = (case.compile(arrays, emulated.name, tf32=tf32).call(arrays)[0] for tf32 in (False, True))
    assert 1e-5 < np.abs(rounded - exact).max() / np.abs(exact).max() < 2e-3


def test_halves_are_summed_in_float32(gpu):
    """Each part of the sum is beyond float16, and the whole is not."""
    signs = np.repeat([1.0, -1.0], 512)[:, None]
    case = Case(ops.MatMul(), [np.full((2, 1024), 300.0), signs])
    assert kernels(case.run(gpu, "float16")) == ["cublaslt"]


@pytest.mark.parametrize(("case", "dtype"), [(LAYER, "float32"), (PLAIN_CONV, "float32"), (MASKED, "float16")])
def test_library_calls_are_replayed(emulated, case, dtype):
    case = attrs.evolve(case, build=lambda *x, build=case.build: ops.Concat(axis=0)(*[build(*x)] * 2))  # two steps
    arrays = case.arrays(dtype)
    exe, feeds = case.compile(arrays, emulated.name), arrays[: len(case.inputs)]
    for _ in range(4):
        exe.call(feeds)
    feeds[0] = -feeds[0]
    with count_transfers() as counted:
        [got] = exe.call(feeds)
    assert counted.replays == 1 and "2 of 2 steps in 1 CUDA graph" in exe.explain()
    np.testing.assert_array_equal(got, case.compile(arrays, emulated.name, replay=False).call(feeds)[0])


def test_equal_layers_share_a_plan(fresh, monkeypatch):
    made, plan = [], cublaslt.Plan
    monkeypatch.setattr(cublaslt, "Plan", lambda *args: made.append(args) or plan(*args))
    case = Case(lambda x, v, a, w, b: (x @ v + a) @ w + b, [(3, 8)], [(8, 8), (8,)] * 2)
    assert kernels(case.run(fresh)) == ["cublaslt"] * 2
    assert len(made) == 1


def packed_attention(qkv, mask):
    q, k, v = (ops.Reshape()(x, [2, 40, 3, 8]) for x in ops.Split(axis=2)(qkv, [24] * 3))
    return ops.Reshape()(spelled_attention(q, k, v, mask), [2, 40, 24])


HEADS = [(2, 4, 13, 8), (2, 2, 40, 8), (2, 2, 40, 8)]
SEEN = np.tri(13, 40, -1, dtype=bool)  # the first query sees nothing


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (MASKED, "float16"),
        (attrs.evolve(MASKED, inputs=MASKED.inputs[:3]), "float16"),
        (attrs.evolve(MASKED, inputs=[*MASKED.inputs[:3], (2, 1, 1, 37)]), "float16"),
        (Case(ops.Attention(is_causal=1), HEADS), "float16"),
        (Case(ops.Attention(scale=0.5), [*HEADS, (4, 13, 40)]), "float16"),
        (Case(ops.Attention(), [*HEADS, SEEN]), "float16"),
        (Case(ops.Attention(q_num_heads=4, kv_num_heads=2), [(2, 25, 32), (2, 26, 16), (2, 26, 32)]), "float16"),
        (Case(packed_attention, [(2, 40, 72), np.where(np.tri(40, k=-1), 0, -np.inf)]), "float16"),
        slow(MASKED, "bfloat16"),
    ],
)
def test_attention(gpu, case, dtype):
    assert kernels(case.run(gpu, dtype)) == ["cudnn"]


@pytest.mark.parametrize("blind_gives", [0, np.nan])
@pytest.mark.parametrize("spoiled", [None, 0, 1, 2])
@pytest.mark.parametrize("kind", ["plain", "guarded", "operator"])
def test_an_undefined_softmax_gives_what_the_operator_says(fresh, monkeypatch, kind, spoiled, blind_gives):
    monkeypatch.setattr(emulated_cudnn, "BLIND_GIVES", blind_gives)
    *qkv, _ = MASKED.arrays("float64")
    if spoiled is not None:
        qkv[spoiled][1, 0, 1, 3] = np.nan
    mask = np.where(np.tri(19, 37, -1), 0, -np.inf)
    if kind == "operator":
        case = Case(ops.Attention(), [*(x.swapaxes(1, 2) for x in qkv), mask])
    else:
        case = Case(functools.partial(spelled_attention, guard=kind == "guarded"), [*qkv, mask])
    assert kernels(case.run(fresh, "float16")) == ["cudnn"]


def test_rows_that_cudnn_leaves_zero_are_computed_again(emulated, monkeypatch):
    """As when a mask of bfloat16's lowest number overflows in it."""
    case = Case(ops.Attention(is_causal=1), [(1, 4, 37, 8), (1, 2, 40, 8), (1, 2, 40, 40), (37, 40)])
    case.run(emulated, "float16")
    launch = cudnn.Plan.launch

    def blind(plan, operands, *rest):
        zeros = emulated.xp.zeros((1, 2, 40, 40), "float16")
        launch(plan, [*operands[:2], zeros.data.ptr, *operands[3:]], *rest)

    monkeypatch.setattr(cudnn.Plan, "launch", blind)
    assert kernels(case.run(emulated, "float16")) == ["cudnn"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(ops.MatMul(), [(2, 1, 4, 5), (1, 3, 5, 6)]), "cublaslt declined: the batch has no single stride"),
        (Case(ops.Gemm(alpha=0.0), [np.full((2, 2), np.nan), (2, 2)]), "cublaslt declined: with an alpha of 0"),
        (Case(ops.MatMul(), [(4, 0), (0, 6)]), "cublaslt declined: an input is empty"),
        (Case(ops.Conv(), [(1, 1, 2, 2, 2, 2), (1, 1, 1, 1, 1, 2)]), "cudnn declined: cuDNN takes up to three"),
    ],
)
def test_what_a_library_cannot_take_runs_without_it(gpu, case, reason):
    assert reason in case.run(gpu)


@pytest.mark.parametrize(("case", "name"), [(PRODUCTS["batched"], "cublaslt"), (PLAIN_CONV, "cudnn")])
def test_a_missing_library_declines_with_the_reason(fresh, monkeypatch, case, name):
    monkeypatch.setitem(sys.modules, f"opgraph.testing.emulator.{name}", None)
    explained = case.run(fresh)
    assert kernels(explained) == ["array"]
    assert "cannot be loaded" in explained and "pip install 'opgraph[cuda13]'" in explained
    assert sum("cannot be loaded" in version for version in libraries.versions(fresh).values()) == 1


def wrong_batch_stride(monkeypatch):
    layout = cublaslt.Plan._layout
    monkeypatch.setattr(cublaslt.Plan, "_layout", lambda self, p, x: layout(self, p, attrs.evolve(x, step=x.step - 1)))


def wrong_image_stride(monkeypatch):
    tensor = cudnn.Plan._input
    flat = lambda x: Layout(x.shape, (x.strides[0] - 1, *x.strides[1:]))  # noqa: E731
    monkeypatch.setattr(cudnn.Plan, "_input", lambda self, uid, x: tensor(self, uid, flat(x)))


def unasked_tf32(monkeypatch):
    monkeypatch.setattr(cudnn, "_INEXACT", ())


def another_signature(monkeypatch):
    monkeypatch.setattr(emulated_cublaslt, "matmul_desc_create", lambda: 0)


@pytest.mark.parametrize(
    ("plant", "case", "reason"),
    [
        (wrong_batch_stride, PRODUCTS["batched"], "cuBLASLt failed on this GPU: in MatMul, .* values differ"),
        (wrong_image_stride, PLAIN_CONV, "cuDNN failed on this GPU: in Conv, .* values differ"),
        (unasked_tf32, PLAIN_CONV, "values differ"),
        (another_signature, PRODUCTS["batched"], "it raised TypeError"),
    ],
)
def test_the_first_use_catches_a_planted_fault(fresh, monkeypatch, plant, case, reason):
    plant(monkeypatch)
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        explained = [case.run(fresh, runs=2) for _ in range(2)]
    assert len(warned) == 1
    assert all(kernels(text) == ["array"] and "failed on this GPU" in text for text in explained)


def test_a_launch_that_fails_later_hands_over_in_every_layer(fresh, monkeypatch):
    case = Case(lambda a, b, c: a @ b @ c, [(3, 3)] * 3)
    arrays = case.arrays("float32")
    exe = case.compile(arrays, fresh.name)
    [before] = exe.call(arrays)
    monkeypatch.setattr(emulated_cublaslt, "matmul", lambda *_: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        np.testing.assert_allclose(exe.call(arrays)[0], before, rtol=1e-5)


def test_a_relu_that_drops_nan_is_quietly_left_out(fresh, monkeypatch):
    monkeypatch.setattr(emulated_cublaslt, "_relu", lambda y: np.fmax(y, 0))
    x = np.ones((2, 8))
    x[0, 0] = np.nan
    assert kernels(Case(lambda x, w: ops.Relu()(x @ w), [x], [(8, 8)]).run(fresh)) == ["cublaslt"]
