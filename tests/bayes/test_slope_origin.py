"""The default priors of correlated slopes do not depend on the origin of their columns."""

import numpy as np
import pytest
from scipy import stats

import ratefit as rf

YEAR = 2018.5
SHORT = {"family": "poisson", "sampler": "hmc", "chains": 2, "draws": 30, "warmup": 30, "seed": 1}
pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


def simulate_rows(origin):
    random, g, x = np.random.default_rng(3), np.repeat(np.arange(12), 8), np.tile(np.arange(8) - 3.5, 12)
    y = random.poisson(np.exp(2 + random.normal(0, 0.4, 12)[g] + random.normal(0, 0.06, 12)[g] * x))
    return {"y": y, "g": g, "x": x + origin}


def list_codes(result):
    return [finding.code for finding in result.findings]


def test_the_posterior_does_not_depend_on_the_origin(tmp_path):
    centred, shifted = (rf.bayes("y ~ x + (1 + x | g)", simulate_rows(c), **SHORT) for c in (0, YEAR))
    for name in ("x", "sd(x | g)", "effect(x | g)[0]"):
        assert shifted.draws[name] == pytest.approx(centred.draws[name], abs=1e-3)
    assert not {"prior_origin", "prior_conflict"} & set(list_codes(shifted))
    shifted.save(tmp_path / "posterior.json")
    loaded = rf.load(tmp_path / "posterior.json")
    measures = dict(loaded.prior_summary().select("term", "measure").rows())
    assert (measures["sd(g)"], measures["sd(x | g)"]) == ("sd at the means", "sd")
    assert loaded.densities("sd(g)")["value"].max() == pytest.approx(
        centred.densities("sd(g)")["value"].max(), rel=1e-2
    )


def test_without_information_the_centred_prior_is_reproduced():
    data = simulate_rows(YEAR) | {"y": np.zeros(96), "t": np.full(96, 1e-30)}
    options = SHORT | {
        "chains": 30,
        "draws": 50,
        "warmup": 40,
        "priors": {"Intercept": rf.priors.normal(0, 1)},
    }
    result = rf.bayes("y ~ (1 + x | g)", data, exposure="t", **options)
    for draws in (result.draws, result.prior_draws()):
        intercept, slope, rho = (draws[n].ravel() for n in ("sd(g)", "sd(x | g)", "cor(Intercept, x | g)"))
        covariance = rho * intercept + YEAR * slope  # over the slope's sd
        sd = np.sqrt(covariance**2 + (1 - rho**2) * intercept**2)
        assert stats.kstest(sd, stats.expon.cdf).statistic < 0.07
        assert stats.kstest(slope * data["x"].std(), stats.expon.cdf).statistic < 0.07
        assert stats.kstest(covariance / sd, stats.uniform(-1, 2).cdf).statistic < 0.07


@pytest.mark.parametrize("origin", [0, YEAR])
def test_the_plot_of_a_correlation_includes_negative_values(origin):
    result, name = rf.bayes("y ~ x + (1 + x | g)", simulate_rows(origin), **SHORT), "cor(Intercept, x | g)"
    grid = result.plot.posterior(name).axes[0].lines[0].get_xdata()
    assert -1 <= grid.min() <= np.quantile(result.draws[name], 0.025) < 0
    assert np.quantile(result.draws[name], 0.975) <= grid.max() <= 1


def test_a_given_prior_at_a_distant_origin_is_reported():
    priors = {"cor(Intercept, x | g)": rf.priors.lkj(2)}
    result = rf.bayes("y ~ x + (1 + x | g)", simulate_rows(YEAR), priors=priors, **SHORT)
    assert "prior_origin" in list_codes(result)
