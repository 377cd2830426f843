"""Gradients of the operators that move elements, and of the linear ones of signals and quantisation."""

import numpy as np
import pytest

import opgraph as og
from opgraph.testing.gradients import gradient_fault

X, MOST, LEAST = "float32[A, B, C]", 2**63 - 1, -(2**63)
SIZES = [dict(zip("ABC", sizes)) for sizes in ((2, 4, 3), (1, 3, 1), (0, 3, 2))]


def case(op, *inputs, **attributes):
    """An input is a type, to be fed with floats; or the integers of an operand; or None."""
    return pytest.param(op, inputs, attributes, id=f"{op}{list(inputs)}{attributes or ''}".replace("float32", ""))


CASES = [
    case("Transpose", X),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Concat", X, "float32[A, 2, C]", X, axis=-2),
    case("Concat", X, axis=0),
    case("Split", X, axis=1, num_outputs=2),
    case("Split", "float32[A, 5]", [2, 0, 3], axis=-1),
    case("Slice", X, [0, 1], [MOST, -1]),
    case("Slice", X, [-2, LEAST], [MOST, 2], [-1, 1], [1, 1]),
    case("Slice", X, [1000], [MOST], [1]),
    case("Slice", X, [3], [1], [1]),
    case("Slice", X, np.int32([-9]), np.int32([2]), np.int32([1])),
    case("Slice", X, [-1, 0], [LEAST, MOST], [1, 2], [-2, 2]),
    case("Gather", X, [[0, -1], [2, -3]], axis=1),
    case("Gather", X, -1, axis=-1),
    case("Gather", "float32[B, A]", np.int32([1, 1, -2])),
    case("Gather", X, np.int64([]), axis=0),
    case("Expand", "float32[B, 1]", [2, 1, 3]),
    case("Tile", X, [2, 1, 3]),
    case("Tile", X, [1, 0, 2]),
    case("Tile", "float32[]", np.int64([])),
    case("Pad", X, [0, 1, 2, 1, -1, 0]),
    case("Pad", X, [-1, 2], "float32[]", [-2]),
    case("Pad", X, [-5, 6], "float32[1]", [1]),
    *(
        case("Pad", X, pads, value, [1, -1], mode=mode)
        for mode in ("reflect", "edge", "wrap")
        for pads, value in (([2, 1, 9, 0], None), ([-1, 0, 3, 2], "float32[]"))
    ),
    case("CenterCropPad", X, [3, 1, 6]),
    case("CenterCropPad", X, [2, 7], axes=[-1, 1]),
    case("GatherElements", "float32[2, B]", [[0, -1, 2], [1, 1, 1]], axis=1),
    case("GatherND", "float32[B, 2, C]", [[0, 1], [-1, 0], [0, -1]]),
    case("GatherND", "float32[2, B, C]", [[[1], [1]], [[-1], [0]]], batch_dims=1),
    *(
        row
        for reduction in ("none", "add", "mul", "max", "min", "mean")
        for row in (
            case("ScatterElements", "float32[2, B]", [[0, -1, 0]], "float32[1, 3]", axis=1, reduction=reduction),
            case("ScatterND", "float32[B, A]", [[1], [-1], [1]], "float32[3, A]", reduction=reduction),
        )
    ),
    case("ScatterND", "float32[B, A]", np.zeros((2, 0), "int64"), "float32[2, B, A]", reduction="add"),
    case("TensorScatter", "float32[2, B, A]", "float32[2, 2, A]", [1, 0]),
    case("TensorScatter", "float32[2, A, B]", "float32[2, A, 2]", [3, 5], axis=2, mode="circular"),
    case("TensorScatter", X, X),
    *(case("DepthToSpace", "float32[A, 8, B, C]", blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    *(case("SpaceToDepth", "float32[A, B, 4, 2]", blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("ReverseSequence", "float32[B, 2, A]", [3, 1]),
    case("ReverseSequence", "float32[2, B]", [0, 2], batch_axis=0, time_axis=1),
    case("Unique", "float32[B]"),
    case("UniqueWithPad", "float32[2, B]", "float32[2]", batch_rank=1),
    case("UniqueND", X),
    case("UniqueND", X, axis=-2, sorted=False),
    case("DequantizeLinear", np.int8([[1, -7, 3], [4, 5, 6]]), "float32[]", np.int8(2)),
    case("DequantizeLinear", np.int8([[1, -7, 3], [4, 5, 6]]), "float32[2]", np.int8([1, 2]), axis=0),
    case("DequantizeLinear", np.uint8([[1, 7, 3], [4, 5, 6]]), "float32[2, 2]", block_size=2),
    *(
        case("DFT", f"float32[A, B, {parts}]", length, inverse=inverse, onesided=onesided)
        for parts, inverse, onesided in [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 1, 0), (2, 1, 1), (1, 1, 1)]
        for length in (None, 1, 3, 10)
    ),
    case("DFT", "float32[B, A, 2]", None, 0),
    case("STFT", "float32[A, 9]", 2, "float32[B]"),
    case("STFT", "float32[A, 9, 2]", 3, None, 4, onesided=False),
    case("STFT", "float32[A, 9, 2]", 3, "float32[5]", 5),
    case("STFT", "float32[A, B, 1]", 1),
]


def build(op, inputs, attributes, sizes, form="constants"):
    g, feeds, operands, random = og.Graph(), {}, [], np.random.default_rng(0)
    for index, x in enumerate(inputs):
        name = f"x{index}"
        if isinstance(x, str):
            dtype, shape = x.rstrip("]").split("[")
            shape = [size if size in sizes else int(size) for size in shape.split(", ") if size]
            feeds[name] = random.normal(size=[sizes.get(size, size) for size in shape]).astype(dtype)
            operands.append(g.input(name, dtype, None if form == "unknown rank" else shape))
        elif x is not None and form == "fed":
            feeds[name] = np.asarray(x)
            operands.append(g.input(name, feeds[name].dtype, feeds[name].shape))
        else:
            operands.append(x if x is None else np.asarray(x))
    results = g.apply(op, *operands, **attributes)
    g.output(*(results if isinstance(results, tuple) else [results]))
    return g, feeds


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_gradients_match_finite_differences(op, inputs, attributes):
    assert gradient_fault(*build(op, inputs, attributes, SIZES[0])) is None


@pytest.mark.slow
@pytest.mark.parametrize("form", ["constants", "fed", "unknown rank"])
@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_gradients_hold_for_other_sizes_and_forms(op, inputs, attributes, form):
    if (op, form) == ("DequantizeLinear", "unknown rank"):
        with pytest.raises(og.OpGraphError, match="the rank of x1 is unknown"):  # it says which way a scale applies
            gradient_fault(*build(op, inputs, attributes, SIZES[0], form))
        return
    for sizes in SIZES[1:] if form == "constants" else SIZES[:1]:
        assert gradient_fault(*build(op, inputs, attributes, sizes, form), probes=12) is None


@pytest.mark.parametrize(("op", "inputs", "attributes"), CASES)
def test_gradients_have_exact_types_and_demand_nothing_new(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes, SIZES[0])
    derived = og.grad(g, of=next(iter(g.outputs)), wrt=list(feeds))
    assert [derived.outputs[f"grad_{name}"].type for name in feeds] == [g[name].type for name in feeds]
    assert list(map(str, derived.requirements)) == list(map(str, g.requirements))
    assert list(map(str, derived.assumptions)) == list(map(str, g.assumptions))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("ScatterElements", [[5, 1], [0, 0, 1], [5, 5, 0]], {"reduction": "max"}, [[1 / 3, 1], [1 / 3, 1 / 3, 0]]),
        ("ScatterElements", [[2, 3], [0, 0, 1, 1], [0, 4, 0, 0]], {"reduction": "mul"}, [[0, 0], [8, 0, 0, 0]]),
        ("Unique", [[7, 2, 7]], {}, [[0.5, 1, 0.5]]),
        ("UniqueWithPad", [[7, 7, 7, 2], 0], {}, [[1 / 3, 1 / 3, 1 / 3, 1], 2]),
        ("DynamicQuantizeLinear", [[3, -1, 3, 0]], {}, [[0.5 / 255, -1 / 255, 0.5 / 255, 0]]),
    ],
)
def test_ties_share_and_zeros_divide_nothing(op, inputs, attributes, expected):
    g = og.Graph()
    operands = [
        g.constant(x, "int64" if (op, i) == ("ScatterElements", 1) else "float32") for i, x in enumerate(inputs)
    ]
    g.apply(op, *operands, name="node", **attributes)
    of = next(y.name for y in g.draft.nodes[0].outputs if y.type.dtype == "float32")
    results = og.compile(og.grad(g, of, [x for x in operands if x.dtype == "float32"])).run({})
    for result, wanted in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-6)


def test_operands_computed_from_shapes_keep_sizes_exact():
    g = og.Graph()
    x, other = g.input("x", "float32[N, T]"), g.input("other", "float32[S]")
    length = other.shape[0]
    tail = g.apply("Slice", g.apply("Pad", x, [0, length, 0, 1]), [-length - 1], [MOST], [1])
    g.output(y=g.apply("Tile", g.apply("Slice", tail, [0], [length], [0]), [1, length]))
    derived = og.grad(g, "y", "x")
    assert derived["grad_x"].type == x.type
    assert not derived.requirements and not derived.assumptions and not derived.draft.knowledge.unknowns
    assert gradient_fault(g, {"x": np.ones((3, 4), "float32"), "other": np.ones(2, "float32")}) is None
