"""Quadrature, the mixed covariance, group effects' intervals and the convergence record."""

import numpy as np
import polars as pl
import pytest
from brute_force import build_indicators, build_matrix, get_finding_codes, get_values, simulate_data
from numpy.testing import assert_allclose
from scipy import special, stats

import ratefit as rf
from ratefit.model.log_density import Derivatives
from ratefit.optimization import newton

SPARSE = simulate_data(4, 400, mean=0.05, alpha=1.5, groups=200, sd=2.0)


def integrate_on_grid(parameters, data):
    """`parameters` are the intercept, the slope, the sd and, for the negative binomial, alpha."""
    z = np.linspace(-8, 8, 401)[:, None]
    mu = data["t"].to_numpy() * np.exp(build_matrix(data, "x") @ parameters[:2] + parameters[2] * z)
    if len(parameters) == 3:
        rows = stats.poisson.logpmf(data["y"], mu)
    else:
        rows = stats.nbinom.logpmf(data["y"], 1 / parameters[3], 1 / (1 + parameters[3] * mu))
    return special.logsumexp(rows @ build_indicators(data["g"]) + stats.norm.logpdf(z), axis=0, b=0.04).sum()


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_quadrature_maximizes_the_exact_likelihood(family):
    fit = rf.fit("y ~ x + (1 | g)", SPARSE, exposure="t", family=family, se="model", quadrature=101)
    point = np.array([*fit.coef.values(), fit.group_sd["g"], *[fit.alpha] * (family == "negbin")])
    assert fit.loglik == pytest.approx(integrate_on_grid(point, SPARSE), abs=1e-4)
    for step in 1e-3 * np.eye(len(point)):
        change = integrate_on_grid(point + step, SPARSE) - integrate_on_grid(point - step, SPARSE)
        assert change / 2e-3 == pytest.approx(0, abs=2e-3)


def test_quadrature_is_the_default_only_where_laplace_is_inaccurate(tmp_path):
    default, laplace, exact = (
        rf.fit("y ~ x + (1 | g)", SPARSE, exposure="t", quadrature=n) for n in (None, 1, 61)
    )
    assert (default.quadrature, laplace.quadrature) == (21, 1)
    assert default.group_sd == pytest.approx(exact.group_sd, abs=0.005)
    assert "21 nodes" in repr(default)
    assert "sparse_groups" in get_finding_codes(laplace) - get_finding_codes(default)
    assert rf.fit("y ~ x + (1 | g)", simulate_data(sd=0.5), exposure="t").quadrature == 1
    for fit in (default, laplace):
        fit.save(tmp_path / "fit.json")
        loaded = rf.load(tmp_path / "fit.json").with_data(SPARSE)
        assert (loaded.quadrature, loaded.convergence) == (fit.quadrature, fit.convergence)
        assert_allclose(loaded.residuals(), fit.residuals(), atol=1e-5)


def test_frequency_weights_give_the_fit_of_the_expanded_rows():
    counts = SPARSE.with_columns(n=pl.col("w").ceil().cast(pl.Int64))
    options = {"formula": "y ~ x + (1 | g)", "exposure": "t", "quadrature": 15}
    actual = rf.fit(data=counts, weights="n", weight_type="frequency", **options)
    expected = rf.fit(data=counts[np.repeat(np.arange(len(counts)), counts["n"])], **options)
    assert actual.loglik == pytest.approx(expected.loglik)
    assert_allclose(actual.group_effects()[:, 2:], expected.group_effects()[:, 2:], rtol=1e-4)


def test_a_likelihood_ratio_uses_one_integration_rule():
    data = simulate_data(4, 400, mean=0.3, groups=150, sd=1.0)
    small, exact, large = (
        rf.fit(f"y ~ {terms} + (1 | g)", data, exposure="t", se="model", quadrature=count)
        for terms, count in [("x", 1), ("x", 21), ("x + b", 21)]
    )
    actual, expected = (
        rf.compare(fit, large).filter(statistic="lr_statistic")[0, -2] for fit in (small, exact)
    )
    assert abs(small.loglik - exact.loglik) > 0.3
    assert actual == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | g", "y ~ (1 | g) + (1 | h)"])
def test_quadrature_needs_one_random_intercept(formula):
    with pytest.raises(rf.RatefitError, match="quadrature=5 needs exactly one random intercept"):
        rf.fit(formula, SPARSE, quadrature=5)


def test_the_covariance_is_exact_with_many_coefficients():
    data = simulate_data(6, 600, mean=0.5, groups=200, sd=1.0)
    noise = np.random.default_rng(0).normal(size=(44, 600))
    data = data.with_columns(**{f"z{j}": column for j, column in enumerate(noise)})
    formula = f"y ~ {' + '.join(f'z{j}' for j in range(44))} + (1 | g)"
    fit = rf.fit(formula, data, exposure="t", se="model", quadrature=1)
    # The profile's curvature is the reciprocal of the variance.
    narrow = rf.fit(formula, data, exposure="t", se="model", quadrature=1, level=0.1)
    _, _, lower, upper = narrow.compute_profile_intervals("Intercept").row(0)
    assert (upper - lower) / 2 / stats.norm.ppf(0.55) == pytest.approx(get_values(fit.se)[0], rel=1e-3)


@pytest.mark.parametrize(("group_count", "mean", "sd"), [(20, 10, 0.2), (8, 30, 0.1), (30, 2, 0.8)])
def test_group_intervals_are_near_those_of_the_posterior(group_count, mean, sd):
    random = np.random.default_rng(1)
    data = {
        "y": random.poisson(mean * np.exp(random.normal(0, sd, group_count))),
        "g": np.arange(group_count),
    }
    tables = [
        rf.fit("y ~ 1 + (1 | g)", data, se="model").group_effects(),
        rf.bayes("y ~ 1 + (1 | g)", data, family="poisson", seed=1).group_effects(),
    ]
    actual, expected = ((table["upper"] / table["lower"]).log().mean() for table in tables)
    assert actual == pytest.approx(expected, rel=0.2)


def test_an_sd_of_zero_leaves_intervals_that_narrow_with_the_counts():
    fits = [rf.fit("y ~ 1 + (1 | g)", {"y": [n] * 12, "g": range(12)}, se="model") for n in (100, 10_000)]
    assert [fit.group_sd for fit in fits] == [{"g": 0}] * 2
    wide, narrow = (np.log(fit.group_effects()["upper"][0]) for fit in fits)
    assert 0.03 < wide < 0.2
    assert wide / narrow == pytest.approx(10, rel=0.05)


def test_a_failure_reports_the_convergence_record(monkeypatch):
    record = rf.fit("y ~ x", SPARSE).convergence
    assert record.status == "converged"
    assert record.step_norm < record.tolerance
    monkeypatch.setattr(newton, "_MAX_ITERATIONS", 2)
    with pytest.raises(rf.RatefitError, match=r"2 iterations \(status=iteration_limit, step_norm=.*2e-07"):
        rf.fit("y ~ x", SPARSE)
    with pytest.raises(rf.RatefitError, match="objective_not_finite"):
        newton.maximize_objective(lambda x, _: Derivatives(np.nan, x, None, None), np.ones(1), None)
