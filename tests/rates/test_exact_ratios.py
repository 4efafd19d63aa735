"""`rate_ratios(interval="exact")`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf
from ratefit.cli import main

POISSON_TESTS = pl.read_csv(Path(__file__).parents[1] / "person_time" / "poisson_test.csv").to_dicts()
TRIAL = pl.DataFrame(
    {"y": [4, 5, 0, 0, 1, 2], "t": [10.0, 12, 9, 8, 20, 7], "arm": list("aabbcc"), "x": [0, 1] * 3, "w": 2}
)


def compute_exact_ratios(formula, data=TRIAL, **options):
    return rf.fit(formula, data, exposure="t", **options).rate_ratios(interval="exact")


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ factor(x)"])
@pytest.mark.parametrize("case", POISSON_TESTS)
def test_limits_equal_poisson_test(formula, case):
    data = {"y": [case["a"], case["b"]], "t": [40, 25], "x": [1, 0]}
    estimate = case["a"] / 40 / (case["b"] / 25) if case["b"] else np.inf
    expected = [estimate, float(case["ratio_lower"]), float(case["ratio_upper"])]
    assert_allclose(compute_exact_ratios(formula, data, level=0.9).row(0)[1:], expected, rtol=1e-9)


def test_each_level_is_compared_with_the_reference():
    table = compute_exact_ratios("y ~ arm")
    assert table["term"].to_list() == ["arm[b]", "arm[c]"]
    for row, events, exposure in zip(table.rows(), (0, 3), (17, 27), strict=True):
        limits = np.array(stats.binomtest(events, events + 9).proportion_ci())
        assert_allclose(row[2:], limits / (1 - limits) * 22 / exposure, rtol=1e-7)


def test_two_levels_without_events_have_no_ratio():
    table = compute_exact_ratios("y ~ arm", TRIAL.with_columns(y=pl.col("y") * (pl.col("arm") == "c")))
    assert_allclose(table.row(0)[1:], [np.nan, 0, np.inf])


def test_frequency_weights_equal_the_expanded_rows():
    actual = compute_exact_ratios("y ~ arm", weights="w", weight_type="frequency")
    assert_allclose(actual[:, 1:], compute_exact_ratios("y ~ arm", pl.concat([TRIAL, TRIAL]))[:, 1:])


def test_a_loaded_result_has_exact_limits(tmp_path):
    rf.fit("y ~ x", TRIAL, exposure="t").save(tmp_path / "fit.ratefit")
    assert (
        rf.load(tmp_path / "fit.ratefit").rate_ratios(interval="exact").equals(compute_exact_ratios("y ~ x"))
    )


def test_overdispersion_is_reported():
    data = {"y": np.random.default_rng(1).negative_binomial(1, 0.05, 100), "t": 1, "x": [0, 1] * 50}
    with pytest.warns(rf.RatefitWarning, match="assumes that they are Poisson") as records:
        compute_exact_ratios("y ~ x", data)
    assert records[0].filename == __file__


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + arm", {}, "without adjustment"),
        ("y ~ 0 + arm", {}, "an intercept"),
        ("y ~ I(x + 1)", {}, "0/1 column"),
        ("y ~ x | arm", {}, "independent counts"),
        ("y ~ x", {"cluster": "arm"}, "independent counts"),
        ("y ~ x", {"family": "negbin"}, 'family="poisson"'),
        ("y ~ x", {"weights": "w", "weight_type": "sampling"}, "weight_type"),
        ("y ~ x", {"data": TRIAL.with_columns(pl.col("y") + 0.1)}, "whole number"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(rf.RatefitError, match=message):
        compute_exact_ratios(formula, **options)


def test_a_posterior_has_no_exact_limits():
    with pytest.raises(rf.RatefitError, match="applies to fit"):
        rf.bayes("y ~ x", TRIAL, exposure="t", family="poisson", seed=1).rate_ratios(interval="exact")


def test_command_takes_interval():
    arguments = ["fit", "-", "y ~ arm", "--exposure=t", "--interval=exact", "--format=json"]
    document = json.loads(CliRunner().invoke(main, arguments, input=TRIAL.write_csv()).stdout)
    assert document["interval"] == "exact"
    assert_allclose(pl.DataFrame(document["table"])[:, 1:], compute_exact_ratios("y ~ arm")[:, 1:])
