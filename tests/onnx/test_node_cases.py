"""Each of ONNX's node cases gives its expected values, or is listed here and refused by name."""

import pytest
from node_cases import arrays, assert_agrees, our_cases

import opgraph as og
from opgraph.testing.comparing import default_devices


@pytest.mark.parametrize("device", default_devices())
@pytest.mark.parametrize("name", our_cases())
def test_node_case(name, device):
    case = our_cases()[name]
    prepared = og.onnx.Backend.prepare(case.model, device)
    for inputs, expected in case.data_sets:
        assert_agrees(case, prepared.run(arrays(inputs)), arrays(expected))
