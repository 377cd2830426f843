"""The search for sizes that meet conditions, held against trying every small size."""

import itertools
import random

import pytest
from test_dims import FUNCTIONS, python_values, random_condition

from opgraph.dims import parse_condition
from opgraph.dims.search import nearest_sizes


def search(text, fixed=None, **preferred):
    return nearest_sizes(map(parse_condition, text.split(";")), preferred, fixed)


@pytest.mark.parametrize(
    ("text", "preferred", "found"),
    [
        ("N >= 2", {"N": 5, "M": 0}, {"N": 5, "M": 0}),
        ("H % 32 == 0", {"H": 9}, {"H": 32}),
        ("H % 32 == 0", {"H": 0}, {"H": 0}),
        ("H % 4096 == 0; H >= 1", {"H": 9}, {"H": 4096}),
        ("T == P + S", {"P": 4, "S": 7, "T": 10}, {"P": 4, "S": 7, "T": 11}),
        ("(N + 1)//2 == 3000", {"N": 3}, {"N": 5999}),
        ("N*M == 97; M >= 2", {"N": 3, "M": 3}, {"N": 1, "M": 97}),
        ("N <= 4; N + u0 == 1", {"N": 9}, {"N": 4}),
        ("12//N == 4", {"N": 0}, {"N": 3}),
        ("N < M; M < N", {"N": 1, "M": 1}, None),
        ("N >= 5; N <= 4", {"N": 1}, None),
    ],
)
def test_the_nearest_sizes(text, preferred, found):
    assert search(text, **preferred) == found


def test_fixed_sizes_never_move():
    assert search("T == P + S", {"T": 6}, P=4, S=7, T=10) == {"P": 4, "S": 2, "T": 6}
    assert search("T <= 5", {"T": 6}, T=1) is None


def test_a_long_chain_of_equal_sizes():
    text = ";".join(f"n{index} == n{index + 1}" for index in range(1100))
    assert set(search(text, **{f"n{index}": 3 + index for index in range(1101)}).values()) == {3}


def test_what_it_finds_is_true_and_it_seldom_misses():
    rng, possible, found = random.Random(0), 0, 0
    points = [dict(zip("abc", point)) for point in itertools.product(range(1, 5), repeat=3)]
    for _ in range(40):
        text = f"c >= 1 and ({random_condition(rng, 1)}) and ({random_condition(rng, 1)})"
        if any(holds for _, holds in python_values(text, points)):
            possible += 1
            if (sizes := search(text, a=2, b=3, c=4)) is not None:
                found += 1
                assert eval(text, dict(FUNCTIONS), sizes), (text, sizes)
    assert found >= 0.9 * possible > 10
