"""Whole models, as onnxruntime's quantisers convert them, against onnxruntime."""

import functools
import json
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from scoring import ground_truth, judge, make_inputs, plain_session

import opgraph as og
from opgraph.testing.contenders import default_devices

MODELS = Path(__file__).parents[1] / "data" / "models"
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
SEVEN_BITS = {"reduce_range": True}  # without VNNI, onnxruntime's sums with signed weights of 8 bits saturate


def dynamic(source, path, samples, **options):
    quantization.quantize_dynamic(source, path, **options)


def static(source, path, samples, **options):
    reader = types.SimpleNamespace(get_next=functools.partial(next, iter(samples), None))
    quantization.quantize_static(source, path, reader, **options)


def in_blocks(source, path, samples, **options):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = module.MatMulNBitsQuantizer(onnx.load(source), block_size=16, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def optimised(source, path, samples, form):
    """The quantised model, as a session saves it after optimising it, in no layout that depends on the processor."""
    FORMS[form](source, path, samples)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(path.read_bytes(), options, disabled_optimizers=["NchwcTransformer"])


FORMS = {
    "dynamic": functools.partial(dynamic, weight_type=QuantType.QUInt8),
    "dynamic, signed": functools.partial(dynamic, per_channel=True, **SEVEN_BITS),
    "QDQ": functools.partial(static, **UNSIGNED),
    "QDQ, signed": functools.partial(static, per_channel=True),
    "QDQ, 4 and 16 bits": functools.partial(static, activation_type=QuantType.QUInt16, weight_type=QuantType.QInt4),
    "operators": functools.partial(static, quant_format=QuantFormat.QOperator, **UNSIGNED),
    "operators, signed": functools.partial(static, quant_format=QuantFormat.QOperator, per_channel=True, **SEVEN_BITS),
    "blocks": functools.partial(in_blocks, op_types_to_quantize=("MatMul", "Gather")),
    "blocks, 8 bits": functools.partial(in_blocks, bits=8, is_symmetric=True),
    "blocks, QDQ": functools.partial(in_blocks, is_symmetric=True, quant_format=QuantFormat.QDQ),
    **{f"{form}, optimised": functools.partial(optimised, form=form) for form in ("dynamic", "QDQ")},
}


QUICK = [("resnet_ts15", "operators"), ("gpt2_past_dynamo20", "blocks"), ("bert_ts14", "dynamic, optimised")]
SLOW = [
    ("bert_dynamo18", "QDQ, optimised"),
    ("bert_dynamo18", "operators, signed"),
    ("bert_ts14", "dynamic"),
    ("gpt2_past_ts17", "QDQ, signed"),  # its mask gets an infinite scale, and so NaN is quantised
    ("bert_dynamo18", "blocks, QDQ"),
    ("bert_ts14", "blocks, 8 bits"),
    ("resnet_ts15", "QDQ"),
    ("resnet_ts15", "QDQ, 4 and 16 bits"),
    ("resnet_ts15", "QDQ, optimised"),
    ("resnet_ts15", "dynamic, signed"),
]


def distance(x, y):
    return np.linalg.norm(x.astype(float) - y)


@pytest.mark.filterwarnings("ignore::RuntimeWarning:onnxruntime")
@pytest.mark.parametrize(
    ("name", "form", "tuned"),
    [(*case, False) for case in QUICK] + [pytest.param(*case, True, marks=pytest.mark.slow) for case in SLOW],
)
def test_has_exact_shapes_and_matches(name, form, tuned, tmp_path):
    """Codes can round either way, so the two runs need only be much closer to each other than to the float model."""
    original, spec = onnx.load(MODELS / f"{name}.onnx"), json.loads((MODELS / f"{name}.json").read_text())
    samples = [make_inputs(original, spec, binding) for binding in spec["bindings"]]
    onnx.save(original, source := tmp_path / "floats.onnx")  # the quantisers write beside it
    FORMS[form](source, path := tmp_path / "quantised.onnx", samples)
    model = onnx.load(path)
    verdicts = judge(og.onnx.annotate(path), ground_truth(model, spec), spec["bindings"])
    assert {verdict.status for verdict in verdicts.values()} == {"exact"}
    expected, in_floats = (plain_session(each).run(None, samples[0]) for each in (model, original))
    for device in ["cpu"] if tuned else default_devices():
        results = og.compile(og.load(path), device, tuned=tuned).run(samples[0]).values()
        for ours, theirs, floats in zip(results, expected, in_floats, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert distance(ours, theirs) <= distance(theirs, floats) / 4
