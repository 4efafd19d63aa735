"""Crude ratios of a cross-classified table, in `paper_table`."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ratefit as rf

CRUDE = ["crude", "crude_lower", "crude_upper"]
GRID = pl.DataFrame({"age": range(40, 90, 5)}).join(pl.DataFrame({"smoke": [0, 1]}), how="cross")
GRID = GRID.join(pl.DataFrame({"region": list("abc")}), how="cross")
GRID = GRID.with_columns(t=200 * (100 - pl.col("age") * (1 + pl.col("smoke") / 8)))
MEANS = (GRID["t"] * np.exp(-10 + 0.09 * GRID["age"] + 0.5 * GRID["smoke"])).to_numpy()


def simulate_table(seed, alpha=0):
    rng = np.random.default_rng(seed)
    return GRID.with_columns(y=rng.poisson(MEANS * (rng.gamma(1 / alpha, alpha, MEANS.size) if alpha else 1)))


def get_crude_ratio(result, **options):
    return np.array(result.paper_table(terms="smoke", **options)[CRUDE].row(1))


@pytest.mark.parametrize("formula", ["y ~ smoke + factor(age) + region", "y ~ smoke * age"])
def test_crude_limits_are_near_the_poisson_ones(formula):
    table = simulate_table(1)
    expected = rf.fit("y ~ smoke", table, exposure="t", se="model").rate_ratios().row(0)[1:]
    assert_allclose(get_crude_ratio(rf.fit(formula, table, exposure="t", se="model")), expected, rtol=1e-6)
    for result in (
        rf.fit(formula, table, exposure="t"),
        rf.fit(formula, table, exposure="t", family="negbin"),
        rf.bayes(formula, table, exposure="t", seed=1),
    ):
        assert_allclose(get_crude_ratio(result), expected, rtol=0.04)


def test_slopes_and_curves_have_the_estimates_of_their_own_models():
    table = simulate_table(2)
    for term, options in (
        ("age", {"increments": {"age": 10}}),
        ("ns(age, 2)", {"values": {"age": [50, 70]}}),
    ):
        actual, expected = (
            rf.fit(formula, table, exposure="t").paper_table(terms="age", **options)["crude"][-1]
            for formula in (f"y ~ {term} + smoke", f"y ~ {term}")
        )
        assert actual == pytest.approx(expected, rel=1e-6)


def test_crude_limits_cover_with_overdispersed_cells():
    rates = [MEANS[GRID["smoke"] == level].sum() / GRID.filter(smoke=level)["t"].sum() for level in (0, 1)]
    fits = (rf.fit("y ~ smoke + age", simulate_table(seed, 0.05), exposure="t") for seed in range(200))
    _, lower, upper = np.array([get_crude_ratio(fit) for fit in fits]).T
    assert 0.92 <= np.mean((lower < rates[1] / rates[0]) & (rates[1] / rates[0] < upper)) <= 0.99


def test_sampled_rows_keep_the_errors_of_the_crude_model():
    rows = simulate_table(3).sample(300, with_replacement=True, seed=1)
    expected = rf.fit("y ~ smoke", rows, exposure="t").rate_ratios().row(0)[1:]
    assert_allclose(get_crude_ratio(rf.fit("y ~ smoke + factor(age)", rows, exposure="t")), expected)
