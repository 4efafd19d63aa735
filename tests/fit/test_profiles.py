"""Profile limits, against direct maximization of SciPy's likelihoods."""

import io
import math

import numpy as np
import polars as pl
import pytest
from brute_force import build_matrix, simulate_data
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ratefit as rf
from ratefit.cli import main

DATA = simulate_data(1, 60, mean=1.0, alpha=0.8, groups=6, sd=0.6)
CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)


def maximize_others(compute_log_likelihood, start, index, value):
    def compute_loss(others):
        return -compute_log_likelihood(np.insert(others, index, value))

    return -optimize.minimize(compute_loss, np.delete(start, index), method="BFGS", jac="3-point").fun


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_limits_are_at_the_critical_deviance(family):
    data = DATA.with_columns(x=pl.col("x") + 3)
    fit = rf.fit("y ~ x + b", data, exposure="t", family=family, se="model")

    def compute_log_likelihood(parameters):
        mu = data["t"].to_numpy() * np.exp(build_matrix(data, "x", "b") @ parameters[:3])
        if family == "poisson":
            return stats.poisson.logpmf(data["y"], mu).sum()
        return stats.nbinom.logpmf(data["y"], 1 / abs(parameters[3]), 1 / (1 + abs(parameters[3]) * mu)).sum()

    table = fit.compute_profile_intervals()
    assert table["term"].to_list() == ["Intercept", "x", "b", *["alpha"] * (family == "negbin")]
    for index, limits in enumerate(table["lower", "upper"].rows()):
        maxima = [
            maximize_others(compute_log_likelihood, table["estimate"].to_numpy(), index, v) for v in limits
        ]
        assert_allclose(2 * (fit.loglik - np.array(maxima)), CRITICAL_DEVIANCE, atol=1e-4)
    assert_allclose(fit.rate_ratios(interval="profile")[:, 1:], np.exp(table[1:3, 1:].to_numpy()))


@pytest.mark.parametrize("quadrature", [1, 9])
def test_a_mixed_model_profiles_its_marginal_likelihood(quadrature):
    fit = rf.fit("y ~ x + (1 | g)", DATA, exposure="t", se="model", quadrature=quadrature)
    table = fit.compute_profile_intervals()

    def compute_log_likelihood(values):
        return fit.compute_log_likelihood({"Intercept": values[0], "x": values[1], "sd(g)": abs(values[2])})

    for index, limit in [(1, "lower"), (2, "lower"), (2, "upper")]:
        maximum = maximize_others(
            compute_log_likelihood, table["estimate"].to_numpy(), index, table[limit][index]
        )
        assert 2 * (fit.loglik - maximum) == pytest.approx(CRITICAL_DEVIANCE, abs=1e-3)


@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x + (1 | g) + (1 | h)"])
def test_large_overdispersion_leaves_a_mixed_model_usable_limits(formula):
    data = simulate_data(3, 200, mean=1e5, alpha=0.3, sd=1.0).with_columns(x=pl.col("x") + 100)
    fit = rf.fit(formula, data, exposure="t")
    table = fit.compute_profile_intervals(["Intercept", "x", "sd(g)"])
    assert_allclose(table[:2, 2:], fit.table()["lower", "upper"], rtol=0.1)
    assert 0.3 < table["lower"][2] < 1 < table["upper"][2] < 3
    assert (fit.group_effects()["upper"] / fit.group_effects()["estimate"]).max() < 4


def test_variances_of_zero_have_an_upper_limit():
    data = {"y": [2, 3, 4] * 8, "g": np.repeat(range(8), 3)}
    table = rf.fit("y ~ 1 + (1 | g)", data, family="negbin").compute_profile_intervals(["sd(g)", "alpha"])
    assert table["estimate"].to_list() == table["lower"].to_list() == [0, 0]
    assert table["upper"].is_between(0.01, 0.5).all()


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x | g", "y ~ x + b | g + h", "y ~ x + I(2 * x) + b"])
def test_limits_approach_wald_limits_as_counts_grow(formula):
    data = simulate_data(2, 100, mean=1e4, alpha=0.001)
    for se in ("model", "quasi", "auto"):
        fit = rf.fit(formula, data, exposure="t", se=se)
        actual, expected = fit.compute_profile_intervals(), fit.table()
        assert_allclose(actual["upper"] - actual["lower"], expected["upper"] - expected["lower"], rtol=0.01)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | g", "y ~ x + (1 | g)"])
def test_a_group_without_events_has_one_finite_limit(formula, sign):
    """Given the total of 12, the likelihood of no events is (1 + 2 ratio)^-12."""
    data = {"y": [0, 6, 0, 6], "x": np.array([1, 0, 1, 0]) * sign, "t": [2, 1, 2, 1], "g": [0, 0, 1, 1]}
    row = rf.fit(formula, data, exposure="t", se="model").compute_profile_intervals("x").row(0)[1:]
    bound = math.log(math.expm1(CRITICAL_DEVIANCE / 24) / 2)
    assert row == pytest.approx(
        (-math.inf, -math.inf, bound) if sign > 0 else (math.inf, -bound, math.inf), abs=1e-4
    )


def test_an_empty_reference_level_bounds_the_others_from_below():
    data = {"y": [0, 12, 5, 0], "f": list("abcd")}
    table = rf.fit("y ~ f", data, se="model").rate_ratios(interval="profile")
    assert_allclose(
        table["lower"], [1 / math.expm1(CRITICAL_DEVIANCE / (2 * n)) for n in (12, 5)] + [0], rtol=1e-4
    )
    assert table["upper"].is_infinite().all()
    assert_allclose(table["estimate"], [math.inf, math.inf, math.nan])


def test_cell_totals_and_frequency_weights_give_the_limits_of_the_rows():
    counts = DATA.with_columns(n=(pl.col("w") * 400).cast(pl.Int64))
    expanded = counts[np.repeat(np.arange(len(counts)), counts["n"])]
    options = {"formula": "y ~ f + factor(k)", "exposure": "t"}
    actual = rf.fit(data=counts, weights="n", weight_type="frequency", **options).compute_profile_intervals()
    assert_allclose(
        actual[:, 1:], rf.fit(data=expanded, **options).compute_profile_intervals()[:, 1:], atol=1e-6
    )


def test_invalid_requests_are_refused():
    with pytest.raises(rf.RatefitError, match="no parameter 'alpha'"):
        rf.fit("y ~ x", DATA).compute_profile_intervals("alpha")
    with pytest.raises(rf.RatefitError, match="GEE has no likelihood"):
        rf.fit("y ~ x", DATA, cluster="g", correlation="exchangeable").rate_ratios(interval="profile")


def test_the_command_line_prints_profiles(tmp_path):
    DATA.write_csv(tmp_path / "data.csv")
    arguments = [
        "fit",
        str(tmp_path / "data.csv"),
        "y ~ x",
        "--family",
        "negbin",
        "--profile",
        "--format",
        "csv",
    ]
    actual = pl.read_csv(io.StringIO(CliRunner().invoke(main, arguments).stdout))
    assert_allclose(actual[:, 1:], rf.fit("y ~ x", DATA, family="negbin").compute_profile_intervals()[:, 1:])


@pytest.mark.parametrize(("formula", "family"), [("y ~ x", "negbin"), ("y ~ x + (1 | g)", "poisson")])
def test_scaled_limits_have_the_wald_width_where_coefficients_depend_on_a_variance(formula, family):
    random = np.random.default_rng(2)
    x, g = random.integers(2, size=900), np.arange(900) // 3
    survival = random.exponential(1 / (np.exp(x) * random.gamma(1, 1, 300)[g]))
    data = {"y": survival < 2, "t": survival.clip(max=2), "x": x, "g": g}
    fit = rf.fit(formula, data, exposure="t", family=family)
    actual, expected = (
        t["upper"] - t["lower"] for t in (fit.compute_profile_intervals(["Intercept", "x"]), fit.table())
    )
    assert_allclose(actual, expected, rtol=0.05)


def test_default_limits_ignore_the_scale_of_untyped_weights():
    data = DATA.with_columns(y=pl.col("y") * (pl.col("f") != "c"))
    first, second = (
        rf.fit("y ~ f", data.with_columns(pl.col("w") * scale), weights="w", family="negbin")
        for scale in (1e-3, 1000.1)
    )
    actual, expected = (fit.compute_profile_intervals(["f", "alpha"]) for fit in (first, second))
    assert actual["term"].to_list() == ["f[b]", "f[c]", "alpha"]
    assert_allclose(actual.drop("term"), expected.drop("term"), rtol=1e-3)


def test_the_log_likelihood_refuses_a_missing_coefficient_and_stays_negative():
    fit = rf.fit("y ~ x + I(2 * x)", DATA, family="negbin")
    with pytest.raises(rf.RatefitError, match="must be finite"):
        fit.compute_log_likelihood(fit.coef | {"alpha": 1})
    assert (fit.compute_log_likelihood(dict.fromkeys(fit.coef, 0) | {"alpha": np.logspace(0, 300)}) < 0).all()
