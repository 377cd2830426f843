"""Whole models as onnxruntime's tools write them."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from built_decoder import SHARED, SIZE, WORDS, decoder
from checked_passes import lower_and_check
from one_node_models import assert_same, floats, ints, model_of
from scoring import ground_truth, judge, make_inputs, plain_session

import opgraph as og
from opgraph.backends.choice import Settings
from opgraph.passes.trust import trusting

MODELS = Path(__file__).parents[1] / "data" / "models"


def by_a_session(source, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)


def by_the_optimiser(source, target):
    from onnxruntime.transformers.optimizer import optimize_model

    kind = {"llama": "gpt2"}.get(family := source.stem.partition("_")[0], family)
    optimize_model(str(source), kind, opt_level=0).save_model_to_file(str(target))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "convert", "written"),
    [
        ("resnet_ts15", by_a_session, {"FusedConv"}),
        ("llama_past_ts18", by_a_session, {"SimplifiedLayerNormalization", "FusedMatMul", "QuickGelu"}),
        ("llama_past_ts18", by_the_optimiser, {"SkipSimplifiedLayerNormalization"}),
        ("bert_ts14", by_the_optimiser, {"SkipLayerNormalization", "BiasGelu"}),
        ("gpt2_past_ts17", by_the_optimiser, {"SkipLayerNormalization", "FastGelu"}),
        ("unet_ts16", by_the_optimiser, {"NhwcConv", "GroupNorm"}),
    ],
)
def test_an_optimised_model_has_exact_shapes_and_the_values_of_the_original(name, convert, written, tmp_path):
    source, path = MODELS / f"{name}.onnx", tmp_path / "optimised.onnx"
    convert(source, path)
    model, spec = onnx.load(path), json.loads(source.with_suffix(".json").read_text())
    assert written <= {node.op_type for node in model.graph.node}
    if "NhwcConv" not in written:  # onnxruntime runs that only on a GPU
        verdicts = judge(og.onnx.annotate(path), ground_truth(model, spec), spec["bindings"])
        assert {verdict.status for verdict in verdicts.values()} == {"exact"}
    original, executable = plain_session(onnx.load(source)), og.compile(og.load(path))
    for binding in spec["bindings"]:
        feeds = make_inputs(model, spec, binding)
        assert_same(executable.run(feeds).values(), original.run(None, feeds))


def lowered(model):
    program = lower_and_check(trusting(og.load(model).draft.program()), Settings())
    return Counter(node.op.op_name for node in program.nodes)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_a_decoder_follows_onnxruntime_as_its_cache_grows(packed):
    model = decoder(2, packed)
    session, executable = plain_session(model), og.compile(og.load(model))
    names, past = [x.name for x in model.graph.input], 0
    cache = [np.zeros((1, SHARED, 0, SIZE), "float32")] * 4
    for length in (9, 1, 1, 4, 1):
        positions = np.arange(past, past := past + length)[None]
        feeds = dict(zip(names, [7 * positions % WORDS, positions, np.ones((1, past), "int64"), *cache]))
        _, *cache = results = list(executable.run(feeds).values())
        assert_same(results, session.run(None, feeds))


@pytest.mark.parametrize("packed", [False, True])
def test_a_decoders_layers_share_their_masks_and_angles_and_copy_each_cache_once(packed):
    layer = lowered(decoder(3, packed)) - lowered(decoder(2, packed))
    del layer["Reshape"], layer["Mul"], layer["_Fused"]  # views, and the gate
    products = {"_Linear": 5, "Split": 1} if packed else {"_Linear": 7}
    assert layer == {"RotaryEmbedding": 2, "_Appended": 2, "_Attention": 1, "RMSNormalization": 2, **products}


def test_a_decoders_cache_has_a_formula():
    assert str(og.load(decoder(1, True))["present_key0"].type) == "float32[batch, 2, max(all, past), 16]"


def test_attention_reads_its_product_in_place():
    inputs = floats(2, 5, 4), floats(4, 24), floats(24), ints(5, 3)
    kinds = lowered(model_of("Attention", inputs, num_heads=2)[0])
    assert kinds["_PackedAttention"] == 1
    assert not kinds.keys() & {"Split", "Transpose", "Softmax"}


def test_the_cost_is_that_of_the_expansion():
    cost = og.cost(og.load(model_of("Attention", [floats(2, 5, 4), floats(4, 24)], num_heads=2)[0]))
    tokens, scores = 2 * 5, 2 * 2 * 5 * 5
    assert cost.flops == 2 * tokens * 4 * 24 + tokens * 8 + 2 * 2 * scores * 4 + 5 * scores
    assert og.cost(og.load(decoder(1, True))).uncounted == ()
