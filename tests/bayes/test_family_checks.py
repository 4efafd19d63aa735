"""The default family of `bayes`, and the warning for a posterior that is too narrow."""

import warnings

import numpy as np
import polars as pl
import pytest
from scipy import stats

import ratefit as rf

TRIAL = {"y": [8, 162], "t": [2214, 2222], "x": [1, 0]}


def list_codes(result):
    return [finding.code for finding in result.findings]


def test_two_arm_trial_matches_the_conditional_posterior():
    posterior = rf.bayes("y ~ x", TRIAL, exposure="t", seed=1, priors={"x": rf.priors.normal(0, 100)})
    share = stats.beta.ppf([0.025, 0.975], 8, 162)
    assert posterior.rate_ratios().row(0)[2:] == pytest.approx(share / (1 - share) * 2222 / 2214, rel=0.08)
    assert list_codes(posterior) == ["poisson_default"]


@pytest.mark.parametrize(
    ("formula", "data", "options", "expected"),
    [
        ("y ~ x", TRIAL, {"priors": {"cv": rf.priors.exponential(0.1)}}, "negbin"),
        ("y ~ x", TRIAL, {"family": "negbin"}, "negbin"),
        ("y ~ x", TRIAL | {"w": [3, 4]}, {"weights": "w", "weight_type": "frequency"}, "negbin"),
        ("y ~ x + I(2 * x)", TRIAL, {}, "poisson"),
        ("y ~ x + I(2 * x)", {"y": [8, 20, 30], "x": [0, 0, 1]}, {}, "negbin"),
        ("y ~ x", {"y": [0, 0, 0, 30], "x": [1, 1, 1, 0]}, {}, "poisson"),
        ("y ~ x", {"y": [0, 9, 0, 30], "x": [1, 1, 0, 0]}, {}, "negbin"),
        ("y ~ x", {"y": [0, 1, 1, 0, 0, 1], "x": range(6)}, {}, "poisson"),
        ("y ~ 1", {"y": [3, 30, 300], "y_variance": [3, 30, 300]}, {}, "poisson"),
        ("y ~ (1 | g)", {"y": [3, 9, 20, 7], "g": list("abcd")}, {}, "poisson"),
        ("y ~ (1 | g)", {"y": [3, 9, 20, 7], "g": list("aabb")}, {}, "negbin"),
    ],
)
@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
def test_default_family(formula, data, options, expected):
    data = {name: list(values) for name, values in data.items()}
    posterior = rf.bayes(formula, data, sampler="hmc", draws=10, warmup=10, seed=1, **options)
    assert posterior.family == expected
    assert ("poisson_default" in list_codes(posterior)) == (expected == "poisson")


def simulate_data(kind, seed, row_count=200):
    rng = np.random.default_rng(seed)
    x, level, t = rng.normal(size=row_count), np.arange(row_count) % 25, np.ones(row_count)
    mean = np.exp(0.3 * x)
    if kind == "cohort":
        survival = rng.exponential(1 / mean)
        y, t = 1 * (survival < 1), np.minimum(survival, 1)
    else:
        y = rng.poisson(mean * {"sparse": 0.1, "poisson": 5, "negbin": rng.gamma(1, 8, row_count)}[kind])
    return pl.DataFrame({"y": y, "x": x, "level": level, "t": t})


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (1 | level)"])
def test_narrow_posterior_warns(formula):
    with pytest.warns(rf.RatefitWarning, match='sandwich.*family="negbin"'):
        posterior = rf.bayes(formula, simulate_data("negbin", 0), family="poisson", seed=1)
    assert (
        list_codes(posterior).count("overdispersion") == list_codes(posterior).count("narrow_posterior") == 1
    )


def test_reported_ratio_is_that_of_hc0():
    data = simulate_data("negbin", 1, 2000)
    with pytest.warns(rf.RatefitWarning):
        message = rf.bayes("y ~ x", data, family="poisson", seed=1).findings[0].message
    robust, model = (rf.fit("y ~ x", data, se=se).se["x"] for se in ("HC0", "model"))
    assert float(message.partition("x (")[2].split()[0]) == pytest.approx(robust / model, rel=0.06)


@pytest.mark.parametrize("kind", ["sparse", "poisson", "negbin", "cohort"])
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + factor(level)"])
def test_correct_models_do_not_warn(kind, formula):
    options = {"family": "negbin" if kind == "negbin" else "poisson", "sampler": "laplace", "draws": 100}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for seed in range(10):
            rf.bayes(formula, simulate_data(kind, seed), exposure="t", seed=seed, **options)
    assert not [warning for warning in caught if "sandwich" in str(warning.message)]
