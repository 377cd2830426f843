"""What the specs' tolerance and small inputs cannot show: accuracy, ties in long rows, and distributions."""

import itertools
import math

import numpy as np
import pytest

import opgraph as og
from opgraph import dtypes, ops
from opgraph.testing.contenders import default_devices


@pytest.fixture(params=default_devices())
def run(request):
    def run(op, *arrays, outputs=None):
        g = og.Graph()
        feeds = {f"x{index}": np.asarray(array) for index, array in enumerate(arrays)}
        results = g.apply(op, *(g.input(name, x.dtype, x.shape) for name, x in feeds.items()), outputs=outputs)
        g.output(*results if isinstance(results, tuple) else [results])
        values = list(og.compile(g, request.param).run(feeds).values())
        return values if isinstance(results, tuple) else values[0]

    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_erf_is_accurate_to_its_dtype(run, dtype):
    x = np.concatenate([np.linspace(-7, 7, 5001), np.geomspace(1e-30, 1e30, 500)]).astype(dtype)
    np.testing.assert_allclose(run(ops.Erf(), x), [math.erf(v) for v in x], rtol=5 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("float64", 1e-13)])
@pytest.mark.parametrize(
    ("op", "formula"),
    [
        (ops.Gelu(), lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
        (ops.Sigmoid(), lambda x: math.exp(x) / (1 + math.exp(x))),
        (ops.Softplus(), lambda x: math.log1p(math.exp(x))),
        (ops.Elu(), math.expm1),
    ],
)
def test_small_results_keep_their_relative_accuracy(run, op, formula, dtype, tolerance):
    x = -np.geomspace(1e-12, 12, 300).astype(dtype)
    np.testing.assert_allclose(run(op, x), [formula(v) for v in x.tolist()], rtol=tolerance)


def test_log_softmax_keeps_a_probability_that_rounds_to_one(run):
    np.testing.assert_allclose(run(ops.LogSoftmax(), np.float32([0, -30])), [-math.exp(-30), -30], rtol=1e-6)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 100])
def test_log_cum_sum_exp_covers_every_prefix(run, length):
    x = np.random.default_rng(length).normal(0, 300, (2, length))
    np.testing.assert_allclose(run(ops.LogCumSumExp(axis=-1), x), np.logaddexp.accumulate(x, axis=1))


@pytest.mark.parametrize("dtype", dtypes.NUMBERS, ids=str)
def test_top_k_breaks_ties_by_index_at_the_extremes(run, dtype):
    choices = np.array([*dtypes.limits(dtype), 0, 1, *[np.nan, -0.0] * (dtype in dtypes.FLOATS)], dtype)
    x = np.random.default_rng(0).choice(choices, (70, 2))
    for largest, k in itertools.product([True, False], [1, 50]):
        values, indices = run(ops.TopK(axis=0, largest=largest), x, [k])
        for column, found in zip(x.T.tolist(), indices.T.tolist()):
            keys = [(True, 0) if math.isnan(v) else (False, v) for v in column]
            assert found == sorted(range(70), key=keys.__getitem__, reverse=largest)[:k]
        assert values.tobytes() == np.take_along_axis(x, indices, 0).tobytes()


@pytest.mark.parametrize(
    ("op", "cdf"),
    [
        (ops.RandomUniformLike(low=-1.0, high=3.0, seed=1.0), lambda x: (x + 1) / 4),
        (ops.RandomNormalLike(mean=1.0, scale=2.0, seed=1.0), lambda x: math.erfc((1 - x) / math.sqrt(8)) / 2),
    ],
)
def test_draws_follow_their_distribution_and_not_each_other(run, op, cdf):
    draws = run(op, np.zeros(20000))
    assert np.abs([cdf(x) for x in np.sort(draws)] - np.linspace(0, 1, draws.size)).max() < 0.015
    assert abs(np.corrcoef(draws[1:], draws[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", dtypes.HALVES, ids=str)
def test_rounding_never_reaches_the_uniform_upper_bound(run, dtype):
    assert 0.99 < float(run(ops.RandomUniform(shape=[50000], dtype=dtype, seed=0.0)).max()) < 1


def test_bernoulli_and_multinomial_frequencies(run):
    p = np.array([0.1, 0, 0.5, 0.15, 0.25, 0])
    np.testing.assert_allclose(run(ops.Bernoulli(seed=2.0), np.tile(p, (20000, 1))).mean(axis=0), p, rtol=0.08)
    with np.errstate(divide="ignore"):
        draws = run(ops.Multinomial(sample_size=20000, seed=2.0), np.log([p, p[::-1]]) + 900)
    np.testing.assert_allclose([np.bincount(row, minlength=6) / 20000 for row in draws], [p, p[::-1]], rtol=0.08)


def test_dropout_scales_what_its_mask_keeps(run):
    x = np.arange(20000.0)
    y, kept = run(ops.Dropout(seed=3.0), x, 0.75, True, outputs=2)
    assert abs(kept.mean() - 0.25) < 0.015
    np.testing.assert_array_equal(y, 4 * x * kept)


def test_only_a_seed_repeats_draws(run):
    g = og.Graph()
    seeds = {"free": None, "twin": None, "seeded": 5.0, "other": 6.0}
    g.output(**{name: g.apply("RandomUniform", shape=[8], seed=seed) for name, seed in seeds.items()})
    executable = og.compile(g)
    first, second = executable.run({}), executable.run({})
    assert len({draws.tobytes() for draws in (*first.values(), second["free"])}) == 5
    np.testing.assert_array_equal(first["seeded"], second["seeded"])
    np.testing.assert_array_equal(first["seeded"], run(ops.RandomUniform(shape=[8], seed=5.0)))
