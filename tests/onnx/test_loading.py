"""Models as they really arrive, and files that are no models."""

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import opgraph as og


def text(graph, ir_version=10):
    return f'<ir_version: {ir_version}, opset_import: ["": 21, "my": 1]> g {graph}'


def function(signature):
    return f' <domain: "my", opset_import: ["": 21, "my": 1]> {signature}'


def run(g, **feeds):
    return {name: result.tolist() for name, result in og.compile(g).run(feeds).items()}


def types(g, *names):
    return [str(g[name].type) for name in names]


RELU = text("(float[N] x) => (float[] y) { y = Relu(x) }")
RELU_BYTES = onnx.parser.parse_model(RELU).SerializeToString()


@pytest.mark.parametrize("content", [RELU_BYTES, RELU.encode()], ids=["binary", "text"])
def test_takes_paths_and_bytes(tmp_path, content):
    (path := tmp_path / "model.onnx").write_bytes(content)
    for source in (path, str(path), content):
        assert run(og.load(source), x=[-1, 2]) == {"y": [0, 2]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (RELU_BYTES[:30], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04rest", "zip archive"),
        (b"just some words", "not an ONNX model"),
        (RELU.encode()[:-5], "not valid ONNX text"),
        (text("(" * 100_000).encode(), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_what_is_wrong_with_a_file(tmp_path, content, cause):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(og.ModelError, match=f"model.onnx.*{cause}"):
        og.load(path)


def test_names_a_directory_and_a_missing_file(tmp_path):
    with pytest.raises(og.ModelError, match="is a directory"):
        og.load(tmp_path)
    with pytest.raises(og.ModelError, match="does not exist"):
        og.load(tmp_path / "absent.onnx")


def test_damaged_bytes_load_or_raise_our_errors():
    graph = "(float[N,4] x) => (float[] y) <int64[2] s = {-1, 2}> { t = Reshape(x, s) y = my.F<k=1>(t) }"
    source = text(graph) + function("F<k>(a) => (b) { b = Softmax<axis: int = @k>(a) }")
    data, rng, refused = onnx.parser.parse_model(source).SerializeToString(), np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        try:
            og.load(bytes(damaged))
        except og.OpGraphError:
            refused += 1
    assert 0 < refused < 1000


@pytest.fixture
def with_external_data(tmp_path):
    def write(location):
        model = onnx.parser.parse_model(text("(float[3] x) => (float[] y) { y = Add(x, w) }"))
        weight = model.graph.initializer.add(name="w", dims=[3], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
        weight.external_data.add(key="location", value=location)
        weight.external_data.add(key="offset", value="4")
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    (folder := tmp_path / "model").mkdir()
    for path, count in {folder / "w.bin": 4, folder / "short.bin": 3, tmp_path / "outer.bin": 4}.items():
        np.arange(count, dtype="float32").tofile(path)
    (folder / "link.bin").symlink_to(tmp_path / "outer.bin")
    return write


def test_external_data_is_read_at_its_offset(with_external_data):
    g = og.load(with_external_data("w.bin"))
    assert run(g, x=[1, 1, 1]) == {"y": [2, 3, 4]}


@pytest.mark.parametrize(
    ("location", "cause"),
    [("../outer.bin", "outside"), ("link.bin", "outside"), ("absent.bin", "missing"), ("short.bin", "truncated")],
)
def test_bad_external_data_is_named(with_external_data, location, cause):
    with pytest.raises(og.ModelError, match=f"'w'.*{location}.*{cause}"):
        og.load(with_external_data(location))


def test_sorts_a_chain_longer_than_the_stack():
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in reversed(range(1500)))
    assert types(og.load(text(f"(float[N] t0) => (float[] t1500) {{ {nodes} }}")), "t1500") == ["float32[N]"]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Add(x, a) a = Neg(y)", "cycle: Add 'y', which reads Neg 'a', which reads Add 'y'"),
        ("y = Neg(z)", "reads 'z', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", "defined twice"),
        ("a = Neg(x)", "its output 'y'"),
    ],
)
def test_names_what_is_wrong_with_a_graph(nodes, cause):
    with pytest.raises(og.ModelError, match=cause):
        og.load(text(f"(float[N] x) => (float[] y) {{ {nodes} }}"))


def test_stale_shapes_repeated_names_and_odd_outputs():
    graph = "(float[N] x) => (float[7] y, float[] x, float[] y) <float[9] t> { [n] t = Neg(x) [n] y = Abs(t) }"
    g = og.load(text(graph))
    assert types(g, "t", "y") == ["float32[N]"] * 2
    assert len({node.name for node in g.draft.nodes}) == 2
    assert [y.tolist() for y in og.onnx.Backend.prepare(text(graph)).run([[-2]])] == [[2], [-2], [2]]


def with_dims(*dims):
    value = helper.make_tensor_value_info("x", 1, dims)
    return helper.make_model(helper.make_graph([], "g", [value], [value]), opset_imports=[helper.make_opsetid("", 21)])


def test_odd_dims_become_distinct_symbols():
    model = with_dims(None, -1, "?", "?", "batch size", "batch_size", "class", "seq-len", "a", "a + b", "h*w")
    expected = "float32[x_0, x_1, x_2, x_3, batch_size_, batch_size, class_, seq_len, a, a + b, h_w]"
    assert types(og.load(model), "x") == [expected]


def test_a_mask_named_for_one_new_token_takes_any_number(tmp_path):
    g = og.load(
        text("""(float[past] old, float[seq] new, float["past + 1"] mask) => (float[] y) {
            all = Concat<axis=0>(old, new) y = Mul(all, mask) }""")
    )
    assert run(g, old=[1], new=[2, 3], mask=[1, 0, 1]) == {"y": [1, 0, 3]}
    built = og.Graph()  # a formula that the user wrote is meant
    built.output(built.input("values", "float32[N]"), built.input("edges", "float32[N + 1]"))
    og.save(built, tmp_path / "m.onnx")
    assert types(og.load(tmp_path / "m.onnx"), "edges") == ["float32[N + 1]"]


@pytest.mark.parametrize("name", ["past + seq", "2*seq", "past - 1", "2*other", "seq//past", "past + other"])
def test_a_formula_in_a_name_refuses_no_feeds(name, tmp_path):
    g = og.load(
        text(f"""(float[past] old, float[seq] new, float["{name}"] mask, bool go) => (float[] y, int64[] n) {{
            all = Concat<axis=0>(old, new, mask) n = Shape(all)
            y = If(go) <then_branch = p () => (float[] a) {{ a = Reshape(all, n) }},
                        else_branch = q () => (float[] b) {{ b = Concat<axis=0>(mask, old) }}> }}""")
    )
    og.save(g, tmp_path / "m.onnx")
    part = og.compile(g, outputs=["n"])
    for exe in (og.compile(g), og.compile(og.load(tmp_path / "m.onnx"))):
        for sizes in ((2, 1, 3), (2, 1, 1), (0, 2, 7), (2, 1, 2)):
            feeds = {key: np.arange(size, dtype="float32") for key, size in zip(("old", "new", "mask"), sizes)}
            y, n = exe.run(feeds | {"go": np.array(True)}).values()
            np.testing.assert_array_equal(y, np.concatenate([*feeds.values()]))
            assert n == part.run(feeds)["n"] == sum(sizes)


def test_a_broken_formula_keeps_the_rewrites_and_the_checks():
    source = text("""(float[N, 2] x, float["2*N", 2] more) => (float[] y) <float[2, 2] w = {1, 2, 3, 4}> {
        sum = Add(x, more) y = MatMul(sum, w) }""")
    exe, x = og.compile(og.load(source)), np.ones((3, 2), "float32")
    assert exe.run({"x": x, "more": x})["y"].tolist() == [[8, 12]] * 3
    assert "_Linear" in exe.explain()
    with pytest.raises(og.RequirementError, match="must broadcast"):
        exe.run({"x": x, "more": x[:2]})
    with pytest.raises(og.FeedError, match=r"must be 2\*N"):
        run(og.load(source, inputs={"more": "float32[2*N, 2]"}), x=x, more=x)


def test_a_formula_that_the_nodes_contradict_is_a_name():
    g = og.load(text('(float[1, N] a, float["N - 1", 1] b) => (float[] y) { y = MatMul(a, b) }'))
    assert types(g, "b") == ["float32[N_1, 1]"]
    assert run(g, a=[[1, 2]], b=[[3], [4]]) == {"y": [[11]]}


def test_the_user_may_narrow_the_inputs():
    model = with_dims("batch size", "past", "past + seq")
    assert types(og.load(model, dims={"batch size": 2, "past": 0}), "x") == ["float32[2, 0, seq]"]
    g = og.load(model, inputs={"x": "float32[1, H]"}, require=["H % 32 == 0"])
    assert (types(g, "x"), len(g.requirements)) == (["float32[1, H]"], 1)
    with pytest.raises(og.GraphError, match="did you mean 'past'"):
        og.load(model, dims={"pst": 1})


@pytest.mark.parametrize("read", [og.load, og.onnx.annotate])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("inputs", ["x"]),
        ("inputs", {"x": (1, 3)}),
        ("dims", "N=1"),
        ("dims", {0: 1}),
        ("require", 5),
        ("overridable", "no"),
    ],
)
def test_an_option_of_the_wrong_type_is_named(read, option, value):
    with pytest.raises(og.GraphError, match=f"{option} must be written as in {option}="):
        read(RELU, **{option: value})


def test_options_take_opgraphs_own_objects():
    size = og.dims.symbol("M")
    g = og.load(RELU, inputs={"x": og.load(RELU)["y"].type}, dims={"N": 2 * size}, require=size >= 1)
    assert (types(g, "y"), len(g.requirements)) == (["float32[2*M]"], 1)


def test_an_initializer_that_is_an_input_is_a_default():
    graph = "(float[4] x, int64[2] s) => (float[] y) <int64[2] s = {1, 4}> { y = Reshape(x, s) }"
    g = og.load(text(graph))
    assert not g["y"].type.is_static
    assert run(g, x=[1, 2, 3, 4]) == {"y": [[1, 2, 3, 4]]}
    assert run(g, x=[1, 2, 3, 4], s=[2, 2]) == {"y": [[1, 2], [3, 4]]}
    for fixed in (og.load(text(graph, ir_version=3)), og.load(text(graph), overridable=False)):
        assert (list(fixed.inputs), fixed["y"].shape) == (["x"], (1, 4))


def test_shape_constants_stay_constants_when_every_weight_is_listed():
    source = text("""(float[N] x, int64[2] s, float[1,2] w) => (float[] y)
        <int64[2] s = {-1, 1}, float[1,2] w = {1, 2}> { t = Reshape(x, s) y = Mul(t, w) }""")
    g = og.load(source)
    assert (list(g.inputs), types(g, "y")) == (["x", "w"], ["float32[N, 2]"])
    assert list(og.load(source, overridable=True).inputs) == ["x", "s", "w"]


def test_sparse_initializers():
    model = onnx.parser.parse_model(text("() => (float[] y) { y = Neg(w) }"))
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([[1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run(og.load(model)) == {"y": [[0, 0], [-5, 0]]}
    model.graph.sparse_initializer[0].dims[0] = 2**40
    with pytest.raises(og.ModelError, match="limit"):
        og.load(model)


def test_inference_goes_on_past_an_unknown_operator_until_it_is_registered():
    source = text("(float[N] x) => (float[] y, float[] z) { t = my.Scale<by=3.0>(x) y = Relu(t) z = Neg(x) }")
    g = og.load(source)
    assert types(g, "t", "y", "z") == ["?[...]", "?[...]", "float32[N]"]
    assert og.compile(g, outputs=["z"]).run({"x": [1]})["z"].tolist() == [-1]
    with pytest.raises(og.UnsupportedError, match=r"register_op\('my::Scale'\)"):
        og.compile(g)
    with og.registry.scope():

        @og.register_op("my::Scale")
        class Scale(og.Primitive):
            by: float

            def expand(self, g, x):
                return x * self.by

        assert run(og.load(source), x=[2])["y"] == [6]


def test_unsupported_dtypes_keep_their_shapes_and_are_refused_by_name():
    g = og.load(text("(float[N] x) => (float[] y) { t = Cast<to=17>(x) y = Cast<to=1>(t) }"))
    assert types(g, "y") == ["float32[N]"]
    with pytest.raises(og.UnsupportedError, match="float8e4m3fn"):
        og.compile(g)
    with pytest.raises(og.UnsupportedError, match="input 'x': the dtype string"):
        og.load(text("(string[N] x) => (string[] y) { y = Identity(x) }"))


def test_inlines_nested_functions_with_references_defaults_and_overloads():
    g = og.load(
        text("(float[N] x) => (float[] y, float[] z) { y = my.Outer<a=0.5>(x) t = my.Outer(x) z = my.Inner:neg(t) }")
        + function("Outer<a>(p) => (q) { q = my.Inner<slope: float = @a>(p) }")
        + function("Inner<slope: float = 0.25>(p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }")
        + function("Inner(p) => (q) { q = Neg(p) }").replace("<", '<overload: "neg", ', 1)
    )
    assert run(g, x=[-4]) == {"y": [-2], "z": [1]}
    assert g["t"].name == "t"


@pytest.mark.parametrize(
    ("count", "body", "cause"),
    [
        (1, "q = my.F0(p)", "recursive: 'F0' calls 'F0'"),
        (40, "t = my.F{0}(p) q = my.F{0}(t)", "expand to .* past the limit"),
        (500, "q = my.F{0}(p)", "nested too deeply"),
    ],
)
def test_runaway_functions_are_refused(count, body, cause):
    functions = "".join(function(f"F{i}(p) => (q) {{ {body.format(i + 1)} }}") for i in range(count))
    with pytest.raises(og.ModelError, match=cause):
        og.load(text("(float[N] x) => (float[] y) { y = my.F0(x) }") + functions)


def test_a_branch_that_cannot_run_for_these_types_does_not_fail_the_load():
    g = og.load(
        text("""(float[N,3] x) => (float[] y) <int64[1] one = {1}> {
            size = Shape<start=1>(x) is_one = Equal(size, one)
            y = If(is_one) <then_branch = a () => (float[] p) { p = Squeeze(x, one) },
                            else_branch = b () => (float[] q) { q = Neg(x) }> }""")
    )
    assert types(g, "y") == ["float32[N, 3]"]
    assert run(g, x=[[1, 2, 3]]) == {"y": [[-1, -2, -3]]}


def test_the_backend_runs_one_node():
    backend = og.onnx.Backend
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    assert backend.run_node(helper.make_node("Neg", ["x"], ["y"]), [np.int32([1])])["y"].tolist() == [-1]


def test_a_subgraph_sees_the_real_sizes_of_a_run_that_breaks_an_assumption():
    g = og.load(
        text("""(float[N,4,M] x, bool c) => (int64[] y) <int64[1] rest = {-1}> {
            n = Shape<end=1>(x) m = Shape<start=2>(x) rows = Mul(n, m) target = Concat<axis=0>(rows, rest)
            matrix = Reshape(x, target) width = Shape<start=1>(matrix)
            y = If(c) <then_branch = a () => (int64[] p) { p = Abs(width) },
                       else_branch = b () => (int64[] q) { q = Neg(width) }> }""")
    )
    assert run(g, x=np.ones((2, 4, 1), "float32"), c=True) == {"y": [4]}
    assert run(g, x=np.ones((2, 4, 0), "float32"), c=True) == {"y": [0]}  # 0 rows copies N


def test_a_scale_of_unknown_length_may_be_one_scale():
    g = og.load(text("(int8[3] x, float[K] scale) => (float[] y) { y = DequantizeLinear(x, scale) }"))
    assert run(g, x=[1, 2, 3], scale=[2]) == {"y": [2, 4, 6]}
    with pytest.raises(og.RequirementError, match="one scale"):
        run(g, x=[1, 2, 3], scale=[2, 2, 2])
