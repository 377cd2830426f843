"""Each of ONNX's node cases gives its expected values, or is listed and refused by name."""

import numpy as np
import pytest
from node_cases import arrays, assert_agrees, our_cases, refused_cases, sampled, why_different

import opgraph as og
from opgraph.testing.contenders import default_devices


@pytest.mark.parametrize("device", default_devices())
@pytest.mark.parametrize("case", sampled(every=8))
def test_node_case(case, device, request):
    if why := why_different(case):
        request.applymarker(pytest.mark.xfail(reason=why, raises=AssertionError, strict=True))
    prepared = og.onnx.Backend.prepare(case.model, device)
    for inputs, expected in case.data_sets:
        assert_agrees(case, prepared.run(arrays(inputs)), arrays(expected))


@pytest.mark.parametrize(("name", "op"), refused_cases().items())
def test_is_refused_by_name(name, op):
    with pytest.raises((og.UnsupportedError, og.InferenceError), match=op):
        og.onnx.Backend.prepare(our_cases()[name].model)


def test_where_the_float16_attention_case_differs_it_is_the_less_exact():
    case = our_cases()["test_attention_4d_causal_fp16_expanded"]
    [(inputs, outputs)] = case.data_sets
    [ours], [theirs] = og.onnx.Backend.prepare(case.model).run(arrays(inputs)), arrays(outputs)
    q, k, v = (x.astype("float64") for x in arrays(inputs))
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3])))
    exact = weights / weights.sum(axis=3, keepdims=True) @ v
    our_error, their_error = abs(ours - exact), abs(theirs - exact)
    differs = ~np.isclose(ours.astype("float64"), theirs.astype("float64"), case.rtol, case.atol)
    assert differs.any() and (our_error[differs] < their_error[differs]).all()
    assert our_error.max() <= their_error.max() and our_error.mean() < their_error.mean()
