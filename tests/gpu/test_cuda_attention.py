"""The CUDA kernels of a transformer's attention block, against the CPU's plain ones."""

import numpy as np
import pytest
from cuda_checks import compiled, noise

import opgraph as og
from opgraph import dtypes, ops
from opgraph.backends.gpu.kernels import attend
from opgraph.ops.attention import PackedAttention
from opgraph.ops.cache import Appended
from opgraph.ops.tuned import Rotary, ScaledAttention

BY_TOKEN, KEYS_LAST = (0, 2, 1, 3), (0, 1, 3, 2)
DTYPES = ["float32", "float16", *(pytest.param(name, marks=pytest.mark.slow) for name in ("bfloat16", "float64"))]


def qkv(dtype, queries, keys, depth=8, width=8, heads=2, shared=2, batch=1):
    shapes = (heads, queries, depth), (shared, keys, depth), (shared, keys, width)
    return [noise((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sizes", "is_tall", "parts"),
    [
        ({"queries": 5, "keys": 7, "depth": 3, "width": 5, "batch": 2}, False, 1),
        ({"queries": 19, "keys": 70, "depth": 40, "width": 36, "shared": 1}, False, 1),
        ({"queries": 2, "keys": 9, "depth": 65, "width": 131, "heads": 1, "shared": 1}, False, 1),
        ({"queries": 1, "keys": 333, "heads": 6}, False, 6),
        ({"queries": 37, "keys": 66, "depth": 4, "width": 6, "shared": 1}, True, 1),
    ],
    ids=["odd heads", "tiles and chunks", "wide heads", "long cache", "many rows"],
)
def test_each_strategy(check, monkeypatch, dtype, sizes, is_tall, parts):
    monkeypatch.setattr(attend, "_BUSY_BLOCKS", 1 if is_tall else 96)
    q, k, v = qkv(dtype, **sizes)
    op = ScaledAttention(scale=0.3, share=q.shape[1] // k.shape[1], k_perm=KEYS_LAST)
    kernel = check(op, q, k, v, noise((sizes["queries"], sizes["keys"]), dtype, 3), exact=False)
    assert (kernel.thread_rows > 1, kernel.parts) == (is_tall, parts)


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_axes_and_any_mask(check, seed):
    rng = np.random.default_rng(seed)
    perms = [tuple(rng.permutation(4).tolist()) if seed else BY_TOKEN for _ in range(4)]
    q, k, v = qkv("float32", 3, 5, width=4, batch=2)
    arrays = [x.transpose(np.argsort(perm)).copy() for x, perm in zip((q, k.swapaxes(2, 3), v), perms)]
    mask = noise([size if rng.random() < 0.5 else 1 for size in (2, 2, 3, 5)][rng.integers(5) :], "float32")
    op = ScaledAttention(**dict(zip(("q_perm", "k_perm", "v_perm", "out_perm"), perms)))
    check(op, *arrays, mask, exact=False)


@pytest.mark.parametrize("keys", [6, 200])
@pytest.mark.parametrize("kind", ["unguarded", "nan_to_zero", "operator"])
def test_infinities_and_nan_spread_as_in_the_plain_kernel(check, kind, keys):
    q, k, v = qkv("float32", 8, keys, heads=3, shared=3)
    mask = np.zeros((8, keys), "float32")
    mask[:2], mask[2, :-1], mask[3, 1], mask[4, -1] = -np.inf, -np.inf, np.inf, np.nan
    mask[5], mask[6, : keys // 2] = np.finfo("float32").min, np.finfo("float32").min
    q[0, 0, [1, 7], 0], k[0, 1, 0, 0], v[0, 2, 0, 0], v[0, 0, -1, 1] = np.nan, np.nan, np.nan, np.inf
    op = ops.Attention() if kind == "operator" else ScaledAttention(k_perm=KEYS_LAST, nan_to_zero=kind != "unguarded")
    check(op, q, k, v, mask, exact=False)


@pytest.mark.parametrize(
    "attributes",
    [
        {"is_causal": True},
        {"softcap": 0.7, "scale": 0.9},
        {"left_window_size": 5, "right_window_size": 2},
        {"left_window_size": 0, "right_window_size": 2**40, "is_causal": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (70, 67), (2, 210)])
def test_the_operator_with_positions(check, attributes, queries, keys):
    q, k, v = qkv("float32", queries, keys, depth=4, width=3, shared=1, batch=2)
    op, seen = ops.Attention(**attributes), noise((2, 1, queries, keys - 1), "float32") > -1
    check(op, q, k, v, None, None, None, np.int64([keys - 1, 1]), exact=False)
    check(op, q, k[:, :, -2:].copy(), v[:, :, -2:].copy(), seen, k[:, :, :-2].copy(), v[:, :, :-2].copy(), exact=False)


@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize("past", [None, 0, 140])
def test_the_operator_joins_its_cache_from_heads_side_by_side(check, past, outputs):
    q, k, v = (noise((2, 3, width), "float16", width) for width in (32, 16, 6))
    pasts = [] if past is None else [noise((2, 2, past, size), "float16") for size in (8, 3)]
    check(
        ops.Attention(q_num_heads=4, kv_num_heads=2, is_causal=True),
        q,
        k,
        v,
        None,
        *pasts,
        outputs=outputs,
        exact=False,
    )


@pytest.mark.parametrize("size", [3, 8])
def test_packed_attention(check, size):
    x, mask = noise((2, 5, 6 * size), "float32"), noise((2, 1, 1, 5), "float32")
    check(PackedAttention(heads=2, scale=0.4), x, mask, exact=False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [6, 32])
def test_rotary_embeddings(check, dtype, size):
    x, positions = noise((2, 3, 5, size), dtype), np.int64([[0, 6, -7, -1, 3]])
    check(Rotary(perm=BY_TOKEN), x, noise((3, size), dtype, 2), noise((2, 1, 3, size), dtype, 3), exact=False)
    for interleaved, turned in [(False, 0), (True, 0), (False, size // 4 * 2), (True, size // 4 * 2)]:
        op, pairs = (
            ops.RotaryEmbedding(interleaved=interleaved, rotary_embedding_dim=turned, num_heads=3),
            (turned or size) // 2,
        )
        for given in (x, x.reshape(2, 5, -1)):
            check(op, given, noise((7, pairs), dtype, 2), noise((7, pairs), dtype, 3), positions, exact=False)
            check(op, given, noise((2, 5, pairs), dtype, 2), noise((1, 5, pairs), dtype, 3), exact=False)


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize(("kept", "starts"), [(None, [0, 0]), (4, [4, 1]), (9, [0, 3])])
def test_appending_to_a_cache(check, size, kept, starts):
    old = None if kept is None else noise((2, 3, kept, size), dtypes.FLOAT16, 2)
    check(Appended(), noise((2, 2, 3, size), dtypes.FLOAT16), np.int64(starts)[:, None], np.arange(7), old)


@pytest.mark.parametrize("wrong", [-8, 8, 2**32, -(2**63)])
def test_positions_and_valid_keys_are_checked(gpu, wrong):
    q, k, v = qkv("float32", 1, 7)
    for op, *arrays, message in [
        (ops.Attention(), q, k, v, None, None, None, np.int64([wrong]), r"valid_keys must be in \[0, 7\]"),
        (
            ops.RotaryEmbedding(),
            q,
            *[noise((7, 4), "float32")] * 2,
            np.int64([[wrong]]),
            r"position must be in \[-7, 6\]",
        ),
    ]:
        with pytest.raises(og.OpGraphError, match=f"{op.op_name}.*{message}"):
            compiled(op, arrays, gpu.name, kernels={op.op_name: "cuda"}).call([x for x in arrays if x is not None])


@pytest.mark.parametrize("sizes", [(0, 3), (3, 0), (3, 3, 0), (3, 3, 8, 0)])
def test_empty_attention_gives_what_the_cpu_gives(gpu, sizes):
    arrays = qkv("float32", *sizes)
    for op in (ops.Attention(), ScaledAttention(k_perm=KEYS_LAST)):
        actual, expected = (compiled(op, arrays, device).call(arrays)[0] for device in (gpu.name, "cpu"))
        np.testing.assert_allclose(actual, expected, 1e-6, strict=True)
