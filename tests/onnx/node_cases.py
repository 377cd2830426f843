"""ONNX's own cases for single operators, as far as their dtypes are ours."""

import functools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from opgraph import dtypes

# By the start of their names: the operator that the refusal must name.
REFUSED = {
    "test_adagrad": "Adagrad",
    "test_adam": "Adam",
    "test_ai_onnx_ml_": "ai.onnx.ml::",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "AveragePool",
    "test_image_decoder": "ImageDecoder",
    "test_momentum": "Momentum",
    "test_nesterov_momentum": "Momentum",
    "test_optional_": "Optional",
    "test_tfidfvectorizer": "TfIdfVectorizer",
}
# By a pattern of their names: why the expected values are not ours.
DIFFERENT = {
    r"test_logsoftmax_small_log_probability.*_expanded(_ver18)?": "this expansion cannot be as exact as the case asks",
    r"test_attention_4d_causal_fp16_expanded": "in two elements, the expected value is further from the exact one",
}


@functools.cache
def all_cases():
    """By name. Making them takes seconds."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    return {case.name: case for case in cases}


def has_our_dtypes(case):
    values = (*case.model.graph.input, *case.model.graph.output)
    return all(value.type.tensor_type.elem_type in dtypes.ONNX_CODES for value in values)


@functools.cache
def our_cases():
    return {name: case for name, case in all_cases().items() if has_our_dtypes(case)}


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else np.asarray(v) for v in values]


def is_random(case):
    """Its expected values are one draw of NumPy's generator."""
    op_types = {node.op_type for node in case.model.graph.node}
    drops = "training_dropout" in case.name and "zero_ratio" not in case.name
    return drops or any(op_type.startswith(("Random", "Bernoulli", "Multinomial")) for op_type in op_types)


def assert_agrees(case, actual, expected):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    for got, wanted in zip(actual, () if is_random(case) else expected):
        if got.dtype in dtypes.FLOATS:
            rtol = max(case.rtol, 2**-6) if got.dtype == dtypes.BFLOAT16 else case.rtol  # as in ONNX's own runner
            np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)
        else:
            np.testing.assert_array_equal(got, wanted)


def refused_cases():
    return {name: op for name in our_cases() for start, op in REFUSED.items() if name.startswith(start)}


def why_different(case):
    return next((why for pattern, why in DIFFERENT.items() if re.fullmatch(pattern, case.name)), None)


def sampled(every):
    """Parameters for all cases that run. One in `every` is in the quick suite."""
    names = sorted(our_cases().keys() - refused_cases().keys())
    return [
        pytest.param(our_cases()[name], id=name, marks=[pytest.mark.slow] if index % every else [])
        for index, name in enumerate(names)
    ]
