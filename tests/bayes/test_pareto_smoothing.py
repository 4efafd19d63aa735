"""Vectorised summaries of draws, against arviz-stats and NumPy."""

import warnings

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import ratefit as rf
from ratefit.postestimation.pareto_smoothing import compute_pointwise_loo
from ratefit.results.bayes.draws import summarize_draws


def compute_reference_loo(log_likelihoods, relative_ess):
    jittered = log_likelihoods + np.linspace(0, 1e-10, log_likelihoods.shape[1])
    with warnings.catch_warnings(action="ignore"):
        elpd, k, p_loo = array_stats.loo(jittered[:, None], r_eff=relative_ess)
    return elpd, p_loo, np.where(np.isnan(k), np.inf, k)


@pytest.mark.parametrize(("draw_count", "relative_ess"), [(100, 1.0), (1000, 0.1), (4000, 0.8)])
def test_loo_matches_arviz(draw_count, relative_ess):
    random = np.random.default_rng(draw_count)
    scales = np.geomspace(1e-6, 20, 30)[:, None]
    log_likelihoods = -3 - scales * random.normal(0.5, 1, (30, draw_count)) ** 2
    repeated = log_likelihoods[:, random.integers(draw_count, size=draw_count)]
    log_likelihoods = np.vstack([log_likelihoods, repeated, np.zeros(draw_count)])
    actual = compute_pointwise_loo(log_likelihoods, relative_ess)
    assert actual.pareto_k.min() < 0 < 2 < actual.pareto_k.max()
    np.testing.assert_allclose(actual, compute_reference_loo(log_likelihoods, relative_ess), 1e-7, 1e-8)


@pytest.mark.parametrize("mean", [3, 1e7])
def test_pointwise_loo_keeps_the_order_of_the_rows(mean):
    random = np.random.default_rng(1)
    x = random.normal(size=300)
    y = random.poisson(mean * np.exp(0.3 * x) * random.gamma(4, 0.25, 300))
    posterior = rf.bayes("y ~ x", {"y": y, "x": x}, family="negbin", sampler="laplace", draws=500, seed=1)
    intercept, slope, cv = (posterior.draws[name].ravel() for name in ("Intercept", "x", "cv"))
    success = 1 / (1 + cv**2 * np.exp(intercept + np.outer(x, slope)))
    expected = compute_reference_loo(stats.nbinom.logpmf(y[:, None], cv**-2, success), 1.0)
    np.testing.assert_allclose(posterior.loo().pointwise.to_numpy().T, expected, atol=1e-4)


@pytest.mark.parametrize("draw_count", [1, 2, 3, 10, 41, 1000])
@pytest.mark.parametrize("level", [0.001, 0.5, 0.95])
def test_summaries_match_numpy(draw_count, level):
    values = np.random.default_rng(draw_count).normal(size=(4, draw_count))
    values[1], values[2, 0] = values[1].round(), np.nan
    expected = np.quantile(values, [0.5, (1 - level) / 2, (1 + level) / 2], axis=1)
    np.testing.assert_allclose(summarize_draws(values, level), expected, atol=1e-12)
