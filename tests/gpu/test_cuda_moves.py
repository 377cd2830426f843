"""The CUDA kernels that only move elements, against NumPy, bit for bit."""

import itertools

import numpy as np
import pytest
from cuda_checks import compiled

import opgraph as og
from opgraph import ops
from opgraph.backends.gpu.kernels import base

pytestmark = pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])


def numbered(dtype, *shape):
    """Neighbours along each axis differ. The floats include NaN with payloads, and subnormals."""
    return (
        np.random.default_rng(len(shape))
        .integers(256, size=(*shape, np.dtype(dtype).itemsize), dtype="u1")
        .view(dtype)[..., 0]
        .copy()
    )


def test_transposes(check, dtype):
    for shape, perm in itertools.product([(2, 3, 16), (17, 2, 35)], [None, *itertools.permutations(range(3))]):
        kernel = check(ops.Transpose(perm=perm), numbered(dtype, *shape))
        assert bool(kernel.tiles) == (shape[0] == 17 and perm not in [(0, 1, 2), (1, 0, 2), (0, 2, 1)])
    assert check(ops.Transpose(perm=(0, 3, 2, 1)), numbered(dtype, 2, 70, 3, 33)).tiles == 36
    check(ops.Transpose(), numbered(dtype))


@pytest.mark.parametrize(("axis", "inner"), [(1, 16), (-1, 1), (0, 3)])
@pytest.mark.parametrize("lengths", [(16, 32), (2, 0, 4, 2, 6, 300)])
def test_concat_and_split(check, dtype, axis, inner, lengths):
    shapes = [{1: (3, length, inner), -1: (3, length), 0: (length, inner)}[axis] for length in (*lengths, sum(lengths))]
    *pieces, whole = (numbered(dtype, *shape) for shape in shapes)
    check(ops.Concat(axis=axis), *pieces)
    check(ops.Split(axis=axis), whole, list(lengths))


@pytest.mark.parametrize(
    "bounds",
    [
        ([1], [3]),
        ([16], [2**63 - 1], [-1]),
        ([-30, 1], [-1, 4], [2, 1]),
        ([99, -2], [-99, 0], [2, 0], [-1, -2]),
        ([-99, 3], [-(2**63), 99], [1, 2], [-1, 2**62]),
        ([1, -1], [5, -99], [2, 1], [3, -2]),
    ],
    ids=str,
)
def test_slices(check, dtype, bounds):
    check(ops.Slice(), numbered(dtype, 4, 5, 32), *bounds)


def test_expand_and_tile(check, dtype):
    for shape in [(), (16,), (3, 1), (2, 1, 16)]:
        check(ops.Expand(), numbered(dtype, *shape), [2, 2, 3, 16])
    check(ops.Tile(), numbered(dtype, 2, 3, 16), [3, 1, 2])
    check(ops.Tile(), numbered(dtype, 1, 3), [2, 2])


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_gathers(check, dtype, index_type):
    x = numbered(dtype, 5, 6, 16)

    def indices(*shape):
        return np.array(np.random.default_rng(0).integers(-5, 5, shape), index_type)

    for axis in (0, 1, -1):
        check(ops.Gather(axis=axis), x, indices())
        check(ops.Gather(axis=axis), x, indices(2, 7))
        check(ops.GatherElements(axis=axis), x, indices(4, 1, 16))
        check(ops.GatherElements(axis=axis), x, indices(5, 3, 1))
    for batch_dims, shape in [(0, (1,)), (0, (4, 2)), (0, (2, 4, 3)), (1, (5, 1)), (1, (5, 3, 2)), (2, (5, 6, 2, 1))]:
        check(ops.GatherND(batch_dims=batch_dims), x, indices(*shape).astype("int64"))


@pytest.mark.parametrize("wrong", [-6, 5, 2**32, -(2**63)])
def test_an_index_out_of_range_fails_the_run(gpu, dtype, wrong):
    arrays = [numbered(dtype, 5, 5), np.int64([[0, 1], [2, wrong]])]
    for op in (ops.Gather(), ops.GatherElements(), ops.GatherND()):
        with pytest.raises(og.OpGraphError, match=rf"{op.op_name}.*an index must be in \[-5, 4\]"):
            compiled(op, arrays, gpu.name, kernels={op.op_name: "cuda"}).call(arrays)


def test_what_is_small_or_too_large_or_has_too_many_axes_goes_to_the_array_kernel(gpu, monkeypatch, dtype):
    monkeypatch.setattr(base, "MAX_ELEMENTS", 20_000)
    for shape, reason in [((3, 4), "not worth compiling"), ((200, 101), "32-bit offsets"), ((4,) * 7, "separate axes")]:
        x = numbered(dtype, *shape)
        exe = compiled(ops.Transpose(), [x], gpu.name)
        assert exe.call([x])[0].tobytes() == x.T.tobytes() and reason in exe.explain()
