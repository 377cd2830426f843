"""`opgraph infer` and `opgraph run`, as a user calls them."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

import opgraph as og
from opgraph.cli import main

DATA = Path(__file__).parent / "data"
BERT, GPT2, RESNET = (DATA / f"models/{name}.onnx" for name in ("bert_ts14", "gpt2_past_ts17", "resnet_ts15"))
ADD = "(float[N, 3] x, float[N, 3] y) => (float[] z) { s = Add(x, y)  z = Relu(s) }"
CUSTOM = "(float[N] x) => (float[] z) { a = Relu(x)  b = my.Head(a)  z = Neg(b) }"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        returned = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert returned == status, out + err
        return out + err

    return call


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "my": 1]> g {text}')


def model(text):
    onnx.save(parse(text), "m.onnx")
    return "m.onnx"


def test_infer_prints_inputs_outputs_and_requirements(command):
    path = model(
        "(float[N, 3] x) => (float[] y) { k = Constant<value_ints=[2]>()  v, i = TopK<axis=0>(x, k)  y = Neg(v) }"
    )
    lines = command("infer", path).splitlines()
    assert lines[:7] == ["Inputs", "  x  float32[N, 3]", "", "Outputs", "  y  float32[2, 3]", "", "Requirements"]
    assert lines[7].startswith("  N >= 2, needed by node ")
    assert lines[-1] == "  4 tensors, all exact"
    assert "  i  int64[2, 3]\n" in command("infer", path, "--all")


def test_input_dim_and_require_shape_the_formulas(command):
    name = onnx.load(RESNET).graph.input[0].name
    flags = ["--input", f"{name}=float32[B,3,H,W]", "--dim", "B=1", "--require", "H % 32 == 0"]
    text = command("infer", RESNET, "--all", *flags)
    assert "float32[1, 3, H, W]" in text
    assert ", H//32, (W + 31)//32]" in text
    assert "H % 32 == 0, stated by the user" in text


def test_one_flag_may_give_several(command):
    path = model("(float[A, B] x, float[A, B] y) => (float[] z) { z = Add(x, y) }")
    assert "z  float32[2, min(C, 3)]" in command("infer", path, "--dim", "A=2, B = min(C, 3),")
    assert "z  float32[2, 3]" in command("infer", path, "--input", "x=float32[1, 3,],y=float32[2,1]")
    assert "x  float32[x_0, 3]" in command("infer", path, "--input", "x=float32[None, 3]")
    np.save("x.npy", np.ones((4, 5), "float32")), np.save("a,y=b.npy", np.ones((4, 5), "float32"))
    assert "z  float32[4, 5]" in command("run", path, "--input", "x=x.npy, y=x.npy")
    assert "z  float32[4, 5]" in command("run", path, "--input", "x=a,y=b.npy", "--random")


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((DATA.parents[1] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"opgraph {project['version']}\n"


def test_types_are_simplified_under_later_requirements(command):
    path = model('(float[N] x, float[5] y) => (float[] z) { a = Neg(x)  z = Einsum<equation="i,i">(a, y) }')
    report = json.loads(command("infer", path, "--json", "--all", "--require", "N >= 2"))
    assert report["tensors"]["a"] == {"dtype": "float32", "shape": [5]}


def test_each_unknown_has_its_node_and_its_cause(command):
    report = json.loads(command("infer", DATA / "models/detect_post_ts17.onnx", "--json"))
    assert [(u["what"], u["node"], u["cause"]) for u in report["unknowns"]] == [
        ("u0", "/model/NonZero", "data-dependent"),
        ("u1", "/model/NonMaxSuppression", "data-dependent"),
    ]
    assert report["counts"] == {"tensors": 102, "exact": 84, "fresh": 18, "unknown": 0}
    [line] = [line for line in command("infer", model(CUSTOM)).splitlines() if "lost at" in line]
    assert "(my::Head)  unknown op: " in line
    assert "(Squeeze)  data-dependent" in command("infer", DATA / "pitfalls/squeeze_without_axes.onnx")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        (" ".join(f"t{i + 1} = Tile(t{i}, n{i}) n{i + 1} = Shape(t{i + 1})" for i in range(9)), "past a limit"),
        ("a = Cast<to=1>(n0) b = Sin(a) c = Cast<to=7>(b) t9 = Tile(t0, c)", "no formula"),
        ("c = Cast<to=7>(one) t9 = Tile(t0, c)", "data-dependent"),
        ("a = NonZero(t0) b = Shape<start=1>(a) c = Mul(b, n0) t9 = Tile(t0, c)", "data-dependent"),
    ],
)
def test_only_what_data_can_change_is_called_data_dependent(command, nodes, cause):
    path = model(f"(float[N] t0, float[1] one) => (float[] t9) {{ n0 = Shape(t0) {nodes} }}")
    assert {u["cause"] for u in json.loads(command("infer", path, "--json"))["unknowns"]} == {cause}


def test_names_stay_text(command):
    proto = parse(ADD)
    proto.graph.output[0].name = proto.graph.node[1].output[0] = "[bold]\x1b[2J\né"
    onnx.save(proto, "m.onnx")
    for arguments in (["infer", "m.onnx"], ["run", "m.onnx", "--random"]):
        assert "  [bold]\\x1b[2J\\né  float32[" in command(*arguments)
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"\\xe9" in subprocess.check_output([sys.executable, "-m", "opgraph", "infer", "m.onnx"], env=ascii_only)


def test_the_written_model_is_the_annotated_one(command):
    command("infer", BERT, "-o", "out.onnx")
    assert onnx.load("out.onnx") == og.onnx.annotate(BERT)
    assert os.listdir() == ["out.onnx"]


@pytest.mark.parametrize(("target", "new_files"), [("a/out.onnx", 1), ("b/out.onnx", 2)])
def test_external_data_stays_usable(command, target, new_files):
    os.mkdir("a"), os.mkdir("b")
    for suffix in (".onnx", ".data"):
        shutil.copy(DATA / f"pitfalls/external_shape_constant{suffix}", "a")
    source = "a/external_shape_constant.onnx"
    command("infer", source, "-o", target)
    assert len(list(Path().glob("*/*"))) == 2 + new_files
    assert [t.raw_data for t in onnx.load(target).graph.initializer] == [
        t.raw_data for t in onnx.load(source).graph.initializer
    ]
    assert "holds the model's external" in command("infer", source, "-o", "a/external_shape_constant.data", status=1)


def register_head(rule, kernel=lambda x: x[:4].copy()):
    @og.register_op("my::Head")
    class Head(og.Primitive):
        def infer_shape(self, ctx, x):
            return (rule(ctx, x.shape[0]),)

        def infer_type(self, ctx, x):
            return x.dtype

    @og.register_kernel("my::Head", device="cpu")
    def head(xp, op, x):
        return kernel(x)


def test_verify_accepts_a_true_rule(command):
    register_head(lambda ctx, n: og.dims.minimum(n, 4))
    assert command("infer", model(CUSTOM), "--verify").count("3 computed tensors as inferred\n") == 4


@pytest.mark.parametrize(
    "rule",
    [
        lambda ctx, n: n,
        lambda ctx, n: 4,
        lambda ctx, n: min(n, 4) if isinstance(n, int) else n,
        lambda ctx, n: ctx.fresh_size(high=3),
    ],
    ids=["false for large sizes", "false for small ones", "false only as a formula", "false bound"],
)
def test_verify_catches_a_false_rule(command, rule):
    register_head(rule)
    assert "FAILED: my::Head " in command("infer", model(CUSTOM), "--verify", "-o", "out.onnx", status=1)
    assert not Path("out.onnx").exists()


def test_verify_says_what_it_could_not_check(command):
    assert "1 computed tensor as inferred; 2 not checked" in command("infer", model(CUSTOM), "--verify")
    alone = model("(float[N] x) => (float[] z) { z = my.Head(x) }")
    assert "no tensor could be verified" in command("infer", alone, "--verify", status=1)


def test_import_brings_in_an_operator(command):
    Path("head_op.py").write_text(
        "import opgraph as og\n"
        "@og.register_op('my::Head')\n"
        "class Head(og.Primitive):\n"
        "    def expand(self, g, x): return x + x\n"
    )
    assert "z  float32[N]" in command("infer", model(CUSTOM), "--import", "head_op.py", "--verify")


@pytest.mark.parametrize("device", ["cpu", *["gpu-emulated"] * (sys.platform == "linux")])
def test_run_reads_files_and_writes_any_value(command, device):
    x, y = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")
    np.save("x.npy", x), np.savez("rest.npz", y=y)
    flags = ["--input", "x=x.npy", "--input", "rest.npz", "--device", device, "-o", "out.npz"]
    assert "z  float32[4, 3]" in command("run", model(ADD), *flags)
    np.testing.assert_array_equal(np.load("out.npz")["z"], np.maximum(x + y, 0), strict=True)
    command("run", "m.onnx", *flags, "--fetch", "s")
    assert list(np.load("out.npz")) == ["s"]
    np.testing.assert_array_equal(np.load("out.npz")["s"], x + y)


def test_a_fetch_needs_only_the_inputs_that_it_reads(command):
    np.save("x.npy", np.float32([-2]))
    path = model("(float[N] x, float[N] y) => (float[] z) { a = Abs(x)  z = Add(a, y) }")
    assert "a  float32[1]  2\n" in command("run", path, "-i", "x=x.npy", "--fetch", "a")


def test_a_lone_file_feeds_the_only_input_even_of_bfloat16(command):
    np.save("a=b.npy", np.array([1, -2], "float32"))
    command("run", model("(bfloat16[N] x) => (bfloat16[] file) { file = Neg(x) }"), "-i", "a=b.npy", "-o", "out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["file"], np.array([-1, 2], "float32"), strict=True)


def test_random_inputs_fit_what_is_given(command):
    np.save("x.npy", np.zeros((7, 3), "float32"))
    assert "y  float32[7, 3]" in command("run", model(ADD), "-i", "x=x.npy", "--random")
    assert "z  float32[5, 3]" in command("run", "m.onnx", "--random", "--dim", "N=5")
    texts = [command("run", "m.onnx", "--random", "--seed", seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    ("conditions", "shape"),
    [
        (["A % 32 == 0", "B >= 5000", "C <= 1"], [32, 5000, 1]),
        (["A*B == 77", "A > B", "B > 1", "C == A + B"], [11, 7, 18]),
        (["A == 0", "B == 2", "C == 3000"], [0, 2, 3000]),
    ],
)
def test_random_sizes_meet_the_requirements(command, conditions, shape):
    path = model("(int8[A, B, C] x) => (int8[] y) { y = Neg(x) }")
    assert f"y  int8{shape}" in command("run", path, "--random", *[f"--require={text}" for text in conditions])


def test_random_finds_a_mask_that_is_long_enough(command):
    assert "float32[2, 4, 25, 8]" in command("run", GPT2, "--random", "--dim", "past=20", "--dim", "seq=5")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("infer absent.onnx", "does not exist"),
        ("infer .", "is a directory"),
        ("infer x.npy", "not an ONNX model"),
        ("infer m.onnx --dim N", "write it as in --dim 'batch=1'"),
        ("infer m.onnx --dim M=1", "no size named 'M'"),
        ("infer m.onnx --dim N=-1", "cannot be -1"),
        ("infer m.onnx --dim N=1 --dim N=2", "twice"),
        ("infer m.onnx --dim N=1,N=2", "twice"),
        ("infer m.onnx --dim N=1,000", "without separators"),
        ("infer m.onnx --input x=float32", "cannot read the type"),
        ("infer m.onnx --input x=float32[N,4]", "must broadcast"),
        ("infer m.onnx --require N<0", "never holds"),
        ("infer m.onnx --import absent_module", "absent_module"),
        ("infer m.onnx -o absent/out.onnx", "cannot write"),
        ("infer m.onnx -o out.onnxtxt", "text syntax"),
        ("run m.onnx", "or --random"),
        ("run m.onnx -i x.npy", "say which input"),
        ("run m.onnx -i x=x.npy", "'y'"),
        ("run m.onnx -i x=x.npy -i x=x.npy", "twice"),
        ("run m.onnx -i w=x.npy --random", "'w'"),
        ("run m.onnx -i x=absent.npy", "No such file"),
        ("run m.onnx -i x=m.onnx", "not a .npy or .npz"),
        ("run m.onnx -i x=cut.npy", "cannot read 'cut.npy'"),
        ("run m.onnx -i x=objects.npy", "Object arrays"),
        ("run m.onnx -i objects.npz", "Object arrays"),
        ("run m.onnx -i x=text.npy --random", "'x'"),
        ("run m.onnx -i x=float32[...] --random", "has no shape"),
        ("run m.onnx --random --dim N=99999999999", "too large"),
        ("run m.onnx --random --require N*N==2", "N"),
        ("run m.onnx --random --seed -1", "at least 0"),
        ("run m.onnx --random --fetch ss", "did you mean 's'"),
        ("run m.onnx --random --device tpu", "tpu"),
        ("run m.onnx --random --threads 0", "at least 1"),
        ("run m.onnx --random -o .", "cannot write"),
    ],
)
def test_bad_input_gets_a_message(command, arguments, cause):
    model(ADD)
    np.save("x.npy", np.zeros((2, 3), "float32")), np.save("text.npy", np.array(["a"]))
    np.save("objects.npy", np.array([{}])), np.savez("objects.npz", x=np.array([{}]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    text = command(*arguments.split(), status=1)
    assert text.startswith("error: ")
    assert cause in text


def test_infer_prints_the_cost(command):
    path = model("(float[N, 2] x) => (float[] y) <float[2, 1] w = {1, 2}> { h = MatMul(x, w)  y = my.Op(h) }")
    assert "Cost\n  FLOPs             4*N\n  bytes of weights  8\n  peak bytes        12*N\n  not counted" in command(
        "infer", path
    )
    assert json.loads(command("infer", path, "--json", "--dim", "N=1000"))["cost"]["flops"] == 4000


def test_simplify_writes_a_smaller_model_and_checks_its_path_first(command):
    path = model("(float[N, 2] x) => (float[] y) { s = Shape(x)  a = Reshape(x, s)  b = Identity(a)  y = Neg(b) }")
    assert command("simplify", path, "-o", "small.onnx", "--dim", "N=3") == "4 nodes before, 1 after\n"
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Neg"]
    assert "small.npz" in command("simplify", path, "-o", "small.npz", status=1)
