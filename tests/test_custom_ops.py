from typing import Literal

import numpy as np
import pytest

import opgraph as og
from opgraph import ops

X = np.arange(6, dtype="float32").reshape(2, 3)


def same_shape_op(name="Mine"):
    @og.register_op(name)
    class Mine(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

    return Mine


def one_node(name, *types, **options):
    g = og.Graph()
    results = g.apply(name, *(g.input(f"x{i}", type) for i, type in enumerate(types)))
    g.output(*results if isinstance(results, tuple) else [results])
    return og.compile(g, **options)


def test_a_duplicate_is_an_error_but_a_cell_may_run_again():
    cell = """
@og.register_op("Scale")
class Scale(og.Primitive):
    def infer_shape(self, ctx, x):
        return x.shape

@og.register_kernel("Scale")
def scale(xp, op, x):
    return x * FACTOR
"""
    for factor in (2, 3):
        namespace = {"og": og, "__name__": "__main__"}
        exec(cell.replace("FACTOR", str(factor)), namespace)
        np.testing.assert_array_equal(namespace["Scale"]()(X), X * factor)
    assert len(og.registry.lookup("Scale").kernels["cpu"]) == 1
    with pytest.raises(og.RegistryError, match=r"registered already, by __main__\.Scale"):
        same_shape_op("Scale")
    with pytest.raises(og.RegistryError, match="kernel named 'scale' already"):
        og.register_kernel("Scale", name="scale")(lambda xp, op, x: x)


def test_a_scope_forgets():
    with og.registry.scope():
        same_shape_op()
        og.register_kernel("Relu")(lambda xp, op, x: x + 1)
        assert ops.Relu()(X)[0, 0] == 1
    assert "Mine" not in og.registry.names()
    assert ops.Relu()(X)[0, 0] == 0


def test_attributes_are_checked_converted_and_frozen():
    @og.register_op("Styled")
    class Styled(og.Primitive):
        sizes: tuple[int, ...] = ()
        mode: Literal["a", "b"] = "a"
        gain: float | None = None

        def infer_shape(self, ctx, x):
            return self.sizes

    op = Styled(sizes=[np.int64(1), 2], gain=2)
    assert (op.sizes, op.gain, repr(op)) == ((1, 2), 2.0, "Styled(sizes=(1, 2), gain=2.0)")
    assert op == Styled(sizes=(1, 2), gain=2.0) != Styled()
    with pytest.raises(AttributeError):
        op.mode = "b"
    with pytest.raises(og.InferenceError, match="mode must be 'a' or 'b', not 'c'"):
        Styled(mode="c")


def test_optional_and_variadic_inputs_and_optional_outputs():
    @og.register_op("Total")
    class Total(og.Primitive):
        optional_outputs = 1

        def infer_shape(self, ctx, x, bias=None, *more):
            return ctx.broadcast(x, *more), ()

        def infer_type(self, ctx, x, bias=None, *more):
            return x.dtype, "int64"

    @og.register_kernel("Total")
    def total(xp, op, x, bias, *more):
        return x + sum(more) + (0 if bias is None else bias), xp.asarray(len(more))

    np.testing.assert_array_equal(Total()(X), X)
    y, count = Total()(X, None, X, X, outputs=2)
    np.testing.assert_array_equal(y, 3 * X)
    assert count == 2


@pytest.mark.parametrize("type", ["float32[N, C]", "float32[...]"])
def test_a_formula_inherits_rules_and_kernels(type):
    @og.register_op("FlatSquare")
    class FlatSquare(og.Primitive):
        def expand(self, g, x):
            return ops.Reshape()(x * x, [x.shape[0] * x.shape[1]])

    g = og.Graph()
    g.output(y=FlatSquare()(FlatSquare()(g.input("x", type)) + np.zeros((1, 1), "float32")))
    assert str(g["y"].type) == type.replace("N, C", "C*N")
    np.testing.assert_array_equal(og.compile(g).run({"x": X})["y"], X.ravel() ** 4)
    np.testing.assert_array_equal(FlatSquare()(X), X.ravel() ** 2)


def test_the_three_phases():
    same_shape_op()
    seen = []

    @og.register_kernel("Mine")
    class Doubler(og.KernelMod):
        def init(self, inputs, outputs):
            seen.append(("init", inputs[0].dtype.name))

        def resize(self, inputs, outputs):
            assert not hasattr(self, "size"), "each plan starts from the initialised kernel"
            self.size = inputs[0].size
            seen.append(("resize", self.size))
            return [og.TensorType("float32", (self.size,))]

        def launch(self, inputs, workspace, outputs, stream):
            workspace[0][:] = inputs[0] * 2
            outputs[0][:] = workspace[0]

    exe = one_node("Mine", "float32[N]")
    for size in (2, 2, 3, 0, 2):
        [y] = exe.run({"x0": np.ones(size, "float32")}).values()
        assert y.tolist() == [2] * size
    assert seen == [("init", "float32"), ("resize", 2), ("resize", 3)]


def test_priorities_dtypes_and_declining():
    same_shape_op()
    og.register_kernel("Mine", name="plain")(lambda xp, op, x: x)
    og.register_kernel("Mine", name="ints", dtypes=["int32"], priority=3)(lambda xp, op, x: x + 3)

    @og.register_kernel("Mine", priority=2)
    class Even(og.KernelMod):
        def resize(self, inputs, outputs):
            if inputs[0].size % 2:
                raise og.Decline("odd length")

        def launch(self, inputs, workspace, outputs, stream):
            outputs[0][...] = 2

    @og.register_kernel("Mine", priority=1)
    def long(xp, op, x):
        if x.size < 3:
            raise og.Decline("too short")
        return x + 1

    exe = one_node("Mine", "float32[N]")
    assert [exe.call([np.zeros(n, "float32")])[0][0] for n in (2, 3, 1, 1)] == [2, 1, 0, 0]
    assert exe.explain().splitlines() == [
        "Mine 'Mine_0': plain on cpu",
        "    ints declined: it does not take (float32)",
        "    Even declined: odd length",
        "    long declined: too short",
    ]
    assert one_node("Mine", "float32[2]", tuned=False).call([X[0, :2] * 0])[0][0] == 0
    with pytest.raises(og.KernelError, match="no cpu kernel takes it: Even declined: odd length"):
        one_node("Mine", "float32[3]", kernels={"Mine": "Even"}).call([X[0]])
    with pytest.raises(og.KernelError, match="did you mean 'Even'"):
        one_node("Mine", "float32[3]", kernels={"Mine": "Evn"})


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (
            lambda xp, op, x: x[0],
            r"'bad' returned float32\[3\] for output 0, but the operator's rule says float32\[2, 3\]",
        ),
        (lambda xp, op, x: x.astype("float64"), r"'bad' returned float64\[2, 3\]"),
        (lambda xp, op, x: None, "'bad' returned None"),
        (lambda xp, op, x: (x, x), "'bad' returned 2 results"),
        (lambda xp, op, x, out: x[0], r"'bad' returned float32\[3\]"),
        (lambda xp, op, x: 1 / 0, "'bad' raised ZeroDivisionError"),
        (lambda xp, op, x: xp.add(x, 1, out=x), "read-only"),
    ],
)
def test_a_kernel_is_held_to_the_rule(kernel, message):
    same_shape_op()
    og.register_kernel("Mine", name="bad")(kernel)
    with pytest.raises(og.KernelError, match=f"Mine 'Mine_0'.*{message}"):
        one_node("Mine", "float32[N, 3]").run({"x0": X})


@pytest.mark.parametrize("phase", ["init", "resize"])
def test_a_returned_decline_counts(phase):
    same_shape_op()
    og.register_kernel("Mine")(type("Shy", (og.KernelMod,), {phase: lambda self, *_: og.Decline("not today")}))
    with pytest.raises(og.KernelError, match="Shy declined: not today"):
        one_node("Mine", "float32[2, 3]").call([X])


def test_a_data_dependent_size_is_held_to_its_bounds():
    @og.register_op("Positive")
    class Positive(og.Primitive):
        def infer_shape(self, ctx, x):
            return (ctx.fresh_size(high=x.shape[0]),)

    og.register_kernel("Positive", name="wild")(lambda xp, op, x: xp.repeat(x, x.clip(0)))
    exe = one_node("Positive", "int64[N]")
    assert exe.call([np.array([2, -1, 1])])[0].tolist() == [2, 2, 1]
    with pytest.raises(og.KernelError, match=r"'wild' gave output 0 the shape \[5\].*u0 <= 1"):
        exe.call([np.array([5])])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: x.shape if x.shape[0] > 1 else (), "use ctx.require"),
        (lambda x: (x.shape[5],), "its rule raised IndexError"),
        (lambda x: (2.5,), "2.5 is not a size"),
        (lambda x: (-1,), "cannot be negative"),
        (lambda x: x.shape[0], "must give a tuple"),
    ],
)
def test_a_faulty_rule_is_explained(rule, message):
    @og.register_op("Faulty")
    class Faulty(og.Primitive):
        def infer_shape(self, ctx, x):
            return rule(x)

    with pytest.raises(og.InferenceError, match=message):
        Faulty()(og.Graph().input("x", "float32[N]"))


def test_a_size_that_could_be_negative_becomes_a_requirement():
    @og.register_op("Trim")
    class Trim(og.Primitive):
        def infer_shape(self, ctx, x):
            return (x.shape[0] - 2,)

    g = og.Graph()
    g.output(y=Trim()(g.input("x", "float32[N]")))
    assert [str(r.condition) for r in g.requirements] == ["N >= 2"]
    with pytest.raises(og.KernelError, match=r"Trim has no cpu kernel; add one with @og\.register_kernel"):
        og.compile(g)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: og.register_op(same_shape_op()), "takes the name"),
        (lambda: og.register_op("A")(type("A", (), {})), "subclass of og.Primitive"),
        (lambda: og.register_op("A")(type("A", (og.Primitive,), {})), "must define infer_shape"),
        (lambda: og.register_kernel("Rleu"), "did you mean 'Relu'"),
        (lambda: og.register_kernel("Relu", device="cuda"), "'cpu' or 'gpu'"),
        (lambda: og.register_kernel("Relu")(lambda x: x), r"must take \(xp, op, x\)"),
        (lambda: type("A", (same_shape_op(),), {})()(X), "not registered"),
    ],
)
def test_wrong_declarations(act, message):
    with pytest.raises(og.RegistryError, match=message):
        act()


def test_a_repeated_question_gets_its_own_answer_when_values_or_facts_differ():
    @og.register_op("Take")
    class Take(og.Primitive):
        def infer_shape(self, ctx, x, count):
            return (og.dims.minimum(x.shape[0], int(ctx.values(count)[0])),)

    g = og.Graph()
    x = g.input("x", "float32[N]")
    assert [str(Take()(x, count).type) for count in (2.0, 3.0, 2.0)] == [f"float32[min(N, {n})]" for n in (2, 3, 2)]
    g.require("N >= 2")
    assert str(Take()(x, 2.0).type) == "float32[2]"
