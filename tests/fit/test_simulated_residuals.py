"""Quantile residuals that redraw the latent effects."""

import numpy as np
import pytest
from scipy import special, stats

import ratefit as rf

GROUP = np.arange(2400) // 3


def simulate_data(term, random):
    x, time = random.normal(size=len(GROUP)), np.arange(len(GROUP)) % 12
    effects = random.normal(0, 0.8, 800)[GROUP]
    if "x |" in term:
        effects += random.normal(0, 0.4, 800)[GROUP] * x
    if "ar1" in term:
        effects = random.multivariate_normal(
            np.zeros(12), 0.5 * 0.7 ** np.abs(time[:12, None] - time[:12]), 200
        ).ravel()
    return {
        "y": random.poisson(np.exp(1.5 + 0.3 * x + effects)),
        "x": x,
        "g": GROUP,
        "h": GROUP // 4,
        "time": time,
    }


@pytest.mark.parametrize("term", ["(1 | g)", "(1 + x | g)", "ar1(time | h)"])
def test_residuals_of_a_correct_model_are_standard_normal(term):
    result = rf.fit(f"y ~ x + {term}", simulate_data(term, np.random.default_rng(1)))
    residuals = result.simulate_residuals()
    assert result.residuals("pearson").std() < 0.88
    assert residuals.std() == pytest.approx(1, abs=0.04)
    assert stats.kstest(residuals, "norm").statistic < 0.03
    np.testing.assert_array_equal(result.residuals("quantile"), residuals)


def test_residuals_follow_the_marginal_distribution_and_plots_show_no_trend():
    data = simulate_data("", np.random.default_rng(2))
    data = {name: values[:300] for name, values in data.items()}
    for result in (
        rf.fit("y ~ x + (1 | g)", data),
        rf.bayes("y ~ x + (1 | g)", data, family="poisson", draws=200, seed=1),
    ):
        effects = result.group_sd["g"] * special.ndtri((np.arange(200) + 0.5) / 200)[:, None]
        mu = np.exp(result.coef["Intercept"] + result.coef["x"] * data["x"] + effects)
        lower, upper = (stats.poisson.cdf(data["y"] - k, mu).mean(axis=0) for k in (1, 0))
        probabilities = special.ndtr(result.simulate_residuals(4000, seed=5))
        assert ((probabilities > lower - 0.03) & (probabilities < upper + 0.03)).all()
        means, residuals = result.plot.residuals().axes[0].collections[0].get_offsets().T
        assert abs(stats.spearmanr(means, residuals).statistic) < 0.15


def test_residuals_expose_a_wrong_family():
    random = np.random.default_rng(3)
    data = simulate_data("", random)
    data["y"] = np.where(random.random(len(GROUP)) < 0.25, 0, data["y"] + 5)
    assert stats.kstest(rf.fit("y ~ x + (1 | g)", data).simulate_residuals(), "norm").statistic > 0.1


@pytest.mark.parametrize(
    ("y", "arguments", "message"),
    [
        ([1, 2, 3], {"simulations": 1}, "simulations"),
        ([1, 2, 3], {"seed": -1}, "seed"),
        ([1, 2.5, 3], {}, "whole counts"),
    ],
)
def test_invalid_requests_are_refused(y, arguments, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit("y ~ 1", {"y": y}).simulate_residuals(**arguments)
