"""Graphs and executables in pickles, with the user's operators. A scope that has ended stands for a new process."""

import copy
import enum
import functools
import pathlib
import pickle
import subprocess
import sys
import textwrap
import threading

import cloudpickle
import numpy as np
import pytest

import opgraph as og
from opgraph.testing.contenders import default_devices

X = np.array([1, -2, 3], "float32")
ROOT = pathlib.Path(__file__).parents[1]


def graph_of(op, **attributes):
    g = og.Graph()
    g.output(y=g.apply(op, g.input("x", "float32[N]"), **attributes))
    return g


def run(loaded, output="y"):
    executable = og.compile(loaded) if isinstance(loaded, og.Graph) else loaded
    return executable.run({"x": X})[output].tolist()


class Unary(og.Primitive):
    def infer_shape(self, ctx, x):
        return x.shape


def define_times(factor, name="Times"):
    @og.register_op(name)
    class Times(Unary):
        pass

    og.register_kernel(name)(lambda xp, op, x: x * factor)
    return Times


def pickled_times(factor):
    with og.registry.scope():
        return pickle.dumps(graph_of(define_times(factor)))


def python(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text("import pickle, numpy as np, opgraph as og\n" + textwrap.dedent(text))


MODULES = {
    "their_op": """
        @og.register_op("Theirs")
        class Theirs(og.Primitive):
            def infer_shape(self, ctx, x):
                return x.shape
        """,
    "their_kernels": """
        import threading, their_op
        lock = threading.Lock()  # so that the globals cannot go by value

        def adding(amount):
            def kernel(xp, op, x):
                with lock:
                    return x + amount

            return kernel

        og.register_kernel("Theirs")(adding(100))
        """,
    "their_abs": """
        @og.register_kernel("Abs", priority=20)
        class Marked(og.KernelMod):
            def launch(self, inputs, workspace, outputs, stream):
                outputs[0][...] = abs(inputs[0]) + 0.5
        """,
}

SCRIPT = """
    import cloudpickle, enum, functools, their_kernels, their_abs

    class Sign(enum.Enum):
        PLUS, MINUS = 1, -1

    @og.register_op("Cube")
    class Cube(og.Primitive):
        sign: "Sign" = Sign.PLUS
        unused: "tuple[np.ndarray, ...]" = ()

        def infer_shape(self, ctx, x):
            return x.shape

        def grad(self, g, dy, y, x):
            return g.apply(self.op_name + "Grad", x, dy) * self.sign.value

    @og.register_op("CubeGrad")
    class CubeGrad(og.Primitive):
        def expand(self, g, x, dy):
            return Square()(x) * dy * 3

    @og.register_op("Square")
    class Square(og.Primitive):
        def infer_shape(self, ctx, x):
            return x.shape

    @functools.cache
    def two(steps=2):
        return steps and 1 + two(steps - 1)

    og.register_kernel("Square")(lambda xp, op, x: x ** two())

    @og.register_kernel("Cube")
    class Cubing(og.KernelMod):
        def launch(self, inputs, workspace, outputs, stream):
            assert isinstance(self.op, Cube)
            outputs[0][...] = inputs[0] ** 3 * self.op.sign.value

    branch = og.Graph()
    branch.output(y=branch.apply("Theirs", branch.input("x", "float32[N]")))
    g = og.Graph()
    x = g.input("x", "float32[N]")
    c = g.input("c", "bool[]", default=True)
    [chosen] = g.apply("If", c, x, then_branch=branch, else_branch=branch, captured=1)
    g.output(cube=Cube(sign=Sign.MINUS)(x), chosen=chosen, size=abs(x))
    for module in (pickle, cloudpickle):
        with open(module.__name__ + ".bin", "wb") as file:
            module.dump((og.compile(g), g), file)
"""

LOADER = """
    import sys
    feeds = {"x": np.array([1, -2], "float32")}
    for name in sys.argv[1:]:
        executable, g = pickle.load(open(name, "rb"))
        results = {name: y.tolist() for name, y in executable.run(feeds).items()}
        assert results == {"cube": [-1, 8], "chosen": [101, 98], "size": [1.5, 2.5]}, results
        assert og.compile(og.grad(g, "cube", "x")).run(feeds)["grad_x"].tolist() == [-3, -12]
    assert type(og.registry.lookup("Cube").inferer(unused=[[1]]).unused[0]) is np.ndarray
    assert len(og.registry.lookup("Cube").kernels["cpu"]) == 1
"""


@pytest.mark.parametrize("first", ["pickle.bin", pytest.param("cloudpickle.bin", marks=pytest.mark.slow)])
def test_a_fresh_process_gets_all_that_a_graph_needs(tmp_path, first):
    write(tmp_path, **MODULES, script=SCRIPT, loader=LOADER)
    python(tmp_path, "script.py")
    python(tmp_path, "loader.py", first, "pickle.bin", "cloudpickle.bin")


@pytest.mark.slow
def test_a_spawned_child_runs_its_parents_version_of_the_script_that_both_ran(tmp_path):
    script = """
        import multiprocessing
        FACTOR = 2

        @og.register_op("Times")
        class Times(og.Primitive):
            def infer_shape(self, ctx, x):
                return x.shape

        @og.register_kernel("Times")
        def times(xp, op, x):
            return x * FACTOR

        def work(g):
            return og.compile(g).run({"x": np.ones(1)})["y"].item(), g

        if __name__ == "__main__":
            g = og.Graph()
            g.output(y=Times()(g.input("x", "float64[N]")))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                for FACTOR in (2, 3, 4):
                    y, back = pool.apply_async(work, [g]).get(60)
                    assert y == FACTOR and type(back.draft.nodes[0].op) is Times
        """
    write(tmp_path, script=script)
    python(tmp_path, "script.py")


@pytest.mark.slow
@pytest.mark.skipif("gpu-emulated" not in default_devices(), reason="needs the emulator")
def test_numba_and_cuda_kernels_travel_after_they_have_run(tmp_path):
    script = """
        import numba
        from opgraph.backends.gpu import CudaKernel

        def define():
            on_gpu = CudaKernel("twice.cu", "twice")

            @numba.njit
            def loop(x, out):
                for i in range(x.size):
                    out[i] = 2 * x[i]

            @og.register_op("Twice")
            class Twice(og.Primitive):
                def infer_shape(self, ctx, x):
                    return x.shape

            og.register_kernel("Twice")(lambda xp, op, x, out: loop(x, out))
            og.register_kernel("Twice", device="gpu")(lambda xp, op, x, out: on_gpu(1, x.size, x, out))
            return Twice()

        g = og.Graph()
        g.output(y=define()(g.input("x", "float32[N]")))
        executables = [og.compile(g, device) for device in ("cpu", "gpu-emulated")]
        for executable in executables:
            executable.run({"x": np.ones(2, "float32")})
        pickle.dump(executables, open("twice.bin", "wb"))
        """
    loader = """
        for executable in pickle.load(open("twice.bin", "rb")):
            print(executable.run({"x": np.array([1, 4], "float32")})["y"].tolist())
        """
    write(tmp_path, script=script, loader=loader)
    source = tmp_path / "twice.cu"
    source.write_text("__global__ void twice(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }")
    python(tmp_path, "script.py")
    source.unlink()
    assert python(tmp_path, "loader.py").splitlines() == ["[2.0, 8.0]"] * 2


@pytest.mark.slow
def test_the_dask_example():
    output = python(ROOT, "examples/dask_inference.py")
    assert output.startswith("16 batches") and "agree with one run" in output


def test_loading_where_it_was_made_changes_nothing():
    calls = []
    inferer = define_times(2)
    og.register_kernel("Times", name="counted")(lambda xp, op, x: calls.append(1) or x * 2)
    record, members = og.registry.lookup("Times"), dict(vars(inferer))
    data = pickle.dumps(graph_of("Times"))
    for count in (1, 2):
        assert run(pickle.loads(data)) == [2, -4, 6] and len(calls) == count
    assert og.registry.lookup("Times") is record
    assert all(vars(inferer)[name] is member for name, member in members.items())
    assert pickle.loads(pickle.dumps(inferer())) == inferer()


def test_the_same_code_defined_again_is_no_clash():
    data = pickled_times(2)
    inferer = define_times(2)
    assert type(pickle.loads(data).draft.nodes[0].op) is inferer


def test_a_pickle_never_replaces_what_the_process_defined():
    data = pickled_times(2)
    with og.registry.scope():
        define_times(3)
        with pytest.raises(og.RegistryError, match=r"kernel '<lambda>' of Times.*defined it differently"):
            pickle.loads(data)
        assert run(graph_of("Times")) == [3, -6, 9]

    @og.register_op("Times")
    class Other(Unary):
        pass

    with pytest.raises(og.RegistryError, match=r"operator 'Times'.*define_times.*another of that name.*Other"):
        pickle.loads(data)


def test_another_version_loads_only_once_the_first_is_released():
    two, three = pickled_times(2), pickled_times(3)
    executable = og.compile(pickle.loads(two))
    with pytest.raises(og.RegistryError, match="another version is in use"):
        pickle.loads(three)
    assert run(executable) == [2, -4, 6]
    del executable
    assert run(pickle.loads(three)) == [3, -6, 9]
    assert run(pickle.loads(two)) == [2, -4, 6]


def test_kernels_keep_their_order_and_those_of_an_earlier_pickle_go():
    with og.registry.scope():
        define_times(2)
        og.register_kernel("Times", name="newer")(lambda xp, op, x: x * 5)
        plain = pickle.dumps(graph_of("Times"))
        og.register_kernel("Times", name="higher", priority=1)(lambda xp, op, x: x * 7)
        tuned = pickle.dumps(graph_of("Times"))
    assert [run(pickle.loads(data))[0] for data in (plain, tuned, plain)] == [5, 7, 5]


def test_a_graph_outlives_its_scope_and_can_be_sent_on():
    with og.registry.scope():
        g = graph_of(define_times(2))
    with og.registry.scope():
        data = cloudpickle.dumps(pickle.loads(pickle.dumps(g)))
    assert run(pickle.loads(data)) == [2, -4, 6]


def test_only_what_is_needed_travels_and_what_cannot_is_named():
    lock = threading.Lock()
    with og.registry.scope():
        define_times(2)
        define_times(lock, "Locked")
        data = pickle.dumps(graph_of("Times"))
        with pytest.raises(og.RegistryError, match=r"cannot pickle the kernel '<lambda>' of Locked.*lock"):
            pickle.dumps(graph_of("Locked"))
        assert copy.deepcopy(graph_of("Locked")).draft.nodes[0].op.op_name == "Locked"
    pickle.loads(data)
    assert "Times" in og.registry.names() and "Locked" not in og.registry.names()


def test_built_ins_alone_need_no_cloudpickle(monkeypatch):
    define_times(2)
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    assert run(pickle.loads(pickle.dumps(og.compile(graph_of("Relu"))))) == [1, 0, 3]


def test_a_formula_brings_the_users_kernels_for_built_ins_and_its_helpers():
    with og.registry.scope():
        define_times(2, "Level2")
        og.register_kernel("Neg", name="mine")(lambda xp, op, x: 10 - x)

        def helper(g, x, level):
            return -g.apply(f"Level{level}", x)

        @og.register_op("Outer")
        class Outer(Unary):
            def expand(self, g, x):
                return functools.partial(helper, level=2)(g, x)

        data = pickle.dumps(graph_of("Outer"))
    assert run(pickle.loads(data)) == [8, 14, 4]


def test_attributes_may_be_functions_arrays_or_name_operators():
    with og.registry.scope():
        define_times(2)
        Mode = enum.Enum("Mode", "A B")

        @og.register_op("Then")
        class Then(Unary):
            inner: str
            finish: object
            mode: object
            bias: np.ndarray

            def expand(self, g, x):
                return self.finish(g.apply(self.inner, x)) + self.bias if self.mode is Mode.B else x

        data = pickle.dumps(graph_of("Then", inner="Times", finish=lambda y: y * y, mode=Mode.B, bias=X))
    g = pickle.loads(data)
    assert run(g) == [5, 14, 39]
    assert not g.draft.nodes[-1].op.bias.flags.writeable


def test_an_attribute_may_be_a_graph_of_the_users_operators():
    with og.registry.scope():

        @og.register_op("Call")
        class Call(Unary):
            body: object

        og.register_kernel("Call")(lambda xp, op, x: og.compile(op.body).run({"x": x})["y"])
        data = pickle.dumps(graph_of("Call", body=graph_of(define_times(2))))
    assert run(pickle.loads(data)) == [2, -4, 6]


def test_operators_that_refer_to_each_other_and_have_sizes_from_data():
    with og.registry.scope():

        @og.register_op("Positives")
        class Positives(og.Primitive):
            def infer_shape(self, ctx, x):
                return (ctx.fresh_size(),)

            def grad(self, g, dy, y, x):
                return Spread()(dy, x)

        @og.register_op("Spread")
        class Spread(og.Primitive):
            def infer_shape(self, ctx, values, x):
                return x.shape

            def grad(self, g, dy, y, values, x):
                return positives(dy), None

        @og.register_kernel("Spread")
        def spread(xp, op, values, x, out):
            out[...] = 0
            out[x > 0] = values

        positives = Positives()
        og.register_kernel("Positives")(lambda xp, op, x: x[x > 0])
        data = pickle.dumps(graph_of("Positives"))
    g = pickle.loads(data)
    assert run(g) == [1, 3]
    assert run(og.grad(g, "y", "x"), "grad_x") == [1, 0, 1]


def test_deep_copies_run_apart_from_the_original():
    g = graph_of(define_times(2))
    twin = copy.deepcopy(g)
    twin.output(z=twin.outputs["y"] + 1)
    assert run(twin, "z") == [3, -3, 7] and list(g.outputs) == ["y"]
    assert run(copy.deepcopy(og.compile(g))) == [2, -4, 6]


def test_many_nodes_send_a_definition_once():
    define_times(np.ones(50_000, "float32"))

    @og.register_op("Outer")
    class Outer(og.Primitive):
        def expand(self, g, x):
            return g.apply("Times", x)

    g = og.Graph()
    x = g.input("x", "float32[N]")
    for _ in range(20):
        x = Outer()(g.apply("Times", x))
    assert 200_000 < len(pickle.dumps(g)) < 300_000


def test_an_executable_brings_the_kernels_that_it_was_compiled_with():
    with og.registry.scope():
        define_times(2)
        og.register_kernel("Neg", name="mine")(lambda xp, op, x: 10 - x)
        executables = [og.compile(graph_of(op)) for op in ("Times", "Neg")]
        define_times(3)
        with pytest.raises(og.RegistryError, match="defined it differently"):
            pickle.loads(pickle.dumps(executables))
    expected = [[2, -4, 6], [9, 12, 7]]
    assert list(map(run, copy.deepcopy(executables))) == list(map(run, map(copy.copy, executables))) == expected
    assert list(map(run, pickle.loads(pickle.dumps(executables)))) == expected


def test_a_loaded_executable_passes_over_kernels_that_it_was_compiled_without():
    executable = og.compile(graph_of("Neg"))
    data = pickle.dumps(executable)
    og.register_kernel("Neg", name="mine")(lambda xp, op, x: 10 - x)
    assert run(pickle.loads(data)) == run(pickle.loads(pickle.dumps(executable))) == [-1, 2, -3]
    assert run(graph_of("Neg")) == [9, 12, 7]


def test_a_helper_arrives_however_its_name_is_computed():
    with og.registry.scope():
        define_times(2)

        @og.register_op("Outer")
        class Outer(Unary):
            def expand(self, g, x):
                return g.apply("semiT"[::-1], x)

        data = pickle.dumps(graph_of("Outer"))
    assert run(pickle.loads(data)) == [2, -4, 6]


def test_an_operator_that_is_not_needed_never_clashes():
    with og.registry.scope():
        define_times(5, "Unrelated")
        data = pickle.dumps(graph_of(define_times(2)))

    def define_unrelated():
        og.register_op("Unrelated")(type("Mine", (Unary,), {"expand": lambda self, g, x: -x}))

    with og.registry.scope():
        define_unrelated()
        assert run(pickle.loads(data)) == [2, -4, 6] and run(graph_of("Unrelated")) == [-1, 2, -3]
    g = pickle.loads(data)
    define_unrelated()
    assert run(g) == [2, -4, 6] and run(graph_of("Unrelated")) == [-1, 2, -3]


@pytest.mark.parametrize("helper", ["Helper", "OuterPart", "Level2"])
def test_a_helper_that_is_needed_clashes_and_is_named_if_it_cannot_go(helper):
    def pickled(factor):
        with og.registry.scope():
            define_times(factor, helper)

            @og.register_op("Outer")
            class Outer(Unary):
                def grad(self, g, dy, y, x):
                    return g.apply("Helper", g.apply(self.op_name + "Part", g.apply(f"Level{x.rank}", dy)))

            return pickle.dumps(Outer())

    with pytest.raises(og.RegistryError, match=f"cannot pickle the kernel .* of {helper}"):
        pickled(threading.Lock())
    data = pickled(2)
    define_times(3, helper)
    with pytest.raises(og.RegistryError, match=f"of {helper}.*defined it differently"):
        pickle.loads(data)


@pytest.mark.slow
def test_a_script_run_again_has_the_same_definitions_until_a_value_changes(tmp_path):
    script = """
        import dataclasses, enum, functools, numba, os, sys, their_op
        Mode = enum.Enum("Mode", "A B")
        TABLE, NAMES = np.arange(float(sys.argv[1])), {"a", "b", "c", "d"}

        @dataclasses.dataclass
        class Options:
            factor: float = 2.0

        @numba.njit
        def same(x):
            return x

        @functools.cache
        def count(n):
            return n and 1 + count(n - 1)

        @og.register_op("Mixed")
        class Mixed(og.Primitive):
            mode: Mode = Mode.A
            sizes: tuple[int, ...] = (1, 2)

            def infer_shape(self, ctx, x):
                return x.shape

        @og.register_kernel("Mixed")
        class Kernel(og.KernelMod):
            def init(self, inputs, outputs):
                super().init(inputs, outputs)
                self.factor = Options().factor * count(len(NAMES)) * TABLE.sum()

            def launch(self, inputs, workspace, outputs, stream):
                outputs[0][...] = same(inputs[0]) * self.factor

        if not os.path.exists("op.bin"):
            Mixed()(np.ones(2))
            pickle.dump(Mixed(), open("op.bin", "wb"))
        else:
            try:
                print(type(pickle.load(open("op.bin", "rb"))) is Mixed)
            except og.RegistryError as error:
                print(error)
        """
    write(tmp_path, **MODULES, script=script, moved="\n\n" + script)
    python(tmp_path, "script.py", "3")
    assert python(tmp_path, "moved.py", "3") == "True\n"
    assert "defined it differently" in python(tmp_path, "script.py", "4")


def test_a_recursive_closure_defined_again_is_no_clash():
    def define():
        def power(x, n):
            return x * power(x, n - 1) if n else 1

        define_times(1)
        og.register_kernel("Times", name="cube")(lambda xp, op, x: power(x, 3))

    with og.registry.scope():
        define()
        data = pickle.dumps(graph_of("Times"))
    define()
    assert run(pickle.loads(data)) == [1, -8, 27]


def test_an_executable_keeps_its_kernel_beside_a_graph_with_a_later_one():
    def define_neg(offset):
        og.register_kernel("Neg", name="mine")(lambda xp, op, x: offset - x)

    with og.registry.scope():
        define_neg(10)
        executable = og.compile(graph_of("Neg"))
        define_neg(20)
        data = pickle.dumps((graph_of("Neg"), executable))
    with pytest.raises(og.RegistryError, match="another version is in use"):
        pickle.loads(data)
