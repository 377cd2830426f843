"""Gradients of the operators that move elements, and of the linear ones of signals and quantisation."""

import numpy as np
import pytest
from one_node import assert_exact_and_demands_nothing_new, build, case, for_cases

import opgraph as og
from opgraph.testing.gradients import gradient_fault

X, MOST, LEAST = "[A, B, C]", 2**63 - 1, -(2**63)
SIZES = [dict(zip("ABC", sizes)) for sizes in ((2, 4, 3), (1, 3, 1), (0, 3, 2))]


CASES = [
    case("Transpose", X),
    case("Transpose", X, perm=[1, 2, 0]),
    case("Concat", X, "[A, 2, C]", X, axis=-2),
    case("Concat", X, axis=0),
    case("Split", X, axis=1, num_outputs=2),
    case("Split", "[A, 5]", [2, 0, 3], axis=-1),
    case("Slice", X, [0, 1], [MOST, -1]),
    case("Slice", X, [-2, LEAST], [MOST, 2], [-1, 1], [1, 1]),
    case("Slice", X, [1000], [MOST], [1]),
    case("Slice", X, [3], [1], [1]),
    case("Slice", X, np.int32([-9]), np.int32([2]), np.int32([1])),
    case("Slice", X, [-1, 0], [LEAST, MOST], [1, 2], [-2, 2]),
    case("Gather", X, [[0, -1], [2, -3]], axis=1),
    case("Gather", X, -1, axis=-1),
    case("Gather", "[B, A]", np.int32([1, 1, -2])),
    case("Gather", X, np.int64([]), axis=0),
    case("Expand", "[B, 1]", [2, 1, 3]),
    case("Tile", X, [2, 1, 3]),
    case("Tile", X, [1, 0, 2]),
    case("Tile", "[]", np.int64([])),
    case("Pad", X, [0, 1, 2, 1, -1, 0]),
    case("Pad", X, [-1, 2], "[]", [-2]),
    case("Pad", X, [-5, 6], "[1]", [1]),
    *(
        case("Pad", X, pads, value, [1, -1], mode=mode)
        for mode in ("reflect", "edge", "wrap")
        for pads, value in (([2, 1, 9, 0], None), ([-1, 0, 3, 2], "[]"))
    ),
    case("CenterCropPad", X, [3, 1, 6]),
    case("CenterCropPad", X, [2, 7], axes=[-1, 1]),
    case("GatherElements", "[2, B]", [[0, -1, 2], [1, 1, 1]], axis=1),
    case("GatherND", "[B, 2, C]", [[0, 1], [-1, 0], [0, -1]]),
    case("GatherND", "[2, B, C]", [[[1], [1]], [[-1], [0]]], batch_dims=1),
    *(
        row
        for reduction in ("none", "add", "mul", "max", "min", "mean")
        for row in (
            case("ScatterElements", "[2, B]", [[0, -1, 0]], "[1, 3]", axis=1, reduction=reduction),
            case("ScatterND", "[B, A]", [[1], [-1], [1]], "[3, A]", reduction=reduction),
        )
    ),
    case("ScatterND", "[B, A]", np.zeros((2, 0), "int64"), "[2, B, A]", reduction="add"),
    case("TensorScatter", "[2, B, A]", "[2, 2, A]", [1, 0]),
    case("TensorScatter", "[2, A, B]", "[2, A, 2]", [3, 5], axis=2, mode="circular"),
    case("TensorScatter", X, X),
    *(case("DepthToSpace", "[A, 8, B, C]", blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    *(case("SpaceToDepth", "[A, B, 4, 2]", blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("ReverseSequence", "[B, 2, A]", [3, 1]),
    case("ReverseSequence", "[2, B]", [0, 2], batch_axis=0, time_axis=1),
    case("Unique", "[B]"),
    case("UniqueWithPad", "[2, B]", "[2]", batch_rank=1),
    case("UniqueND", X),
    case("UniqueND", X, axis=-2, sorted=False),
    case("DequantizeLinear", np.int8([[1, -7, 3], [4, 5, 6]]), "[]", np.int8(2)),
    case("DequantizeLinear", np.int8([[1, -7, 3], [4, 5, 6]]), "[2]", np.int8([1, 2]), axis=0),
    case("DequantizeLinear", np.uint8([[1, 7, 3], [4, 5, 6]]), "[2, 2]", block_size=2),
    *(
        case("DFT", f"[A, B, {parts}]", length, inverse=inverse, onesided=onesided)
        for parts, inverse, onesided in [(1, 0, 0), (2, 0, 0), (1, 0, 1), (2, 1, 0), (2, 1, 1), (1, 1, 1)]
        for length in (None, 1, 3, 10)
    ),
    case("DFT", "[B, A, 2]", None, 0),
    case("STFT", "[A, 9]", 2, "[B]"),
    case("STFT", "[A, 9, 2]", 3, None, 4, onesided=False),
    case("STFT", "[A, 9, 2]", 3, "[5]", 5),
    case("STFT", "[A, B, 1]", 1),
]


@for_cases(CASES)
def test_gradients_match_finite_differences(op, inputs, attributes):
    assert gradient_fault(*build(op, inputs, attributes, SIZES[0])) is None


@pytest.mark.slow
@pytest.mark.parametrize("unknown", [None, "constants", "ranks"])
@for_cases(CASES)
def test_gradients_hold_for_other_sizes_and_with_less_known(op, inputs, attributes, unknown):
    if (op, unknown) == ("DequantizeLinear", "ranks"):
        with pytest.raises(og.OpGraphError, match="the rank of x1 is unknown"):  # it says which way a scale applies
            gradient_fault(*build(op, inputs, attributes, SIZES[0], ranks=False))
        return
    for sizes in SIZES[:1] if unknown else SIZES[1:]:
        g, feeds = build(op, inputs, attributes, sizes, ranks=unknown != "ranks", constants=unknown != "constants")
        assert gradient_fault(g, feeds, probes=12) is None


@for_cases(CASES)
def test_gradients_have_exact_types_and_demand_nothing_new(op, inputs, attributes):
    g, feeds = build(op, inputs, attributes, SIZES[0])
    assert_exact_and_demands_nothing_new(g, og.grad(g, of="y", wrt=list(feeds)), feeds)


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
