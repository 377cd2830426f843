"""check_op's tolerances follow the result, and gradients are checked in each dtype, at kinks and at large inputs."""

import functools
import sys

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.cli import main
from opgraph.testing import CheckError, check_op

VECTOR = "float32[N]"
check = functools.partial(check_op, "Planted", examples=20, devices=["cpu"])


def plant(kernel, grad=None, shape=lambda ctx, x: x.shape, takes=None, **members):
    members |= {"infer_shape": lambda self, ctx, x: shape(ctx, x)}
    if grad:
        members["grad"] = lambda self, g, dy, y, x: grad(dy, y, x)
    og.register_op("Planted")(type("Planted", (og.Primitive,), members))
    og.register_kernel("Planted", name="only", dtypes=takes)(lambda xp, op, x: kernel(x))


def failure(*types, **options):
    with pytest.raises(CheckError) as caught:
        check(*types, **options)
    return caught.value


def scalar(ctx, x):
    ctx.require(x.size >= 1, "x cannot be empty")
    return ()


def softmax(x, count=None):
    powers = np.exp(x.astype(float) - x.max(initial=-np.inf))
    return (powers / powers[:count].sum()).astype(x.dtype)


def test_a_tiny_result_must_be_right():
    plant(lambda x: x * 1.5e-9)
    assert failure(VECTOR, reference=lambda x: x * 1e-9).check == "reference"


def test_a_tiny_gradient_must_be_right():
    plant(lambda x: 1 + x * 1e-6, lambda dy, y, x: dy * 1.5e-6)
    assert failure(VECTOR).check == "gradient"


def test_a_float16_softmax_must_sum_all_its_elements():
    plant(lambda x: softmax(x, 1024))
    assert failure("float16[N]", reference=lambda x: softmax(x)).check == "reference"


def test_a_kernel_for_halves_is_held_against_the_one_for_wider_floats():
    plant(softmax, takes=["float32"])
    og.register_kernel("Planted", name="half", dtypes=["float16"])(lambda xp, op, x: softmax(x, 2))
    assert failure("float16[N]").check == "precision"


def test_a_sum_that_cancels_passes():
    plant(lambda x: (x[:, 0] / 3000 + x[:, 1]) - x[:, 2], shape=lambda ctx, x: x.shape[:1])
    ranged = "float32[N, 3] in 99999.99..100000.01"
    assert check(ranged, reference=lambda x: x[:, 0] / 3000 + (x[:, 1] - x[:, 2])).reference
    assert failure(ranged, reference=lambda x: x[:, 0] / 2000 + (x[:, 1] - x[:, 2])).check == "reference"


def test_a_tail_that_rounds_to_zero_passes():
    plant(lambda x: 0.5 + 0.5 * np.tanh(x / 2))
    assert check(VECTOR, reference=lambda x: np.exp(-np.logaddexp(0, -x.astype(float))), examples=60).reference


def test_a_value_at_a_threshold_must_fall_on_the_right_side():
    plant(lambda x: np.where(x >= 17.5, x, 0))
    assert "17.5" in failure(VECTOR, reference=lambda x: np.where(x > 17.5, x, 0), examples=60).case


def test_a_tolerance_admits_an_approximation():
    plant(lambda x: np.tanh(x) * 1.0005, lambda dy, y, x: dy * (1 - y * y))
    assert failure(VECTOR, reference=np.tanh).check == "reference"
    assert check(VECTOR, reference=np.tanh, tolerance=3e-3).gradient.startswith("for x")


@pytest.mark.parametrize(
    ("kernel", "grad", "members", "words"),
    [
        (lambda x: x + x, lambda dy, y, x: ops.Mul()(dy, np.array([2.0])), {}, "dtypes must match"),
        (
            lambda x: x + x,
            lambda dy, y, x: dy * (3 if x.dtype == "float16" else 2),
            {"dtypes": {"x": ["float32", "float16"]}},
            "in float16",
        ),
        (np.abs, lambda dy, y, x: dy * x / y, {}, "is nan"),
        (
            lambda x: np.minimum(x, 11),
            lambda dy, y, x: dy * ops.Sign()(11 - x) * 0.5 + dy * 0.5 * (11 - x) / (11 - x),
            {},
            "is nan",
        ),
        (np.max, lambda dy, y, x: ops.Where()(x >= y, dy, 0.0), {"shape": scalar}, "that tie"),
        (lambda x: np.logaddexp(0, x), lambda dy, y, x: dy * ops.Exp()(x) / (1 + ops.Exp()(x)), {}, "is nan"),
    ],
    ids=["a float64 table", "wrong in halves", "at zero", "at a bound", "ties counted twice", "overflow"],
)
def test_a_gradient_that_is_wrong_only_somewhere_is_found(kernel, grad, members, words):
    plant(kernel, grad, **members)
    error = failure(VECTOR)
    assert error.check == "gradient" and words in str(error)


def test_a_staircase_has_no_slope_at_any_size():
    plant(np.floor, lambda dy, y, x: None)
    assert check(VECTOR).gradient.startswith("for x")


def test_a_kernel_may_take_float64_and_work_in_float32():
    plant(lambda x: np.sin(x.astype("float32")).astype(x.dtype), lambda dy, y, x: dy * ops.Cos()(x))
    assert check(VECTOR).gradient.startswith("for x")
    plant(lambda x: np.sin(x.astype("float32")).astype(x.dtype), lambda dy, y, x: dy * ops.Cos()(x) * 1.2)
    assert failure(VECTOR).check == "gradient"


def test_kinks_and_large_inputs_can_be_left_out():
    plant(np.abs, lambda dy, y, x: dy * x / y)
    assert "kinks" in check(VECTOR, skip="kinks").unchecked
    plant(lambda x: np.logaddexp(0, x), lambda dy, y, x: dy * ops.Exp()(x) / (1 + ops.Exp()(x)))
    assert "large inputs" in check(VECTOR, skip="large inputs").unchecked


def test_a_gradient_is_held_against_its_surrogate():
    plant(np.round, lambda dy, y, x: ops.Where()(abs(x) < 1, dy, 0.0))
    assert failure(VECTOR).check == failure(VECTOR, surrogate="Identity").check == "gradient"
    assert "against the surrogate" in check(VECTOR, surrogate=lambda x: np.clip(x, -1, 1)).gradient


STRAIGHT_THROUGH = """
import opgraph as og

@og.register_op("Snap")
class Snap(og.Primitive):
    def infer_shape(self, ctx, x):
        return x.shape

    def grad(self, g, dy, y, x):
        return dy

og.register_kernel("Snap", name="snap")(lambda xp, op, x: xp.rint(x))
"""
SPEC = '[[case]]\ninputs = ["float32[N]"]\noutputs = ["float32[N]"]\ngradient = true\n'


@pytest.mark.parametrize(
    ("controls", "flags", "status", "words"),
    [
        ("", [], 1, "finite differences give 0"),
        ('surrogate = "Identity"\n', [], 0, "against the surrogate"),
        ("", ["--surrogate", "Identity"], 0, "snap.toml"),
        ("", ["--skip", "gradient", "--tolerance", "1e-3"], 0, "unchecked: gradient: left out with skip"),
    ],
)
def test_the_command_and_specs_have_the_controls(controls, flags, status, words, tmp_path, capsys):
    (tmp_path / "my_snap.py").write_text(STRAIGHT_THROUGH)
    (tmp_path / "snap.toml").write_text(f'op = "Snap"\n{controls}{SPEC}')
    arguments = ["check", str(tmp_path / "my_snap.py"), "--specs", str(tmp_path), "--examples", "4", *flags]
    try:
        assert main(arguments) == status and words in capsys.readouterr().out
    finally:
        sys.modules.pop("my_snap", None)
