"""The CUDA kernels against the CPU's plain ones, on awkward inputs, through every launch strategy."""

import itertools
import re

import numpy as np
import pytest
from checked_passes import lower_and_check
from cuda_checks import awkward, compiled, noise

import opgraph as og
from opgraph import dtypes, ops
from opgraph.backends.choice import Settings
from opgraph.backends.gpu.kernels import base
from opgraph.ops import tuned
from opgraph.ops.narrow import BlockLinear
from opgraph.testing.comparing import difference


def team_of(kernel):
    return "thread" if kernel.team == 1 else "warp" if kernel.team <= base.WARP else "block"


def strategy_of(reduction):
    columns = "columns" if reduction.packing == 1 else "packed columns"
    return (team_of(reduction) if reduction.inner == 1 else columns) + ", split" * (reduction.parts > 1)


@pytest.mark.parametrize("op", [ops.ArgMaxWithValue, ops.ArgMinWithValue])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "strategy"),
    [
        ((700, 1), "thread"),
        ((700, 7), "thread"),
        ((300, 49), "warp"),
        ((27, 1001), "warp"),
        ((9, 5003), "block"),
        ((3, 100_003), "block, split"),
        ((90, 11, 7), "columns"),
        ((90, 11, 24), "packed columns"),
        ((2, 3001, 3), "columns, split"),
        ((3, 70, 40), "packed columns, split"),
    ],
)
def test_search_strategies(check, op, dtype, shape, strategy):
    x = np.ascontiguousarray(np.moveaxis(awkward((shape[0], *shape[2:], shape[1]), dtype, special=0.6), -1, 1))
    assert strategy_of(check(op(axis=1), x)) == strategy


@pytest.mark.parametrize("dtype", dtypes.NUMBERS, ids=str)
def test_search_in_every_dtype(check, dtype):
    for shape, op in itertools.product([(9, 83), (2, 40, 16), (5, 7, 3)], [ops.ArgMaxWithValue, ops.ArgMinWithValue]):
        check(op(axis=1), awkward(shape, dtype))
        check(op(axis=1), noise(shape, dtype))


@pytest.mark.parametrize("shape", [(9, 83), (2, 40, 16), (5, 7, 3), (2, 3001, 3)])
@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_search_with_int32_indices(check, shape, dtype):
    check(ops.ArgMaxWithValue(axis=1, index_type="int32"), noise(shape, dtype))


@pytest.mark.parametrize("length", [5, 37, 1031])
def test_search_finds_the_winner_at_any_place_of_a_misaligned_row(check, length):
    places = np.unique(np.r_[:12, -12:0] % length)
    check(ops.ArgMaxWithValue(axis=1), np.eye(length, dtype="float32")[np.repeat(places, 4)])


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "strategy"),
    [((5, 61, 1, 3), "thread"), ((3, 50, 7, 7), "warp"), ((2, 3, 57, 57), "block"), ((1, 2, 301, 301), "block, split")],
)
def test_global_pooling_and_its_gradient(check, dtype, shape, strategy):
    x, dy = awkward(shape, dtype, special=0.7), noise((*shape[:2], 1, 1), dtype)
    assert strategy_of(check(ops.GlobalPool(mode="max", training=True), x)) == strategy
    check(ops.GlobalPool(mode="avg_include_padding", pads=1), awkward(shape, dtype), exact=False)
    check(ops.GlobalPoolGrad(mode="max"), x, dy, ops.GlobalPool(mode="max", training=True)(x)[1])
    check(ops.GlobalPoolGrad(mode="avg_include_padding", pads=1), x, dy, exact=False)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 11, 13), (1, 9, 9, 24)])
@pytest.mark.parametrize(
    ("kernel", "strides", "mode"),
    [(2, 2, "valid"), (3, 2, "same"), (3, 1, "valid"), (2, 5, "same"), ((4, 30), (1, 3), "same")],
)
def test_pooling_and_its_gradients(check, dtype, shape, kernel, strides, mode):
    attrs, x = {"kernel_size": kernel, "strides": strides, "pad_mode": mode}, awkward(shape, dtype)
    dy = noise(ops.MaxPool(**attrs)(x).shape, dtype)
    unrolled = kernel if isinstance(kernel, int) and dtype != dtypes.FLOAT64 else 0
    assert check(ops.MaxPool(**attrs), x).size == unrolled
    check(ops.AvgPool(**attrs), x, exact=False)
    assert (check(ops.MaxPoolGrad(**attrs), x, dy, dy, exact=False).packing > 1) == (shape[-1] == 24)
    check(ops.AvgPoolGrad(**attrs), x, dy, dy, exact=False)


@pytest.mark.parametrize("dtype", dtypes.NUMBERS, ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 11, 13), (1, 4, 9, 16)])
@pytest.mark.parametrize(
    "attrs",
    [
        {"kernel_size": 3, "strides": 2, "pads": 1, "ceil_mode": True},
        {"kernel_size": 2, "strides": 1, "pads": 1, "dilation": (2, 3), "argmax_type": "int32"},
        {"kernel_size": (4, 1), "strides": (1, 3), "pads": (2, 0)},
    ],
)
def test_pooling_with_argmax_and_its_gradient(check, dtype, shape, attrs):
    x = awkward(shape, dtype, special=0.6)
    check(ops.MaxPoolWithArgmaxV2(**attrs), x)
    y, argmax = ops.MaxPoolWithArgmaxV2(**attrs)(x)
    check(ops.MaxPoolGradWithArgmaxV2(**attrs), x, noise(y.shape, dtype), argmax, exact=False)


@pytest.mark.parametrize(
    "dtype",
    ["float32", *(pytest.param(name, marks=pytest.mark.slow) for name in ("float16", "float64", "int8", "int64"))],
)
@pytest.mark.parametrize("side", [12, 67])
def test_the_gradient_goes_to_an_argmax_outside_its_window(check, dtype, side):
    attrs, x = {"kernel_size": 3, "strides": 2, "pads": 1}, noise((1, 5, side, side), dtype)
    y, argmax = ops.MaxPoolWithArgmaxV2(**attrs)(x)
    argmax[0, 0] = np.random.default_rng(2).integers(side * side, size=y.shape[2:])
    argmax[0, 1, :2] = side * side - 1
    argmax[0, 3, -1, -1] = 0
    argmax[0, 4, 0, 0] = 2  # just past the window
    check(ops.MaxPoolGradWithArgmaxV2(**attrs), x, noise(y.shape, dtype, seed=3), argmax, exact=False)


@pytest.mark.parametrize("wrong", [-1, 40, 2**32 + 3, -(2**63)])
def test_every_argmax_is_checked(gpu, wrong):
    attrs, x = {"kernel_size": 3, "strides": 2, "pads": 1, "ceil_mode": True}, noise((1, 2, 5, 8), "float32")
    y, argmax = ops.MaxPoolWithArgmaxV2(**attrs)(x)
    exe = compiled(ops.MaxPoolGradWithArgmaxV2(**attrs), [x, y, argmax], gpu.name)
    for place in range(argmax.size):
        spoilt = argmax.copy()
        spoilt.flat[place] = wrong
        with pytest.raises(og.OpGraphError, match=r"MaxPoolGradWithArgmaxV2.*argmax must be in \[0, 39\]"):
            exe.call([x, y, spoilt])
    assert "cuda" in exe.explain() and exe.call([x, y, argmax])[0].sum() == pytest.approx(y.sum())


@pytest.mark.parametrize("wrong", [-1, 3])
def test_every_workspace_offset_is_checked(gpu, wrong):
    x, dy = np.ones((1, 5, 3), "float32"), np.ones((1, 5, 1), "float32")
    for workspace in np.eye(5, dtype="int32").reshape(5, 1, 5, 1) * np.int32(wrong):
        with pytest.raises(og.OpGraphError, match=r"GlobalPoolGrad.*workspace must be in \[0, 2\]"):
            compiled(ops.GlobalPoolGrad(mode="max"), [x, dy, workspace], gpu.name).call([x, dy, workspace])


@pytest.mark.parametrize("dtype", dtypes.NUMBERS, ids=str)
@pytest.mark.parametrize("length", [1, 2, 256, 1001])
def test_unique(check, dtype, length):
    check(ops.Unique(), awkward((length,), dtype, special=0))
    check(ops.Unique(), noise((length,), dtype))


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_unique_keeps_each_nan_and_the_first_spelling_of_zero(gpu, dtype):
    x = np.array([-0.0, np.nan, np.inf, 0.0, -np.nan, -np.inf, np.inf, np.nan], dtype)
    y, idx = compiled(ops.Unique(), [x], gpu.name, kernels={"Unique": "cuda"}).call([x])
    assert idx.tolist() == [0, 1, 2, 0, 3, 4, 2, 5] and y.tobytes() == x[[0, 1, 2, 4, 5, 7]].tobytes()


@pytest.mark.parametrize("dtype", ["int64", "int32", "float16", "float32"])
@pytest.mark.parametrize("shape", [(700,), (300, 1), (130, 3), (2, 2, 256), (5, 1031)])
def test_unique_with_pad(check, dtype, shape):
    check(ops.UniqueWithPad(batch_rank=len(shape) - 1), awkward(shape, dtype), noise(shape[:-1] or (1,), dtype))


@pytest.mark.slow
def test_unique_with_more_tiles_than_one_block_sums_at_once(check):
    check(ops.Unique(), np.random.default_rng(0).integers(100_000, size=300_000))


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "team"),
    [((300, 3), "thread"), ((41, 77), "warp"), ((6, 4099), "block"), ((40, 3, 9), "thread"), ((2, 700, 3), "block")],
)
def test_softmax(check, dtype, shape, team):
    assert team_of(check(ops.Softmax(axis=1), awkward(shape, dtype), exact=False)) == team
    masked = noise(shape, dtype) * dtype.type(3) - dtype.type(200)
    masked[:, : shape[1] * 2 // 3] = -np.inf
    check(ops.Softmax(axis=1), masked, exact=False)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "team"), [((300, 3), "thread"), ((41, 7, 11), "warp"), ((19, 96), "warp"), ((5, 4104), "block")]
)
def test_normalisations(check, dtype, shape, team):
    x, scale, bias = noise(shape, dtype) + dtype.type(3), noise(shape[1:], dtype, 2), noise(shape[1:], dtype, 3)
    x[1].flat[1], x[2] = np.nan, 3
    layer = ops.LayerNormalization(axis=1, epsilon=0.01, stash_type=dtypes.accumulator(dtype))
    assert team_of(check(layer, x, scale, bias, outputs=3, exact=False)) == team
    check(ops.LayerNormalization(axis=1), x, scale, exact=False)
    check(ops.RMSNormalization(axis=1), x, scale, exact=False)


@pytest.mark.parametrize(
    ("op", "shape", "outputs"),
    [
        (ops.ArgMax(axis=-1), (5, 70), 1),
        (ops.ArgMin(axis=0, keepdims=False), (5, 8), 1),
        (ops.MaxPoolND(kernel_shape=[3, 2], pads=[1, 0, 2, 1], dilations=[2, 1]), (2, 3, 9, 7), 2),
        (ops.MaxPoolND(kernel_shape=[4], strides=[3], auto_pad="SAME_LOWER"), (2, 3, 17), 2),
        (ops.AveragePool(kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, dilations=[1, 2]), (2, 3, 9, 7), 1),
        (ops.AveragePool(kernel_shape=[3], strides=[2], ceil_mode=True, count_include_pad=True), (2, 3, 8), 1),
        (
            ops.AveragePool(kernel_shape=[4], strides=[3], pads=[2, 1], ceil_mode=True, count_include_pad=True),
            (2, 3, 9),
            1,
        ),
        (ops.GlobalAveragePool(), (2, 3, 5, 2, 3, 2), 1),
        (ops.GlobalMaxPool(), (2, 3, 9, 7), 1),
    ],
    ids=lambda value: getattr(value, "op_name", ""),
)
def test_onnx_forms_share_the_kernels(check, op, shape, outputs):
    check(op, awkward(shape, "float32"), outputs=outputs, exact="Average" not in op.op_name)


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(300, 3), (19, 96), (3, 4104)])
def test_a_residual_and_its_normalisation(check, dtype, shape):
    x, residual, scale, bias = (noise(shape[seed // 2 :], dtype, seed) for seed in range(4))
    x[1, 1], residual[2, 0] = np.nan, np.inf
    check(tuned.ResidualNorm(epsilon=0.01), x, residual, scale, bias, exact=False)
    check(tuned.ResidualNorm(centres=False), x, residual, scale, exact=False)


@pytest.mark.parametrize("norm", [ops.LayerNormalization(), ops.RMSNormalization(epsilon=0.1)], ids=["layer", "rms"])
def test_an_add_joins_the_normalisation_of_its_sum(gpu, norm):
    g, scale = og.Graph(), noise((24,), "float32")
    x, y, row = g.input("x", "float32[N, 24]"), g.input("y", "float32[N, 24]"), g.input("row", "float32[24]")
    total = x + y
    early = ops.Softmax()(total)
    g.output(early=early, total=total, a=norm(total, scale), b=norm(total, row), c=norm(x + row, scale))
    g.output(d=norm(y + early, ops.Softmax()(row)))  # its scale is computed after the sum
    nodes = lower_and_check(g.draft.program(), Settings(gpu.name)).nodes
    assert [node.op.op_name for node in nodes if "Norm" in node.op.op_name] == ["_ResidualNorm", *[norm.op_name] * 3]
    feeds = {"x": noise((5, 24), "float32", 2), "y": noise((5, 24), "float32", 3), "row": noise((24,), "float32", 4)}
    actual, expected = og.compile(g, gpu.name).run(feeds), og.compile(g, tuned=False).run(feeds)
    assert [difference(actual[name], expected[name]) for name in expected] == [None] * 6


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("channels", [3, 24])
def test_pooling_with_the_channels_last(check, dtype, channels):
    x = awkward((2, 9, 7, channels), dtype)
    for attributes in [
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4},
        {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": True},
        {"kernel_shape": [4, 2], "dilations": [1, 3], "pads": [2, 0, 1, 1]},
    ]:
        check(tuned.ChannelsLastMaxPool(**attributes), x)
        for counts in (False, True):
            check(tuned.ChannelsLastAveragePool(**attributes, count_include_pad=counts), x, exact=False)
    check(tuned.ChannelsLastMaxPool(kernel_shape=[3], strides=[2]), x[0].copy())
    assert check(tuned.ChannelsLastGlobalAveragePool(), x, exact=False).parts > 1
    assert check(tuned.ChannelsLastGlobalAveragePool(), x[0].copy(), exact=False).parts == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axes", "strategy"),
    [
        ((30, 2, 49), [-1, 1], "warp"),
        ((70_001,), [], "block, split"),
        ((9, 3, 1, 4, 7), [1, 3], "columns"),
        ((70, 1, 40), [0], "packed columns, split"),
    ],
)
def test_reductions(check, dtype, shape, axes, strategy):
    x, chosen = awkward(shape, dtype, special=0.1), [axes] * bool(axes)
    for op in (
        ops.ReduceMax,
        ops.ReduceMin,
        ops.ReduceSum,
        ops.ReduceMean,
        ops.ReduceL1,
        ops.ReduceL2,
        ops.ReduceSumSquare,
    ):
        assert strategy_of(check(op(keepdims=False), x, *chosen, exact="ReduceMa" in op.op_name)) == strategy


def test_sums_to_a_shape_integer_extremes_and_ranges(check):
    for shape in ([5], [3, 1, 5], [3, 4, 1], [1]):
        check(ops.SumTo(), noise((3, 4, 5), "float64"), shape, exact=False)
    check(ops.ReduceMin(), noise((3, 40, 16), "int8"), [1])
    check(ops.ReduceMax(), noise((3, 40), "uint64"), [1])
    check(ops.Range(), 2**40, -(2**40), -(2**31))
    check(ops.Range(), np.int32(-(2**31)), np.int32(2**31 - 1), np.int32(2**22))


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(3, 6, 5, 3), (2, 4, 40, 56), (40, 2, 1)])
def test_normalisations_by_channel(check, dtype, shape):
    x, scale, bias = noise(shape, dtype) + dtype.type(3), noise(shape[1:2], dtype, 2), noise(shape[1:2], dtype, 3)
    x[1].flat[1] = np.nan
    check(ops.GroupNormalization(num_groups=2, epsilon=0.01), x, scale, bias, exact=False)
    check(ops.InstanceNormalization(), x, scale, bias, exact=False)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        {"mode": "linear", "antialias": True},
        {"mode": "cubic", "coordinate_transformation_mode": "align_corners", "exclude_outside": True},
    ],
    ids=lambda attributes: attributes["mode"],
)
def test_resizing(check, dtype, attributes):
    x = noise((2, 5, 6, 8), dtype)
    x[0, 2, 3, :3] = np.nan, np.inf, -0.0
    for sizes, is_packed in [([2, 5, 13, 5], False), ([2, 9, 4, 8], True), ([3, 1, 7, 8], True), ([2, 5, 6, 8], True)]:
        assert (check(ops.Resize(**attributes), x, None, None, sizes, exact=False).packing > 1) == is_packed


def block_product(dtype, bits, rows, depth, columns, block):
    """The operands of a `_BlockLinear`."""
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    w, zeros = (
        rng.integers(256, size=(columns, blocks, block * bits // 8), dtype="u1"),
        rng.integers(2**bits, size=(columns, blocks), dtype="u1"),
    )
    scales = (noise(zeros.shape, "float32") / (2**bits * depth**0.5)).astype(dtype)
    return noise((rows, depth), dtype), w, scales, zeros, noise((columns,), dtype, 2), noise((rows, columns), dtype, 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "block", "team"),
    [(1, 2400, 6, 48, "block"), (6, 75, 37, 32, "warp"), (3, 16, 5, 16, "thread")],
)
def test_products_with_packed_weights(check, gpu, dtype, bits, rows, depth, columns, block, team):
    op, arrays = BlockLinear(depth=depth, bits=bits), block_product(dtype, bits, rows, depth, columns, block)
    assert team_of(check(op, *arrays, exact=False)) == team
    unpacking = compiled(op, arrays, gpu.name, kernels={op.op_name: "unpacking"})
    assert difference(unpacking.call(arrays)[0], compiled(op, arrays, "cpu", tuned=False).call(arrays)[0]) is None


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "spelled_out"), [("clip", False), *tuned.GATED])
def test_the_epilogue_of_a_product_with_packed_weights(check, activation, spelled_out):
    *arrays, residual = block_product("float32", 4, 2, 32, 9, 16)
    residual[0, :4] = -np.inf, np.inf, np.nan, -1e30
    op = BlockLinear(depth=32, activation=activation, spelled_out=spelled_out, low=-0.5, high=1.0)
    check(op, *arrays, residual, exact=False)


@pytest.mark.slow
def test_quantised_weights_stay_packed_for_a_token_and_are_unpacked_for_a_prompt(gpu):
    x, w, scales, *_ = block_product("float16", 4, 40, 128, 48, 32)
    g = og.Graph()
    product = ops.microsoft.MatMulNBits(K=128, N=48, bits=4, block_size=32)
    g.output(y=ops.Relu()(product(g.input("x", "float16[N, 128]"), w, scales)))
    codes = np.stack([w & 15, w >> 4], -1).reshape(48, 4, 32) - 8.0
    expected = np.maximum(x @ (codes * scales[..., None]).reshape(48, 128).T, 0).astype("float16")
    exe = og.compile(g, gpu.name)
    for rows, kernel in ((1, "cuda"), (40, "unpacking")):
        assert difference(exe.call([x[:rows]])[0], expected[:rows]) is None
        assert re.search(f"_BlockLinear .*: {kernel} on", exe.explain())


def test_tensors_beyond_32_bit_offsets_go_in_slabs(check, monkeypatch):
    monkeypatch.setattr(base, "MAX_ELEMENTS", 1500)
    x, attrs = awkward((3, 25, 5, 7), "float32"), {"kernel_size": 2, "strides": 1}
    y, argmax = ops.MaxPoolWithArgmaxV2(**attrs)(x)
    peaks, workspace = ops.GlobalPool(mode="max", training=True)(x)
    rows, dy = x.reshape(75, 35), awkward(y.shape, "float32", special=0)
    for op, *arrays in [
        (ops.MaxPoolWithArgmaxV2(**attrs), x),
        (ops.MaxPoolGrad(**attrs), x, y, dy),
        (ops.MaxPoolGradWithArgmaxV2(**attrs), x, dy, argmax[::-1, :, ::-1].copy()),
        (ops.GlobalPool(mode="max", training=True), x),
        (ops.GlobalPoolGrad(mode="max"), x, peaks, workspace),
        (ops.ArgMaxWithValue(axis=2), x),
        (ops.UniqueWithPad(batch_rank=1), rows, noise((75,), "float32")),
        (ops.Softmax(), rows),
        (ops.ReduceSum(), rows, [1]),
        (tuned.ChannelsLastMaxPool(kernel_shape=[2]), x.reshape(75, 5, 7)),
        (tuned.ResidualNorm(), *(noise(rows.shape[seed // 2 :], "float32", seed) for seed in range(3))),
        (ops.LayerNormalization(), noise(rows.shape, "float32"), noise((35,), "float32")),
    ]:
        kernel = check(op, *arrays, exact=False)
        assert kernel.rows == 75 and kernel.slab in (16, 32)


@pytest.mark.parametrize(
    ("op", "shapes", "reason"),
    [
        (ops.ArgMax(select_last_index=True), [(4, 3)], "first of equals"),
        (ops.ArgMaxWithValue(axis=1), [(2, 1000)], "too long for its 32-bit offsets"),
        (ops.MaxPool(strides=2**31), [(1, 1, 3, 3)], "reach too far"),
        (ops.MaxPoolND(kernel_shape=[2, 2, 2]), [(1, 1, 3, 3, 3)], "one or two axes"),
        (ops.AveragePool(kernel_shape=[2], pads=[2, 0], count_include_pad=True), [(1, 1, 3)], "in the padding"),
        (ops.LayerNormalization(), [(3, 3), (3, 1)], "one whole row"),
        (ops.RMSNormalization(stash_type="float64"), [(3, 3), (3,)], "statistics are in float32"),
    ],
    ids=lambda value: getattr(value, "op_name", ""),
)
def test_what_a_kernel_declines_goes_to_the_array_kernel(gpu, monkeypatch, op, shapes, reason):
    monkeypatch.setattr(base, "MAX_ELEMENTS", 1500)
    arrays = [noise(shape, "float32") for shape in shapes]
    exe = compiled(op, arrays, gpu.name)
    assert difference(exe.call(arrays)[0], compiled(op, arrays, "cpu", tuned=False).call(arrays)[0]) is None
    assert f"array on {gpu.name}" in exe.explain() and reason in exe.explain()


def test_division_by_multiplication_is_exact_below_2_to_the_31():
    rng = np.random.default_rng(0)
    for d in [*range(1, 300), 2**30, 2**30 + 1, 2**31 - 1, *rng.integers(1, 2**31, 300).tolist()]:
        _, multiplier, shift = base.divisor(d)
        top = (2**31 - 1) // d * d
        for n in (0, d - 1, d, top - 1, top, 2**31 - 1):
            assert multiplier < 2**32 and ((n * multiplier >> 32) + n) % 2**32 >> shift == n // d


@pytest.mark.slow
@pytest.mark.parametrize("kernel", base.BUILT_IN, ids=lambda kernel: kernel.name)
def test_every_instance_compiles_with_no_spill_and_no_stack(kernel):
    reports = kernel.check()
    assert {report.architecture for report in reports} == {80, 90}
    assert [report for report in reports if report.stack_bytes] == []
