"""Infinities, NaN, zeros and huge numbers: every shortcut gives what C does, and tuned kernels what plain ones do."""

import ctypes.util
import itertools

import numpy as np
import pytest

import opgraph as og
from opgraph import ops
from opgraph.testing.contenders import default_devices

LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
SPECIAL = [np.nan, *(sign * x for x in (0.0, 1e-30, 0.5, 1.0, 2.0, 3.0, 200.0, 1e30, 3e38, np.inf) for sign in (1, -1))]
EXPONENTS = [-np.inf, -3, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, np.inf, np.nan]
FUNCTIONS = {
    **{name: name.lower() for name in ("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "Floor", "Ceil")},
    **{
        name: name.lower()
        for stem in ("Sin", "Cos", "Tan")
        for h in ("", "h")
        for name in (stem + h, f"A{stem.lower()}{h}")
    },
    "Abs": "fabs",
    "Round": "rint",
}
SETTINGS = [
    pytest.param(device, tuned, dtype, marks=[pytest.mark.slow] * tuned)  # those compile
    for device in default_devices()
    for tuned in (False, True)
    for dtype in (["float32", "float16"] if tuned else ["float32", "float64", "float16", "bfloat16"])
]


def specials(dtype):
    """Each special value, in a tensor large enough for the tuned kernels."""
    with np.errstate(over="ignore"):
        return np.tile(np.array(SPECIAL).astype(og.dtypes.as_dtype(dtype)), (256, 1))


def in_c(name, x, *others):
    function = getattr(LIBM, name)
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * (1 + len(others))
    with np.errstate(over="ignore"):
        return np.array([function(float(value), *others) for value in x[0]]).astype(x.dtype)


def assert_same(actual, expected, what):
    """Close, with the same NaNs, infinities and signs of zero."""
    slack = 1e-6 if actual.itemsize > 2 else 1e-2
    actual, expected = np.broadcast_arrays(actual.astype("float64"), expected.astype("float64"))
    np.testing.assert_allclose(actual, expected, slack, err_msg=what)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]), what)


def run(functions, device, tuned, **feeds):
    g = og.Graph()
    inputs = [g.input(name, x.dtype, x.shape) for name, x in feeds.items()]
    g.output(**{f"y {name}": function(*inputs) for name, function in functions.items()})
    return dict(zip(functions, og.compile(g, device, tuned=tuned).run(feeds).values()))


@pytest.mark.parametrize(("device", "tuned", "dtype"), SETTINGS)
def test_functions_against_c(device, tuned, dtype):
    x = specials(dtype)
    for name, y in run({name: getattr(ops, name)() for name in FUNCTIONS}, device, tuned, x=x).items():
        assert_same(y, in_c(FUNCTIONS[name], x), name)


@pytest.mark.parametrize(("device", "tuned", "dtype"), SETTINGS)
def test_pow_against_c_however_the_exponent_comes(device, tuned, dtype):
    x = specials(dtype)
    for exponent in EXPONENTS:
        scalar = np.array(exponent).astype(x.dtype)
        forms = {
            "constant": lambda x, fed, column, scalar=scalar: ops.Pow()(x, scalar),
            "fed": lambda x, fed, column: ops.Pow()(x, fed),
            "broadcast": lambda x, fed, column: ops.Pow()(x, column),
        }
        for form, y in run(forms, device, tuned, x=x, fed=scalar, column=np.tile(scalar, (len(x), 1))).items():
            assert_same(y, in_c("pow", x, exponent), f"a {form} exponent of {exponent}")


@pytest.mark.slow
def test_arithmetic_that_looks_as_if_it_did_nothing():
    x, forms = specials("float32"), {"+0": lambda x: x + 0.0, "-0": lambda x: x - 0.0, "0-": lambda x: 0.0 - x}
    forms |= {"*1": lambda x: x * 1.0, "*0": lambda x: x * 0.0, "/1": lambda x: x / 1.0, "x-x": lambda x: x - x}
    for name, y in run(forms, "cpu", True, x=x).items():
        with np.errstate(all="ignore"):
            assert_same(y, forms[name](x), name)


SPELLED_OUT = {
    "silu": lambda x: x * ops.Sigmoid()(x),
    "gelu": lambda x: x * 0.5 * (1 + ops.Erf()(x / 2**0.5)),
    "gelu_tanh": lambda x: x * 0.5 * (1 + ops.Tanh()((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "hardswish": lambda x: x * ops.HardSigmoid(alpha=1 / 6)(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("after_a_product", [False, True])
def test_a_recognised_activation_is_finite_where_the_spelled_out_one_is(after_a_product):
    x, ones = specials("float32").reshape(-1, 1), np.ones((1, 1), "float32")
    for name, activation in SPELLED_OUT.items():
        forms = {name: lambda x, activation=activation: activation(x @ ones if after_a_product else x)}
        tuned, plain = (run(forms, "cpu", tuned, x=x)[name] for tuned in (True, False))
        np.testing.assert_allclose(tuned, plain, 1e-5, 1e-6, err_msg=name)


def spelled_out_attention(q, k, v):
    return ops.Softmax()((q / 8) @ ops.Transpose(perm=[0, 1, 3, 2])(k)) @ v


IMAGE, HEADS, WEIGHTS = (1, 32, 16, 16), (1, 2, 48, 64), np.full(32, 0.75, "float32")
LAYERS = {
    "softmax": (ops.Softmax(), [(200, 32)]),
    "layer norm": (lambda x: ops.LayerNormalization()(x, WEIGHTS), [(200, 32)]),
    "rms norm": (lambda x: ops.RMSNormalization()(x, WEIGHTS), [(200, 32)]),
    "average": (ops.AvgPool(kernel_size=2, strides=2), [IMAGE]),
    "global average": (ops.GlobalAveragePool(), [IMAGE]),
    "depthwise": (lambda x: ops.Conv(group=32, pads=[1] * 4)(x, np.full((32, 1, 3, 3), 0.1, "float32")), [IMAGE]),
    "attention": (ops.Attention(is_causal=1), [HEADS] * 3),
    "one query": (ops.Attention(), [(1, 2, 1, 64), HEADS, HEADS]),
    "spelled-out attention": (spelled_out_attention, [HEADS] * 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("layer", LAYERS)
def test_a_tuned_layer_agrees_with_the_plain_one_on_what_is_finite(layer):
    (function, shapes), rng, g = LAYERS[layer], np.random.default_rng(0), og.Graph()
    g.output(y=function(*[g.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]))
    tuned, plain = (og.compile(g, tuned=tuned) for tuned in (True, False))
    for name, special, part in itertools.product(g.inputs, [np.inf, -np.inf, np.nan, 3e38, -2e37], [67, slice(None)]):
        feeds = {f"x{i}": rng.uniform(0.5, 1, shape).astype("float32") for i, shape in enumerate(shapes)}
        feeds[name].reshape(-1)[part] *= special
        where = f"{name}[{part}] times {special}"
        np.testing.assert_allclose(tuned.run(feeds)["y"], plain.run(feeds)["y"], 1e-3, 1e-5, err_msg=where)


def direct_convolution(x, w, bias):
    """A 3x3 convolution padded by 1, summed in float64."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    with np.errstate(all="ignore"):
        sums = np.einsum("nchwij,fcij->nfhw", windows.astype("float64"), w.astype("float64"))
        return (sums + bias[:, None, None]).astype("float32")


@pytest.mark.parametrize(
    ("inside", "special"), [*itertools.product("xw", [np.inf, -np.inf, np.nan, 3e38, -3e38]), ("w", 1e9)]
)
def test_winograd_is_finite_and_infinite_where_the_direct_sum_is(special, inside):
    rng = np.random.default_rng(0)
    x, w = rng.uniform(0.5, 1, (2, 32, 13, 11)).astype("float32"), rng.uniform(0.5, 1, (37, 32, 3, 3)).astype("float32")
    bias = rng.uniform(0, 9, 37).astype("float32")
    if inside == "x":
        x[0, 3, 4, 5] = x[1, 31, 12, 10] = x[1, 0, 0, 0] = special
    else:
        w[36, 1, 0, 2] = w[2, 5, 1, 1] = special
    g = og.Graph()
    g.output(y=ops.Relu()(ops.Conv(pads=[1] * 4)(g.input("x", "float32[N, 32, 13, 11]"), w, bias)))
    one, three = (og.compile(g, threads=n) for n in (1, 3))
    y = one.run({"x": x})["y"]
    assert ("winograd on cpu" in one.explain()) == (inside == "x" or np.isnan(special))
    np.testing.assert_allclose(y, np.maximum(direct_convolution(x, w, bias), 0), rtol=1e-5)
    np.testing.assert_array_equal(three.run({"x": x})["y"], y)
