"""The CUDA kernels against the CPU's plain ones, on awkward inputs, through every launch strategy."""

import itertools

import numpy as np
import pytest

import opgraph as og
from opgraph import dtypes, ops
from opgraph.backends.gpu import cap_grid
from opgraph.backends.gpu.kernels import base
from opgraph.backends.gpu.launcher import Instance
from opgraph.backends.kernel import TensorInfo
from opgraph.testing.comparing import difference
from opgraph.testing.emulator import thread_order

# A thread order, and a cap on the grid that takes grid-stride loops round.
SCHEDULES = [("forward", 2**31 - 1), ("reverse", 2), (7, 3)]


def awkward(shape, dtype, seed=0, special=0.3):
    """Many ties; a share of the planes or rows also hold the type's ends, NaN and -0.0, or its lowest value alone."""
    rng, dtype = np.random.default_rng(seed), dtypes.as_dtype(dtype)
    x = rng.integers(0 if dtype in dtypes.UNSIGNED else -20, 20, shape).astype(dtype)
    rows = x.reshape(-1, shape[-1] * shape[-2] if len(shape) == 4 else shape[-1])
    ends = list(dtypes.limits(dtype)) + [np.nan, np.nan, -0.0] * (dtype in dtypes.FLOATS)
    for row in rows:
        if rng.random() < special:
            if rng.random() < 0.3:
                row[:] = ends[rng.integers(2)]
            for _ in range(rng.integers(5)):
                row[rng.integers(row.size)] = ends[rng.integers(len(ends))]
    return x


def noise(shape, dtype, seed=1):
    """Floats whose sums depend on their order, or integers whose sums wrap."""
    rng, dtype = np.random.default_rng(seed), dtypes.as_dtype(dtype)
    if dtype in dtypes.FLOATS:
        return rng.standard_normal(shape).astype(dtype)
    return rng.integers(*dtypes.limits(dtype), shape, dtype, endpoint=True)


def compiled(op, arrays, device, outputs=None, **settings):
    g = og.Graph()
    results = g.apply(op, *(g.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(arrays)), outputs=outputs)
    g.output(*results if isinstance(results, tuple) else [results])
    return og.compile(g, device, **settings)


@pytest.fixture
def check(gpu, monkeypatch):
    """Holds the CUDA kernel to the CPU's answer, and to the same bits under each schedule. Returns the kernel.

    It also checks that warming up would have compiled all that was launched.
    """
    kernels, launched = [], set()
    set_rows, bind = base.SlabKernel.set_rows, Instance.bind
    monkeypatch.setattr(
        base.SlabKernel, "set_rows", lambda self, *sizes: kernels.append(self) or set_rows(self, *sizes)
    )
    monkeypatch.setattr(Instance, "bind", lambda self, *arguments: launched.add(self) or bind(self, *arguments))

    def check(op, *arrays, exact=True, outputs=None):
        launched.clear()
        expected = compiled(op, arrays, "cpu", outputs, tuned=False).call(arrays)
        exe = compiled(op, arrays, gpu.name, outputs, kernels={op.op_name: "cuda"})
        runs = []
        for order, blocks in SCHEDULES:
            with thread_order(order), cap_grid(blocks):
                runs.append(exe.call(arrays))
        for actual, wanted in zip(runs[0], expected, strict=True):
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            assert difference(actual, wanted) is None
            assert not exact or np.array_equal(actual, wanted, equal_nan=actual.dtype in dtypes.FLOATS)
        assert len({b"".join(result.tobytes() for result in run) for run in runs}) == 1
        infos = ([TensorInfo(array.dtype) for array in group] for group in (arrays, expected))
        assert launched <= set(kernels[-1].instances(*infos))
        return kernels[-1]

    return check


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
        (ops.GlobalAveragePool(), (2, 3, 5, 2, 3, 2), 1),
        (ops.GlobalMaxPool(), (2, 3, 9, 7), 1),
    ],
    ids=lambda value: getattr(value, "op_name", ""),
)
def test_onnx_forms_share_the_kernels(check, op, shape, outputs):
    check(op, awkward(shape, "float32"), outputs=outputs, exact="Average" not in op.op_name)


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
        (ops.AveragePool(kernel_shape=[2], pads=[1, 0], count_include_pad=True), [(1, 1, 3)], "count the padding"),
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
