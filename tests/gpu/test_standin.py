"""What the stand-in for CuPy computes, refuses and counts."""

import operator

import attrs
import numpy as np
import pytest
from ml_dtypes import bfloat16
from sample_calls import NAMES, moved, numpys, sample_arguments

from opgraph.errors import DeviceError
from opgraph.testing.emulator import count_transfers

HOST = {
    "x": np.array([[3, -1, 2], [0.5, 7, -4]], "float32"),
    "s": np.array([[2, 1], [1, 3]], "float32"),
    "v": np.array([1, 2, 2, 5], "float32"),
    "i": np.array([2, 0, 1]),
    "m": np.array([[True, False, True], [False, False, True]]),
}


def evaluate(code, xp):
    """The value of the last statement, with the arrays above on `xp`."""
    names = {"xp": xp, "np": np, "bfloat16": bfloat16} | {name: xp.array(array) for name, array in HOST.items()}
    *statements, result = code.split("; ")
    with count_transfers() as transfers:
        exec("; ".join(statements), names)
        return eval(f"({result})", names), transfers


def cases(text):
    return [line.strip() for line in text.strip().splitlines()]


AS_NUMPY = cases("""
    xp.arange(5), xp.arange(1, 7, 2, dtype="int32"), xp.linspace(0, 1, 3), xp.indices((2, 3)), xp.identity(2)
    xp.zeros((2, 1), "int8"), xp.ones(2), xp.full(2, x[0, 0], "float16"), xp.eye(2, 3, k=1), xp.tri(2, 3, dtype=bool)
    xp.zeros_like(x), xp.ones_like(x, dtype=bool), xp.full_like(x, 2), xp.empty_like(x)[:0], xp.empty(0), xp.copy(x)
    xp.array([1, 2]), xp.asarray(x, "float64"), xp.asarray([v, v]), xp.ascontiguousarray(x.T), xp.from_dlpack(x)
    *xp.meshgrid(v, i, indexing="ij"), *xp.ix_(i, i), *xp.broadcast_arrays(x, i), xp.broadcast_to(i, (2, 3))
    xp.concatenate([x, x], axis=1), xp.stack((v, v), -1), xp.hstack([x, x]), xp.vstack([x, x]), xp.append(v, [1])
    *xp.split(x, [1], axis=1), *xp.array_split(v, 3), xp.atleast_1d(x[0, 0]), xp.atleast_2d(v)
    xp.reshape(x, -1), x.reshape(3, 2), x.reshape((6,)), xp.ravel(x), x.flatten()
    xp.expand_dims(x, 1), xp.squeeze(x[:1]), xp.tril(x), xp.triu(x, 1)
    xp.transpose(x), x.transpose(1, 0), x.T, x.mT, xp.matrix_transpose(x), xp.moveaxis(x, 0, 1), xp.swapaxes(x, 0, 1)
    xp.flip(x, 1), xp.roll(x, 1, 1), xp.tile(x, (2, 1)), xp.repeat(x, 2, 0), x.repeat(i, axis=1)
    xp.diag(v), xp.diagonal(x), xp.trace(s), xp.pad(x, 1, constant_values=9), xp.pad(x, [(0, 0), (1, 2)], "reflect")
    xp.lib.stride_tricks.as_strided(v, (3, 2), (4, 4)), xp.lib.stride_tricks.sliding_window_view(v, 2)
    x[1], x[:, ::-2], x[..., None, i], x[m], x[[1, 0], i[1:]], x[1, -1], x[:, m[0]], x[None, 0, i], x[[]], *x
    xp.take(x, i, axis=1), x.take(4), xp.take_along_axis(x, i[None], 1), xp.compress(m[0], x, 1), xp.where(m, x, 0)
    x[:, 0] = 8; x[1, i] = v[:3]; x[m] = 0; x
    xp.put(x, i, 9); xp.put_along_axis(s, i[1:, None], 4, 1); xp.copyto(v, 0, where=v > 2); m.fill(True); x, s, v, m
    xp.add.at(v, i // 2, 1); xp.maximum.at(x, (i // 2, i), v[1:]); xp.minimum.at(s, (slice(None), [0, 0]), 0); v, x, s
    xp.add.reduce(x), xp.multiply.accumulate(x, 1), xp.subtract.outer(v, i)
    x + 1, 2 - x, np.float32(2) * x, x / i[0], i // 2, i % 2, x**2, -x, abs(x), ~m, m & m, i << 1, x >= 2, *divmod(i, 2)
    y = x; y += 1; xp.multiply(x, x, x); xp.sqrt(x, out=x); xp.add(i, 0.5, out=i, casting="unsafe"); y, i
    xp.clip(x, 0, None), x.clip(max=2), xp.round(x), xp.around(x, 1), xp.diff(v), xp.nan_to_num(x), xp.sinc(v * 0)
    xp.isclose(x, 2), xp.isin(v, i), xp.isneginf(x), xp.isposinf(x), xp.real(x), xp.imag(x), x.conj(), x.view("int32")
    xp.sum(x), x.sum(1, keepdims=True), xp.prod(i), xp.mean(x, 0), xp.var(x, ddof=1), xp.std(x)
    xp.max(x, 1), xp.min(x), xp.amax(x), xp.amin(x), xp.all(m, 0), xp.any(m)
    xp.count_nonzero(m, 1), xp.count_nonzero(m), x.astype("float16").sum()
    xp.argmax(x), xp.argmin(x, 1, keepdims=True), xp.cumsum(x, 1), xp.cumprod(v), x.sum(0, out=v[:3]), v
    s @ x, xp.matmul(s[None], x), xp.dot(v, v), xp.outer(v, i), xp.tensordot(s, x, 1), xp.einsum("ij,jk->k", s, x)
    xp.sort(x), xp.argsort(v, kind="stable"), xp.lexsort(x), xp.searchsorted(v, x, "right"), xp.bincount(i, minlength=5)
    x.sort(axis=0); x
    *xp.unique(v, True, True, True), *xp.nonzero(m), *xp.where(m), xp.argwhere(m), xp.flatnonzero(m)
    *xp.unravel_index(i, (2, 2)), xp.fft.fft(v), xp.fft.ifft(v), xp.fft.rfft(v), xp.fft.irfft(v, 4)
    xp.linalg.det(s), xp.linalg.inv(s), xp.linalg.norm(v), *xp.linalg.slogdet(s), xp.linalg.solve(s, x)
    xp.asarray([xp.ndim(x), *xp.shape(x), xp.may_share_memory(x, x.T), xp.shares_memory(x, v)]),
    np.sum(x), np.exp(v), x.astype(np.result_type(x, i)), np.median(x, axis=0), np.linalg.eigvalsh(s)
    xp.r_[v, 1], xp.c_[v, v], xp.mgrid[:2, :3], xp.add.reduceat(v, [0, 2]), xp.asarray([xp.allclose(x, x)])
    xp.zeros((2, 3), order="F"), xp.sum(x, None, None, None), xp.sort(x, axis=None), xp.unique_counts(v).counts
""")


@pytest.mark.parametrize("code", AS_NUMPY)
def test_answers_are_numpys(gpu, code):
    results, expected = (evaluate(code, module)[0] for module in (gpu.xp, np))
    for result, want in zip(*(r if isinstance(r, tuple) else (r,) for r in (results, expected)), strict=True):
        assert isinstance(result, gpu.xp.ndarray)
        np.testing.assert_allclose(result.get(), want, rtol=1e-6, atol=1e-6, strict=True)


def flattened(result):
    return [leaf for part in result for leaf in flattened(part)] if isinstance(result, list | tuple) else [result]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", NAMES)
def test_each_of_cupys_functions_answers_as_numpys_does(emulated, name):
    xp, arguments = emulated.xp, sample_arguments(name)
    ours, theirs = moved(arguments, xp.asarray), moved(arguments, np.copy)
    results, expected = operator.attrgetter(name)(xp)(*ours), numpys(name)(*theirs)
    for result, want in zip(flattened([results, ours]), flattened([expected, theirs]), strict=True):
        if isinstance(want, np.ndarray | np.generic):
            assert (result.dtype, result.shape) == (want.dtype, want.shape)
            assert name.startswith("empty") or np.array_equal(result.get(), want, equal_nan=True)
        else:
            assert result == want


@pytest.mark.parametrize("source", ["xp.random", "xp.random.RandomState(1)", "xp.random.default_rng(1)"])
def test_random_numbers_are_on_the_device_in_the_dtype_asked_for(gpu, source):
    drawn = evaluate(f"{source}.uniform(2, 3, size=(50, 2), dtype='float32')", gpu.xp)[0].get()
    assert (drawn.shape, drawn.dtype) == ((50, 2), "float32") and 2 <= drawn.min() < drawn.max() <= 3


@pytest.mark.parametrize("code", ["xp.ElementwiseKernel('T x', 'T y', 'y = x')", "xp.cuda.runtime.memGetInfo()"])
def test_what_only_a_gpu_can_run_is_a_device_error(emulated, code):
    with pytest.raises(DeviceError, match=r"CuPy has cupy\..*, but the emulated GPU cannot run it"):
        evaluate(code, emulated.xp)


def test_what_cupy_lacks_is_said_to_be_cupys_lack(emulated):
    with pytest.raises(AttributeError, match=r"^CuPy has no cupy\.insert"):
        evaluate("xp.insert", emulated.xp)


@pytest.mark.parametrize(
    "code",
    cases("""
        np.asarray(x)
        range(i[0])
        xp.add(x, [1, 2, 3])
        x + np.ones(3)
        np.ones(3) * x
        xp.exp(x, where=m)
        xp.exp(x, out=np.empty((2, 3)))
        xp.cumsum(np.ones(3))
        xp.dot(np.ones(4), v)
        xp.sum(x, initial=0)
        xp.take(x, i, mode="clip")
        xp.take(x, i, out=xp.empty(3, "float64"))
        xp.concatenate([v, np.ones(2)])
        xp.where(m, x, np.ones(3))
        xp.repeat(i, np.array([1, 2, 3]))
        xp.argsort(v, kind="quicksort")
        xp.sort(v.astype(bfloat16))
        xp.unique(v.astype(bfloat16))
        b = s.astype(bfloat16); b[None] @ b
        xp.add.at(v.astype(bfloat16), i, 1)
        xp.add.at(i.astype("int8"), i, 1)
        xp.maximum.at(v.astype("float16"), i, 1)
        xp.multiply.at(v, i, 2)
        xp.maximum.reduce(x)
        xp.errstate
        xp.median(np.ones(3))
        xp.zeros(i[0])
        x.astype('float64', casting='safe')
        xp.einsum('ij->i', x, out=v[:2])
        xp.asarray(["a"])
        x.flags.writeable
        x[0] = np.ones(3); x
        x[0] = [1, 2, 3]; x
        x[2]
        x[v]
    """),
)
def test_refuses_what_cupy_refuses(gpu, code):
    with pytest.raises((TypeError, ValueError, IndexError, AttributeError, NotImplementedError)):
        evaluate(code, gpu.xp)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("v[i + 3]", [2, 5, 1]),
        ("x[i, i - 9]", [2, 3, 7]),
        ("xp.take(v, i - 8)", [2, 1, 2]),
        ("xp.take_along_axis(v, i + 4, 0)", [2, 1, 2]),
        ("v[i + 5] = 0; v", [1, 0, 0, 0]),
        ("xp.add.at(v, i + 4, 1); v", [2, 3, 3, 5]),
        ("element = v[1]; element[...] = 9; v", [1, 9, 2, 5]),
        ("xp.asarray([-np.inf, -1.5, 3e9, np.inf]).astype('int32')", [-(2**31), -1, 2**31 - 1, 2**31 - 1]),
        ("u = xp.empty(2, 'uint64'); u[...] = xp.asarray([-1, 1e30]); u", [0, 2**64 - 1]),
        ("xp.asarray([300, -1, 3e9, np.inf], 'float32').astype('uint8')", [44, 0, 0, 255]),
        ("xp.asarray([70000, -300, 3e9, np.nan], 'float32').astype('int16')", [4464, -300, -1, 0]),
        ("xp.asarray([np.nan]).astype('int64')", [-(2**63)]),
        ("xp.ones(1000, bfloat16).sum()", 1000),
        ("h = xp.asarray([6e4, 6e4, -6e4], 'float16'); xp.stack([h, h], 1).sum(0)", [6e4, 6e4]),
        ("xp.signbit(xp.stack([xp.asarray(-0.0), xp.asarray([-0.0])[0], xp.full((), -0.0)]))", [False, True, True]),
        ("v[:2] = -0.0; v[2:].fill(-0.0); xp.signbit(v).any()", False),
        ("xp.argsort(xp.asarray([1, np.nan, -np.nan]))", [2, 0, 1]),
        ("xp.argsort(xp.asarray([[1, np.nan, -np.nan]]))", [[0, 1, 2]]),
        ("b = xp.ones((1, 1000), bfloat16); (b @ b.T).view('uint16')", [[0x447A]]),
        ("xp.isinf(v / 0).all()", True),
        ("xp.fmod(xp.asarray([2**53 + 1, -7]), 2)", [0, -1]),
        ("xp.asarray([1.0, 1e17]) // 0.1", [10, 1e18]),
        ("xp.asarray([1e17, -1]) % 3", [0, 2]),
    ],
)
def test_differs_from_numpy_as_cupy_does(gpu, code, expected):
    assert evaluate(code, gpu.xp)[0].tolist() == expected


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("xp.isnan(xp.empty(2, 'float32'))", [True, True]),
        ("xp.empty_like(i)", [-1, -1, -1]),
        ("v[[0, 0]] = xp.asarray([8, 9]); v[0]", 8),
        ("xp.asarray([np.nan, 1, np.nan]).argmax()", 2),
        ("xp.asarray([6e4, 6e4, -6e4], 'float16').sum()", np.inf),
    ],
)
def test_what_a_gpu_leaves_open_is_not_as_in_numpy(emulated, code, expected):
    assert evaluate(code, emulated.xp)[0].tolist() == expected


@pytest.mark.parametrize(
    ("code", "dtype"),
    [
        ("xp.where(m, b, b)", "float32"),
        ("xp.tril(b)", "float32"),
        ("b.round()", "float32"),
        ("divmod(b, b)[1]", "float32"),
        ("b.var()", "float64"),
        ("xp.std(b)", "float64"),
        ("xp.maximum(b, b).sum()", "bfloat16"),
    ],
)
def test_what_bfloat16_becomes(gpu, code, dtype):
    assert evaluate(f"b = x.astype(bfloat16); {code}", gpu.xp)[0].dtype.name == dtype


@pytest.mark.parametrize(
    ("code", "uploads", "downloads"),
    [
        ("xp.where(m, x[:, i], 0).sum(0) + xp.arange(3) + xp.asarray(i)", 0, 0),
        ("xp.asarray([1, 2]), x[[0]], xp.take(v, np.arange(2))", 3, 0),
        ("int(i[0]), float(v[0]), bool(m.any()), i[0].item(), i.tolist(), x.get(), xp.asnumpy(x)", 0, 7),
        ("xp.nonzero(m), xp.where(m), xp.unique(v), x[m], v[:3].repeat(i)", 0, 5),
        ("x[m] = v[0]; x", 0, 1),
    ],
)
def test_counts_transfers(emulated, code, uploads, downloads):
    assert attrs.astuple(evaluate(code, emulated.xp)[1]) == (uploads, downloads, 0)


def test_a_function_that_only_calls_a_method_works_on_a_host_array(gpu):
    product = gpu.xp.prod(np.array([2, 3]))
    assert type(product) is np.int64 and product == 6


def test_out_and_unconverted_arrays_come_back_themselves(gpu):
    x = gpu.xp.ones(3)
    assert gpu.xp.exp(x, out=x) is x
    assert gpu.xp.asarray(x) is x
    assert x.astype(x.dtype, copy=False) is x
    assert not gpu.xp.may_share_memory(x, x.astype(x.dtype))
