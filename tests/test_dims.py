"""Every simplification and every proof, held against plain Python arithmetic on all small sizes."""

import itertools
import pickle
import random

import pytest

from opgraph import dims
from opgraph.dims import Binding, Facts, parse_condition, parse_size, symbol
from opgraph.dims.interval import bounds
from opgraph.dims.printer import format_size
from opgraph.errors import GraphError, UndecidedError

H, N, M = map(symbol, "HNM")
POINTS = [dict(zip("abc", point)) for point in itertools.product((0, 1, 2, 3, 4, 6, 9, 16), repeat=3)]
FUNCTIONS = {"min": min, "max": max, "broadcast": lambda *sizes: max(sizes) if min(sizes) else 0}


def random_size(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "c", "a", str(rng.randint(0, 5))])
    x, y, k = random_size(rng, depth - 1), random_size(rng, rng.randrange(depth)), rng.choice([2, 2, 3, 4, 6, -2])
    forms = ["({x} + {y})", "({x} - {y})", "({x}*{y})", "({k}*{x})", "({x}//{k})", "(({x} + {y})//{k})", "({x}%{k})"]
    forms += ["min({x}, {y})", "max({x}, {y})", "({x}//(b + 1))", "(({x}*c)//(2*c))", "broadcast(max({x}, 0), a)"]
    return rng.choice(forms).format(x=x, y=y, k=k)


def random_condition(rng, depth):
    text = (
        f"{random_size(rng, depth)} {rng.choice(['>=', '<', '==', '!=', '<='])} {random_size(rng, rng.randint(0, 1))}"
    )
    return text if rng.random() < 0.8 else f"({text}) {rng.choice(['and', 'or'])} ({random_condition(rng, 1)})"


def python_values(text, points=POINTS):
    """(point, value) wherever Python gives the text a value."""
    code = compile(text, "<formula>", "eval")
    for point in points:
        try:
            yield point, eval(code, dict(FUNCTIONS), point)
        except ZeroDivisionError:
            continue


@pytest.mark.parametrize("seed", range(8))
def test_normal_form_bounds_and_text_keep_the_value(seed):
    rng = random.Random(seed)
    for _ in range(120):
        text = random_size(rng, rng.randint(1, 4))
        size = parse_size(text)
        low, high = bounds(size)
        spellings = [compile(format_size(size, arithmetic=plain), "<text>", "eval") for plain in (False, True)]
        for point, value in python_values(text, rng.sample(POINTS, 60)):
            assert Binding(point).size(size) == value, (text, size, point)
            assert low <= value <= high, (text, point)
            assert [eval(code, dict(FUNCTIONS), point) for code in spellings] == [value, value], (text, size, point)


@pytest.mark.parametrize("seed", range(8))
def test_proofs_and_simplifications_hold_wherever_the_facts_do(seed):
    rng = random.Random(seed)
    decided = 0
    for _ in range(40):
        facts, points = Facts(), POINTS
        for _ in range(rng.randint(0, 3)):
            text = rng.choice([random_condition(rng, 1), f"{rng.choice('abc')} % {rng.choice([2, 3, 4])} == 0"])
            if remaining := [point for point, holds in python_values(text, points) if holds]:
                points = remaining
                facts.add(facts.simplify_condition(parse_condition(text)))
        for _ in range(4):
            text, formula = random_condition(rng, rng.randint(0, 2)), random_size(rng, 3)
            condition = parse_condition(text)
            verdict, simpler = facts.decide(condition), facts.simplify_condition(condition)
            decided += isinstance(condition, dims.Condition) and verdict is not None
            printed = compile(str(condition), "<text>", "eval")
            for point, holds in python_values(text, points):
                assert Binding(point).holds(condition) == Binding(point).holds(simpler) == holds, (text, point)
                assert eval(printed, dict(FUNCTIONS), point) == holds, (text, condition, point)
                assert verdict in (None, holds), (text, point)
            size = facts.simplify(parse_size(formula))
            for point, value in python_values(formula, points):
                assert Binding(point).size(size) == value, (formula, size, point)
    assert decided >= 10


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("(((((H + 1)//2 + 1)//2 + 1)//2 + 1)//2 + 1)//2", "(H + 31)//32"),
        ("(H + 2 - 3)//2 + 1", "(H + 1)//2"),
        ("(H - 3)//2 + 1", "(H - 1)//2"),
        ("-(-H//32)", "(H + 31)//32"),
        ("(6*N*T)//(2*N)", "3*T"),
        ("(N*P + N*S)//(P + S)", "N"),
        ("H - 32*(H//32)", "H % 32"),
        ("T - min(T, 2)", "max(T - 2, 0)"),
        ("min(min(T, 8) + 1, 20)", "min(T + 1, 9)"),
        ("broadcast(N, broadcast(M, N), 1)", "broadcast(M, N)"),
        ("(7*W)//4", "(7*W)//4"),
    ],
)
def test_formulas_are_short(text, short):
    assert str(parse_size(text)) == short


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("(H + 1)//2 >= 1", "H >= 1"),
        ("min(S, 512) == S", "S <= 512"),
        ("2*((H + 1)//2) == H", "H % 2 == 0"),
        ("4*N*M != 0", "M >= 1 and N >= 1"),
    ],
)
def test_conditions_are_short(text, short):
    assert str(parse_condition(text)) == short


def given(*texts):
    facts = Facts()
    for text in texts:
        facts.add(parse_condition(text))
    return facts


@pytest.mark.parametrize(
    ("known", "goal", "verdict"),
    [
        ([], "H//2 + (H + 1)//2 == H", True),
        ([], "min(H, N) + max(H, N) == H + N", True),
        ([], "H >= 1", None),
        (["H % 32 == 0"], "H % 8 == 0", True),
        (["H % 32 == 0"], "H % 64 == 0", None),
        (["H % 32 == 0", "H >= 1"], "H < 32", False),
        (["N <= M", "M <= 4"], "N*H <= 4*H", None),
        (["N <= 4"], "N*H <= 4*H", True),
        (["N >= 1"], "N*H >= H", True),
        (["N == M or N == 1", "N >= 2"], "N == M", True),
    ],
)
def test_the_prover(known, goal, verdict):
    assert given(*known).decide(parse_condition(goal)) is verdict


@pytest.mark.parametrize(
    ("known", "text", "short"),
    [
        (["H % 32 == 0"], "2*((H + 31)//32)", "H//16"),
        (["H % 2 == 0", "(H//2) % 2 == 0"], "4*(H//4)", "H"),
        (["S <= 512"], "min(S, 512)", "S"),
        (["T == P + S"], "T - S", "P"),
        (["C == 3"], "C*H", "3*H"),
    ],
)
def test_facts_shorten_formulas(known, text, short):
    assert str(given(*known).simplify(parse_size(text))) == short


@pytest.mark.parametrize("use", [lambda: bool(N == M), lambda: N > 0 and M > 0, lambda: max(N, M), lambda: 1 in (N,)])
def test_an_undecided_condition_never_guesses(use):
    with pytest.raises(UndecidedError, match=r"ctx\.require.*ctx\.known"):
        use()


@pytest.mark.parametrize(
    "text", ["", "H/2", "2.5", "__import__('os')", "H//0", "(" * 500 + "H" + ")" * 500, "((a+b+c+d)**8)**8", "H\0"]
)
def test_bad_text_is_refused(text):
    with pytest.raises(GraphError, match="cannot read the size"):
        parse_size(text)


def test_pickling_keeps_identity():
    size = dims.minimum((H + 1) // 2, N * M)
    assert pickle.loads(pickle.dumps(size)) is size


def test_symbols_are_solved_from_formulas():
    binding = Binding()
    binding.solve([(N + M, 9), (2 * M, 4), (N * H, 21)])
    assert binding.values == {"M": 2, "N": 7, "H": 3}


def test_a_goal_with_a_plain_counterexample_needs_no_search(monkeypatch):
    a, b, c, d = map(dims.symbol, "abcd")
    facts = dims.Facts()
    facts.add((a == b) | (a == 1) | (b == 1))
    assert facts.proves(dims.maximum(a, b, c, d) >= a)
    monkeypatch.setattr("opgraph.dims.facts.contradictory", None)
    assert not facts.proves(dims.broadcast(a, b) == dims.broadcast(c, d))


@pytest.mark.parametrize(
    ("text", "simpler"),
    [
        ("min(N, 3) + max(N, 3) - 3", "N"),
        ("H - 2*min(N, M) - 2*max(M, N)", "H - 2*M - 2*N"),
        ("min(N, M) - max(N, M)", None),
        ("min(N, M) + 2*max(N, M)", None),
        ("min(N, M) + max(N, H)", None),
        ("min(N, M, H) + max(N, M, H)", None),
    ],
)
def test_a_minimum_and_its_maximum_add_up(text, simpler):
    assert dims.same(Facts().simplify(parse_size(text)), parse_size(simpler or text))


def test_a_long_false_goal_is_dropped_without_a_search(monkeypatch):
    """As from a Conformer's slice of its table of positions, where each such search took a large part of a second."""
    monkeypatch.setattr("opgraph.dims.facts.contradictory", lambda *arguments: pytest.fail("it searched"))
    window = "min(N//10 + 65, 2*(N//10), 257)"
    length = f"max(127*N + 130, 127*N + {window}, {window} + 83820) - 127*max(N, 659) - 130"
    assert not Facts().proves(parse_condition(f"({length})*(N//10) == 2*(N//10)*(N//10) - N//10"))
