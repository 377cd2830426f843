"""The array API namespace, and other libraries' code that is written against it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from test_numpy_functions import assert_same

import opgraph as og

# The main namespace of the standard's 2024.12 edition.
STANDARD = """
e inf nan newaxis pi bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 float64 complex64 complex128
arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like tril triu zeros
zeros_like astype can_cast finfo iinfo isdtype result_type abs acos acosh add asin asinh atan atan2 atanh bitwise_and
bitwise_left_shift bitwise_invert bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide
equal exp expm1 floor floor_divide greater greater_equal hypot imag isfinite isinf isnan less less_equal log log1p log2
log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum multiply negative nextafter not_equal
positive pow real reciprocal remainder round sign signbit sin sinh square sqrt subtract tan tanh trunc take
take_along_axis __array_namespace_info__ matmul matrix_transpose tensordot vecdot broadcast_arrays broadcast_to concat
expand_dims flip moveaxis permute_dims repeat reshape roll squeeze stack tile unstack argmax argmin count_nonzero
nonzero searchsorted where unique_all unique_counts unique_inverse unique_values argsort sort cumulative_prod
cumulative_sum max mean min prod std sum var all any diff
""".split()  # noqa: SIM905
X = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")


def test_only_the_complex_dtypes_are_missing():
    xp = og.Graph().input("x", "float32[N]").__array_namespace__(api_version="2024.12")
    assert [name for name in STANDARD if not hasattr(xp, name)] == ["complex64", "complex128"]


def portable(x):
    xp = x.__array_namespace__()
    assert xp.isdtype(x.dtype, ("integral", "real floating")) and xp.can_cast(x.dtype, xp.float64)
    assert xp.result_type(x, xp.int32) == xp.__array_namespace_info__().default_dtypes()["real floating"]
    ramp = xp.arange(x.shape[1], dtype=x.dtype, device=x.device) + xp.finfo(x.dtype).eps * xp.iinfo(xp.int8).max
    joined = xp.concat([xp.permute_dims(x * ramp, (1, 0)), xp.empty((0, x.shape[0]), dtype=x.dtype)], axis=0)
    return xp.pow(xp.astype(joined, xp.float64), xp.asarray([[2]])) * xp.pi + xp.from_dlpack(np.ones(1))


def test_portable_code_works_in_a_graph_built_by_hand():
    g = og.Graph()
    g.output(y=portable(g.input("x", "float32[N, M]")))
    assert_same(og.compile(g).run({"x": X})["y"], portable(X))


def test_a_descending_sort_is_stable():
    values, order = og.jit(lambda x: (og.numpy.sort(x, descending=True), og.numpy.argsort(x, descending=True)))(
        np.array([1, 3, 1, 3])
    )
    assert values.tolist() == [3, 3, 1, 1] and order.tolist() == [1, 3, 0, 2]


def test_without_a_graph_the_functions_are_numpys():
    assert_same(og.numpy.concat([og.numpy.zeros(2), og.numpy.exp(X[0])]), np.concatenate([np.zeros(2), np.exp(X[0])]))


def test_einops_traces_unchanged():
    einops = pytest.importorskip("einops.array_api")

    def function(x):
        pooled = einops.reduce(einops.rearrange(x, "a (b c) -> (c a) b", c=2), "a b -> b", "max")
        packed, shapes = einops.pack([x, x[:, 0]], "a *")
        return pooled, einops.repeat(x, "a b -> (a r) b k", r=2, k=3), *einops.unpack(packed, shapes, "a *")

    executable = og.compile(og.trace(function, x="float32[N, M]"))
    for x in (X, X[:1, :2]):
        for got, expected in zip(executable.call([x]), function(x), strict=True):
            assert_same(got, expected)


SCIPY = """
import numpy as np, opgraph as og
from scipy import integrate, special, stats

def function(x):
    unary = (special.erf, special.expit, special.log_expit, special.entr, special.logit)
    return (
        special.softmax(x, axis=1), special.log_softmax(x, axis=0), special.logsumexp(x, axis=1, b=abs(x)),
        *(f(x) for f in unary), special.xlogy(x - abs(x), x * x), special.xlog1py(x, x),
        stats.zscore(x, axis=1), stats.gmean(abs(x)), stats.entropy(abs(x)), stats.moment(x, order=3),
        integrate.trapezoid(x),
    )

executable = og.compile(og.trace(function, x="float32[N, M]"), tuned=False)
for shape in [(4, 6), (2, 3)]:
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    for got, expected in zip(executable.call([x]), function(x), strict=True):
        np.testing.assert_allclose(got, expected, 1e-4, 1e-5, strict=True)
"""


@pytest.mark.slow
def test_scipy_traces_unchanged():
    pytest.importorskip("scipy", minversion="1.17")
    subprocess.run([sys.executable, "-c", SCIPY], env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)
