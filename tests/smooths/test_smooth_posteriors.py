"""Posteriors with smooth terms, against direct integration and finite differences."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from scipy import stats

import ratefit as rf
from ratefit.sampling.hmc import compute_state

ROWS = pl.read_csv(Path(__file__).parent / "curves.csv")
PRIORS = {
    "Intercept": rf.priors.normal(0.5, 1),
    "s(x)[1]": rf.priors.normal(0, 0.5),
    "sd(s(x))": rf.priors.exponential(0.4),
}
X = np.repeat([0.0, 1.0, 2.0], 2)


def integrate_posterior(y):
    """With three knots, the basis at the knots is a line and one contrast, whose prior sd is sd(s(x)).

    Returns the grids of the intercept, line, contrast and sd, and the posterior's weight at each point.
    """
    line, bend = np.sqrt(1.5) * (X - 1), np.sqrt(0.5) * np.where(X == 1, -2, 1)
    grids = np.ix_(
        np.linspace(-1, 3, 21),
        np.linspace(-1.5, 1.5, 21),
        np.linspace(-6, 6, 49),
        np.linspace(0.025, 3.975, 80),
    )
    intercept, slope, standardized, sd = grids
    log_weights = -((intercept - 0.5) ** 2) / 2 - 2 * slope**2 - standardized**2 / 2 - sd / 0.4
    for i in range(0, len(y), 2):
        eta = intercept + slope * line[i] + standardized * sd * bend[i]
        log_weights = log_weights + (y[i] + y[i + 1]) * eta - 2 * np.exp(eta)
    weights = np.exp(log_weights - log_weights.max())
    return grids, weights / weights.sum()


@pytest.mark.parametrize(
    ("y", "sampler"),
    [([2, 3, 4, 3, 5, 6], "auto"), ([1, 0, 7, 9, 2, 1], "auto"), ([1, 0, 7, 9, 2, 1], "hmc")],
)
def test_the_posterior_matches_direct_integration(y, sampler):
    (intercept, slope, standardized, sd), weights = integrate_posterior(y)
    result = rf.bayes(
        "y ~ s(x)", {"x": X, "y": y}, family="poisson", priors=PRIORS, sampler=sampler, draws=2500, seed=1
    )
    errors = dict(result.table().select("term", "mcse").iter_rows())
    for name, grid in zip(result.parameters, (intercept, slope, standardized * sd, sd), strict=True):
        mean = (weights * grid).sum()
        assert result.draws[name].mean() == pytest.approx(mean, abs=4 * errors[name])
        assert result.draws[name].std() == pytest.approx(
            np.sqrt((weights * (grid - mean) ** 2).sum()), rel=0.04
        )


def test_the_log_posterior_is_the_sum_of_the_named_densities():
    y = np.array([1, 0, 7, 9, 2, 1])
    result = rf.bayes("y ~ s(x)", {"x": X, "y": y}, family="poisson", priors=PRIORS, seed=1)
    eta = 0.8 + 0.1 * np.sqrt(1.5) * (X - 1) - 0.6 * np.sqrt(0.5) * np.where(X == 1, -2, 1)
    expected = stats.poisson.logpmf(y, np.exp(eta)).sum() + stats.expon.logpdf(0.3, scale=0.4)
    expected += stats.norm.logpdf([0.8, 0.1, -0.6], [0.5, 0, 0], [1, 0.5, 0.3]).sum()
    point = {"Intercept": 0.8, "s(x)[1]": 0.1, "s(x)[2]": -0.6, "sd(s(x))": 0.3}
    assert result.compute_log_posterior(point) == pytest.approx(expected)
    draws = result.prior_draws(20_000)
    assert (draws["s(x)[2]"] / draws["sd(s(x))"]).std() == pytest.approx(1, abs=0.02)
    assert result.prior_summary()["term"].to_list() == list(PRIORS)


class SamplingStoppedError(Exception):
    pass


@pytest.mark.parametrize("formula", ["over ~ te(x, z, k=3) + s(dose, k=4)", "grouped ~ s(x, k=5) + (1 | g)"])
def test_gradients_match_finite_differences(formula, monkeypatch):
    def capture_target(target, *arguments):
        raise SamplingStoppedError(target)

    monkeypatch.setattr("ratefit.api.sampling.sample_target", capture_target)
    with pytest.raises(SamplingStoppedError) as caught:
        rf.bayes(formula, ROWS)
    target = caught.value.args[0]
    density, bijector = target.build_chain_density("A test"), target.build_bijector()
    z, steps = np.random.default_rng(0).normal(size=(1, bijector.size)), 1e-5 * np.eye(bijector.size)
    above, below = (compute_state(density, bijector, z + sign * steps).value for sign in (1, -1))
    assert compute_state(density, bijector, z).gradient[0] == pytest.approx((above - below) / 2e-5, abs=1e-4)


def test_a_posterior_agrees_with_the_fit_and_is_saved_whole(tmp_path):
    result = rf.bayes("over ~ s(x, by=f)", ROWS, exposure="time", family="negbin", seed=1)
    fit = rf.fit(result.formula, ROWS, exposure="time", family="negbin", se="model")
    actual, expected = (np.log(model.predict_rate(ROWS[:20]).to_numpy()) for model in (result, fit))
    assert np.abs((actual - expected)[:, 0] / np.ptp(expected, axis=1)).max() < 0.15
    assert 1 < np.mean(np.ptp(actual, axis=1) / np.ptp(expected, axis=1)) < 1.15  # the sds are uncertain
    assert result.edf == pytest.approx(fit.edf, abs=0.7)
    assert result.test_smooths()["p"].max() < 1e-4 and not result.findings
    result.save(tmp_path / "posterior.json")
    loaded = rf.load(tmp_path / "posterior.json")
    assert str(loaded) == str(result) and loaded.table().equals(result.table())
    assert np.array_equal(loaded.draws["sd(s(x):f[b])"], result.draws["sd(s(x):f[b])"])


@pytest.mark.parametrize("key", ["s(x)", "s(x)[3]"])
def test_a_prior_on_penalized_coefficients_is_refused(key):
    with pytest.raises(rf.RatefitError, match=r"sd\(s\(x\)\)"):
        rf.bayes("y ~ s(x)", ROWS, priors={key: rf.priors.normal(0, 1)})


def test_a_knot_for_each_row_leaves_the_dispersion_in_the_model():
    data = {"x": np.arange(8), "y": [30, 80, 20, 95, 41, 130, 35, 70]}
    assert rf.bayes("y ~ s(x)", data, seed=1).family == "negbin"


def test_a_posterior_reports_a_small_basis():
    result = rf.bayes("y ~ s(x, k=3) + log(z)", ROWS, exposure="time", family="negbin", seed=1)
    assert "small_basis" in [finding.code for finding in result.findings]


def test_a_smooth_combines_with_every_latent_term_in_both_methods():
    random, index = np.random.default_rng(8), np.arange(600)
    age, dose = random.uniform(size=600), random.normal(size=600)
    year, county, clinic = index // 60, index % 12, random.integers(15, size=600)
    effects = random.normal(0, 0.3, (15, 2))[clinic]
    eta = 2 + np.sin(5 * age) + 0.2 * np.sin(year / 2) + county / 20 + effects[:, 0] + effects[:, 1] * dose
    data = {"age": age, "dose": dose, "year": year, "county": county, "clinic": clinic}
    arguments = (
        "y ~ s(age) + ar1(year) + bym2(county) + (1 + dose | clinic)",
        data | {"y": random.poisson(np.exp(eta))},
    )
    options, grid = (
        {"family": "poisson", "neighbors": {i: [i + 1] for i in range(11)}},
        np.linspace(0.1, 0.9, 9),
    )
    fit = rf.fit(*arguments, **options)
    posterior = rf.bayes(*arguments, **options, draws=400, seed=1)
    for result in (fit, posterior):
        curve = np.log(result.ratio_curve("age", grid, 0.45)["estimate"].to_numpy())
        assert curve == pytest.approx(np.sin(5 * grid) - np.sin(2.25), abs=0.12)
    assert posterior.edf == pytest.approx(fit.edf, abs=0.5)
