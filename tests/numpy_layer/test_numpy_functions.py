"""Each function is traced once, with symbolic sizes, and must then give what NumPy gives at several sizes."""

import warnings

import numpy as np
import pytest

import opgraph as og
from opgraph.tracing.trees import flatten

TYPES = {
    "x": "float32[N, M]",
    "y": "float32[N, M]",
    "d": "float64[N, M]",
    "t": "float32[N, 3, M]",
    "s": "float64[M, M]",
    "v": "float32[M]",
    "w": "float32[N]",
    "i": "int32[N, M]",
    "k": "int64[M]",
    "u": "uint8[N, M]",
    "b": "bool[N, M]",
}
SIZES = [{"N": 3, "M": 4}, {"N": 1, "M": 1}, {"N": 0, "M": 2}, {"N": 5, "M": 0}, {"N": 2, "M": 7}]

CASES = """
x.T, x.mT, t.mT, t.transpose(1, 2, 0), t.transpose((2, 0, 1)), np.moveaxis(t, [0, 1], [-1, 0]), t.swapaxes(0, -1)
x.reshape(-1), x.ravel(), x.flatten("F"), t.reshape(3, -1), x.reshape(x.shape[::-1], order="F"), t.reshape(-1, 1, 3)
t.reshape(t.shape[0], -1), np.reshape(t, (-1, t.shape[2]))
np.expand_dims(x, (0, -1)), x[:, None].squeeze(1), np.atleast_3d(v), np.atleast_2d(v, x), np.atleast_1d(x.sum())
np.broadcast_to(v, (2, *x.shape)), np.broadcast_arrays(v, w[:, None], 1), np.size(t, 1), np.ndim(t), np.shape(t)
np.flip(t), np.flip(t, 1), np.fliplr(x), np.flipud(x), np.rot90(x), np.rot90(t, 3, (1, 2))
np.roll(x, 2), np.roll(t, (1, -9), (0, 2)), np.roll(x, x.shape[1] // 2, 1)
np.zeros_like(i), np.ones_like(x, bool), np.full_like(i, 2.5), xp.zeros((2, x.shape[0])), np.ones(x.shape, like=x), np.full(v.shape, v, like=v)
np.arange(x.shape[0], like=x), np.arange(1, x.size, 2, dtype="int32", like=x), np.arange(0, x.shape[1], 0.5, like=x)
np.eye(*x.shape, k=1, like=x), np.tri(x.shape[0], like=x), np.identity(v.size, like=v), np.tril(x, -1), np.triu(t, 1)
np.linspace(v, 2, 4), np.linspace(0, v.sum(), 3, endpoint=False), np.linspace(k, 9, 1, axis=1), np.meshgrid(v, w, k)
np.meshgrid(v, w, indexing="ij", sparse=True), x.astype(int), x.astype(bool), i.astype("f2"), x.view("int32"), x.copy()
x / x.shape[1], x / (x.shape[1] + 1) ** 0.5, x / np.sqrt(x.shape[1] + 1), i * x.size, i * (x.size / 2), u < x.size * 99
x + (x.shape[0] > 2), np.arange(3.0) / (x.size + 1), x * [1], x * np.float64(2), np.float32(2) * i, np.ones(1) - x
np.concatenate([x, i, b]), np.concatenate((x, t), None), np.stack([x, y], -1), np.hstack([v, w, 1]), np.vstack([v, x])
np.dstack([x, y]), np.column_stack([w, x]), np.append(x, 1), np.append(x, y, 1), np.unstack(t, axis=1), list(t.mT.T)
np.split(t, 3, 1), np.split(x, [1, 3], 1), np.array_split(x, 3, 1), np.hsplit(x, [2]), np.vsplit(x, 1)
np.split(x, 2, 1)
np.tile(x, 2), np.tile(v, (2, 1, 3)), np.repeat(x, 2), x.repeat(3, 1), np.repeat(x, abs(k), 1), np.repeat(t, [1, 0, 2], 1)
np.pad(x, 1), np.pad(x, ((1, 0), (2, 3)), constant_values=7), np.pad(x, (1, 2), constant_values=((1, 2), (3, 4)))
[np.pad(x, ((0, 5), (3, 1)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
np.sort(x), np.sort(i, 0), np.sort(b, None), np.argsort(i, stable=True), np.partition(x, 0)[:, :1]
x[np.ix_(w > 0, k % 2)], np.unravel_index(x.argmax(), x.shape), np.delete(x, [0, -1], 1), np.delete(v, slice(2))
np.lexsort((k, k // 2)), np.lexsort((x, i)), np.fix(x), np.roll(x, k.sum(), 0), x.nbytes
x.argmax(), x.argmin(1), np.argmax(b, 0, keepdims=True), np.argmin(t, keepdims=True)
np.searchsorted(np.sort(k), i), np.searchsorted(k, i, "right", np.argsort(k)), np.sort(v).searchsorted(0.5)
np.digitize(i, np.sort(k)), np.digitize(i, np.sort(k)[::-1], True), np.isin(i, k), np.isin(x, [1, 2], invert=True)
np.bincount(abs(k)), np.bincount(abs(k), minlength=3)
np.bincount(abs(k), v) + 0.0
np.unique(i), np.unique(i, True, True, True), np.unique(b, axis=0), np.unique_counts(i), np.unique_inverse(i)
np.unique(np.sqrt(i), True, True, True), np.unique_all(i), np.sort(np.unique_values(i))
np.nonzero(i), np.where(b), np.argwhere(b), np.flatnonzero(i), np.extract(b, x), x.compress(k > 0, 1), np.count_nonzero(i, 0)
np.take(x, [0, -1]), x.take(k, 1, mode="wrap"), np.take(x, i, 0, mode="clip"), xp.take(np.arange(9.0), i)
np.take_along_axis(x, np.argsort(y), 1), np.take_along_axis(t, np.zeros((1, 2, 1), int), 1)
x.diagonal(), np.diagonal(t, 1, 2, 0), np.diag(x, -1), np.diag(v, 1), np.trace(i), np.linalg.trace(t), np.linalg.diagonal(t)
np.lib.stride_tricks.sliding_window_view(x, 2, 1), np.lib.stride_tricks.sliding_window_view(x, (1, 2))
x.sum(), i.sum(0), u.sum((0, 1), keepdims=True), b.sum(-1), x.sum(()), i.prod(1), x.sum(1, "float64"), x.sum(where=b, initial=1)
x.max(), i.min(0), b.max(1, keepdims=True), np.ptp(t, (0, 2)), np.amax(t, -2)
x.max(1, initial=0), i.min(where=b, initial=2), b.any(), i.all(0), np.any(x, 1, keepdims=True), b.all(where=i > 0)
x.cumsum(), i.cumsum(1), np.cumprod(u, 0), np.cumulative_sum(b, axis=1, include_initial=True), np.cumulative_prod(v)
np.add.reduce(x), np.maximum.reduce(x, 1), np.add.accumulate(i), np.logaddexp.reduce(x, axis=1), np.subtract.outer(v, x)
x.mean(), i.mean(0), b.mean(1), x.mean(1, where=b), x.var(), i.std(1), x.var(0, ddof=1), np.std(d, correction=2), x.var(where=b)
[f(np.sqrt(x), 1) for f in (np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nancumsum, np.nancumprod)]
np.nanmax(np.sqrt(x), 0), np.nanmin(np.sqrt(x)), np.nanmax(i)
np.average(x), np.average(i, 1, abs(k) + 1), np.average(x, 0, abs(y), True), np.average(t, (2, 0), abs(x.T))
np.quantile(x, 0.3), np.percentile(i, [10, 50], 1, keepdims=True), np.quantile(t, [[0.5]], (0, 2)), np.quantile(np.sqrt(x), 1, 0)
np.median(x, 1), np.median(i), [np.quantile(i, 0.4, 1, method=m) for m in ("lower", "higher", "nearest", "midpoint")], np.quantile(x, 0)
np.cov(t[0]), np.cov(v), np.cov(v, k, bias=True), np.cov(t[0].T, rowvar=False), np.corrcoef(t[0])
np.where(b, x, 0), np.where(i, 1, 0.5), np.where(b, u, k), np.select([b, i > 0], [x, 2], -1), x.real, x.imag, x.conj()
np.clip(x, 0, 1), x.clip(max=v), np.clip(i, -0.5, None), np.clip(u, -1, 300), np.clip(3, i, k)
np.round(x), x.round(1), np.round(i * 7, -1), np.nan_to_num(x / i), np.nan_to_num(x / i, nan=1, neginf=2)
np.isclose(x, x + i * 1e-5), np.allclose(i, k), np.array_equal(x, y), np.array_equal(x / i, x / i, True), np.isposinf(x / i)
np.sinc(i / 2), np.polyval([1, 2, 3], x), np.interp(x, np.sort(v), k), np.interp(i, [0, 1], [2, 3], -1, 9)
np.diff(x), np.diff(i, 2, 0), np.diff(b), np.diff(x, prepend=0, append=y), np.trapezoid(x), np.trapezoid(x, w, axis=0)
np.gradient(x), np.gradient(i, 0.5, axis=1)
[f(v, w, mode) for f in (np.convolve, np.correlate) for mode in ("full", "same", "valid")]
x @ v, w @ i, x.dot(y.T), np.dot(x, t.mT), np.dot(x, 2), b @ b.T, np.inner(x, t), np.vdot(x, i), np.outer(x, v), np.kron(x, t)
np.tensordot(t, x, ([0, 2], [0, 1])), np.tensordot(x, v, 1), np.tensordot(v, w, 0), np.vecdot(x, y), np.vecdot(x, y, axis=0)
np.einsum("ij,kj", x, i), np.einsum("...j->...", t), np.cross(t, t[::-1], axis=1), np.linalg.multi_dot([x, s, y.T])
np.linalg.det(s), np.linalg.matrix_power(s, 3), np.linalg.matrix_power(s, 0), np.linalg.matrix_transpose(t)
np.linalg.norm(t), np.linalg.norm(i, axis=1), [np.linalg.norm(v, p) for p in (0, 1, 2, 3, np.inf)], np.linalg.vector_norm(t, axis=(0, 1))
[np.linalg.norm(x, p) for p in ("fro", 1, -1, np.inf, -np.inf)], np.linalg.matrix_norm(t, keepdims=True)
divmod(i, k), divmod(x, y), np.modf(x), 7 // i, -u, +x, ~i, ~b, b ^ b[::-1], 1 << abs(i), i >> 1, u > -1, u == 300
x.at[1:-1, ::1].set(0), x.at[:, 2:].add(y[:, 2:]), x.at[b].set(1), x.at[w > 0].multiply(2), x.at[...].max(v)
x.at[b].set(y[b]), x.at[:, ::-2].min(0), t.at[:, [0, 0, 2]].add(1), t.at[..., 1, :].set(v), x.at[-2:].set(v[None, None])
x.at[0].set(v), i.at[[0, -1], [0, 0]].add(k[0]), x.at[x.shape[0] - 2 :].add(1), x.at[:, k[0] :].set(3)
""".strip().splitlines()  # noqa: E501


class Updatable(np.ndarray):
    """NumPy's own assignment and `ufunc.at`, behind the spelling `x.at[index]`."""

    @property
    def at(self):
        return _At(np.asarray(self))


class _At:
    def __init__(self, array, index=None):
        self.array, self.index = array.copy(), index

    def __getitem__(self, index):
        return _At(self.array, index)

    def set(self, new):
        self.array[self.index] = new
        return self.array

    def __getattr__(self, name):
        ufunc = getattr(np, {"min": "minimum", "max": "maximum"}.get(name, name))
        return lambda operand: (ufunc.at(self.array, self.index, operand), self.array)[1]


def draw(rng, dtype, shape):
    values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(-3 * (dtype.kind == "i"), 4, shape)
    return np.asarray(values % 2 if dtype.kind == "b" else values).astype(dtype)


def assert_same(got, expected, label="", halves=False):
    """`halves` says that float16 went into the result: NumPy rounds its sums at each step, and opgraph once."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), label
    if got.dtype.kind == "f":
        tolerance = 1e-2 if halves or got.dtype == "float16" else 1e-5
        np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=label)
    else:
        np.testing.assert_array_equal(got, expected, err_msg=label)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[:40])
def test_one_trace_matches_numpy_at_every_size(case):
    code, rng, compared = compile(case, "case", "eval"), np.random.default_rng(0), 0
    g = og.trace(lambda **values: eval(code, {"np": np, "xp": og.numpy, **values}), **TYPES)
    executable = og.compile(g, tuned=False)
    for sizes in SIZES:
        binding = og.dims.Binding(sizes)
        feeds = {name: draw(rng, x.dtype, binding.shape(x.shape)) for name, x in g.inputs.items()}
        arrays = {name: x.view(Updatable) if ".at[" in case else x for name, x in feeds.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = flatten(eval(code, {"np": np, "xp": np, **arrays}))[0]
        except (ValueError, IndexError, ZeroDivisionError):
            continue
        compared += 1
        for (name, got), wanted in zip(executable.run(feeds).items(), expected, strict=True):
            assert_same(got, wanted, f"{name} at {sizes}")
    assert compared


UFUNCS = sorted({f for name in dir(og.numpy) if isinstance(f := getattr(np, name, 0), np.ufunc)}, key=str)
AWKWARD = [0.0, -0.0, 1, -1, 0.1, 0.5, 2, -2.5, 3, 8, 1000, 1e-30, 1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("ufunc", [f for f in UFUNCS if not f.signature], ids=lambda f: f.__name__)
@pytest.mark.parametrize("dtypes", ["float64", pytest.param("float16 int8 uint64 bool", marks=pytest.mark.slow)])
def test_a_ufunc_matches_numpy_on_awkward_values(ufunc, dtypes):
    for dtype in dtypes.split():
        with np.errstate(all="ignore"):
            integers = [0, 1, 2, 3, 7, 127, -1, -3, -128][: 6 if ufunc is np.power else None]
            values = np.array(AWKWARD if "float" in dtype else integers).astype(dtype)
            arrays = [values[:, None], values][-ufunc.nin :]
            try:
                expected = flatten(ufunc(*arrays))[0]
            except TypeError:
                with pytest.raises(og.InferenceError, match=f"numpy.{ufunc.__name__}: does not take"):
                    og.jit(ufunc)(*arrays)
                continue
        if ufunc is np.reciprocal and "float" not in dtype:
            arrays, expected = [values[1:]], [expected[0][1:]]  # NumPy leaves 1 over an integer 0 to the processor
        for got, wanted in zip(flatten(og.jit(ufunc, tuned=False)(*arrays))[0], expected, strict=True):
            assert_same(got, wanted, dtype)
            if ufunc in (np.copysign, np.trunc) or (ufunc is np.nextafter and dtype == "float64"):
                assert got[got == got].tobytes() == wanted[got == got].tobytes()


def test_a_logarithm_of_a_power_of_its_base_is_whole():
    powers = np.arange(-20.0, 23)
    np.testing.assert_array_equal(og.jit(np.log10)(10**powers), powers)
    np.testing.assert_array_equal(og.jit(np.log2)(2**powers), powers)
