"""Every element that inference claims for a small tensor is the one that the kernels compute."""

import random

import numpy as np
import pytest

import opgraph as og
from opgraph import dtypes, ops
from opgraph.dims import Binding
from opgraph.infer.folding import elements_of
from opgraph.ir.elements import as_elements, evaluate_elements

UNARY = "Abs Neg Relu Sign Floor Ceil Round Not".split()  # noqa: SIM905
BINARY = "Add Sub Mul Div Div Mod Min Max Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor".split()  # noqa: SIM905
WHOLE = [0, 1, 2, 2, 3, 4, 7, 32, -1, -2, -3, 127, 1000, 2**31 - 1, 2**45, 2**63 - 1]
FRACTIONS = [0.5, 0.25, 1.5, -0.5, 0.7, 1 / 3, np.inf, np.nan]
COMMON = [dtypes.INT64, dtypes.INT32, dtypes.FLOAT32, dtypes.FLOAT64]
LARGE = [127, 128, 257, 2049, 32768, 2**16 + 1, 2**24 - 1, 2**24 + 1]  # each is at the edge of some dtype


class Chain:
    """A graph over the shape of one input, and beside it the real arrays for some sizes of that input."""

    def __init__(self, shapes):
        self.g = og.Graph()
        self.bindings = [Binding(dict(zip("NHW", shape))) for shape in shapes]
        self.values = [self.g.apply("Shape", self.g.input("x", "bool", ("N", "H", "W")))]
        self.real = {self.values[0].name: [np.array(shape) for shape in shapes]}
        self.claims = 0

    def apply(self, op, *inputs):
        """Add a node, on values or host arrays, and check what inference says of its result."""
        value = op(*(self.g.constant(x) if isinstance(x, np.ndarray) else x for x in inputs))
        columns = [[x] * len(self.bindings) if isinstance(x, np.ndarray) else self.real[x.name] for x in inputs]
        self.real[value.name] = [run(op, arrays) for arrays in zip(*columns)]
        self.check(value)
        return value

    def check(self, value):
        elements = elements_of(value.tensor).ravel()
        known = [index for index, element in enumerate(elements) if element is not None]
        assumptions = self.g.assumptions
        for binding, real in zip(self.bindings, self.real[value.name]):
            if real is not None and known and holds(binding, assumptions):
                claimed = evaluate_elements(as_elements(elements[known]), value.dtype, binding)
                agree = np.array_equal(claimed, real.ravel()[known], equal_nan=value.dtype in dtypes.FLOATS)
                assert agree, f"{elements} is {real} for {binding.values} in\n{self.g}"
                self.claims += len(known)
        if value.tensor.elements is not None:
            self.values.append(value)


def holds(binding, assumptions):
    try:
        return all(binding.holds(entry.condition) for entry in assumptions)
    except ZeroDivisionError:  # the divisor has an assumption of its own
        return False


def run(op, arrays):
    try:
        return None if any(array is None for array in arrays) else op(*arrays)
    except og.KernelError as error:
        assert "divided by 0" in str(error)
        return None


def add_random_node(chain, rng):
    x = rng.choice(chain.values[-4:])

    def partner(dtype=x.dtype):
        alike = [value for value in chain.values if value.dtype == dtype]
        if alike and rng.random() < 0.4:
            return chain.apply(ops.Gather(), rng.choice(alike), np.array([rng.choice([0, -1]) for _ in range(3)]))
        return constant(dtype)

    def constant(dtype):
        with np.errstate(over="ignore"):
            return np.array(rng.choice(WHOLE + FRACTIONS * (dtype in dtypes.FLOATS))).astype(dtype)

    def flags(*names):
        return {name: rng.random() < 0.5 for name in names}

    kind = rng.choices(["cast", "unary", "binary", "where", "clip", "pow", "reduce", "scan"], [6, 5, 14, 3, 1, 1, 1, 1])
    match kind[0]:
        case "cast":
            op, inputs = ops.Cast(to=rng.choice(COMMON * 3 + list(dtypes.ALL))), [x]
        case "unary":
            op, inputs = getattr(ops, rng.choice(UNARY))(), [x]
        case "binary":
            name = rng.choice(BINARY)
            op = ops.Mod(**flags("fmod")) if name == "Mod" else getattr(ops, name)()
            inputs = [x, partner()][:: rng.choice([1, 1, -1])]
        case "where":
            op, inputs = ops.Where(), [partner(dtypes.BOOL), x, partner()]
        case "clip":
            op, inputs = ops.Clip(), [x, constant(x.dtype), constant(x.dtype)]
        case "pow":
            op, inputs = ops.Pow(), [x, np.array(rng.randrange(5), rng.choice(COMMON))]
        case "reduce":
            op, inputs = rng.choice([ops.ReduceSum, ops.ReduceProd, ops.ReduceMin, ops.ReduceMax])(), [x]
        case _:
            op, inputs = rng.choice([ops.CumSum, ops.CumProd])(**flags("exclusive", "reverse")), [x, np.array(0)]
    if x.dtype in op.signature.input_at(kind == ["where"]).allowed:
        chain.apply(op, *inputs)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_random_chains_claim_only_what_the_kernels_give(seed):
    rng, claims = random.Random(seed), 0
    for _ in range(20):
        small = [[rng.randrange(limit) for _ in "NHW"] for limit in (2, 4, 9, 40, 300)]
        chain = Chain([*small, *(rng.sample([rng.choice(LARGE), 1, rng.randrange(9)], 3) for _ in range(2))])
        for _ in range(16):
            add_random_node(chain, rng)
        claims += chain.claims
    assert claims > 1000


@pytest.mark.parametrize(
    ("scale", "rounding", "formula"),
    [
        (0.5, ops.Floor(), "N//2"),
        (0.25, ops.Ceil(), "(N + 3)//4"),
        (1.5, ops.Relu(), "3*N//2"),
        (0.7, ops.Floor(), None),
    ],
)
def test_a_scaled_size_has_a_formula_only_where_the_float_is_exact(scale, rounding, formula):
    chain = Chain([(size, 1, 1) for size in range(12)])
    scaled = chain.apply(ops.Mul(), chain.apply(ops.Cast(to="float32"), chain.values[0]), np.array(scale, "float32"))
    size = elements_of(chain.apply(ops.Cast(to="int64"), chain.apply(rounding, scaled)).tensor)[0]
    assert size is (formula and og.dims.parse_size(formula))


def test_a_rounded_quotient_still_has_an_exact_ceiling():
    chain = Chain([(size, 1, 1) for size in (*range(12), 2**24 - 1, 2**24)])
    third = chain.apply(ops.Div(), chain.apply(ops.Cast(to="float32"), chain.values[0]), np.array(3, "float32"))
    assert str(elements_of(chain.apply(ops.Ceil(), third).tensor)[0]) == "(N + 2)//3"
    assert elements_of(chain.apply(ops.Mul(), third, np.array(3, "float32")).tensor)[0] is None


def test_int64_is_assumed_to_fit_only_where_a_real_tensor_could_overflow_it():
    chain = Chain([(2**22, 1, 1)])
    [sizes] = chain.values
    chain.apply(ops.ReduceProd(), sizes)
    square = chain.apply(ops.Mul(), sizes, sizes)
    assert not chain.g.assumptions
    chain.apply(ops.Mul(), square, sizes)
    assert not holds(chain.bindings[0], chain.g.assumptions)


@pytest.mark.parametrize("shape", [("N",), ("N", 2), (300,)])
def test_the_nonzero_elements_of_a_filled_tensor_are_counted(shape):
    g = og.Graph()
    x = g.input("x", "float32", shape)
    fills = [1, 0, 1, np.nan, -0.0]  # in one graph, where nodes of the same types share their answers
    filled = [ops.ConstantOfShape(value=np.float32([fill]))(ops.Shape()(x)) for fill in fills]
    g.output(**{f"y{index}": ops.NonZero()(ops.Identity()(value)) for index, value in enumerate(filled)})
    assert not g.draft.knowledge.unknowns
    g.output(of_x=ops.NonZero()(x))
    assert g["of_x"].type.symbols == {"u0"}
    for n in (0, 1, 5):
        binding = Binding({"N": n})
        results = og.compile(g).run({"x": np.ones(binding.shape(x.shape), "float32")})
        for fill, (name, result) in zip(fills, results.items()):
            assert binding.shape(g[name].shape) == result.shape
            np.testing.assert_array_equal(result, np.nonzero(np.full(binding.shape(x.shape), fill)))
