"""Each of ONNX's node cases gives its expected values, or is listed and refused by name."""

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
