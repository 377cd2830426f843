"""The float operators of onnxruntime's domain, against onnxruntime."""

import sys

import numpy as np
import pytest
from one_node_models import assert_same, floats, ints, model_of, ours, theirs

import opgraph as og

CASES = {}


def case(name, op, *inputs, outputs=1, **attributes):
    CASES[f"{op}: {name}"] = op, inputs, outputs, attributes


def _activations_and_products():
    x = floats(2, 5, 6)
    case("plain", "BiasGelu", x, floats(6))
    case("plain", "FastGelu", x)
    case("bias", "FastGelu", x, floats(6))
    case("plain", "QuickGelu", x)
    case("alpha", "QuickGelu", x, alpha=-0.5)
    case("weights", "FusedMatMul", x, floats(7, 6), transB=1, alpha=0.5)
    case("two matrices", "FusedMatMul", floats(6, 5), floats(6, 7), transA=1)
    case("broadcast", "FusedMatMul", floats(2, 1, 6, 5), floats(3, 7, 6), transA=1, transB=1, alpha=-2.0)
    case("a vector first", "FusedMatMul", floats(6), floats(6, 7), transA=1)
    case("a vector last", "FusedMatMul", x, floats(6), transB=1)
    case("rows first", "FusedMatMul", floats(5, 2, 3, 6), floats(6, 2, 3, 7), transBatchA=1, transBatchB=1)
    case("rows first, swapped", "FusedMatMul", floats(6, 2, 5), floats(2, 6, 7), transBatchA=1, transA=1)
    for activation in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"):
        case(activation, "FusedGemm", floats(5, 6), floats(6, 7), activation=activation)
    numbers = {"activation_alpha": 0.3, "activation_beta": 0.4, "activation_gamma": 1.5, "alpha": 0.5, "beta": 2.0}
    for activation in ("Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu"):
        operands = floats(6, 5), floats(7, 6), floats(7)
        case(activation, "FusedGemm", *operands, activation=activation, transA=1, transB=1, **numbers)
    image, filters = floats(2, 4, 7, 6), floats(4, 2, 3, 3)
    for activation, numbers in {"Clip": [-1.0, 2.0], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.1]}.items():
        case(activation, "FusedConv", image, filters, group=2, activation=activation, activation_params=numbers)
    for activation in ("HardSwish", "Relu", "Sigmoid", "Tanh"):
        case(activation, "FusedConv", image, filters, floats(4), group=2, strides=[2, 1], activation=activation)
    case("residual", "FusedConv", image, filters, floats(4), image, group=2, pads=[1] * 4, activation="Relu")
    case("no activation", "FusedConv", floats(1, 2, 9), floats(3, 2, 2), dilations=[2])


def _norms():
    x, scale = floats(2, 5, 6), floats(6)
    case("plain", "SimplifiedLayerNormalization", x, scale)
    case("two axes", "SimplifiedLayerNormalization", x, floats(5, 6), axis=1, epsilon=0.5, outputs=2)
    for op, vectors in (("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2)):
        case("plain", op, x, floats(2, 5, 6), scale)
        case("everything", op, x, floats(2, 5, 6), *floats(vectors, 6), epsilon=0.5, outputs=4)
        case("one skip for all", op, x, floats(5, 6), scale)
        case("a batch of one skip", op, x, floats(1, 5, 6), scale)
        case("rank 2", op, floats(5, 6), floats(5, 6), scale, outputs=4)
    op, ids, bits = "EmbedLayerNormalization", ints([3, 0, 8, 8, 1], [2, 7, 1, 0, 0]), ints([1] * 5, [1, 1, 1, 0, 0])
    words, positions, segments, shift = floats(9, 6), floats(10, 6), floats(2, 6), floats(6)
    case("plain", op, ids, None, words, positions, None, scale, shift, outputs=2)
    case("everything", op, ids, bits, words, positions, segments, scale, shift, bits, ids, epsilon=0.5, outputs=3)
    case("shared positions", op, ids, None, words, positions, None, scale, shift, None, ids[:1], outputs=3)


def _padded_attention():
    def masks(keys):
        seen = np.arange(keys) < ints([keys], [3])
        yield "no mask", None
        yield "ends", ints(keys, 3)
        yield "ends and starts", ints(keys, 3, 2, 1)
        yield "a row for each sample", seen.astype("int32")
        yield (
            "a row for each query",
            (np.tri(5, keys, 1) * seen[:, None]).astype("int32"),
        )

    x, w, bias, past = floats(2, 5, 6), floats(6, 24) / 2, floats(24), floats(2, 2, 2, 7, 4)
    q, k, v = floats(2, 5, 8), floats(2, 6, 8), floats(2, 6, 4)
    for name, mask in masks(5):
        case(name, "Attention", x, w, bias, mask, num_heads=2)
    for name, mask in masks(12):
        case(f"past, {name}", "Attention", x, w, bias, mask, past, num_heads=2, unidirectional=1, outputs=2)
    case("no past", "Attention", x, w, bias, num_heads=2, unidirectional=1, outputs=2)
    case("numbers", "Attention", x, w, bias, ints(4, 2), num_heads=2, scale=0.2, mask_filter_value=-1.0)
    case("widths", "Attention", x, w, bias, num_heads=2, qkv_hidden_sizes=[6, 6, 12])
    case("score bias", "Attention", x, w, bias, ints(4, 2), None, floats(1, 2, 5, 5), num_heads=2)
    op, pasts = "MultiHeadAttention", (floats(2, 2, 7, 4), floats(2, 2, 7, 4))
    for name, mask in masks(6):
        if name != "ends and starts":  # onnxruntime takes those only in Attention
            case(name, op, q, k, v, floats(20), mask, num_heads=2)
    case("numbers", op, q, k, v, None, ints(4, 2), floats(2, 1, 5, 6), num_heads=2, scale=0.2, mask_filter_value=-1.0)
    case("split heads", op, q, *pasts, floats(24), num_heads=2)
    case("causal", op, q, *floats(2, 2, 5, 8), num_heads=2, unidirectional=1, outputs=3)
    case("causal, more keys", op, q, k, v, num_heads=2, unidirectional=1)
    case("past", op, q, *floats(2, 2, 5, 8), floats(24), None, None, *pasts, num_heads=2, unidirectional=1, outputs=3)
    case("scores", op, q, k, floats(2, 6, 8), None, ints(4, 2), None, *pasts, num_heads=2, outputs=4)


def _decoding():
    op, tables, positions = "RotaryEmbedding", floats(2, 20, 4), np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 19]])
    case("joined heads", op, floats(2, 5, 16), positions, *tables)
    case("split heads", op, floats(2, 3, 5, 8), positions, *tables, interleaved=1)
    case("an offset", op, floats(2, 5, 16), np.array([3]), *tables)
    case("part of a head", op, floats(2, 5, 24), positions, *tables, num_heads=2, rotary_embedding_dim=8)
    case("part of split heads", op, floats(2, 2, 5, 12), positions, *tables, num_heads=2, rotary_embedding_dim=8)

    def grouped(name, last, length, past, *more, packed=False, size=16, **attributes):
        batch, caches = len(last), [None] * 2 if past is None else floats(2, len(last), 2, past, size)
        qkv = [floats(batch, length, heads * size) for heads in (4, 2, 2)]
        qkv = (np.concatenate(qkv, 2), None, None) if packed else qkv
        inputs = *qkv, *caches, ints(*last), np.int32(max(last) + 1), *more
        case(name, "GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=3, **attributes)

    tables, nothing = floats(2, 20, 8), [None] * 3
    grouped("a prompt", [4, 4], 5, None)
    grouped("a padded prompt", [4, 2], 5, 0, scale=0.1)
    grouped("a token", [7, 7], 1, 7)
    grouped("tokens of two lengths", [7, 3], 1, 7, packed=True)
    grouped("a cache with room", [6, 3], 1, 11)
    grouped("a second prompt", [11], 5, 7)
    grouped("a window in a prompt", [5, 3], 6, None, local_window_size=2)
    grouped("a window in the cache", [7, 3], 1, 7, local_window_size=3)
    grouped("not causal", [4, 2], 5, None, causal=0)
    grouped("a cap", [11], 5, 7, softcap=1.5)
    grouped("smooth", [7, 3], 1, 7, smooth_softmax=1)
    grouped("a sink", [11], 5, 7, *nothing, None, floats(4))
    grouped("a score bias", [11], 5, 7, *nothing, floats(1, 4, 5, 12))
    grouped("turned prompt", [4, 2], 5, None, *tables, do_rotary=1, packed=True)
    grouped("turned token", [7, 3], 1, 7, *tables, do_rotary=1, rotary_interleaved=1)
    grouped("partly turned", [11], 5, 7, *tables, do_rotary=1, size=32)
    grouped("positions", [7, 3], 1, 7, *tables, np.array([[12], [1]]), do_rotary=1)
    grouped("positions of a prompt", [4, 4], 5, None, *tables, positions, do_rotary=1)


for _family in (_activations_and_products, _norms, _padded_attention, _decoding):
    _family()


@pytest.mark.parametrize("name", CASES)
def test_gives_the_results_of_onnxruntime(name):
    op, inputs, outputs, attributes = CASES[name]
    assert_same(ours(op, inputs, outputs, **attributes), theirs(op, inputs, outputs, **attributes))


@pytest.mark.slow
@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("gpu-emulated", marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only"))],
)
@pytest.mark.parametrize("name", CASES)
def test_with_symbolic_sizes(name, device):
    op, inputs, outputs, attributes = CASES[name]
    model, feeds = model_of(op, inputs, outputs, symbolic=True, **attributes)
    results = og.compile(og.load(model), device).run(feeds).values()
    assert_same(results, theirs(op, inputs, outputs, **attributes))


def test_packed_heads_mean_what_separate_ones_do():
    """onnxruntime runs the packed forms only on a GPU."""
    op, packed, bias = "MultiHeadAttention", floats(2, 5, 2, 3, 4), floats(24)
    q, k, v = (packed[:, :, :, part].reshape(2, 5, 8) for part in range(3))
    expected = theirs(op, [q, k, v, bias], num_heads=2)
    assert_same(ours(op, [packed, None, None, bias], num_heads=2), expected)
    assert_same(ours(op, [q, packed[:, :, :, 1:], None, bias], num_heads=2), expected)


def test_heads_are_normalised_before_they_turn():
    """onnxruntime takes the norms only on a GPU."""
    op, attributes = "GroupQueryAttention", {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    q, k, scales = floats(1, 3, 32), floats(1, 3, 16), floats(2, 16)
    rest = floats(1, 3, 16), None, None, ints(2), np.int32(3), *floats(2, 9, 8)
    heads = (x.reshape(1, 3, -1, 16) for x in (q, k))
    normed = [(x * s / np.sqrt((x * x).mean(3, keepdims=True) + 0.5)).reshape(1, 3, -1) for x, s in zip(heads, scales)]
    results = ours(op, [q, k, *rest, *[None] * 5, *scales], qk_norm_epsilon=0.5, **attributes)
    assert_same(results, theirs(op, [*normed, *rest], **attributes))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("Attention: no mask", {"do_rotary": 1}, "do_rotary"),
        ("Attention: no mask", {"past_present_share_buffer": 1}, "past_present_share_buffer"),
        ("RotaryEmbedding: an offset", {"is_packed_batching": 1}, "is_packed_batching"),
        ("GroupQueryAttention: a token", {"qk_output": 1}, "qk_output"),
        ("GroupQueryAttention: a token", {"sliding_window_cache": 1}, "sliding_window_cache"),
        ("GroupQueryAttention: a token", {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
        ("GroupQueryAttention: a token", {"from_a_later_release": 1}, "from_a_later_release"),
        ("FusedGemm: Relu", {"activation": "ScaledTanh"}, "activation"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(name, change, words):
    op, inputs, outputs, attributes = CASES[name]
    with pytest.raises(og.OpGraphError, match=words):
        ours(op, inputs, outputs, **attributes | change)
