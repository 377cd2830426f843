"""Requirements that no operator's rule gives: the user's, the NumPy layer's and the importer's."""

import numpy as np
import onnx
import pytest

import opgraph as og
from opgraph import ops


@pytest.mark.parametrize(
    ("size", "conditions", "good", "bad"),
    [
        ("A + B", ["A + B >= 4"], 4, 3),
        ("A + B", ["(A + B) % 2 == 0"], 6, 5),
        ("A + B", ["A >= 2", "B >= 3"], 5, 4),
        ("A + B", ["A == B"], 4, 3),
        ("A*B", ["A*B <= 6"], 6, 7),
        ("A//2", ["A >= 8"], 4, 3),
    ],
)
def test_a_requirement_on_symbols_that_the_feeds_leave_open_is_checked(size, conditions, good, bad):
    g = og.Graph()
    g.output(y=ops.Neg()(g.input("x", "float32", (size,))))
    for condition in conditions:
        g.require(condition)
    exe = og.compile(g)
    assert exe.run({"x": np.ones(good, "float32")})["y"].shape == (good,)
    with pytest.raises(og.RequirementError, match=f"stated by the user.* is {bad}"):
        exe.run({"x": np.ones(bad, "float32")})


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [("v = Identity(x)", 4, 5), ("v = Identity(rest)", 5, 4), ("v = Compress(x, keep)", 4, 5)],
    ids=["a symbol", "a formula", "a size from data"],
)
def test_what_the_importer_requires_in_a_subgraph_is_checked(source, good, bad, is_saved, tmp_path):
    text = f"""<ir_version: 8, opset_import: ["": 13]>
    g (bool c, float[N] x, bool[N] keep) => (float[?] y) <int64[1] one = {{1}}, int64[1] end = {{99}}> {{
        rest = Slice(x, one, end)
        y = If(c) <
            then_branch = t () => (float[?] b) {{ {source} a, b = Split(v) }},
            else_branch = e () => (float[?] z) {{ z = Identity(x) }}
        >
    }}"""
    g = og.load(onnx.parser.parse_model(text))
    if is_saved:
        og.save(g, tmp_path / "saved.onnx")
        g = og.load(tmp_path / "saved.onnx")

    def feeds(c, count):
        return {"c": np.array(c), "x": np.ones(count, "float32"), "keep": np.ones(count, bool)}

    exe = og.compile(g)
    for _ in range(2):  # a branch is compiled for its first shapes, and then for any
        with pytest.raises(og.OpGraphError, match="equal parts"):
            exe.run(feeds(True, bad))
        assert exe.run(feeds(True, good))["y"].shape == (2,)
        assert exe.run(feeds(False, bad))["y"].shape == (bad,)


def test_a_requirement_of_numpys_says_so(tmp_path):
    g = og.trace(lambda x: np.split(x, 2)[0], x="float32[N]")
    og.save(g, tmp_path / "saved.onnx")
    for each in (g, og.load(tmp_path / "saved.onnx")):
        assert [str(need) for need in each.requirements] == [
            "N % 2 == 0, needed by NumPy: an axis of size N must split into 2 equal parts"
        ]
