"""Models from Hugging Face, at full size."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from scoring import ground_truth, judge, make_inputs, plain_session

import opgraph as og
from opgraph.cli import main

pytestmark = pytest.mark.slow

MINILM = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
SPECS = {
    MINILM: {
        "bindings": [{"batch_size": b, "sequence_length": n} for b, n in [(1, 1), (2, 7), (3, 20)]],
        "int_inputs": {"input_ids": [0, 30000], "attention_mask": [1, 2]},
    },
    PIPER: {
        "bindings": [{"batch_size": 1, "phonemes": 13}, {"batch_size": 2, "phonemes": 4}],
        "int_inputs": {"input": [1, 100], "input_lengths": [4, 5]},
        "float_inputs": {"scales": [0.6, 1.0]},
    },
    KOKORO: {
        "bindings": [{"sequence_length": 3}, {"sequence_length": 5}],
        "int_inputs": {"input_ids": [1, 100]},
        "float_inputs": {"style": [-0.1, 0.1], "speed": [2.0, 2.0]},
    },
}


def download(repository, file):
    try:
        return hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


def verdicts(source):
    path, spec = download(*source), SPECS[source]
    annotated = og.onnx.annotate(path)
    return list(judge(annotated, ground_truth(onnx.load(path), spec), spec["bindings"]).values())


def both_results(source, names=None, **replaced):
    """For the first and the last binding: the feeds, and each result as ours and as onnxruntime's."""
    path, spec = download(*source), SPECS[source]
    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names or ())
    names = [output.name for output in model.graph.output]
    session, executable = plain_session(model), og.compile(og.load(path), outputs=names)
    for binding in (spec["bindings"][0], spec["bindings"][-1]):
        feeds = make_inputs(model, spec, binding) | replaced
        yield feeds, list(zip(executable.run(feeds).values(), session.run(names, feeds), strict=True))


def test_minilm_is_all_exact():
    assert {verdict.status for verdict in verdicts(MINILM)} == {"exact"}


@pytest.mark.parametrize(("source", "most_fresh"), [(PIPER, 7), (KOKORO, 3)], ids=["piper", "kokoro"])
def test_speech_models_are_typed_throughout(source, most_fresh, capsys):
    assert not [v for v in verdicts(source) if v.status == "wrong" or v.detail in ("no rank", "no dtype")]
    assert main(["infer", download(*source), "--json"]) == 0
    unknowns = json.loads(capsys.readouterr().out)["unknowns"]
    assert 1 <= len(unknowns) <= most_fresh
    assert {unknown["cause"] for unknown in unknowns} == {"data-dependent"}


def test_minilm_agrees_with_onnxruntime():
    for _, [(ours, theirs)] in both_results(MINILM):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


def test_piper_agrees_with_onnxruntime_when_its_noise_is_off():
    for _, [(ours, theirs)] in both_results(PIPER, scales=np.array([0, 1, 0], "float32")):
        assert np.abs(theirs).max() > 0.01
        np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)


def test_kokoro_agrees_with_onnxruntime():
    """This works round a known difference, so the two whole waveforms are not compared.

    The vocoder takes the phase of a spectrum. Where a bin is exactly real, our imaginary part is 0, and onnxruntime's
    is rounding noise of either sign, so a negative bin's phase is pi here and pi or -pi there (see docs/onnx.md).
    Rounding decides the phase of a near-silent bin too. So the model is compared in two parts: up to the spectrum,
    and from onnxruntime's phases to the waveform.
    """
    spectrum, polar = (f"/decoder/decoder/generator/{node}_output_0" for node in ("STFT", "Concat_3"))
    rest = onnx.load(download(*KOKORO))
    rest.graph.node.remove(next(node for node in rest.graph.node if polar in node.output))
    rest.graph.input.append(onnx.helper.make_tensor_value_info(polar, onnx.TensorProto.FLOAT, [1, 22, "frames"]))
    from_phases = og.compile(og.load(rest))
    for feeds, [(ours, theirs), spectra, (_, phases)] in both_results(KOKORO, [spectrum, polar]):
        assert ours.shape == theirs.shape and np.isfinite(ours).all()
        np.testing.assert_allclose(*spectra, atol=1e-2, strict=True)
        waveform, peak = from_phases.run(feeds | {polar: phases})["waveform"], np.abs(theirs).max()
        np.testing.assert_allclose(waveform, theirs, atol=peak / 1000, strict=True)
        assert peak > 0.05


def test_the_example_ranks_sentences_by_meaning():
    download(*MINILM), download(MINILM[0], "tokenizer.json")
    example = Path(__file__).parents[2] / "examples/sentence_similarity.py"
    sentences = ["A dog runs in the park.", "Interest rates rose again.", "A puppy is playing outside on the grass."]
    lines = subprocess.check_output([sys.executable, example, *sentences], text=True).splitlines()
    (best, first), (worst, second) = [line.split(maxsplit=1) for line in lines[-2:]]
    assert [first, second] == [sentences[2], sentences[1]]
    assert float(best) > 0.25 > 0.15 > float(worst)
