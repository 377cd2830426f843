"""The Numba kernels against the plain NumPy ones, on awkward inputs and with any number of threads."""

import zlib

import numpy as np
import pytest

import opgraph as og
from opgraph import dtypes, ops
from opgraph.testing.comparing import difference

QUICK = ["float32", "bfloat16", "int8", "int64"]


def each_dtype(allowed):
    return pytest.mark.parametrize(
        "dtype", [pytest.param(d, id=d.name, marks=[] if d.name in QUICK else [pytest.mark.slow]) for d in allowed]
    )


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


def awkward(rng, shape, dtype):
    """Ties, both zeros, the dtype's extremes, and sometimes NaN."""
    low, high = dtypes.limits(dtype)
    x = rng.integers(0 if dtype.kind == "u" else -rng.choice([2, 100]), rng.choice([2, 100]), shape).astype(dtype)
    for special in [low, high, *([np.nan, -0.0] if dtype in dtypes.FLOATS else [])]:
        x[rng.random(shape) < rng.choice([0, 0, 0, 0.002, 0.1, 0.95])] = special
    return x


def ordinary(rng, shape, dtype):
    return (
        (rng.integers(-60, 60, shape) / (8 if dtype in dtypes.FLOATS else 1))
        .astype(np.int64 if dtype.kind in "iu" else float)
        .astype(dtype)
    )


def agree(op, *arrays, exact=True):
    """Returns the plain kernel's results."""
    g = og.Graph()
    results = op(*(g.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(arrays)))
    g.output(*results if isinstance(results, tuple) else [results])
    feeds = {f"x{i}": x for i, x in enumerate(arrays)}
    plain = og.compile(g, tuned=False).run(feeds).values()
    tuned = [og.compile(g, threads=n, kernels={op.op_name: "numba"}).run(feeds).values() for n in (1, 2, 5)]
    for expected, first, *others in zip(plain, *tuned):
        where = f"{op} on {[x.shape for x in arrays]}"
        assert all(other.tobytes() == first.tobytes() for other in others), f"{where} depends on the thread count"
        if exact:
            numbers = expected == expected
            assert np.array_equal(numbers, first == first), where
            assert first[numbers].tobytes() == expected[numbers].tobytes(), where
        else:
            assert difference(first, expected) is None, where
    return list(plain)


def image_shape(rng):
    return (*rng.integers(1, 5, 2).tolist(), *rng.choice([1, 2, 5, 9, 16, 17, 33, 70, 151], 2).tolist())


def pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


@each_dtype(dtypes.NUMBERS)
def test_max_pool_with_argmax_and_its_gradient(rng, dtype):
    ran = 0
    while ran < 40:
        kernel = pair(rng, 1, 5)
        attributes = {
            "kernel_size": kernel,
            "strides": pair(rng, 1, 4),
            "pads": [int(rng.integers(k // 2 + 1)) for k in kernel],
            "dilation": pair(rng, 1, rng.choice([1, 3])),
            "ceil_mode": bool(rng.integers(2)),
            "argmax_type": rng.choice(["int32", "int64"]) if dtype == dtypes.FLOAT32 else "int64",
        }
        x = awkward(rng, image_shape(rng), dtype)
        try:
            y, argmax = agree(ops.MaxPoolWithArgmaxV2(**attributes), x)
        except og.InferenceError:
            continue
        anywhere = rng.integers(0, x[0, 0].size, y.shape).astype(argmax.dtype)
        agree(
            ops.MaxPoolGradWithArgmaxV2(**attributes), x, ordinary(rng, y.shape, dtype), rng.choice([argmax, anywhere])
        )
        ran += 1


@each_dtype(dtypes.FLOATS)
def test_max_and_average_pool_and_their_gradients(rng, dtype):
    for _ in range(30):
        shape = image_shape(rng)
        kernel = pair(rng, 1, rng.choice([3, 12]))
        fits = kernel[0] <= shape[2] and kernel[1] <= shape[3]
        mode = rng.choice(["valid", "same"]) if fits else "same"
        attributes = {"kernel_size": kernel, "strides": pair(rng, 1, 4), "pad_mode": mode}
        x = awkward(rng, shape, dtype)
        [y] = agree(ops.MaxPool(**attributes), x)
        dy = ordinary(rng, y.shape, dtype)
        agree(ops.MaxPoolGrad(**attributes), x, y, dy)
        agree(ops.AvgPool(**attributes), x, exact=False)
        agree(ops.AvgPoolGrad(**attributes), x, y, dy, exact=False)


@pytest.mark.parametrize("plane", [(2, 2), (3, 3), (5, 17), (14, 14), (6, 33), (7, 64), (4, 71)])
def test_the_gradient_of_squares(rng, plane):
    x, op = awkward(rng, (3, 13, *plane), dtypes.FLOAT32), ops.MaxPoolGradWithArgmaxV2(kernel_size=2)
    y, argmax = ops.MaxPoolWithArgmaxV2(kernel_size=2)(x)
    dy = awkward(rng, y.shape, x.dtype)
    agree(op, x, dy, argmax)
    argmax[1, ::3, -1, -1] = 0  # outside its square
    agree(op, x, ordinary(rng, y.shape, x.dtype), argmax)
    argmax[0, 1, 0, 0] += 2**32
    with pytest.raises(og.KernelError, match="argmax must be in"):
        agree(op, x, dy, argmax)


@each_dtype(dtypes.NUMBERS)
def test_argmax_and_argmin(rng, dtype):
    shapes = [(300_001,), (2, 150_000), (700, 3), (3, 2100, 2), (2, 5, 2500)]
    for shape in shapes + [(*rng.choice([1, 2, 7, 8, 9, 24, 41], 3), rng.choice([1, 31, 515])) for _ in range(25)]:
        x = awkward(rng, shape, dtype)
        for axis in range(x.ndim):
            agree((ops.ArgMaxWithValue if rng.integers(2) else ops.ArgMinWithValue)(axis=axis), x)


@each_dtype(dtypes.FLOATS)
def test_global_pool_and_its_gradient(rng, dtype):
    for shape in [(1, 1, 500, 401), (3, 7, 4099), *((*image_shape(rng), 3)[: rng.integers(3, 6)] for _ in range(25))]:
        x = awkward(rng, shape, dtype)
        y, workspace = agree(ops.GlobalPool(mode="max", training=True), x)
        dy = ordinary(rng, y.shape, dtype)
        agree(ops.GlobalPoolGrad(mode="max"), x, dy, workspace, exact=False)
        for mode in ("avg_include_padding", "avg_exclude_padding"):
            agree(ops.GlobalPool(mode=mode, pads=1), x, exact=False)
            agree(ops.GlobalPoolGrad(mode=mode, pads=1), x, dy, exact=False)


@each_dtype(dtypes.NUMBERS)
def test_unique(rng, dtype):
    for length in (1, 2, 9, 100, 5000, 150_000):
        spread = (rng.integers(0, 60_000, (3, length)) * 1_000_003).astype(dtype if dtype.kind in "iu" else float)
        with np.errstate(over="ignore"):
            inputs = awkward(rng, (3, length), dtype), spread.astype(dtype)
        for x in inputs:
            agree(ops.Unique(), x[0])
            if dtype in dtypes.FLOATS + dtypes.INDICES:
                agree(ops.UniqueWithPad(batch_rank=1), x, ordinary(rng, 3, dtype))


def test_onnx_forms_share_the_kernels(rng):
    x = awkward(rng, (2, 3, 37, 41), dtypes.FLOAT32)
    agree(ops.MaxPoolND(kernel_shape=[3, 2], pads=[2, 0, 1, 1], strides=[2, 1], ceil_mode=1), x)
    agree(ops.AveragePool(kernel_shape=[3, 2], pads=[2, 0, 1, 1], dilations=[2, 3]), x, exact=False)
    agree(ops.GlobalMaxPool(), x)
    agree(ops.GlobalAveragePool(), x, exact=False)
    agree(ops.ArgMin(axis=2), x)


def test_small_tensors_compile_nothing_and_large_ones_are_tuned():
    g = og.Graph()
    g.output(*g.apply("ArgMaxWithValue", g.input("x", "float32[N, 64]"), axis=1))
    exe = og.compile(g)
    exe.run({"x": np.ones((2, 64), "float32")})
    assert "array on cpu" in exe.explain() and "numba declined: the tensors are too small" in exe.explain()
    exe.run({"x": np.ones((2000, 64), "float32")})
    assert "numba on cpu" in exe.explain()


@pytest.mark.parametrize("cells", [15, 16, 17, 32, 49, 64, 128, 129])
def test_the_average_gradient_of_many_short_planes(rng, cells):
    x = np.zeros((3, 701, cells), "float32")
    agree(ops.GlobalPoolGrad(mode="avg_exclude_padding"), x, ordinary(rng, (3, 701, 1), x.dtype))
