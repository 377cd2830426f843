"""The signal operators, and ranges of floats, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import opgraph as og


def assert_as_onnxruntime(op, *inputs, **attributes):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    infos = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, names, ["y"], **attributes)], op, infos, [onnx.ValueInfoProto(name="y")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for device in ("cpu", "gpu-emulated"):
        [actual] = og.compile(og.load(model), device).run(feeds).values()
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(20))
def test_dft(seed):
    rng = np.random.default_rng(seed)
    inverse, onesided = seed % 2, seed // 2 % 2
    parts = 1 + inverse if onesided else rng.integers(1, 3)
    x = rng.standard_normal((*rng.integers(2, 8, 3), parts), "float32")
    axis, length = rng.choice([1, 2, -2, -3]), rng.choice([None, *np.arange(2, 10, 3)])
    if inverse and onesided and length:  # onnxruntime is right only if the spectrum has length//2 + 1 bins
        length = 2 * x.shape[axis] - 1 - length % 2
    assert_as_onnxruntime("DFT", x, length, axis, inverse=inverse, onesided=onesided)


@pytest.mark.parametrize("seed", range(10))
def test_stft(seed):
    rng = np.random.default_rng(seed)
    length, signal = rng.integers(2, 9), rng.standard_normal((2, rng.integers(8, 30), 1), "float32")
    window = rng.random(length, "float32") if seed % 3 else None
    assert_as_onnxruntime("STFT", signal, rng.integers(1, 6), window, length, onesided=seed % 2)


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    assert_as_onnxruntime(op, 11, periodic=periodic)


@pytest.mark.parametrize(
    ("filters", "length", "rate"), [(80, 400, 16000), (8, 15, 8000), (40, 512, 22050), (1, 64, 8000)]
)
@pytest.mark.parametrize("low", [0, 20, 300])
def test_mel_weight_matrix(filters, length, rate, low):
    assert_as_onnxruntime("MelWeightMatrix", filters, length, rate, np.float32(low), np.float32(rate * 0.45))


@pytest.mark.parametrize("start", [0, 0.1, -0.7])
def test_range_counts_inexact_floats_alike(start):
    for count in range(1, 12):
        assert_as_onnxruntime("Range", *np.array([start, start + count * 0.1, 0.1], "float32"))


def test_stft_keeps_the_faint_bins_of_a_steady_signal():
    """Kokoro divides one part of each bin by the other, so a bin that cancels to 0 turns its whole waveform to NaN."""
    window = np.hanning(21)[:20].astype("float32")
    levels = np.linspace(0.01, 1, 50, dtype="float32")
    spectra = og.ops.STFT()(np.repeat(levels[:, None, None], 20, axis=1), np.array(5), window)
    exact = levels[:, None] * np.fft.rfft(window.astype("float64")).real
    np.testing.assert_allclose(spectra[:, 0, :, 0], exact, rtol=1e-4, atol=1e-13)
