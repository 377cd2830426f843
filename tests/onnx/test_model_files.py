"""Files on disk: no write loses data, a file is what its suffix says, and a loaded graph outlives its files."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from saved_graphs import describe

import opgraph as og
from opgraph.cli import main
from opgraph.onnx import external, saving

TEXT = '<ir_version: 10, opset_import: ["" : 21]>\n# née\nm (float[N, 3] x) => (float[N, 3] y) {\n y = Relu(x)\n}\n'


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _small_limit(monkeypatch):
    monkeypatch.setattr(saving, "MAX_BYTES", 10_000)


def table(value, count=5000):
    g = og.Graph()
    g.output(y=og.ops.Gather()(g.constant(np.full(count, value, "float32"), name="w"), g.input("i", "int64[1]")))
    return g


def last_of(graph):
    return og.compile(graph, tuned=False).run({"i": [-1]})["y"].item()


def save_with_data(value, path, location, count=5000):
    og.save(table(value, count), path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location=location)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.usefixtures("_small_limit")
@pytest.mark.parametrize("count", [4, 5000], ids=["small", "large"])
def test_a_save_leaves_the_data_of_a_renamed_model(count):
    og.save(table(1), "model.onnx")
    os.rename("model.onnx", "best.onnx")
    og.save(table(2, count), "model.onnx")
    assert [last_of(og.load(name)) for name in ("best.onnx", "model.onnx")] == [1, 2]


def test_a_copy_leaves_the_data_of_other_models():
    os.mkdir("a"), os.mkdir("b")
    save_with_data(1, "b/other.onnx", "out.onnx.data")
    for value, kept in ((2, "b/first.onnx"), (3, "b/second.onnx")):
        save_with_data(value, "a/m.onnx", f"{value}.bin")
        assert main(["infer", "a/m.onnx", "-o", "b/out.onnx"]) == 0
        os.rename("b/out.onnx", kept)
    assert [last_of(og.load(f"b/{name}.onnx")) for name in ("other", "first", "second")] == [1, 2, 3]


@pytest.mark.usefixtures("_small_limit")
def test_a_model_written_through_a_link_loads_by_either_name():
    os.mkdir("store")
    os.symlink("store/real.onnx", "link.onnx"), os.symlink("store/typed.onnx", "typed.onnx")
    og.save(table(1), "link.onnx")
    save_with_data(2, "m.onnx", "m.bin")
    assert main(["infer", "m.onnx", "-o", "typed.onnx"]) == 0
    names = "link.onnx", "store/real.onnx", "typed.onnx", "store/typed.onnx"
    assert [last_of(og.load(name)) for name in names] == [1, 1, 2, 2]


def test_a_model_in_a_download_cache_is_copied_whole():
    os.mkdir("blobs"), os.mkdir("snapshot")
    save_with_data(1, "blobs/m.onnx", "w.bin")
    for name, blob in {"m.onnx": "aa", "w.bin": "bb"}.items():
        os.rename(f"blobs/{name}", f"blobs/{blob}")
        os.symlink(f"../blobs/{blob}", f"snapshot/{name}")
    assert main(["infer", "snapshot/m.onnx", "-o", "snapshot/typed.onnx"]) == 0
    assert [last_of(og.load(f"snapshot/{name}.onnx")) for name in ("m", "typed")] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run m.onnx --random -o m.onnx", "must end in .npy or .npz"),
        ("run m.onnx --random -o link.npz", "holds the model"),
        ("run m.onnx --random -o hard.npz", "holds the model"),
        ("run m.onnx --random -o w.npz", "holds the model's external data"),
        ("run m.onnx --random --fetch y --fetch w -o out.npy", "holds one array"),
        ("bench m.onnx --random --trace m.onnx", "must end in .json"),
        ("bench m.json --random --trace m.json", "holds the model"),
        ("bench m.onnx -i i=feed.json --trace feed.json", "holds an input's data"),
        ("show m.onnx -o link.svg", "holds the model"),
        ("infer m.onnx -o w.npz", "holds the model's external data"),
        ("simplify m.onnx -o w.npz", "holds the model's external data"),
        ("infer m.onnx -o i.npy", "another kind of file"),
        ("infer m.onnx --import mine.py -o mine.onnx", "--import"),
    ],
)
def test_no_output_overwrites_an_input_of_another_kind(arguments, cause, capsys):
    save_with_data(1, "m.onnx", "w.npz")
    og.save(table(1, 4), "m.json")
    np.save("i.npy", [0])
    Path("mine.py").write_text("")
    for link, target in {
        "link.npz": "m.onnx",
        "link.svg": "m.onnx",
        "feed.json": "i.npy",
        "mine.onnx": "mine.py",
    }.items():
        os.symlink(target, link)
    os.link("m.onnx", "hard.npz")
    before = contents()
    assert main(arguments.split()) == 1
    assert cause in capsys.readouterr().err
    assert {path: data for path, data in contents().items() if path.suffix != ".pyc"} == before


def test_one_result_goes_in_a_npy_file():
    og.save(table(7, 4), "m.onnx")
    assert main(["run", "m.onnx", "--random", "-o", "out.npy"]) == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.float32([7]), strict=True)


@pytest.mark.parametrize("suffix", [".json", ".textproto", ".pbtxt", ".pb", ".model"])
def test_a_saved_file_is_what_its_suffix_says(suffix):
    g = table(np.nan, 4)
    g.output(z=og.ops.LeakyRelu(alpha=0.1)(g["y"]))
    og.save(g, "m.onnx"), og.save(g, f"m{suffix}")
    assert onnx.load(f"m{suffix}") == onnx.load("m.onnx")
    assert describe(og.load(f"m{suffix}")) == describe(g)
    assert main(["infer", "m.onnx", "-o", f"typed{suffix}"]) == 0
    assert onnx.load(f"typed{suffix}") == og.onnx.annotate("m.onnx")


@pytest.mark.parametrize("name", ["m.npz", "m.PT", "m.onnx.data", "m.ONNXTXT"])
def test_the_suffix_of_another_kind_of_file_is_refused(name):
    with pytest.raises(og.ModelError, match="stands for"):
        og.save(table(1, 4), name)
    assert not contents()


def test_a_binary_model_opens_under_any_suffix():
    og.save(table(1, 4), "m.onnx")
    assert last_of(og.load(Path("m.onnx").rename("m.json"))) == 1


@pytest.mark.parametrize("name", ["m.onnxtxt", "m.onnx", "m.json", "m.textproto"])
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-be", "\n"), ("utf-8", "\r")]
)
def test_text_loads_as_editors_save_it(name, encoding, newline):
    onnx.save(onnx.parser.parse_model(TEXT), name)
    text = TEXT if ".onnx" in name else Path(name).read_text()
    Path(name).write_text(text, encoding, newline=newline)
    assert str(og.load(name)["y"].type) == "float32[N, 3]"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnxtxt", TEXT.encode("latin-1"), "line 2 is not UTF-8; save the file as UTF-8"),
        ("m.json", b'{"hidden_size": 4}', "not valid ONNX JSON.*hidden_size"),
        ("m.json", b"[1]", "not valid ONNX JSON"),
        ("m.json", b"[" * 100_000, "nested too deeply|not valid ONNX JSON"),
        ("m.textproto", b"ir_version: 10 graph {", "not valid ONNX textproto"),
        ("m.textproto", b"graph {" + b"node { attribute { g {" * 2000, "nested too deeply"),
        ("m.onnx", json.dumps({"irVersion": 10}).encode(), "must have that suffix"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_that_will_not_do_is_named(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(og.ModelError, match=cause):
        og.load(name)


@pytest.mark.parametrize("count", [5000, 0], ids=["rewritten", "truncated"])
def test_a_graph_outlives_its_external_data(count):
    save_with_data(1, "m.onnx", "w.bin")
    g = og.load("m.onnx")
    executable = og.compile(g)
    np.full(count, 2, "float32").tofile("w.bin")
    assert executable.run({"i": [-1]})["y"].item() == last_of(g) == 1


def test_data_that_changes_during_a_load_is_refused():
    Path("w.bin").write_bytes(bytes(8))
    file = external.DataFile(Path("w.bin"), "w.bin")
    Path("w.bin").write_bytes(bytes(4))
    with pytest.raises(og.ModelError, match="changed while it was being read"):
        file.read(0, 8)


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_external_data_is_held_once_and_only_to_run():
    size = 2**23
    save_with_data(1, "m.onnx", "w.bin", size // 4)
    assert size < peak_bytes(lambda: og.load("m.onnx")) < 1.1 * size
    assert peak_bytes(lambda: og.onnx.annotate("m.onnx")) < 0.1 * size
    assert peak_bytes(lambda: main(["infer", "m.onnx"])) < 0.1 * size


def test_overlapping_tensors_do_not_multiply_memory():
    model, count = onnx.parser.parse_model(TEXT), 2**18
    np.arange(count + 100, dtype="float32").tofile("w.bin")
    for index in range(100):
        weight = model.graph.initializer.add(name=f"w{index}", dims=[count], data_type=1, data_location=1)
        weight.external_data.add(key="location", value="./" * index + "w.bin")
        weight.external_data.add(key="offset", value=str(4 * index))
    Path("m.onnx").write_bytes(model.SerializeToString())
    assert peak_bytes(lambda: og.load("m.onnx")) < 3 * 4 * count
    assert og.load("m.onnx")["w99"].tensor.data[0] == 99
