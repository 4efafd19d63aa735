"""A posterior conditions the AR(1) effects of new times on the fitted ones."""

import numpy as np
import polars as pl
import pytest

import ratefit as rf
from ratefit.latent.forecast import build_forecast


def condition_densely(fitted, new, rho):
    """Return the regression weights and the covariance of `new`. Both hold pairs of series and time."""
    series, times = np.array([*fitted, *new]).T
    distances, count = np.abs(times[:, None] - times), len(fitted)
    joint = (series[:, None] == series) * rho**distances
    weights = np.linalg.solve(joint[:count, :count], joint[:count, count:]).T
    return weights, joint[count:, count:] - weights @ joint[:count, count:]


@pytest.mark.parametrize(("rho", "extra"), [(0.8, []), (-0.6, []), (0.0, []), (0.8, [(1, 2.5)])])
def test_a_forecast_is_the_conditional_normal(rho, extra):
    random, pairs = np.random.default_rng(1), [(g, t) for g in (1, 2) for t in (2, 3, 7, 8, 10)]
    rows = pl.DataFrame(pairs, ["g", "t"], orient="row").with_columns(y=random.poisson(9, 10))
    (term,) = rf.fit("y ~ ar1(t | g)", rows).model.design_spec.latent_terms
    fitted = [tuple(map(float, level.split(":"))) for level in term.levels]
    new = [(1, 12), (1, 11), (1, 4), (1, 6), (1, 9), (2, 0), (2, 1), (2, 15), (3, 5), (3, 7), *extra]
    forecast = build_forecast(term, pl.Series([f"{g}:{t}" for g, t in new]))
    weights, covariance = condition_densely(fitted, new, rho)
    effects, values, draws = random.normal(size=(1, 10)), random.uniform(size=len(new)), np.array([[rho]])
    assert forecast.compute_means(draws, effects) == pytest.approx(effects @ weights.T)
    assert forecast.compute_variance_fractions(draws)[0] == pytest.approx(np.diag(covariance))
    scaled = values * np.sqrt(np.diag(covariance))
    assert forecast.sum_correlated_products(rho, scaled) == pytest.approx(values @ covariance @ values)


def test_an_excess_has_the_limits_of_simulated_futures():
    random = np.random.default_rng(3)
    rows = pl.DataFrame(
        {"t": np.arange(46), "y": random.poisson(3000 * np.exp(random.normal(0, 0.04, 46).cumsum()))}
    )
    posterior = rf.bayes("y ~ 1", rows[:40], time="t", family="poisson", seed=1)
    draws = posterior.distribution
    (sd, rho), effect, totals = draws.latent_values.T, draws.effects[:, -1], 0
    for _ in range(6):
        effect = rho * effect + sd * np.sqrt(1 - rho**2) * random.normal(size=len(sd))
        totals += random.poisson(np.exp(draws.coefficients[:, 0] + effect))
    lower, median, upper = np.quantile(totals, [0.025, 0.5, 0.975])
    _, estimate, *limits = posterior.estimate_excess(rows[40:]).row(1)
    assert estimate == pytest.approx(median, rel=0.01)
    assert np.ptp(limits) == pytest.approx(upper - lower, rel=0.1)
    mixed = posterior.predict_count(rows[38:42], unseen="average")
    assert mixed["estimate"][:2].equals(posterior.predict_count(rows[38:40])["estimate"])
