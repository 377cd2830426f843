"""Pictures, read back from their SVG."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import opgraph as og
from opgraph.cli import main

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
BERT, DETECT = DATA / "models/bert_ts14.onnx", DATA / "models/detect_post_ts17.onnx"
SVG = "{http://www.w3.org/2000/svg}"


def numbers(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


class Box:
    def __init__(self, group):
        self.kind, self.tooltip = group.get("class"), group.findtext(f"{SVG}title")
        self.lines = [text.text for text in group.iter(f"{SVG}text")]
        self.text = " ".join(self.lines)
        self.frames = group.findall(f"{SVG}rect")
        self.left, self.top = numbers(group.get("transform"))
        self.right = self.left + float(self.frames[0].get("width"))
        self.bottom = self.top + float(self.frames[0].get("height"))

    def distance(self, x, y):
        return max(self.left - x, x - self.right, self.top - y, y - self.bottom)


class Seen:
    """What a reader sees. Edges are found by where their lines end."""

    def __init__(self, svg):
        self.root = ElementTree.fromstring(getattr(svg, "svg", svg))
        groups = [group for group in self.root.iter(f"{SVG}g") if group.get("class")]
        self.links = [group for group in groups if group.get("class") == "link"]
        self.boxes = [Box(group) for group in groups if group.get("class") not in ("link", "notes")]
        self.notes = " ".join(Box(group).text for group in groups if group.get("class") == "notes")
        self.nodes = {box.tooltip.split("\n")[0].partition(" ")[2]: box for box in self.of("node", "quiet", "lost")}

    def of(self, *kinds):
        return [box for box in self.boxes if box.kind in kinds]

    def texts(self, *kinds):
        return sorted(box.text for box in self.of(*kinds))

    def edges(self):
        def box_at(point):
            box = min(self.boxes, key=lambda box: box.distance(*point))
            assert box.distance(*point) < 3
            return box

        for link in self.links:
            path, head = numbers(link.find(f"{SVG}path").get("d")), link.find(f"{SVG}polygon")
            end = path[-2:] if head is None else numbers(head.get("points"))[2:4]
            yield box_at(path[:2]), box_at(end), link.findtext(f"{SVG}text")


def parse(text):
    return og.load(f'<ir_version: 10, opset_import: ["": 21, "my": 1]> g {text}')


def chain(length):
    g = og.Graph()
    x = g.input("x", "float32[N]")
    for index in range(length):
        x = g.apply("Relu", x, name=f"n{index}")
    g.output(y=x)
    return g


def test_the_committed_picture_is_what_its_example_draws(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/pictures.md").read_text(), re.DOTALL)[1], {})
    drawn, committed = (Seen((folder / "graph.svg").read_bytes()) for folder in (tmp_path, ROOT / "docs"))
    assert [(box.kind, box.lines) for box in drawn.boxes] == [(box.kind, box.lines) for box in committed.boxes]
    assert drawn.notes == committed.notes
    assert drawn.texts("type") == [
        "bool[N, 1, H//2, W//2]",
        "float32[N, 1, H, W]",
        "float32[N, 1, H//2, W//2]",
        "int64[4, u0]",
    ]
    assert drawn.nodes["pool"].lines[-2:] == ["requires H >= 2", "requires W >= 2"]
    assert drawn.texts("lost") == ["NonZero locate u0 is lost: data-dependent"]


@pytest.mark.parametrize("name", ["detect_post_ts17", "unet_dynamo18"])
def test_the_lines_are_the_edges_of_the_model_and_no_boxes_overlap(name):
    graph = onnx.load(DATA / f"models/{name}.onnx").graph
    seen = Seen(og.load(DATA / f"models/{name}.onnx").draw(fold=False))
    nodes = [node for node in graph.node if node.op_type != "Constant"]
    values = {value for node in nodes for value in node.output} | {value.name for value in graph.input}
    expected = {(node.name, value) for node in nodes for value in node.output}
    expected |= {(value, node.name) for node in nodes for value in node.input if value in values}

    names = {box: name for name, box in seen.nodes.items()} | {b: b.tooltip.split(": ")[0] for b in seen.of("type")}
    assert {(names[tail], names[head]) for tail, head, _ in seen.edges() if {tail, head} <= names.keys()} == expected
    for a, b in itertools.combinations(seen.boxes, 2):
        assert a.right <= b.left or b.right <= a.left or a.bottom <= b.top or b.bottom <= a.top


@pytest.mark.parametrize(
    "path",
    [
        *sorted(DATA.glob("pitfalls/*.onnx")),
        DETECT,
        *(pytest.param(path, marks=pytest.mark.slow) for path in sorted(DATA.glob("models/*.onnx")) if path != DETECT),
    ],
    ids=lambda path: path.stem,
)
def test_a_picture_says_what_infer_says(path, capsys):
    assert main(["infer", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    seen = Seen(og.load(path).draw())
    assert sorted(box.tooltip for box in seen.of("input")) == sorted(f"input {name}" for name in report["inputs"])
    assert sorted(box.tooltip for box in seen.of("output")) == sorted(f"output {name}" for name in report["outputs"])
    for entry in report["requirements"] + report["assumptions"]:
        assert entry["condition"] in seen.notes and entry["why"] in seen.notes
    lost = {loss["node"] for loss in report["unknowns"] if loss["op"]}
    assert {name for name, box in seen.nodes.items() if box.kind == "lost"} == lost


def test_operands_are_numbered():
    g = og.Graph()
    a, b = g.input("a", "float32[N]"), g.input("b", "float32[N]")
    difference = g.apply("Sub", b, a, name="d")
    g.output(y=g.apply("Mul", difference, difference, name="m"))
    numbered = {(tail.tooltip[0], head.lines[1], label) for tail, head, label in Seen(g.draw()).edges() if label}
    assert numbered == {("b", "d", "0"), ("a", "d", "1"), ("d", "m", "0,1")}


def test_constants_and_arithmetic_on_shapes_fold_into_their_readers():
    g = parse("""(float[N, 6] x) => (float[] y) <int64[2] tail = {2, 3}> {
        s = Shape<end=1>(x)  t = Concat<axis=0>(s, tail)  y = Reshape(x, t) }""")
    g.output(z=g.apply("MatMul", g["x"], np.ones((6, 50), "float32"), name="product"))
    seen = Seen(g.draw())
    assert [box.lines[::2] for box in seen.nodes.values()] == [
        ["Reshape", "shape=[N, 2, 3]"],
        ["MatMul", "b: float32[6, 50]"],
    ]
    assert "sizes: 2" in seen.notes
    for picture in g.draw(fold=False), g.draw(around="t"):
        assert [box.lines[0] for box in Seen(picture).of("quiet")] == ["Shape", "Concat"]
        assert "int64[3] = [N, 2, 3]" in Seen(picture).texts("type")


def test_graphs_with_little_in_them():
    g = og.Graph()
    assert Seen(g._repr_svg_()).notes == "The graph is empty."
    x = g.input("x", "float32[N]")
    g.input("unused", "bool[]")
    g.output(same=x, again=x, size=g.apply("Shape", x), three=g.constant(3, name="c"))
    seen = Seen(g.draw())
    assert seen.texts("input", "output") == ["again", "same", "size", "three", "unused", "x"]
    assert seen.texts("quiet") == ["Shape Shape_0", "c 3"]


def test_each_cause_of_a_loss_is_marked_where_it_begins():
    seen = Seen(parse("(float[N] x) => (float[] z) { b = my.Head(x)  z = Neg(b) }").draw())
    [lost] = seen.of("lost")
    assert (lost.lines[0], lost.lines[-1]) == ("my::Head", "rank is lost: unknown op")
    g = og.Graph()
    g.output(y=-g.input("x", "float32"))
    seen = Seen(g.draw())
    assert seen.texts("input", "lost") == ["x rank is lost: undeclared"]


def test_a_requirement_of_a_formula_is_on_its_node_and_the_users_is_listed(registry_scope):
    @og.register_op("Halve")
    class Halve(og.Primitive):
        def expand(self, g, x):
            return g.apply("MaxPool", x, kernel_size=2, strides=2)

    g = og.Graph()
    g.output(y=g.apply("Halve", g.input("x", "float32[N, 1, H, 8]"), name="half"))
    g.require("N <= 4", "memory")
    seen = Seen(g.draw())
    assert seen.nodes["half"].lines == ["Halve", "half", "requires H >= 2"]
    assert "N <= 4 stated by the user: memory" in seen.notes


def test_a_node_with_graphs_is_stacked_and_says_what_they_hold():
    seen = Seen(
        parse("""(bool c, float[N] x) => (float[] y) { y = If(c) <
            then_branch = t () => (float[] a) { n = Neg(x)  r = Relu(n)  a = Neg(r) },
            else_branch = e () => (float[] b) { b = Abs(x) } > }""").draw()
    )
    [box] = seen.nodes.values()
    assert box.lines[-2:] == ["then_branch: 2 Neg, Relu", "else_branch: Abs"]
    assert len(box.frames) == 2


@pytest.mark.parametrize(
    ("around", "depth", "nodes", "cuts"),
    [
        ("n4", 0, [4], ["from Relu n3", "to Relu n5"]),
        ("n4", 2, [2, 3, 4, 5, 6], ["from Relu n1", "to Relu n7"]),
        ("x", 2, [0, 1], ["to Relu n2"]),
        ("x", 0, [], ["to Relu n0"]),
        ("y", 1, [8], ["from Relu n7"]),
        ("n4", 10**12, range(9), []),
    ],
)
def test_a_neighbourhood_shows_where_it_is_cut_off(around, depth, nodes, cuts):
    seen = Seen(chain(9).draw(around, depth=depth))
    assert list(seen.nodes) == [f"n{index}" for index in nodes]
    assert seen.texts("cut") == cuts
    assert seen.notes == f"{len(nodes)} of 9 nodes around {around}"
    assert sum(box.frames[-1].get("stroke-width") is not None for box in seen.boxes) == 1


def test_a_neighbourhood_of_a_weight_has_its_readers():
    g = og.Graph()
    w = g.constant(np.ones(20, "float32"), name="w")
    g.output(y=g.apply("Relu", g.apply("Add", g.input("x", "float32[20]"), w, name="add")))
    edges = [(tail.lines[0], head.lines[0]) for tail, head, _ in Seen(g.draw(w, depth=1)).edges()]
    assert {("w", "float32[20]"), ("float32[20]", "Add"), ("float32[20]", "to Relu")} <= set(edges)


def test_a_neighbourhood_explains_the_unknowns_that_it_shows():
    notes = Seen(og.load(DETECT).draw("115", depth=0)).notes
    assert "u1, lost at node '/model/NonMaxSuppression'" in notes and "u0, lost" not in notes
    assert "Requirements 2 not shown" in notes


NAMES = [
    '<script>alert("x")</script>',
    "<<TABLE><TR><TD>b</TD></TR></TABLE>>",
    'a" -> b [URL="c"]; "',
    r"\N \G \l \n end" + "\\",
    "&amp; &#0; ]]> <!--",
    "{a|<p>b}",
    "重み/слой/وزن",
]
ESCAPED = {"a\x00b\x1b[2J": r"a\x00b\x1b[2J", "a\u202eb\uffff": r"a\u202eb\uffff", "a\nb\r": r"a\nb\r"}


@pytest.mark.parametrize(("name", "shown"), [*zip(NAMES, NAMES), *ESCAPED.items()], ids=ascii)
def test_names_stay_text(name, shown):
    nodes = [
        helper.make_node("Relu", [name], ["r"], name=name),
        helper.make_node("NonZero", ["r"], ["n"], name=name),
        helper.make_node(name, ["r"], ["y"], domain="my"),
    ]
    ends = [[helper.make_tensor_value_info(value, TensorProto.FLOAT, ["N"])] for value in (name, "y")]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("my", 1)]
    g = og.load(helper.make_model(helper.make_graph(nodes, "g", *ends), opset_imports=opsets))
    seen = Seen(g.draw())
    assert seen.texts("input") == [shown]
    assert seen.of("node")[0].lines == ["Relu", shown]
    for picture in seen, Seen(g.draw(around=name, depth=0)):
        tags = {element.tag.removeprefix(SVG) for element in picture.root.iter()}
        assert tags <= {"svg", "g", "rect", "path", "polygon", "text", "title"}


def test_long_and_wide_names_fit_their_boxes():
    g = og.Graph()
    for name in "x" * 100_000 + "/end", "重" * 10, "w" * 10, "\ud800":
        g.input(name, "float32[N]")
    picture = g.draw()
    long, wide, narrow, _ = Seen(picture.svg.encode()).of("input")
    assert long.text.startswith("…x") and long.text.endswith("x/end") and long.right - long.left < 400
    assert wide.right - wide.left >= 10 * 13 > narrow.right - narrow.left
    assert len(picture.svg) < 20_000


def test_a_notebook_gets_the_start_of_a_large_graph_and_advice(capfd):
    g = chain(600)
    seen = Seen(g._repr_svg_())
    assert list(seen.nodes) == [f"n{index}" for index in range(200)]
    assert seen.texts("cut") == ["to Relu n200"]
    assert "200 of 600 nodes" in seen.notes and "g.draw(around=NAME)" in seen.notes
    assert len(Seen(g.draw()._repr_svg_()).nodes) == 600
    assert capfd.readouterr().err == ""


def test_one_wide_node_cannot_flood_a_notebook():
    g = og.Graph()
    g.output(y=g.apply("Sum", *(g.input(f"x{index}", "float32[N]") for index in range(1000))))
    seen = Seen(g._repr_svg_())
    assert not seen.boxes and "0 of 1 nodes" in seen.notes


def test_the_longest_of_many_long_edges_become_text():
    g = og.Graph()
    x, mask = g.input("x", "float32[N]"), g.input("mask", "float32[N]")
    for index in range(80):
        x = g.apply("Add", x, mask, name=f"n{index}")
    seen = Seen(g.draw())
    as_text = {name for name, box in seen.nodes.items() if box.lines[-1] == "b from mask"}
    as_arrow = {head.lines[1] for _, head, label in seen.edges() if label == "1"}
    assert "n79" in as_text and "n1" in as_arrow
    assert Counter([*as_text, *as_arrow]) == Counter(seen.nodes.keys())
    assert seen.texts("cut") == [f"to {len(as_text)} Add"]


def test_the_command(tmp_path, capsys):
    softmax, path = "/model/encoder/layer.0/attention/self/Softmax", tmp_path / "a.svg"
    arguments = ["show", str(BERT), "--around", softmax, "--depth", "0", "--dim", "batch=2"]
    assert main([*arguments, "-o", str(path)]) == main(arguments) == 0
    assert capsys.readouterr().out == path.read_text(encoding="utf-8")
    seen = Seen(path.read_bytes())
    assert list(seen.nodes) == [softmax]
    assert seen.texts("type") == ["float32[2, 4, seq, seq]"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--around /model/NonZer", "no node or value named '/model/NonZer'; did you mean '/model/NonZero'?"),
        ("--around features --depth -1", "at least 0, not -1"),
        ("--depth 2", "--depth needs --around"),
        ("-o a.png", "must end in .svg"),
        ("-o nowhere/a.svg", "cannot write"),
    ],
)
def test_the_command_refuses(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("old.svg").write_text("old")
    assert main(["show", str(DETECT), "-o", "old.svg", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
