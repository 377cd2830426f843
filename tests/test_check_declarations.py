"""check_op tries all that an operator declares, draws its attributes, and says what it left out."""

import functools
import tomllib
from typing import Literal

import numpy as np
import pytest

import opgraph as og
from opgraph.backends.gpu import CudaKernel
from opgraph.errors import UnsupportedError
from opgraph.ir import Tensor
from opgraph.testing import CheckError, check_op
from opgraph.testing.declarations import CHECKED_BY, NOT_DECLARED
from opgraph.testing.spec_file import read_cases
from opgraph.testing.spec_runner import run_case

VECTOR, MATRIX = "float32[N]", "float32[N, C]"
RNG = np.random.default_rng(0)
check = functools.partial(check_op, "Planted", examples=12, devices=["cpu"])


def plant(kernel, annotations=None, device="cpu", **members):
    members.setdefault("infer_shape", lambda self, ctx, x: x.shape)
    inferer = type("Planted", (og.Primitive,), members | {"__annotations__": annotations or {}})
    og.register_op("Planted")(inferer)
    og.register_kernel("Planted", name="only", device=device)(kernel)
    return inferer


def failure(*types, **options):
    with pytest.raises(CheckError) as caught:
        check(*types, **options)
    return caught.value


def fails_again(error):
    [case] = read_cases(None, {"op": "Planted", **tomllib.loads(error.case)})
    with pytest.raises(og.SpecError):
        run_case(case)
    return True


def negate(xp, op, x):
    return -x


def times(factor):
    return lambda self, ctx, x: ctx.values(x) and [factor * value for value in ctx.values(x)]


PAIR = {"infer_shape": lambda self, ctx, x: (x.shape, x.shape), "infer_type": lambda self, ctx, x: (x.dtype, x.dtype)}
# For each declaration: a kernel, members of which that one is untrue, and the input's type.
UNTRUE = {
    "infer_shape": (negate, {"infer_shape": lambda self, ctx, x: (1,)}, VECTOR),
    "infer_type": (negate, {"infer_type": lambda self, ctx, x: "float64"}, VECTOR),
    "infers_tensors": (
        negate,
        {"infers_tensors": True, "infer_shape": lambda self, ctx, x: [Tensor("", og.TensorType("int64", x.shape))]},
        VECTOR,
    ),
    "dtypes": (lambda xp, op, x: x * 0.5, {"dtypes": {"x": ["float32", "float16", "bfloat16"]}}, VECTOR),
    "optional_outputs": (negate, PAIR | {"optional_outputs": 1}, VECTOR),
    "variadic_outputs": (lambda xp, op, x, out: xp.negative(x, out=out[:1][0][:0]), {"variadic_outputs": True}, VECTOR),
    "host_inputs": (negate, {"host_inputs": ("y",)}, VECTOR),
    "infer_values": (lambda xp, op, x: x * 2, {"infer_values": times(3)}, "int64[N]"),
    "moves": (lambda xp, op, x: xp.sort(x), {"moves": ("x",)}, VECTOR),
    "foldable": (lambda xp, op, x: RNG.random(x.shape, x.dtype), {"foldable": True}, VECTOR),
    "expand": (negate, {"expand": lambda self, g, x: x + x}, VECTOR),
    "grad": (negate, {"grad": lambda self, g, dy, y, x: dy}, VECTOR),
    "outputs_for_grad": (
        lambda xp, op, x: (x * x, x + x),
        PAIR | {"optional_outputs": 1, "outputs_for_grad": 0, "grad": lambda self, g, dy, y, x: dy[0] * y[1]},
        VECTOR,
    ),
}


def test_each_member_of_primitive_has_a_check_and_a_planted_fault():
    members = {name for name in (*vars(og.Primitive), *og.Primitive.__annotations__) if not name.startswith("_")}
    assert members - set(NOT_DECLARED) == CHECKED_BY.keys() == UNTRUE.keys()


@pytest.mark.parametrize("declaration", UNTRUE)
def test_an_untrue_declaration_is_found(declaration):
    kernel, members, type = UNTRUE[declaration]
    plant(kernel, **members)
    assert failure(type).check in CHECKED_BY[declaration]


@pytest.mark.parametrize("seed", range(20))
def test_a_random_kernel_is_blamed_for_that_whatever_it_draws(seed):
    rng = np.random.default_rng(seed)
    plant(lambda xp, op, x: rng.random(x.shape, x.dtype))
    assert failure(VECTOR).check == "repeatable"


@pytest.mark.parametrize("type", ["int64[2]", VECTOR])
def test_inferred_values_are_checked_whatever_the_type_given(type):
    plant(lambda xp, op, x: x * 2, infer_values=times(2))
    assert "infer_values" not in check(type).unchecked
    plant(lambda xp, op, x: xp.abs(x) * 2, infer_values=times(2))  # right for sizes, but not for their differences
    assert failure(type).check == "inferred values"


def test_values_inferred_from_a_shape_are_checked():
    plant(
        lambda xp, op, x: xp.array([x.size]),
        infer_shape=lambda self, ctx, x: (1,),
        infer_type=lambda self, ctx, x: "int64",
        infer_values=lambda self, ctx, x: [x.shape[0]],
    )
    assert check(VECTOR).examples
    assert fails_again(error := failure(MATRIX)) and error.check == "inferred values"


def test_a_kernel_that_changes_itself_is_found():
    class Scratch(og.KernelMod):
        def resize(self, inputs, outputs):
            self.scratch = {"negated": np.zeros(inputs[0].shape, "float32")}

        def launch(self, inputs, workspace, outputs, stream):
            outputs[0][...] = np.negative(inputs[0], out=self.scratch["negated"])

    plant(Scratch)
    assert "changes self.scratch" in str(error := failure(VECTOR)) and fails_again(error)
    assert check(VECTOR, skip="kernel unchanged").unchecked["kernel unchanged"]


@pytest.mark.slow
@pytest.mark.parametrize("word", ["if", "while"])
def test_a_grid_stride_kernel_must_go_round(word):
    source = f"""__global__ void negate(const float* x, float* y, long long n) {{
        long long i = blockIdx.x * blockDim.x + threadIdx.x;
        {word} (i < n) {{ y[i] = -x[i]; i += gridDim.x * blockDim.x; }}
    }}"""
    cuda = CudaKernel(source, "negate", grid_stride=True)
    plant(lambda xp, op, x, out: cuda(-(-x.size // 32), 32, x, out, x.size), device="gpu")
    if word == "while":
        assert check(VECTOR, devices=["gpu-emulated"]).examples
    else:
        assert fails_again(error := failure(VECTOR, devices=["gpu-emulated"])) and error.check == "grid stride"


def with_bias(self, ctx, x, bias=None):
    return x.shape


def test_an_optional_input_is_tried_present_and_absent():
    plant(lambda xp, op, x, bias: x + bias, infer_shape=with_bias)
    assert "chose no bias" in str(failure(MATRIX, "float32[C]"))
    plant(lambda xp, op, x, bias: x if bias is None else x - bias, infer_shape=with_bias)
    assert "chose the input bias" in str(failure(MATRIX, reference=lambda x, bias=0: x + bias))
    assert "the reference with the input bias" in check(MATRIX, reference=lambda x: x).unchecked
    assert not check(MATRIX, None).varied


def test_a_rule_that_forgets_an_optional_input_may_be_absent_is_found():
    plant(lambda xp, op, x, bias: x, infer_shape=lambda self, ctx, x, bias=None: ctx.broadcast(x, bias))
    assert "with no bias" in str(failure(VECTOR, VECTOR))


@pytest.mark.parametrize(
    ("annotation", "default", "wrong_at"),
    [(bool, False, True), (Literal["a", "b"], "a", "b"), (int, 1, 2), (float, 0.1, 1.5), (int | None, None, 1)],
)
def test_attributes_are_drawn_unless_given(annotation, default, wrong_at):
    inferer = plant(lambda xp, op, x: x * (op.mode != wrong_at), {"mode": annotation}, mode=default)
    error = failure(VECTOR, reference=lambda x, mode: x)
    assert f"Planted(mode={wrong_at!r})" in str(error) and fails_again(error)
    assert not check(VECTOR, reference=lambda x, mode: x, attrs={"mode": default}).varied
    assert not check_op(inferer(mode=default), VECTOR, reference=lambda x, mode: x, examples=4).varied


def test_a_float_is_drawn_below_zero_only_if_the_code_expects_that():
    plant(lambda xp, op, x: x * abs(op.gain), {"gain": float}, gain=1.0)
    assert check(VECTOR, reference=lambda x, gain: x * gain).varied == ["gain=0.5, 2.0"]
    plant(lambda xp, op, x: x if op.gain < 0 else x * op.gain, {"gain": float}, gain=1.0)
    assert "gain=-0.75" in str(failure(VECTOR, reference=lambda x, gain: x * gain))


def test_each_axis_is_drawn_with_indices_that_suit_it():
    def infer_shape(self, ctx, x, indices):
        return x.shape[: self.axis] + indices.shape + x.shape[self.axis + 1 :]  # wrong only for -1

    plant(lambda xp, op, x, indices: x.take(indices, op.axis), {"axis": int}, axis=0, infer_shape=infer_shape)
    error = failure(MATRIX, "int64[K] in 0..N")
    assert error.check == "types" and "axis=-1" in str(error)


def test_an_attribute_with_no_default_is_drawn_and_text_is_reported():
    plant(lambda xp, op, x: x * op.times, {"times": int, "label": str}, label="")
    report = check(VECTOR, reference=lambda x, times: x * times)
    assert report.varied == ["times=1, 3"] and "other values of label" in report.unchecked
    assert "not held against the reference" in str(failure(VECTOR, reference=lambda x: x))


def test_a_reference_is_asked_only_about_attributes_that_it_takes():
    plant(lambda xp, op, x: x * op.gain, {"gain": float}, gain=1.0)
    assert "the reference with gain=0.5, 2.0" in check(VECTOR, reference=lambda x: x).unchecked


def test_a_reference_for_floats_is_not_asked_about_integers():
    plant(negate, dtypes={"x": ["float32", "int32"]})
    assert "the reference with x as int32" in check(VECTOR, reference=lambda x: -x.astype(float)).unchecked


def test_a_declared_dtype_with_no_kernel_is_reported():
    plant(negate, dtypes={"x": ["float32", "float16"]})
    og.register_kernel("Planted", name="only", dtypes=["float32"])(negate)
    assert check(VECTOR).unchecked["x as float16"] == "no kernel takes it"


def test_an_error_is_sorted_by_its_class_and_not_by_its_words():
    def complain(xp, op, x):
        raise RuntimeError("the operator's rule says that this is read-only")

    def refuse(xp, op, x, *, stream):
        stream.fail_if(x > 100, "the operator's rule says that this is too large")
        return x

    plant(complain)
    assert failure(VECTOR).check == "runs"
    og.registry.drop(lambda op, _: op == "Planted")
    plant(refuse)
    assert check(VECTOR, examples=40).examples


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"skip": "gradients"}, "did you mean 'gradient'"),
        ({"skip": ["types"]}, "no check"),
        ({"tolerance": -1}, "least 0"),
    ],
)
def test_a_wrong_control_says_why(options, words):
    plant(negate)
    with pytest.raises(og.SpecError, match=words):
        check(VECTOR, **options)


def test_values_that_are_formulas_are_not_differentiated():
    plant(negate, grad=lambda self, g, dy, y, x: -dy)
    assert check("float16[1] = [N]").examples


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_sizes_stay_so_small_that_a_formula_among_the_values_fits_its_dtype(dtype):
    plant(negate)
    assert check(f"{dtype}[1] = [N]", examples=60).examples


def test_an_expansion_may_leave_a_form_to_the_kernel():
    def expand(self, g, x):
        if self.plain:
            raise UnsupportedError("it has no expansion when plain")
        return -x

    plant(negate, {"plain": bool}, plain=False, expand=expand)
    assert check(VECTOR, skip="gradient").kernels["cpu", "formula"]


def test_a_gradient_that_needs_an_unknown_rank_is_reported_as_lacking():
    plant(negate, grad=lambda self, g, dy, y, x: -dy.reshape(x.shape))
    assert "rank of input0 is unknown" in check("float32[...]").gradient
