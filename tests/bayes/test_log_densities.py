"""The public log densities, against SciPy's distributions."""

import numpy as np
import polars as pl
import pytest
from arviz_stats.base import array_stats
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ratefit as rf
from ratefit.cli import main

RANDOM = np.random.default_rng(0)
X, T, G, N = RANDOM.normal(5, 1, 40), RANDOM.uniform(1, 3, 40), np.arange(40) % 4, RANDOM.integers(1, 4, 40)
Y = RANDOM.negative_binomial(3, 1 / (1 + T * np.exp(0.4 * G)))
DATA = pl.DataFrame({"y": Y, "x": X, "t": T, "g": G, "n": N})
PRIORS = {
    "Intercept": rf.priors.normal(1, 2),
    "x": rf.priors.student_t(4, 0, 0.5),
    "cv": rf.priors.exponential(0.7),
}


def compute_expected(intercept, slope, alpha, effects=0.0):
    mu = T * np.exp(intercept + slope * X + effects)
    return stats.nbinom.logpmf(Y, 1 / alpha, 1 / (1 + alpha * mu)) if alpha else stats.poisson.logpmf(Y, mu)


def test_the_log_likelihood_broadcasts():
    fit = rf.fit("y ~ x", DATA, exposure="t", family="negbin", weights="n", weight_type="frequency")
    intercepts, alphas = np.array([[0.5], [1.0]]), [0, 0.3, 2]
    actual = fit.compute_log_likelihood({"Intercept": intercepts, "x": 0.1, "alpha": alphas})
    assert_allclose(actual, [[compute_expected(b, 0.1, alpha) @ N for alpha in alphas] for b in intercepts])
    scalar = fit.compute_log_likelihood({"Intercept": 1, "x": 0.1, "cv": 2**0.5})
    assert isinstance(scalar, float)
    assert scalar == pytest.approx(actual[1, 2])


@pytest.mark.parametrize("family", ["poisson", "negbin", "linear"])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x | g", "y ~ x + (1 | g)", "y ~ x + (1 | g) + (1 | n)"])
def test_the_estimate_has_the_maximum(formula, family):
    if family == "linear":
        formula = formula.partition(" + (")[0]
    fit = rf.fit(formula, DATA, exposure="t", family=family)
    point = fit.coef | {f"sd({name})": sd for name, sd in fit.group_sd.items()}
    point |= {"alpha": fit.alpha} if family == "negbin" else {}
    values = fit.compute_log_likelihood(point | {"x": point["x"] + np.array([0, -0.01, 0.01, 1e4])})
    assert values[0] == pytest.approx(fit.loglik, abs=1e-6)
    assert (values[1:] < values[0]).all()


def test_the_log_posterior_has_every_constant():
    priors = PRIORS | {"sd(g)": rf.priors.exponential(0.4)}
    posterior = rf.bayes("y ~ x + (1 | g)", DATA, exposure="t", family="negbin", priors=priors, seed=1)
    point, effects = {"Intercept": 1.2, "x": -0.1, "sd(g)": 0.5, "cv": 0.6}, np.array([-0.4, 0, 0.3, 0.9])
    log_prior = stats.norm.logpdf(1.2, 1, 2) + stats.t.logpdf(-0.1, 4, 0, 0.5)
    log_prior += stats.expon.logpdf([0.5, 0.6], scale=[0.4, 0.7]).sum()
    joint = point | {f"effect(g)[{g}]": effect for g, effect in enumerate(effects)}
    conditional = compute_expected(1.2, -0.1, 0.36, effects[G]).sum()
    assert posterior.compute_log_likelihood(joint) == pytest.approx(conditional)
    expected = conditional + stats.norm.logpdf(effects, 0, 0.5).sum() + log_prior
    assert posterior.compute_log_posterior(joint) == pytest.approx(expected)
    grid = np.linspace(-4, 4, 801)[:, None]
    by_group = compute_expected(1.2, -0.1, 0.36, grid) @ np.eye(4)[G] + stats.norm.logpdf(grid, 0, 0.5)
    marginal = np.log(0.01 * np.exp(by_group).sum(axis=0)).sum()
    assert posterior.compute_log_posterior(point) == pytest.approx(marginal + log_prior)
    actual = posterior.compute_log_posterior(point | {"cv": [-1, np.inf, np.nan]})
    assert_allclose(actual, [-np.inf, -np.inf, np.nan])


def test_many_coefficients_have_the_same_prior_density():
    data = {"y": np.tile([3, 4], 400), "f": np.repeat(np.arange(400), 2)}
    priors = {"factor(f)": rf.priors.normal(1, 0.1)}
    posterior = rf.bayes(
        "y ~ 0 + factor(f)", data, family="poisson", priors=priors, sampler="laplace", draws=10
    )
    point = posterior.coef
    log_prior = posterior.compute_log_posterior(point) - posterior.compute_log_likelihood(point)
    assert log_prior == pytest.approx(stats.norm.logpdf(list(point.values()), 1, 0.1).sum())
    expected = optimize.brentq(lambda b: 7 - 2 * np.exp(b) - 100 * (b - 1), 0, 2)
    assert_allclose(list(point.values()), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ([1, 2, 3], "must map names"),
        ({"Intercept": 1, "x": 0}, "no value for alpha or cv"),
        ({"Intercept": 1, "X": 0, "cv": 1}, "no parameter 'X'"),
        ({"Intercept": 1, "x": "0", "cv": 1}, "x must be a number"),
        ({"Intercept": 1, "x": 0, "cv": 1, "alpha": 1}, "both alpha and its square root"),
        ({"Intercept": [1, 2], "x": [0, 1, 2], "cv": 1}, "do not broadcast"),
    ],
)
def test_invalid_parameters_are_refused(parameters, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit("y ~ x", DATA, family="negbin").compute_log_likelihood(parameters)


def test_diagnostics_have_rows_for_mean_ppd_and_the_log_posterior():
    options = {"exposure": "t", "family": "negbin", "priors": PRIORS, "seed": 1}
    posterior = rf.bayes("y ~ x", DATA, weights="n", weight_type="frequency", **options)
    table, log_posterior = posterior.compute_diagnostics(), posterior.compute_log_posterior(posterior.draws)
    assert table["term"].to_list() == ["Intercept", "x", "cv", "mean_PPD", "log-posterior"]
    assert_allclose(
        table["rhat"], [*posterior.table()["rhat"], table["rhat"][3], array_stats.rhat(log_posterior)]
    )
    assert table["mean"][4] == pytest.approx(log_posterior.mean())
    means = (
        rf.bayes("y ~ x", DATA[np.repeat(np.arange(40), N)], **options).predictive_draws(4000).mean(axis=1)
    )
    assert table["mean"][3] == pytest.approx(means.mean(), rel=0.01)
    assert table["sd"][3] == pytest.approx(means.std(), rel=0.06)


def test_the_command_line_prints_diagnostics(tmp_path):
    DATA.write_csv(tmp_path / "data.csv")
    result = CliRunner().invoke(
        main, ["bayes", str(tmp_path / "data.csv"), "y ~ x", "--seed", "1", "--diagnostics"]
    )
    assert "log-posterior" in result.stdout
