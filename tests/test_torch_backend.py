"""torch.compile with opgraph as its backend, against PyTorch's own eager results."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import opgraph as og

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:opgraph leaves a graph")]


@pytest.fixture
def torch():
    """Imported here, so that the quick suite does not pay for it."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


@pytest.fixture
def exports(torch, monkeypatch):
    """Each graph that the backend has exported."""
    from opgraph.torch import exporting

    made, export = [], exporting.export
    monkeypatch.setattr(exporting, "export", lambda *arguments: made.append(export(*arguments)) or made[-1])
    return made


def compiled(function, **keywords):
    import torch

    from opgraph.torch import backend

    return torch.compile(function, backend=backend, **{"fullgraph": True, "dynamic": True} | keywords)


def small_cnn(torch):
    nn = torch.nn
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(4, 5))
    model[1].running_mean.normal_()
    return model.eval()


def test_a_transformer_layer_takes_one_export_for_all_sizes(torch, exports):
    model = torch.nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval()
    fast = compiled(model)
    with torch.no_grad():
        for shape in [(2, 5, 16), (3, 7, 16), (4, 4, 16)]:
            x = torch.randn(shape)
            torch.testing.assert_close(fast(x), model(x), atol=1e-5, rtol=1e-4)
    assert len(exports) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer_is_written_out_faithfully(torch, norm_first):
    from opgraph.torch.encoder_layer import unfuse

    def unfused(module, example_inputs):
        before = module.code
        unfuse(module)
        assert module.code != before
        return module.forward

    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True, norm_first=norm_first).eval()
    x, causal, padding = torch.randn(2, 3, 8), torch.ones(3, 3).triu(1).bool(), torch.tensor([[0, 0, 1], [0, 0, 0]]) > 0
    with torch.no_grad():
        for masks in ((causal, None), (None, padding), (causal, padding)):
            torch.testing.assert_close(torch.compile(layer, backend=unfused)(x, *masks), layer(x, *masks))


@pytest.mark.parametrize("freeze", [False, True])
def test_a_cnn_at_several_sizes_and_with_other_weights(torch, exports, freeze):
    model = small_cnn(torch)
    fast = compiled(model, options={"freeze": freeze})
    for shape in [(2, 3, 12, 10), (5, 3, 9, 16)]:
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x), model(x))
    model.load_state_dict(small_cnn(torch).state_dict())
    torch.testing.assert_close(fast(x), model(x))
    assert len(exports) == 1
    with pytest.raises(og.GradientError, match="is for inference"):
        fast(x).sum().backward()


def test_numbers_as_arguments_and_results(torch, exports):
    def function(x, count, scale):
        return x[:count] * scale + count, x.shape[0] * 2, None

    fast = compiled(function)
    for rows, count, scale in [(5, 3, 0.5), (7, 4, 0.5), (7, 4, 0.25)]:
        x = torch.randn(3, rows).T
        torch.testing.assert_close(fast(x, count, scale), function(x, count, scale))
    assert len(exports) == 2


def test_a_graph_break_and_a_size_that_depends_on_data(torch):
    def function(x):
        y, rows = x.sin(), x.shape[0] * 2
        torch._dynamo.graph_break()
        return y[y > 0].bfloat16() + rows

    x = torch.randn(4, 3)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(compiled(function, fullgraph=False)(x), function(x))


def test_a_custom_op_runs_as_its_operator(torch, exports):
    from opgraph.torch import custom_op

    search, clip = custom_op("ArgMaxWithValue", axis=1), custom_op("Clip")

    def function(x):
        index, value = search(x * 2)
        return clip(value, None, x.mean()) + index

    x = torch.randn(4, 3)
    value, index = (x * 2).max(1)
    torch.testing.assert_close(compiled(function)(x), value.clamp(max=x.mean()) + index)
    assert "ArgMaxWithValue" in og.compile(exports[0].graph).explain()


def test_writes_and_views_are_left_to_pytorch(torch):
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="it writes to an input"):
        assert compiled(lambda x: x.add_(1) * 2)(x).tolist() == [4, 4, 4]
    with pytest.warns(UserWarning, match="it returns a view"):
        compiled(lambda x: x[1:])(x).zero_()
    assert x.tolist() == [2, 0, 0]


def test_a_graph_without_tensor_inputs(torch):
    assert compiled(lambda: torch.arange(3) * 2)().tolist() == [0, 2, 4]


def test_an_unknown_option(torch):
    with pytest.raises(Exception, match=r"no option 'frozen'"):
        compiled(torch.sin, options={"frozen": True})(torch.ones(2))


def test_the_manual_s_examples_find_the_installed_backend_by_name(torch, tmp_path):
    pip, root = [sys.executable, "-m", "pip", "--quiet"], pathlib.Path(__file__).parents[1]
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path, root], check=True)
    examples = re.findall(r"^```py\n(.*?)^```", (root / "docs" / "pytorch.md").read_text(), re.S | re.M)
    code = "\n".join([*examples, "import sys; assert 'opgraph.torch.exporting' in sys.modules"])
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
