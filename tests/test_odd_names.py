"""A name from a file stays text in all that the command prints and writes, whichever field holds it."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnx.parser
import pytest

from opgraph.cli import main

ODD = "a\nFORGED\x00\x1b[2J\r\u2028" + "z" * 1000
HEAD = '<ir_version: 10, opset_import: ["": 21, "odd": 1]> odd '
MODELS = {
    "values": "(float[N, 3] odd) => (float[N, 3] odd1, float[N, 3] odd2) { [odd] odd1 = Neg(odd) odd2 = Abs(odd) }",
    "a dim": "(float[odd, 3] x) => (float[odd, 3] y) <int64[1] k = {2}> { [odd] y, i = TopK<axis=0>(x, k) }",
    "a lost size": "(float[N] x) => (int64[1, K] odd) { [odd] odd = NonZero(x) }",
    "no shape": "(float[] odd) => (float[] y) { y = Neg(odd) }",
    "an unknown operator": "(float[N] x) => (float[N] y) { y = odd.odd<odd=1>(x) }",
    "an unknown operator that reads nothing": "(float[N] x) => (float[N] y) { y = odd(odd1) }",
    "an unknown attribute": '(float[N] x) => (float[N] y) { y = Neg<odd="odd">(x) }',
    "a bad attribute": '(float[N] x) => (float[N] y) { y = Gelu<approximate="odd">(x) }',
    "an equation": '(float[N] x) => (float[N] y) { y = Einsum<equation="odd">(x) }',
    "a mismatch": "(float[2] odd, float[3] odd1) => (float[N] y) { [odd] y = Add(odd, odd1) }",
    "a bad index": """(float[2] x, int64[1] odd) => (float[1] y) <int64 k = {7}> {
        i = Add(odd, k) [odd] y = Gather(x, i) }""",
    "a sequence": """(float[2] odd) => (float[1] y) <int64 i = {0}> {
        s = SplitToSequence<axis=3>(odd) y = SequenceAt(s, i) }""",
    "a branch": """(float[2] odd, bool c) => (float[2] y) { [odd] y = If(c) <
        then_branch = odd () => (float[] odd1) { odd1 = Neg(odd) },
        else_branch = b () => (int8[] q) { q = Shape(odd) }> }""",
    "a function": """(float[N] x) => (float[N] y) { [odd] y = odd.odd(x) }
        <domain: "odd", opset_import: ["": 21]> odd (odd) => (odd2) { odd1 = Neg(odd) odd2 = Abs(odd1) }""",
    "a bad call": """(float[N] x) => (float[N] y) { y = odd.odd(x, x) }
        <domain: "odd", opset_import: ["": 21]> odd (a) => (b) { b = Neg(a) }""",
}
COMMANDS = [
    "infer m.onnx --all --verify -o out.onnx",
    "infer m.onnx --all --json",
    "infer m.onnx --input absent=float32[1]",
    "infer m.onnx --dim absent=1",
    "simplify m.onnx -o small.onnx",
    "run m.onnx",
    "run m.onnx -i x.npy",
    "run m.onnx --random -o out.npz",
    "run m.onnx --random --fetch absent",
    "show m.onnx --all -o out.svg",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.ones((1, 1, 1), "int8"))


def write_model(text, name=ODD):
    """With this name wherever the text has `odd`."""
    onnx.save(onnx.parser.parse_model(HEAD + text), "plain.textproto")
    escaped = "".join(f"\\{byte:03o}" for byte in name.encode())
    Path("m.textproto").write_text(Path("plain.textproto").read_text().replace("odd", escaped))
    onnx.save(onnx.load("m.textproto"), "m.onnx")


def assert_plain(text):
    assert text.replace("\n", "").isprintable()
    assert not re.search(r"^\W*FORGED", text, re.MULTILINE), text[:300]


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_no_name_starts_a_line_or_drives_the_terminal(model, capsys):
    write_model(model)
    for command in COMMANDS:
        main(command.split())
        out, err = capsys.readouterr()
        assert_plain(out + err)
        if out and "--json" in command:
            json.loads(out)
    if Path("out.svg").exists():
        drawn = ElementTree.parse("out.svg").findall(".//{*}text")
        assert drawn and all("".join(label.itertext()).isprintable() for label in drawn)


def test_a_profile_and_its_trace(capsys, monkeypatch):
    monkeypatch.setattr("opgraph.cli.bench.race", lambda contenders: dict.fromkeys(contenders, 1.0))
    write_model(MODELS["values"])
    assert main(["bench", "m.onnx", "--random", "--trace", "t.json"]) == 0
    assert_plain(capsys.readouterr().out)
    assert "FORGED" in str(json.loads(Path("t.json").read_text()))


@pytest.mark.parametrize(
    ("name", "key"), [(ODD, ODD.replace("\0", "\\x00")), ("../a\\b/c.npy", "../a\\b/c.npy")], ids=["control", "path"]
)
def test_each_result_has_a_key_of_its_own_and_can_be_fed_back(name, key, capsys):
    write_model(MODELS["values"], name)
    np.save("x.npy", np.float32([[1, -2, 3]]))
    assert main(["run", "m.onnx", "-i", "x.npy", "-o", "out.npz"]) == 0
    assert {k: y.tolist() for k, y in np.load("out.npz").items()} == {f"{key}1": [[-1, 2, -3]], f"{key}2": [[1, 2, 3]]}
    write_model("(float[N, 3] odd1, float[N, 3] odd2) => (float[N, 3] y) { y = Add(odd1, odd2) }", name)
    assert main(["run", "m.onnx", "-i", "out.npz", "-o", "y.npy"]) == 0
    assert np.load("y.npy").tolist() == [[0, 4, 0]]


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["a\0", "a\\x00"], "the same key"), (["a", "a.npy"], "the same key"), (["z" * 70_000], "too long")],
)
def test_names_that_an_archive_cannot_tell_apart_are_refused(names, cause, capsys):
    model = onnx.parser.parse_model(HEAD + "(float[1] x) => (float[1] x) {}")
    for name in names:
        model.graph.node.add(op_type="Neg", input=["x"], output=[name])
        model.graph.output.add(name=name)
    onnx.save(model, "m.onnx")
    assert main(["run", "m.onnx", "--random", "-o", "out.npz"]) == 1
    assert cause in capsys.readouterr().err
    assert not Path("out.npz").exists()
