"""check_op finds planted faults, whatever the seed, and prints cases that fail again."""

import functools
import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import opgraph as og
from opgraph.cli import main
from opgraph.testing import CheckError, check_op
from opgraph.testing.spec_file import read_spec
from opgraph.testing.spec_runner import run_case

VECTOR, MATRIX = "float32[N]", "float32[N, C]"


def declare(shape=lambda ctx, x: x.shape, dtype=None, **members):
    """Registers an operator called Planted."""
    members.setdefault("infer_shape", lambda self, ctx, x: shape(ctx, x))
    if dtype:
        members["infer_type"] = lambda self, ctx, x: dtype
    return og.register_op("Planted")(type("Planted", (og.Primitive,), members))


def kernel(function, name="only", **options):
    og.register_kernel("Planted", name=name, **options)(function)


def rows(ctx, x):
    ctx.require(x.shape[1] >= 1, "a row cannot be empty")
    return x.shape[:1]


PLANTED = {}


def planted(check, words, *types, **options):
    """`plant(right)` registers the faulty operator, or the same one put right."""

    def add(plant):
        PLANTED[plant.__name__] = pytest.param(plant, check, words, types, options, id=plant.__name__)

    return add


@planted("types", "returned float32[0]", VECTOR)
def a_rule_wrong_at_size_0(right):
    declare(lambda ctx, x: (og.dims.minimum(x.shape[0], 1) if right else 1,))
    kernel(lambda xp, op, x: x[:1])


@planted("types", "returned float32[1]", VECTOR)
def a_rule_wrong_at_size_1_where_it_says_empty(right):
    def shape(ctx, x):
        [n] = x.shape
        return (og.dims.maximum(n - 1, og.dims.minimum(n, 1) if right else 0),)

    declare(shape)
    kernel(lambda xp, op, x: x[: max(len(x) - 1, 1)])


@planted("types", "rule says float32[3]", MATRIX)
def a_rule_wrong_when_it_knows_that_a_size_is_1(right):
    declare(
        lambda ctx, x: (
            x.shape[1:] if not right and ctx.known(x.shape[0] == 1) and ctx.known(x.shape[1] > 2) else x.shape
        )
    )
    kernel(lambda xp, op, x: -x)


@planted("types", "rule says float32[0]", VECTOR)
def a_rule_wrong_for_odd_sizes(right):
    declare(lambda ctx, x: ((x.shape[0] + right) // 2,))
    kernel(lambda xp, op, x: x[::2])


@planted("types", "returned float64", "int32[N]")
def a_wrong_dtype(right):
    declare(dtype="float64" if right else "float32")
    kernel(lambda xp, op, x: x / 2)


@planted("fully written", "unwritten at [0]", VECTOR)
def an_unwritten_last_element_at_odd_sizes(right):
    def negate(xp, op, x, *, out):
        end = len(x) if right else len(x) // 2 * 2
        out[:end] = -x[:end]

    declare()
    kernel(negate)


@planted("fully written", "unwritten", MATRIX)
def an_unwritten_bool_where_the_input_is_zero(right):
    def is_positive(xp, op, x, *, out):
        out[x > 0] = True
        out[~(x > 0) if right else (x < 0) | (x != x)] = False

    declare(dtype="bool")
    kernel(is_positive)


@planted("fully written", "unwritten at [256]", VECTOR)
def an_unwritten_tail_past_one_block(right):
    def negate(xp, op, x, *, out):
        end = None if right else 256
        out[:end] = -x[:end]

    declare()
    kernel(negate)


@planted("fully written", "unwritten", VECTOR)
def an_unwritten_element_of_an_output_whose_size_depends_on_data(right):
    class Positives(og.KernelMod):
        def launch(self, inputs, workspace, outputs, stream):
            kept = inputs[0][inputs[0] > 0]
            outputs[0].allocate(kept.shape)[1 - right :] = kept[1 - right :]

    declare(lambda ctx, x: (ctx.fresh_size(high=x.shape[0]),))
    kernel(Positives)


@planted("fully written", "before writing there", VECTOR)
def workspace_that_is_taken_for_zeros(right):
    class Doubles(og.KernelMod):
        def resize(self, inputs, outputs):
            return [og.TensorType("float32", inputs[0].shape)]

        def launch(self, inputs, workspace, outputs, stream):
            if right:
                workspace[0][...] = 0
            outputs[0][...] = 2 * (workspace[0] + inputs[0])

    declare()
    kernel(Doubles)


@planted("inputs untouched", "read-only", VECTOR)
def a_mutated_input(right):
    def sort(xp, op, x):
        x = x.copy() if right else x
        x.sort()
        return x

    declare()
    kernel(sort)


@planted("inputs untouched", "writes to its input x", VECTOR)
def a_mutated_input_on_the_gpu(right):
    declare()
    kernel(lambda xp, op, x: xp.maximum(x, 0, out=None if right else x), device="gpu")


@planted("repeatable", "runs again", MATRIX, skip="kernel unchanged")
def a_running_maximum_left_from_the_previous_launch(right):
    class RowMax(og.KernelMod):
        def resize(self, inputs, outputs):
            self.best = np.full(outputs[0].shape, -np.inf, "float32")

        def launch(self, inputs, workspace, outputs, stream):
            if right:
                self.best[...] = -np.inf
            outputs[0][...] = np.maximum(self.best, inputs[0].max(axis=1), out=self.best)

    declare(rows)
    kernel(RowMax)


@planted("repeatable", "keeps state", VECTOR, skip="kernel unchanged")
def a_result_kept_from_the_first_launch(right):
    class Cached(og.KernelMod):
        result = None

        def launch(self, inputs, workspace, outputs, stream):
            if right or self.result is None:
                self.result = -inputs[0]
            outputs[0][...] = self.result

    declare()
    kernel(Cached)


@planted("repeatable", "keeps state", MATRIX)
def a_count_kept_from_other_sizes(right):
    class RowMean(og.KernelMod):
        def init(self, inputs, outputs):
            self.counts = []

        def resize(self, inputs, outputs):
            self.counts = [] if right else self.counts
            self.counts.append(inputs[0].shape[1])

        def launch(self, inputs, workspace, outputs, stream):
            outputs[0][...] = inputs[0].sum(axis=1) / self.counts[0]

    declare(rows)
    kernel(RowMean)


@planted("agreement", "'last' on gpu", MATRIX)
def a_tie_broken_otherwise_on_the_gpu(right):
    def argmax(xp, op, x, last=False):
        x = xp.where(x != x, -np.inf, x)  # so that nothing but ties can differ
        return x.shape[1] - 1 - x[:, ::-1].argmax(axis=1) if last else x.argmax(axis=1)

    declare(rows, "int64")
    kernel(argmax)
    kernel(lambda xp, op, x: argmax(xp, op, x, last=not right), "last", device="gpu")


@planted("agreement", "instead of nan", MATRIX)
def a_nan_lost_on_the_gpu(right):
    declare()
    kernel(lambda xp, op, x: xp.maximum(x, 0))
    kernel(lambda xp, op, x: xp.where(x < 0, 0, x) if right else xp.where(x > 0, x, 0), device="gpu")


@planted("reference", "instead of nan", MATRIX, reference=lambda x: x.max(axis=1))
def a_nan_lost_by_the_only_kernel(right):
    declare(rows)
    kernel(lambda xp, op, x: (xp.maximum if right else xp.fmax).reduce(x, axis=1))


@planted("agreement", "'fast' on cpu disagrees", MATRIX)
def a_fast_path_that_only_large_tensors_take(right):
    declare()
    kernel(lambda xp, op, x: xp.abs(x))
    kernel(lambda xp, op, x: xp.abs(x) if right or x.size < 4096 else x, "fast", priority=1)


@planted("runs", "raised ValueError", MATRIX)
def an_exception_at_a_size_that_the_rule_accepts(right):
    declare(rows if right else lambda ctx, x: x.shape[:1])
    kernel(lambda xp, op, x: x.max(axis=1))


@planted("gradient", "the gradient for x[", MATRIX, "int64[K] in 0..N")
def a_gradient_that_overwrites_where_it_should_add(right):
    def grad(self, g, dy, y, x, rows):
        zeros = g.apply("Expand", g.constant(0, x.dtype), g.apply("Shape", x))
        where = g.apply("Unsqueeze", rows, [1])
        return g.apply("ScatterND", zeros, where, dy, reduction="add" if right else "none"), None

    declare(infer_shape=lambda self, ctx, x, rows: rows.shape + x.shape[1:], grad=grad)
    kernel(lambda xp, op, x, rows: x[rows])


@planted("gradient", "finite differences give 0", VECTOR)
def a_gradient_that_forgets_a_clip_at_6(right):
    declare(grad=lambda self, g, dy, y, x: g.apply("Where", x < 6, dy, 0.0) if right else dy)
    kernel(lambda xp, op, x: xp.minimum(x, 6))


@planted("runs", "with xp, not np", VECTOR)
def a_numpy_array_made_in_a_gpu_kernel(right):
    declare()
    kernel(lambda xp, op, x: x + (xp if right else np).ones(x.shape, x.dtype), device=("cpu", "gpu"))


every_fault = pytest.mark.parametrize(("plant", "check", "words", "types", "options"), PLANTED.values())


def failure(*arguments, **options):
    with pytest.raises(CheckError) as caught:
        check_op(*arguments, **options)
    return caught.value


@every_fault
def test_a_fault_is_found_and_its_case_fails_again(plant, check, words, types, options, tmp_path):
    plant(right=False)
    error = failure("Planted", *types, **options)
    assert error.check == check and repr(check) in str(error) and words in str(error)
    assert len(error.case) < 300 and error.case in str(error)
    (tmp_path / "Planted.toml").write_text(f'op = "Planted"\n\n{error.case}\n')
    [case] = read_spec(tmp_path / "Planted.toml")
    with pytest.raises(og.SpecError) as again:
        run_case(case)
    assert words.split(" at ")[0] in str(again.value)


@pytest.mark.slow
@every_fault
def test_a_fault_is_found_with_any_seed(plant, check, words, types, options):
    plant(right=False)
    for seed in range(1, int(os.environ.get("OPGRAPH_TEST_SEEDS", 4))):
        assert failure("Planted", *types, seed=seed, **options).check == check


@pytest.mark.slow
@every_fault
def test_the_same_operator_put_right_passes(plant, check, words, types, options):
    plant(right=True)
    assert check_op("Planted", *types, **options).examples >= 100


def test_a_failure_is_shrunk():
    declare(rows)
    kernel(lambda xp, op, x: x.max(axis=1))
    kernel(lambda xp, op, x: x[:, :40].max(axis=1), "short")
    [text] = tomllib.loads(failure("Planted", MATRIX).case)["case"][0]["inputs"]
    assert text.startswith("float32[1, 41] = [[" + "0, " * 39)


def test_a_case_keeps_attributes_and_values_exactly(tmp_path):
    @og.register_op("Planted")
    class Planted(og.Primitive):
        word: str = ""
        table: np.ndarray
        sizes: tuple[float, ...] = ()

        def infer_shape(self, ctx, x, y=None, z=None):
            return x.shape

    kernel(lambda xp, op, x, y, z: x)
    op = Planted(word='"\\\n\x7fé', table=np.array([[0.1, -0.0, 1e-30]], "float32"), sizes=(np.inf, 1e-9))
    given = np.array([0.3, -0.0, np.nan, -np.inf, 1e20], og.dtypes.BFLOAT16)
    error = failure(op, "bool[]", None, given, reference=lambda x, y, z: ~x)
    (tmp_path / "a.toml").write_text(f'op = "Planted"\n{error.case}', encoding="utf-8")
    [case] = read_spec(tmp_path / "a.toml")
    assert Planted(**case.attributes) == op
    assert case.inputs[1] is None and case.inputs[2].array().tobytes() == given.tobytes()


TOP_GAP = """
import opgraph as og

@og.register_op("TopGap")
class TopGap(og.Primitive):
    axis: int = -1

    def infer_shape(self, ctx, x):
        axis = ctx.axis(self.axis, x)
        ctx.require(x.shape[axis] >= 2, "needs two entries along the axis")
        return x.shape[:axis] + x.shape[axis + 1 :]

@og.register_kernel("TopGap")
def top_gap(xp, op, x):
    ordered = xp.moveaxis(xp.sort(x, axis=op.axis), op.axis, 0)
    return ordered[-1] - ordered[-2]
"""
TOP_GAP_SPEC = 'op = "TopGap"\n[[case]]\ninputs = ["float64[3] = [1, 7, 4]"]\noutputs = ["float64[] = 3"]\n'
quickly = functools.partial(check_op, examples=10)


@pytest.fixture
def top_gap():
    namespace = {"__name__": "gaps"}
    exec(TOP_GAP, namespace)
    return namespace["TopGap"]


def gap(x, axis=-1):
    return np.diff(np.sort(x, axis=axis), axis=axis).take(-1, axis)


def test_the_ways_to_call_it(top_gap, tmp_path):
    (tmp_path / "any name.toml").write_text(TOP_GAP_SPEC)
    (tmp_path / "other.toml").write_text('op = "Other"\nnot even TOML')
    for report in (
        quickly("TopGap", MATRIX),
        quickly(top_gap, [MATRIX], devices="cpu"),
        quickly(top_gap(axis=0), inputs=[MATRIX], reference=gap),
        quickly("TopGap", inputs=MATRIX, attrs={"axis": 0}, reference=lambda op, x: gap(x.astype(float), op.axis)),
    ):
        assert report.source == MATRIX and report.examples >= 5
    assert "float64[A, B]" in quickly(top_gap).source
    assert "any name.toml" in quickly(top_gap, specs=tmp_path).source
    assert failure(top_gap(axis=0), "float32[N, N]", reference=lambda x: gap(x)).check == "reference"


def test_the_report_says_what_was_checked_and_what_was_not(top_gap):
    text = str(quickly(top_gap, MATRIX))
    assert "TopGap passed on" in text and "top_gap on cpu" in text and "gradient   none" in text
    assert "not run    gpu" in text


def test_a_formula_has_its_gradient_checked():
    og.register_op("Planted")(type("Planted", (og.Primitive,), {"expand": lambda self, g, a, b: a * b + a}))
    assert quickly("Planted", MATRIX, "float32[C]", reference=lambda a, b: a * b + a).gradient.startswith("for a, b")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda self, g, dy, y, x: dy.no_such_thing, "its gradient rule fails"),
        (lambda self, g, dy, y, x: dy * np.fft.fft(x), "numpy.fft.fft is not supported"),
        (lambda self, g, dy: dy, "grad must take"),
        (lambda self, g, dy, y, x: (dy, dy), "grad must give"),
        (lambda self, g, dy, y, x: 1.0, "must be a value"),
        (lambda self, g, dy, y, x: g.apply("Cast", dy, to="float16"), "is float16"),
        (lambda self, g, dy, y, x: None, "is 0 on cpu"),
        (lambda self, g, dy, y, x: dy * x, "finite differences give"),
    ],
)
def test_a_faulty_gradient_rule_is_a_failure(rule, words):
    declare(grad=rule)
    kernel(lambda xp, op, x: x * x, dtypes=["float32"])
    error = failure("Planted", VECTOR, examples=4)
    assert error.check == "gradient" and words in str(error)


def test_a_lacking_gradient_is_reported_and_ties_are_no_fault():
    declare(
        infer_shape=lambda self, ctx, x, k: x.shape,
        grad=lambda self, g, dy, y, x, k: (dy * k, NotImplemented),
    )
    kernel(lambda xp, op, x, k: x * k)
    assert "none for k" in quickly("Planted", VECTOR, VECTOR).gradient
    assert "for x" in quickly("TopK", np.zeros((2, 4), "float32"), np.array([3])).gradient


def test_a_gradient_may_overflow_where_the_result_nearly_does():
    declare(grad=lambda self, g, dy, y, x: dy * 2 * x * y)
    kernel(lambda xp, op, x: xp.exp(x * x), dtypes=["float32"])
    assert quickly("Planted", np.array([9.375], "float32")).gradient.startswith("for x")


def test_a_rule_that_says_it_is_lacking_is_no_fault_whatever_its_words():
    def grad(self, g, dy, y, x):
        raise og.GradientError("in this mode it fails: grad must wait")

    declare(grad=grad)
    kernel(lambda xp, op, x: -x)
    assert quickly("Planted", VECTOR).gradient.startswith("none for x")


def test_sizes_are_guessed_apart_where_the_rule_relates_them():
    def infer_shape(self, ctx, a, b):
        ctx.require(a.rank == b.rank == 2, "needs matrices")
        ctx.require(a.shape[1] == b.shape[0], "the inner sizes must match")
        return a.shape[0], b.shape[0]  # right only if b is square

    declare(infer_shape=infer_shape)
    kernel(lambda xp, op, a, b: a @ b)
    assert failure("Planted").check == "types"


def test_indices_are_guessed_in_range():
    def infer_shape(self, ctx, x, indices):
        ctx.require(x.rank >= 1, "x must have rows")
        return indices.shape + x.shape[1:]

    declare(infer_shape=infer_shape)
    kernel(lambda xp, op, x, indices: x[indices])
    assert "float32[A, B], int64[A1, B1] in 0..min(A, B)" in check_op("Planted", examples=40).source
    assert "raised IndexError" in str(failure("Planted", MATRIX, "int64[K]"))


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        (["TopGop"], {}, "did you mean 'TopGap'"),
        ([np.sort], {}, "takes an operator's name"),
        (["TopGap", "float32[N, 1]"], {}, "needs two entries"),
        (["TopGap", "float32(N)"], {}, "cannot read the type"),
        (["TopGap", MATRIX, gap], {}, "pass a function as reference="),
        (["TopGap", MATRIX], {"attrs": {"axes": 0}}, "did you mean 'axis'"),
        (["TopGap"], {"attrs": {"axis": 9}}, "cannot guess"),
        (["TopGap", MATRIX], {"examples": 0}, "at least 1"),
        (["TopGap", MATRIX], {"devices": ["tpu"]}, "unknown device"),
        (["TopGap", MATRIX], {"devices": []}, "no kernel"),
        (["TopGap"], {"specs": "nowhere"}, "no such file"),
        (["TopGap", MATRIX], {"reference": lambda x: 1 / 0}, "the reference raised ZeroDivisionError"),
        (["TopGap", MATRIX], {"reference": lambda x: None}, "the reference returned"),
    ],
)
def test_a_wrong_call_says_why(top_gap, arguments, options, words):
    with pytest.raises(og.OpGraphError, match=words):
        quickly(*arguments, **options)


def test_it_never_passes_on_nothing():
    def refuse(xp, op, x, *, stream):
        stream.fail_if(x == x, "never good enough")
        return x

    declare(lambda ctx, x: ctx.require(x.shape[0] >= 1, "not empty") or x.shape)
    assert "no kernel" in str(failure("Planted", VECTOR))
    kernel(refuse, dtypes=["int32"])
    assert "does not take (float32)" in str(failure("Planted", VECTOR, examples=10))
    assert "never good enough" in str(failure("Planted", "int32[N]", examples=10))
    assert "empty results" in str(failure("Planted", "int32[N, 0]", examples=10))


def test_data_that_only_some_kernels_refuse_is_a_failure():
    def root(xp, op, x, *, stream):
        stream.fail_if(x < 0, "x must not be negative")
        return xp.sqrt(x)

    declare()
    kernel(root)
    assert check_op("Planted", VECTOR, examples=30).examples
    kernel(lambda xp, op, x: xp.sqrt(x), "careless")
    assert "refuses data that" in str(failure("Planted", VECTOR))
    assert quickly("Planted", "float32[N] in 0..9").examples


def test_a_random_operator_need_not_repeat_itself():
    declare(dtype="bool", foldable=False)
    kernel(lambda xp, op, x: np.random.default_rng().random(x.shape) < 0.5)
    assert check_op("Planted", MATRIX, examples=20).examples


def test_a_seed_decides_the_examples():
    seen = []
    declare()
    kernel(lambda xp, op, x: seen.append(x.tobytes()) or x)

    def drawn(seed):
        seen.clear()
        check_op("Planted", MATRIX, examples=20, seed=seed)
        return list(seen)

    assert drawn(0) == drawn(0) != drawn(1)


@pytest.mark.slow
def test_it_loads_on_first_use_and_leaves_no_files(tmp_path):
    code = f"""{TOP_GAP}
import sys, opgraph.testing.pytest_plugin
assert "hypothesis" not in sys.modules
og.testing.check_op("TopGap", examples=20)
try:
    og.testing.check_op("TopGap", "float32[N]", reference=lambda x: x[:9].max() * (len(x) < 9))
except AssertionError:
    print("caught")
"""
    assert subprocess.check_output([sys.executable, "-W", "error", "-c", code], cwd=tmp_path, text=True) == "caught\n"
    assert not list(tmp_path.iterdir())


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    def run(*flags, source=TOP_GAP):
        (tmp_path / "my_gaps.py").write_text(source)
        monkeypatch.delitem(sys.modules, "my_gaps", raising=False)
        with og.registry.scope():
            status = main(["check", str(tmp_path / "my_gaps.py"), "--examples", "10", *flags])
        sys.modules.pop("my_gaps", None)
        return status, "".join(capsys.readouterr())

    return run


def test_the_command_finds_specs_beside_the_module(command, tmp_path):
    status, output = command("--input", MATRIX, "--attr", "axis=0")
    assert status == 0 and output.startswith("ok   TopGap: ") and output.endswith("1 passed, 0 failed\n")
    assert command("--import", str(tmp_path / "my_gaps.py"))[0] == 0
    (tmp_path / "specs").mkdir()
    (tmp_path / "specs" / "TopGap.toml").write_text(TOP_GAP_SPEC.replace("= 3", "= 6"))
    status, output = command()
    assert status == 1 and "FAIL TopGap" in output and "3.0 instead of 6.0" in output


def test_the_command_says_how_to_give_a_missing_attribute(command):
    status, output = command(source=TOP_GAP.replace("axis: int = -1", "axis: int = -1\n    label: str"))
    assert status == 1 and "add --op TopGap --attr label=VALUE" in output


def test_the_command_checks_kernels_added_to_a_built_in(command):
    source = TOP_GAP + "og.register_kernel('Neg', name='mine')(lambda xp, op, x: x)"
    status, output = command(source=source)
    assert status == 1 and "FAIL Neg" in output and "'mine'" in output and output.endswith("1 passed, 1 failed\n")
    assert command("--op", "TopGap", source=source)[0] == 0
    assert "pick one of Neg, TopGap" in command("--input", MATRIX, source=source)[1]
    assert command(source="")[0] == 1


def test_a_model_with_an_unknown_operator_points_to_the_import_flag(tmp_path, capsys):
    with og.registry.scope():
        g = og.Graph()
        g.output(y=declare()()(g.input("x", VECTOR)))
        og.save(g, tmp_path / "model.onnx")
    assert main(["run", str(tmp_path / "model.onnx"), "--random"]) == 1
    assert "add --import MODULE" in capsys.readouterr().err
