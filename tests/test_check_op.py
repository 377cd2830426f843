"""check_op finds planted faults, whatever the seed, and prints cases that fail again."""

import os

import numpy as np
import pytest

import opgraph as og
from opgraph.testing import CheckError, check_op
from opgraph.testing.comparing import default_devices
from opgraph.testing.spec_file import read_spec
from opgraph.testing.spec_runner import run_case

VECTOR, MATRIX = "float32[N]", "float32[N, C]"
needs_gpu = pytest.mark.skipif(len(default_devices()) < 2, reason="no GPU, real or emulated")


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


def planted(check, words, *types, gpu=False, **options):
    """`plant(right)` registers the faulty operator, or the same one put right."""

    def add(plant):
        PLANTED[plant.__name__] = pytest.param(
            plant, check, words, types, options, id=plant.__name__, marks=[needs_gpu] * gpu
        )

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


@planted("inputs untouched", "writes to its input x", VECTOR, gpu=True)
def a_mutated_input_on_the_gpu(right):
    declare()
    kernel(lambda xp, op, x: xp.maximum(x, 0, out=None if right else x), device="gpu")


@planted("repeatable", "runs again", MATRIX)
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


@planted("repeatable", "keeps state", VECTOR)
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


@planted("agreement", "'last' on gpu", MATRIX, gpu=True)
def a_tie_broken_otherwise_on_the_gpu(right):
    def argmax(xp, op, x, last=False):
        x = xp.where(x != x, -np.inf, x)  # so that nothing but ties can differ
        return x.shape[1] - 1 - x[:, ::-1].argmax(axis=1) if last else x.argmax(axis=1)

    declare(rows, "int64")
    kernel(argmax)
    kernel(lambda xp, op, x: argmax(xp, op, x, last=not right), "last", device="gpu")


@planted("agreement", "instead of nan", MATRIX, gpu=True)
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
