"""Feeds from other libraries give the right result or a FeedError that names the input, on every device."""

import array

import numpy as np
import pytest

import opgraph as og
from opgraph.testing.contenders import default_devices

DEVICES = default_devices()


def doubled(x, device, dtype="float32"):
    g = og.Graph()
    g.output(y=g.input("x", dtype, ["N"]) * 2)
    return og.compile(g, device).run({"x": x})["y"].tolist()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Tensor:
    """Speaks only DLPack."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


@pytest.mark.parametrize("device", DEVICES)
def test_host_memory_in_any_form(device):
    x = np.array([1, 9, -2, 9], "float32")[::2]
    for feed in (Tensor(x), x.astype(">f4"), array.array("f", x), memoryview(x)):
        assert doubled(feed, device) == [2, -4]
    with pytest.raises(og.FeedError, match=r"'x'.*mask"):
        doubled(np.ma.array(x, mask=[True, False]), device)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_pytorchs_views_and_bfloat16(torch, device):
    assert doubled(torch.tensor([1 + 2j, 3 + 4j]).conj().imag, device) == [-4, -8]
    assert doubled(torch._neg_view(torch.tensor([1, 2], dtype=torch.bfloat16)), device, "bfloat16") == [-2, -4]
    assert doubled(torch.tensor([3.0]).expand(2), device) == [6, 6]
    assert doubled(torch.empty(0), device) == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", DEVICES)
def test_pytorchs_tensors_without_memory_are_refused(torch, device):
    x = torch.tensor([1.0, 2.0, 3.0])
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2)
    masked = torch.masked.masked_tensor(x, x > 1)
    for feed in (fake, masked, masked[1:], torch._efficientzerotensor(2), x.to("meta"), x.to_sparse()):
        with pytest.raises(og.FeedError, match="'x'"):
            doubled(feed, device)
