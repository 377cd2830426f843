"""The Numba kernels of a network's layers, against the plain ones."""

import math
import random

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.ops import tuned
from opgraph.ops.attention import PackedAttention
from opgraph.ops.cache import Appended

SIZES = [1, 2, 3, 5, 7, 8, 13, 16, 17, 33, 64, 70]
ACTIVATIONS = ["none", "clip", "gelu", "gelu_tanh", "silu", "hardswish"]


@pytest.fixture
def rng():
    return random.Random(0)


def normal(rng, *shape, nan=0.0):
    x = np.random.default_rng(rng.getrandbits(32)).standard_normal(shape, "float32")
    if x.size and rng.random() < nan:
        x.flat[rng.randrange(x.size)] = np.nan
    return x


def agree(op, *arrays, constants=(), kernel="numba", outputs=1):
    g = og.Graph()
    feeds = {f"x{i}": x for i, x in enumerate(arrays) if x is not None and i not in constants}
    y = op(
        *(g.input(f"x{i}", x.dtype, x.shape) if f"x{i}" in feeds else x for i, x in enumerate(arrays)), outputs=outputs
    )
    g.output(*y if outputs > 1 else [y])
    first, second = (og.compile(g, threads=n, kernels={op.op_name: kernel}).run(feeds) for n in (1, 3))
    where = f"{op} on {[None if x is None else x.shape for x in arrays]}"
    for name, expected in og.compile(g, tuned=False).run(feeds).items():
        np.testing.assert_array_equal(first[name], second[name], f"{where} depends on the thread count")
        slack = 1e-5 * (1 + np.nanmax(abs(expected), initial=0))
        np.testing.assert_allclose(first[name], expected, 2e-5, slack, err_msg=where)


def epilogue(rng):
    activation = rng.choice(ACTIVATIONS)
    return {"activation": activation, **({"low": 0, "high": 6} if activation == "clip" else {})}


def maybe(rng, array):
    return array if rng.random() < 0.6 else None


def test_linear(rng):
    for _ in range(60):
        rows, depth, columns = rng.choice([*SIZES, 200, 411]), rng.choice([*SIZES, 1500]), rng.choice(SIZES)
        transposed = rng.random() < 0.5
        w = normal(rng, *((columns, depth) if transposed else (depth, columns)))
        operands = normal(rng, rows, depth, nan=0.3), w, maybe(rng, normal(rng, columns))
        op = tuned.Linear(transposed=transposed, **epilogue(rng))
        agree(op, *operands, maybe(rng, normal(rng, rows, columns)), constants=(1, 2))


@pytest.mark.parametrize("columns", [1, 40, 100, 130, 1000])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_row_gets_the_same_bits_alone_as_among_others(rng, columns, threads):
    g, x, w = og.Graph(), normal(rng, 7, 300), normal(rng, 300, columns)
    g.output(y=tuned.Linear()(g.input("x", "float32[N, 300]"), w))
    executable = og.compile(g, kernels={"_Linear": "numba"}, threads=threads)
    alone = executable.run({"x": x[:1]})["y"]
    np.testing.assert_allclose(alone, x[:1].astype("float64") @ w, atol=1e-3)
    np.testing.assert_array_equal(alone, executable.run({"x": x})["y"][:1])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_epilogue_at_the_infinities(activation):
    g, x = og.Graph(), np.array([[-np.inf], [np.inf], [np.nan]], "float32")
    g.output(y=tuned.Linear(activation=activation)(g.input("x", "float32[3, 1]"), np.ones((1, 1), "float32")))
    array, numba = (og.compile(g, kernels={"_Linear": name}).run({"x": x})["y"] for name in ("array", "numba"))
    np.testing.assert_array_equal(numba, array)


def test_matmul(rng):
    for _ in range(40):
        m, k, n = rng.choices(SIZES, k=3)
        a, b = rng.choice([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 3)), ((2,), (1, 1))])
        agree(ops.MatMul(), normal(rng, *a, m, k, nan=0.3), normal(rng, *b, k, n))


def window(rng, rank):
    kernel = [rng.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    attributes = {
        "kernel_shape": kernel,
        "strides": [rng.choice([1, 1, 2, 3]) for _ in kernel],
        "dilations": [rng.choice([1, 1, 2]) for _ in kernel],
        "pads": [rng.randrange(k) for k in kernel * 2],
    }
    return attributes, [rng.randint(9, 30) for _ in kernel]


def test_convolution(rng):
    for _ in range(80):
        attributes, spatial = window(rng, rng.choice([1, 2, 2]))
        size = rng.choice(SIZES)
        group, inside, filters = rng.choice([(1, size, rng.choice(SIZES)), (size, 1, 1), (3, size, 5), (4, 1, 2)])
        x = normal(rng, rng.randint(1, 2), *spatial, group * inside, nan=0.3)
        w = normal(rng, group * filters, inside, *attributes["kernel_shape"])
        op = tuned.ChannelsLastConv(group=group, **attributes, **epilogue(rng))
        shape = og.Graph().apply(op, x, w).shape
        agree(op, x, w, maybe(rng, normal(rng, group * filters)), maybe(rng, normal(rng, *shape)), constants=(1, 2))


def test_convolutions_with_the_channels_first_and_their_gradients(rng):
    for _ in range(60):
        attributes, spatial = window(rng, rng.choice([1, 2, 2]))
        (inside, outside), transposed = rng.choices(SIZES, k=2), rng.random() < 0.5
        x = normal(rng, rng.choice([1, 2, 6]), inside, *spatial, nan=0.3)
        w = normal(rng, *((inside, outside) if transposed else (outside, inside)), *attributes["kernel_shape"], nan=0.2)
        if transposed and rng.random() < 0.5:
            attributes["output_padding"] = [rng.randrange(stride + 1) for stride in attributes["strides"]]
        op = (ops.ConvTranspose if transposed else ops.Conv)(**attributes)
        agree(op, x, w, maybe(rng, normal(rng, outside)))
        dy = normal(rng, *og.Graph().apply(op, x, w).shape, nan=0.3)
        for gradient in (ops.ConvGradInput, ops.ConvGradFilter):
            agree(gradient(transposed=transposed, **attributes), x, w, dy)


def test_gemm(rng):
    for _ in range(40):
        (m, k, n), (swap_a, swap_b) = rng.choices(SIZES, k=3), rng.choices([False, True], k=2)
        a, b = normal(rng, m, k, nan=0.3), normal(rng, k, n)
        op = ops.Gemm(transA=swap_a, transB=swap_b)
        agree(op, a.T if swap_a else a, b.T if swap_b else b, maybe(rng, normal(rng, n)))


def test_where(rng):
    for length in [*SIZES, 50_001]:
        a, b = (normal(rng, *rng.choice([(), (1, 1), (3, length)]), nan=0.3) for _ in range(2))
        agree(ops.Where(), normal(rng, 3, length) > 0, a, b)


def test_winograd(rng):
    for _ in range(25):
        channels, filters = rng.choice([32, 48, 160]), rng.choice([32, 37, 70])
        x = normal(rng, rng.randint(1, 2), rng.randint(3, 25), rng.randint(3, 25), channels, nan=0.5)
        w = normal(rng, filters, channels, 3, 3)
        op = tuned.ChannelsLastConv(pads=rng.choices([0, 1, 1, 2], k=4), **epilogue(rng))
        if op.activation == "clip":
            w /= 20  # the tolerance follows the largest output, which a clip hides
        extras = maybe(rng, normal(rng, filters)), maybe(rng, normal(rng, *og.Graph().apply(op, x, w).shape))
        agree(op, x, w, *extras, constants=(1, 2), kernel="winograd")


def test_pools(rng):
    for _ in range(30):
        attributes, spatial = window(rng, rng.choice([1, 2]))
        x = normal(rng, 2, *spatial, rng.choice(SIZES), nan=0.5)
        agree(tuned.ChannelsLastMaxPool(ceil_mode=rng.random() < 0.5, **attributes), x)
        agree(tuned.ChannelsLastGlobalAveragePool(), x)


def test_attention(rng):
    for _ in range(80):
        b, h, (s, t, d, e) = rng.randint(1, 2), rng.randint(1, 3), rng.choices(SIZES, k=4)
        s = rng.choice([s, s, 1])
        q_perm, v_perm, out_perm = rng.choices([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], k=3)
        k_perm = rng.choice([(0, 1, 2, 3), (0, 1, 3, 2), (0, 2, 3, 1)])
        shapes = ((b, h, s, d), q_perm), ((b, h, d, t), k_perm), ((b, h, t, e), v_perm)
        q, k, v = (normal(rng, *shape, nan=0.1).transpose(np.argsort(perm)) for shape, perm in shapes)
        mask = normal(rng, *rng.choice([(t,), (s, t), (b, 1, 1, t), (b, h, s, t)]))
        mask[mask < rng.choice([-9, 0, 2])] = -np.inf
        perms = {"q_perm": q_perm, "k_perm": k_perm, "v_perm": v_perm, "out_perm": out_perm}
        agree(tuned.ScaledAttention(scale=d**-0.5, nan_to_zero=rng.random() < 0.5, **perms), q, k, v, maybe(rng, mask))


def test_the_attention_operator(rng):
    for _ in range(80):
        b, shared, share, (s, t, d, e) = *rng.choices([1, 2, 3], k=3), rng.choices(SIZES, k=4)
        s, past, flat = rng.choice([s, s, 1]), rng.choice([None, None, 0, 5]), rng.random() < 0.3
        shapes = (shared * share, s, d), (shared, t, d), (shared, t, e)
        arrays = [normal(rng, b, *shape, nan=0.3) for shape in shapes]
        if flat:
            arrays, past = [x.swapaxes(1, 2).reshape(b, x.shape[2], -1) for x in arrays], None
        bias = normal(rng, *rng.choice([(), (s,), (b, 1, 1), (b, shared * share, s)]), t + (past or 0))
        bias[bias < rng.choice([-9, 0, 2])] = -np.inf
        arrays.append(rng.choice([None, bias, bias > -np.inf]))
        arrays += [] if past is None else [normal(rng, b, shared, past, size) for size in (d, e)]
        heads = {"q_num_heads": shared * share, "kv_num_heads": shared} if flat else {}
        agree(ops.Attention(is_causal=rng.random() < 0.4, **heads), *arrays, outputs=1 if flat else rng.randint(1, 3))


def test_attention_on_a_packed_product(rng):
    for _ in range(20):
        b, h, (s, d) = rng.randint(1, 2), rng.randint(1, 3), rng.choices(SIZES, k=2)
        mask = normal(rng, *rng.choice([(s,), (b, 1, 1, s), (b, h, s, s)]))
        agree(PackedAttention(heads=h, scale=d**-0.5), normal(rng, b, s, 3 * h * d, nan=0.1), maybe(rng, mask))


def test_the_rotary_embedding_operator(rng):
    for _ in range(30):
        b, h, s, pairs, rest = *rng.choices([1, 2, 3], k=3), rng.choice(SIZES), rng.choice([0, 0, 2, 34])
        x = normal(rng, *rng.choice([(b, h, s, 2 * pairs + rest), (b, s, h * (2 * pairs + rest))]))
        op = ops.RotaryEmbedding(interleaved=rng.random() < 0.5, num_heads=h, rotary_embedding_dim=2 * pairs)
        agree(op, x, *normal(rng, 2, rng.choice([1, b]), s, pairs))


def test_appending_to_a_cache(rng):
    for _ in range(30):
        b, h, new, size, past = *rng.choices([1, 2, 3], k=3), rng.choice(SIZES), rng.choice([0, 1, 9])
        slots = max(past, new + rng.randint(0, past))
        starts = np.array([[rng.randint(0, min(past, slots - new))] for _ in range(b)])
        old = normal(rng, b, h, past, size) if past else maybe(rng, normal(rng, b, h, 0, size))
        agree(Appended(), normal(rng, b, new, h, size), starts, np.arange(slots), old)


def test_softmax_and_the_normalisations(rng):
    for length in [*SIZES, 5000]:
        x, scale, bias = normal(rng, 9, length, nan=0.5) * 10 + 30, normal(rng, length), normal(rng, length)
        agree(ops.LayerNormalization(), x, scale, maybe(rng, bias))
        agree(ops.RMSNormalization(), x, scale)
        x[1, 0], x[2], x[3, -1] = -np.inf, -np.inf, np.inf
        agree(ops.Softmax(), x)


def test_transpose(rng):
    for _ in range(60):
        shape = [rng.choice([*SIZES[1:], 150] if axis < 2 else SIZES[1:6]) for axis in range(rng.randint(2, 5))]
        perm = rng.sample(range(len(shape)), len(shape))
        agree(ops.Transpose(perm=perm), normal(rng, *rng.sample(shape, len(shape))))


def test_concat_and_split(rng):
    for _ in range(40):
        shape = [rng.choice([1, 2, 7, 33, 150] if axis < 2 else SIZES[:5]) for axis in range(rng.randint(1, 4))]
        axis, sizes = rng.randrange(-len(shape), len(shape)), [*rng.choices([0, *SIZES], k=rng.randint(0, 3)), 17]
        pieces = [normal(rng, *shape[:axis], size, *shape[axis:][1:]) for size in sizes]
        g = og.Graph()
        whole = ops.Concat(axis=axis)(*(g.input(f"x{i}", "float32", x.shape) for i, x in enumerate(pieces)))
        g.output(whole, *ops.Split(axis=axis)(whole, sizes))
        exe = og.compile(g, threads=3, kernels={"Concat": "numba", "Split": "numba"})
        results = exe.run({f"x{i}": x for i, x in enumerate(pieces)}).values()
        for result, expected in zip(results, [np.concatenate(pieces, axis), *pieces], strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)


def test_a_node_that_reads_one_tensor_twice_lends_no_plan_to_one_that_reads_two(rng):
    g, feeds = og.Graph(), {"a": normal(rng, 70, 70), "b": normal(rng, 70, 70)}
    a, b = (g.input(name, "float32[N, N]") for name in feeds)
    g.output(square=a @ a, product=a @ b)
    results = og.compile(g, kernels={"MatMul": "numba"}).run(feeds)
    np.testing.assert_allclose(results["product"], feeds["a"] @ feeds["b"], atol=1e-4)


def test_neighbours_in_one_call_follow_each_run_s_own_feeds_and_results(rng):
    g = og.Graph()
    past, x = g.input("past", "float32[T, 64]"), g.input("x", "float32[40, 64]")
    cache = ops.Concat(axis=0)(past, ops.Softmax()(x @ normal(rng, 64, 64)))
    g.output(cache=cache, y=ops.Softmax()(cache @ normal(rng, 64, 128)))
    forced = {"Softmax": "numba", "Concat": "numba"}
    tuned_run, plain_run = og.compile(g, threads=2, kernels=forced).run, og.compile(g, tuned=False).run
    feeds = [{"past": normal(rng, length, 64), "x": normal(rng, 40, 64)} for length in (0, 5, 5, 5, 90, 5)]
    for feed, results in zip(feeds, [tuned_run(feed) for feed in feeds]):
        for name, expected in plain_run(feed).items():
            np.testing.assert_allclose(results[name], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        ("gelu", lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2),
        ("silu", lambda x: x / (1 + math.exp(-x))),
    ],
)
def test_activations_are_accurate(activation, exact):
    x = np.linspace(-40, 40, 20001, dtype="float32")[:, None]
    g = og.Graph()
    g.output(y=tuned.Linear(activation=activation)(g.input("x", "float32[N, 1]"), np.ones((1, 1), "float32")))
    y = og.compile(g, kernels={"_Linear": "numba"}).run({"x": x})["y"]
    np.testing.assert_allclose(y.ravel(), [exact(v) for v in x.ravel().tolist()], rtol=1e-6, atol=2e-7)
