"""A new family or latent term needs one file and one registry entry."""

import numpy as np
import polars as pl
import pytest
from brute_force import build_indicators, build_matrix, get_finding_codes, get_values, simulate_data
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import optimize, special, stats
from toy_family import LinearVariance, TwoVariances
from toy_latent_term import Decay

import ratefit as rf
from ratefit.data import sources
from ratefit.data.files import reading
from ratefit.families import FAMILIES
from ratefit.latent import LATENT_TERMS

DATA = simulate_data(3, 150, mean=1.5, alpha=0.5, groups=8, sd=0.6)
Y, T, DESIGN = DATA["y"].to_numpy(), DATA["t"].to_numpy(), build_matrix(DATA, "x")
CORRELATION = 0.5 ** np.abs(np.arange(8) - np.arange(8)[:, None])
MODELS = [
    ("y ~ x + b", "toy"),
    ("y ~ x + b + decay(g)", "poisson"),
    ("y ~ x + b + decay(g) + (1 | h)", "toy"),
]


@pytest.fixture(autouse=True)
def register_extensions(monkeypatch):
    monkeypatch.setitem(FAMILIES, LinearVariance.name, LinearVariance)
    monkeypatch.setitem(LATENT_TERMS, Decay.kind, Decay)


def compute_toy_log_likelihood(parameters):
    mu, alpha = T * np.exp(parameters[..., :2] @ DESIGN.T), parameters[..., 2:] ** 2
    return stats.nbinom.logpmf(Y, mu / alpha, 1 / (1 + alpha)).sum(axis=-1)


def compute_decay_log_likelihood(parameters):
    """Compute the Laplace approximation with dense matrices."""
    indicators, precision = build_indicators(DATA["g"]), np.linalg.inv(parameters[2] ** 2 * CORRELATION)
    effects = np.zeros(8)
    for _ in range(30):
        mu = T * np.exp(DESIGN @ parameters[:2] + indicators @ effects)
        hessian = np.diag(indicators.T @ mu) + precision
        effects += np.linalg.solve(hessian, indicators.T @ (Y - mu) - precision @ effects)
    log_determinant = np.linalg.slogdet(hessian)[1] - np.linalg.slogdet(precision)[1]
    return stats.poisson.logpmf(Y, mu).sum() - (effects @ precision @ effects + log_determinant) / 2


@pytest.mark.parametrize(
    ("formula", "family", "compute_expected"),
    [
        ("y ~ x", "toy", compute_toy_log_likelihood),
        ("y ~ x + decay(g)", "poisson", compute_decay_log_likelihood),
    ],
)
def test_the_fit_maximizes_the_likelihood(formula, family, compute_expected):
    fit = rf.fit(formula, DATA, exposure="t", family=family, se="model")
    expected = optimize.minimize(
        lambda x: -compute_expected(x), [0.5, 0.3, 0.7], method="BFGS", jac="3-point"
    )
    assert_allclose([*fit.coef.values(), *(fit.group_sd.values() or [fit.alpha**0.5])], expected.x, atol=1e-5)
    assert fit.loglik == pytest.approx(-expected.fun, abs=1e-7)
    steps = 1e-3 * np.eye(3)
    hessian = [
        [
            sum(i * j * compute_expected(expected.x + i * a + j * b) for i in (1, -1) for j in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    assert_allclose(fit.vcov, np.linalg.inv(np.array(hessian) / -4e-6)[:2, :2], rtol=2e-3, atol=1e-6)


def test_a_family_may_have_three_predictors(monkeypatch):
    monkeypatch.setitem(FAMILIES, TwoVariances.name, TwoVariances)
    random = np.random.default_rng(1)
    x = random.uniform(-2, 2, 400)
    y = TwoVariances(1.0, 0.3).draw_counts(np.exp(x), random)

    def compute_rows(parameters):
        mu = np.exp(parameters[0] + parameters[1] * x)
        excess = np.exp(parameters[2]) + np.exp(parameters[3]) * mu
        return stats.nbinom.logpmf(y, mu / excess, 1 / (1 + excess))

    expected = optimize.minimize(
        lambda p: -compute_rows(p).sum(), [0, 1, 0, -1], method="BFGS", jac="3-point"
    )
    steps = 1e-4 * np.eye(4)

    def compute_scores(parameters):
        return np.array([compute_rows(parameters + s) - compute_rows(parameters - s) for s in steps]) / 2e-4

    hessian = [
        (compute_scores(expected.x + s) - compute_scores(expected.x - s)).sum(axis=1) / 2e-4 for s in steps
    ]
    influence = np.linalg.solve(hessian, compute_scores(expected.x))[:2]
    fit = rf.fit("y ~ x", {"y": y, "x": x}, family=TwoVariances.name, se="HC0")
    assert_allclose([*fit.coef.values(), *np.log(fit.contents.auxiliary)], expected.x, atol=1e-4)
    assert_allclose(fit.vcov, influence @ influence.T, rtol=1e-3)
    table = rf.bayes("y ~ x", {"y": y, "x": x}, family=TwoVariances.name, sampler="laplace", seed=1).table()
    assert table["term"].to_list() == ["Intercept", "x", "root_alpha", "root_gamma"]
    assert_allclose(table["estimate"], [*expected.x[:2], *np.exp(expected.x[2:] / 2)], atol=0.05)


def test_the_family_has_its_boundary():
    fit = rf.fit("y ~ 1", {"y": [2, 3] * 20}, family="toy")
    assert (fit.alpha, get_finding_codes(fit)) == (0, {"alpha_zero"})


@pytest.mark.parametrize("sampler", ["auto", "hmc"])
def test_the_family_has_the_exact_posterior(sampler):
    priors = {"Intercept": rf.priors.normal(0, 2), "x": rf.priors.normal(0, 2)}
    posterior = rf.bayes("y ~ x", DATA, exposure="t", family="toy", priors=priors, sampler=sampler, seed=1)
    table = posterior.table()
    axes = [np.linspace(mean - 5 * sd, mean + 5 * sd, 17) for mean, sd in table["mean", "se"].rows()]
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
    weights = special.softmax(
        compute_toy_log_likelihood(grid) - (grid[:, :2] ** 2).sum(axis=1) / 8 - grid[:, 2]
    )
    assert (np.abs(table["mean"].to_numpy() - weights @ grid) < 4 * table["mcse"].to_numpy()).all()


def test_the_latent_term_has_its_prior_where_the_data_say_nothing():
    data = {"y": np.zeros(8, int), "t": np.full(8, 1e-12), "g": np.arange(8)}
    priors = {"Intercept": rf.priors.normal(0, 1), "sd(g)": rf.priors.exponential(0.3)}
    draws = rf.bayes("y ~ decay(g)", data, exposure="t", family="poisson", priors=priors, seed=1).draws
    standardized = np.array([(draws[f"effect(g)[{g}]"] / draws["sd(g)"]).ravel() for g in range(8)])
    assert_allclose(np.cov(standardized), CORRELATION, atol=0.13)
    assert draws["sd(g)"].mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize(("formula", "family"), MODELS)
@pytest.mark.parametrize("method", ["fit", "bayes"])
def test_every_estimand_works_and_survives_saving(tmp_path, method, formula, family):
    options = {"seed": 1, "sampler": "hmc", "draws": 60, "warmup": 60} if method == "bayes" else {}
    result = getattr(rf, method)(formula, DATA, exposure="t", family=family, **options)
    result.save(tmp_path / "result.json")
    loaded = rf.load(tmp_path / "result.json")
    assert repr(loaded) == repr(result)
    loaded = loaded.with_data(DATA)
    calls = [
        lambda r: r.rate_ratios(),
        lambda r: r.ratio_curve("x"),
        lambda r: r.predict_rate({"x": [0], "b": [1]}),
        lambda r: r.prediction_interval(DATA[:5]),
        lambda r: r.adjusted_rates("b"),
        lambda r: r.contrast({"b": 1}, {"b": 0}),
        *[lambda r: r.group_effects()] * bool(result.group_sd),
    ]
    for call in calls:
        table = call(result)
        assert table.select(
            (pl.col("lower") < pl.col("estimate")).any() & (pl.col("estimate") <= pl.col("upper")).all()
        ).item()
        assert_frame_equal(call(loaded), table)
    assert 0.6 < result.residuals("quantile").std() < 1.5


@pytest.mark.parametrize(("formula", "family"), MODELS)
def test_streamed_rows_give_the_same_fit(tmp_path, monkeypatch, formula, family):
    expected = rf.fit(formula, DATA, exposure="t", family=family)
    for index in range(3):
        DATA[index::3].write_parquet(tmp_path / f"{index}.parquet")
    monkeypatch.setattr(reading, "LARGE_ROWS", 10)
    monkeypatch.setattr(reading, "LARGE_BYTES", 10)
    monkeypatch.setattr(sources, "LOADED_ROWS", 10)
    actual = rf.fit(formula, tmp_path / "*.parquet", exposure="t", family=family)
    assert not actual.model.source.is_in_memory
    assert_allclose(get_values(actual.coef), get_values(expected.coef), rtol=1e-5)
    assert actual.loglik == pytest.approx(expected.loglik)
