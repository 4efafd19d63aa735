"""Each sampler against posteriors found by quadrature, with SciPy's distributions for the likelihood."""

import numpy as np
import pytest
from scipy import special, stats

import ratefit as rf
from ratefit.priors import exponential, mvnormal, normal, student_t

EXACT = [("auto", 3000), ("hmc", 1500), ("metropolis", 6000)]


def assert_marginal(draws, grid, masses):
    """Tolerances are about four Monte Carlo errors, in posterior standard deviations."""
    masses = masses / masses.sum()
    mean = grid @ masses
    sd = np.sqrt((grid - mean) ** 2 @ masses)
    assert draws.mean() == pytest.approx(mean, abs=0.08 * sd)
    assert draws.std() == pytest.approx(sd, rel=0.07)
    for p in (0.05, 0.5, 0.95):
        assert (draws < np.interp(p, masses.cumsum() - masses / 2, grid)).mean() == pytest.approx(
            p, abs=0.08 * np.sqrt(p * (1 - p))
        )


def assert_joint(posterior, grids, log_density):
    masses = np.exp(log_density - log_density.max())
    for axis, (name, grid) in enumerate(grids.items()):
        assert_marginal(posterior.draws[name], grid, masses.sum(axis=1 - axis))


@pytest.mark.filterwarnings("ignore:.*diverged")  # a few trajectories diverge where the likelihood is steep
@pytest.mark.parametrize(("sampler", "draws"), EXACT)
def test_a_level_without_events(sampler, draws):
    data = {"y": [3, 5, 0, 0], "g": ["a", "a", "b", "b"], "t": [1, 2, 1.5, 1.0]}
    priors = {"Intercept": normal(0, 2), "g": normal(0, 3)}
    posterior = rf.bayes(
        "y ~ g", data, exposure="t", family="poisson", priors=priors, sampler=sampler, draws=draws, seed=1
    )
    grids = {"Intercept": np.linspace(-2, 3, 300), "g[b]": np.linspace(-16, 3, 400)}
    a, b = np.meshgrid(*grids.values(), indexing="ij")
    assert_joint(posterior, grids, 8 * a - 3 * np.exp(a) - 2.5 * np.exp(a + b) - a**2 / 8 - b**2 / 18)
    assert posterior.nobs == 4
    assert "empty_level" in {finding.code for finding in posterior.findings}


@pytest.mark.parametrize(("sampler", "draws"), EXACT)
@pytest.mark.parametrize(
    "y", [[4, 6, 5, 3, 7, 5, 4, 6], [0, 1, 14, 3, 0, 22, 6, 2]], ids=["poisson", "spread"]
)
def test_the_negative_binomial_with_weights(sampler, draws, y):
    w = np.array([1, 2, 1, 0.5, 1, 1, 3, 1])
    priors = {"Intercept": normal(1, 2), "cv": exponential(0.7)}
    posterior = rf.bayes(
        "y ~ 1",
        {"y": y, "w": w},
        weights="w",
        weight_type="precision",
        priors=priors,
        sampler=sampler,
        draws=draws,
        seed=2,
    )
    grids = {"Intercept": np.linspace(-2, 6, 300), "cv": np.arange(0.0025, 5, 0.005)}
    a, cv = np.meshgrid(*grids.values(), indexing="ij")
    pointwise = stats.nbinom.logpmf(np.array(y)[:, None, None], cv**-2, 1 / (1 + cv**2 * np.exp(a)))
    assert_joint(posterior, grids, np.tensordot(w, pointwise, 1) - (a - 1) ** 2 / 8 - cv / 0.7)


def test_no_events_at_all():
    posterior = rf.bayes("y ~ 1", {"y": [0] * 10}, family="poisson", draws=3000, seed=3)
    a = np.linspace(-16, 2, 2000)
    assert_marginal(
        posterior.draws["Intercept"], a, np.exp(-10 * np.exp(a)) * stats.norm.pdf(a, np.log(0.05), 2.5)
    )
    assert "no_events" in {finding.code for finding in posterior.findings}


def test_bimodal_posterior_from_a_heavy_tailed_prior():
    options = {"family": "poisson", "priors": {"Intercept": student_t(4, 0, 0.02)}, "seed": 4}
    posterior = rf.bayes("y ~ 1", {"y": [10] * 2 + [0] * 2}, draws=4000, **options)
    a = np.linspace(-1, 3, 8000)
    masses = np.exp(20 * a - 4 * np.exp(a)) * stats.t.pdf(a, 4, 0, 0.02)
    assert 0.05 < masses[a < 0.3].sum() / masses.sum() < 0.95
    assert_marginal(posterior.draws["Intercept"], a, masses)
    with pytest.warns(rf.RatefitWarning, match="2 peaks"):
        rf.bayes("y ~ 1", {"y": [10] * 2 + [0] * 2}, sampler="laplace", **options)


def test_a_joint_prior_on_a_centred_intercept():
    x, y = np.array([10.0, 11, 12, 13]), np.array([2, 3, 7, 6])
    mean, cov = [1, 0], [[0.1, 0.05], [0.05, 0.04]]
    priors = {("Intercept", "x"): mvnormal(mean, cov, centered=True)}
    draws = rf.bayes("y ~ x", {"y": y, "x": x}, family="poisson", priors=priors, draws=3000, seed=5).draws
    centred, slope = np.linspace(0, 3, 300), np.linspace(-1, 1.5, 300)
    a, b = np.meshgrid(centred, slope, indexing="ij")
    likelihood = stats.poisson.pmf(y, np.exp(a[..., None] + b[..., None] * (x - 11.5))).prod(axis=-1)
    masses = likelihood * stats.multivariate_normal.pdf(np.stack([a, b], axis=-1), mean, cov)
    assert_marginal(draws["Intercept"] + 11.5 * draws["x"], centred, masses.sum(axis=1))
    assert_marginal(draws["x"], slope, masses.sum(axis=0))


@pytest.mark.parametrize(
    "totals",
    [[20, 22, 19, 21, 18, 20], [400, 900, 150, 2000, 620, 300], [0, 1, 0, 4, 0, 2]],
    ids=["sd near zero", "well measured", "sparse"],
)
def test_random_intercepts(totals):
    priors = {"Intercept": normal(2, 3), "sd(g)": exponential(1)}
    data = {"y": totals, "g": list("abcdef")}
    posterior = rf.bayes("y ~ (1 | g)", data, family="poisson", priors=priors, draws=2000, seed=6)
    grid_scale = 0.3 if totals[0] == 20 else 1
    grids = {"Intercept": np.log(np.mean(totals)) + grid_scale * np.linspace(-5, 4, 240)}
    grids["sd(g)"] = grid_scale * np.arange(0.01, 6, 0.02)
    # Each group's log rate is integrated out over cells that hold all of its likelihood.
    edges = [np.log(stats.gamma.ppf([1e-9, 1 - 1e-9], y + 0.5)) for y in totals]
    a, sd = np.meshgrid(*grids.values(), indexing="ij")
    log_density = -((a - 2) ** 2) / 18 - sd
    for y, (low, high) in zip(totals, edges, strict=True):
        cuts = np.linspace(max(low, -14), high, 140)
        cell_probabilities = np.diff(
            special.ndtr((np.append(-np.inf, cuts[1:]) - a[..., None]) / sd[..., None])
        )
        log_density += np.log(
            cell_probabilities @ stats.poisson.pmf(y, np.exp((cuts[1:] + cuts[:-1]) / 2)) + 1e-300
        )
    assert_joint(posterior, grids, log_density)


def test_laplace_is_the_mode_and_its_curvature():
    data, priors = {"y": [30, 41, 29]}, {"Intercept": normal(3, 0.5)}
    posterior = rf.bayes("y ~ 1", data, family="poisson", priors=priors, sampler="laplace", seed=7)
    mode = posterior.coef["Intercept"]
    assert 100 - 3 * np.exp(mode) - (mode - 3) / 0.25 == pytest.approx(0, abs=1e-5)
    assert posterior.se["Intercept"] == pytest.approx((3 * np.exp(mode) + 4) ** -0.5, rel=1e-4)
    assert [finding.code for finding in posterior.findings] == ["approximate"]


def test_loo_against_leaving_each_row_out():
    y = np.array([3, 7, 4, 9, 2, 5, 6, 4])
    posterior = rf.bayes("y ~ 1", {"y": y}, family="poisson", priors={"Intercept": normal(1, 1)}, seed=8)
    a = np.linspace(0, 3, 1000)
    pointwise = stats.poisson.pmf(y[:, None], np.exp(a))
    joint = pointwise.prod(axis=0) * stats.norm.pdf(a, 1, 1)
    loo = posterior.loo()
    assert loo.pointwise["elpd"].to_numpy() == pytest.approx(
        np.log(joint.sum() / (joint / pointwise).sum(axis=1)), abs=0.04
    )
    assert loo.pareto_k.max() < 0.7
    assert not loo.findings
