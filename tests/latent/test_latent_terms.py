"""Invariances, boundaries and refusals of the latent terms."""

from datetime import date, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ratefit as rf
from ratefit.data import sources
from ratefit.data.files import reading
from ratefit.linalg import factorization, sparse_block
from ratefit.optimization import mixed

DATA = pl.read_csv(Path(__file__).parent / "panel.csv")
pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


def fit_terms(terms, data=DATA, **options):
    return rf.fit(f"y ~ x + {terms}", data, exposure="e", **{"se": "model"} | options)


def list_numbers(fit):
    return [fit.loglik, *fit.coef.values(), *fit.se.values(), *fit.contents.latent_values]


def list_codes(fit):
    return [finding.code for finding in fit.findings]


def test_parameters_and_effects_are_named_by_column_and_grouping():
    fit = fit_terms("(f | g) + ar1(t) + (0 + x | h)")
    assert list(fit.group_sd) == ["g", "f[b] | g", "f[c] | g", "ar1(t)", "x | h"]
    pairs = ["Intercept, f[b] | g", "Intercept, f[c] | g", "f[b], f[c] | g", "ar1(t)"]
    assert list(fit.group_correlation) == pairs
    effects = fit.group_effects()
    assert effects["grouping"].unique(maintain_order=True).to_list() == list(fit.group_sd)
    assert "cor(f[b], f[c] | g)" in " ".join(str(fit).split())


def test_a_shifted_and_scaled_slope_gives_the_same_model():
    near = fit_terms("(1 + x | g)")
    far = fit_terms("(1 + year | g)", DATA.with_columns(year=2015 + 2 * pl.col("x")))
    assert far.loglik == pytest.approx(near.loglik, abs=1e-6)
    assert_allclose(far.vcov, near.vcov, rtol=1e-4, atol=1e-7)
    (intercept, slope), (correlation,) = near.group_sd.values(), near.group_correlation.values()
    variance = intercept**2 - 2015 * correlation * intercept * slope + (2015 / 2 * slope) ** 2
    assert_allclose(list(far.group_sd.values()), [variance**0.5, slope / 2], rtol=1e-4)


def test_uncorrelated_slopes_equal_separate_terms():
    joined, separate = fit_terms("(1 + x || g)"), fit_terms("(1 | g) + (0 + x | g)")
    assert joined.group_sd.keys() == separate.group_sd.keys() and not joined.group_correlation
    assert_allclose(list_numbers(joined), list_numbers(separate), rtol=1e-4)


@pytest.mark.parametrize(
    ("convert", "step"),
    [
        (lambda t: 1990 + 5 * t, "5"),
        (lambda t: round(2000 + t / 12, 3), "0.083"),
        (lambda t: date(2020, t, 15), "1 month"),
        (lambda t: date(2020 + t // 12, t % 12 + 1, 1) - timedelta(1), "1 month"),
        (lambda t: f"2020-{t:02}", "1 month"),
        (lambda t: date(2020, 1, 1) + timedelta(7 * t), "1 week"),
        (lambda t: datetime(2020, 1, 1) + timedelta(hours=6 * t), "6 hours"),
    ],
)
def test_the_step_of_a_series_is_that_of_its_times(convert, step):
    data = DATA.with_columns(t=pl.Series([convert(t) for t in DATA["t"]]), g=pl.format("a:{}\\", "g"))
    fit = fit_terms("ar1(t | g)", data.sample(fraction=1, shuffle=True, seed=1))
    assert_allclose(list_numbers(fit), list_numbers(fit_terms("ar1(t | g)")), rtol=1e-4)
    assert f"in steps of {step}" in " ".join(str(fit).split())


@pytest.mark.parametrize(
    ("times", "rho"), [([1, 2, 3, 5, 8, 9], -0.6), ([1, 2, 3, 5, 8, 9], 0), ([0.3, 1.3, 2.3, 2.71, 7], 0.8)]
)
def test_the_prior_of_a_series_is_stationary(times, rho):
    latent = rf.fit("y ~ ar1(t)", {"y": np.arange(len(times)) ** 2, "t": times}).model.latent_prior
    theta = latent.unconstrain_parameters(np.array([0.7, rho]))
    covariance = 0.49 * rho ** np.abs(np.subtract.outer(times, times))
    draws = latent.draw_effects(theta, 20_000, np.random.default_rng(0))
    assert_allclose(np.cov(draws.T), covariance, atol=0.02)
    log_densities = latent.compute_log_density(theta, draws[:3]) + latent.log_normalizer
    assert_allclose(log_densities, stats.multivariate_normal(cov=covariance).logpdf(draws[:3]))


def build_exact_counts(intercepts, slopes):
    g, x = np.repeat(np.arange(len(intercepts)), 5), np.tile(np.linspace(-1, 1, 5), len(intercepts))
    return {"y": np.round(200 * np.exp(intercepts[g] + slopes[g] * x)), "x": x, "g": g, "e": np.ones(len(g))}


def test_boundaries_are_answers_with_findings():
    effects = np.linspace(-1, 1, 12)
    opposed = fit_terms("(1 + x | g)", build_exact_counts(effects, -effects / 2), se="auto")
    assert opposed.group_correlation == {"Intercept, x | g": -1}
    assert "singular_covariance" in list_codes(opposed)
    parallel = fit_terms("(1 + x || g)", build_exact_counts(effects, 0 * effects), se="auto")
    assert parallel.group_sd["x | g"] == 0 and "zero_variance" in list_codes(parallel)
    for terms in ("(1 + x | g)", "ar1(g)"):
        equal = fit_terms(terms, build_exact_counts(0 * effects, 0 * effects), se="auto")
        assert not any(equal.group_sd.values()) and np.isnan([*equal.group_correlation.values()]).all()
        assert "zero_variance" in list_codes(equal)
        table = equal.group_effects()
        assert (table["estimate"] == 1).all() and (table["upper"] > 1.001).all()
    constant = fit_terms("ar1(x | g)", build_exact_counts(effects, 0 * effects))
    assert constant.group_correlation == {"ar1(x | g)": 1}


@pytest.mark.parametrize("mean", [10, 1_000, 1_000_000])
def test_a_singular_covariance_converges_quickly(mean):
    for seed in range(3):
        random, g = np.random.default_rng(seed), np.arange(8).repeat(20)
        x = random.normal(size=160)
        y = random.poisson(mean * np.exp(random.normal(0, 0.5, 8)[g] * (1 + x / 2)))
        fit = fit_terms("(1 + x | g)", {"y": y, "x": x, "g": g, "e": np.ones(160)})
        assert fit.group_correlation["Intercept, x | g"] > 0.95 and fit.convergence.evaluation_count < 50


@pytest.mark.parametrize("seed", range(8, 13))
def test_a_larger_covariance_never_has_a_lower_likelihood(seed):
    random = np.random.default_rng(seed)
    count, size = random.integers(3, 12), random.integers(3, 8)
    g, t = np.divmod(np.arange(count * size), size)
    x, effects = (
        random.normal(size=len(g)),
        random.normal(size=(2, count)) * random.choice([0, 0.3, 1], (2, 1)),
    )
    y = random.poisson(random.choice([1, 5, 200]) * np.exp(effects[0, g] + effects[1, g] * x))
    data = {"y": y, "x": x, "g": g, "t": t, "e": np.ones(len(g))}
    intercepts = fit_terms("(1 | g)", data, quadrature=1).loglik
    slopes = [fit_terms(terms, data).loglik for terms in ("(1 + x || g)", "(1 + x | g)")]
    assert intercepts - 1e-4 <= slopes[0] <= slopes[1] + 1e-4
    assert fit_terms("ar1(t | g)", data).loglik >= intercepts - 0.01


def simulate_crossing(level_count, row_count):
    random = np.random.default_rng(4)
    g, h = random.integers(level_count, size=(2, row_count))
    x, e = random.normal(size=row_count), random.uniform(0.5, 2, row_count)
    effects = random.normal(0, 0.4, (2, level_count))
    return {
        "y": random.poisson(e * np.exp(0.2 * x + effects[0, g] + effects[1, h])),
        "x": x,
        "g": g,
        "h": h,
        "e": e,
    }


@pytest.mark.parametrize("row_count", [1_200, 4_000])
def test_the_iterative_fit_is_within_a_small_share_of_a_standard_error(row_count, monkeypatch):
    data = simulate_crossing(150, row_count)
    exact = fit_terms("(1 | g) + (1 | h)", data)
    monkeypatch.setattr(factorization, "_MAX_DENSE_LEVELS", 1)
    monkeypatch.setattr(sparse_block, "_MAX_DENSE_SIZE", 1)
    monkeypatch.setattr(sparse_block, "_MAX_BLOCK_SIZE", 1)
    fit = fit_terms("(1 | g) + (1 | h)", data)
    variances = [term.variances[0] for term in exact.contents.effects.random.terms]
    errors = np.subtract(*([*f.coef.values(), *f.group_sd.values()] for f in (fit, exact)))
    assert 0 < np.abs(errors / np.sqrt([*exact.vcov.diagonal(), *variances])).max() < 0.05
    assert_allclose(list(fit.se.values()), list(exact.se.values()), rtol=5e-3)
    assert fit.loglik == pytest.approx(exact.loglik, abs=0.5)


def test_pooled_rows_give_the_same_fit(monkeypatch):
    data = simulate_crossing(100, 3_000) | {"w": np.arange(3_000) % 3 + 1}
    options = {"weights": "w", "weight_type": "frequency"}
    pooled = fit_terms("(1 | g)", data, **options)
    monkeypatch.setattr(mixed, "_MIN_POOLED_ROWS", 10**9)
    general = fit_terms("(1 | g)", data, **options)
    assert_allclose(list_numbers(pooled), list_numbers(general), rtol=1e-5)
    assert_allclose(pooled.group_effects()["upper"], general.group_effects()["upper"], rtol=1e-5)


def test_streamed_rows_and_frequency_weights_give_the_same_fit(tmp_path, monkeypatch):
    terms, weighted = "(1 + x | g) + ar1(t)", DATA.with_columns(w=1 + pl.col("h") % 2)
    expected = fit_terms(terms, weighted, weights="w", weight_type="frequency", se="auto")
    pl.concat([weighted, weighted.filter(w=2)]).write_csv(tmp_path / "rows.csv")
    for module, name in [(reading, "LARGE_BYTES"), (sources, "LOADED_ROWS"), (reading, "BATCH_ROWS")]:
        monkeypatch.setattr(module, name, 150)
    streamed = fit_terms(terms, tmp_path / "rows.csv", se="auto")
    assert not streamed.model.source.is_in_memory
    assert_allclose(list_numbers(streamed), list_numbers(expected), rtol=1e-4)


@pytest.mark.parametrize(("terms", "name"), [("(1 + x | g)", "sd(x | g)"), ("ar1(t | g)", "cor(ar1(t | g))")])
def test_a_profile_limit_is_where_the_deviance_reaches_its_quantile(terms, name):
    fit = fit_terms(terms, DATA.filter(pl.col("g") <= 12))
    limit = fit.compute_profile_intervals(name)["upper"][0]
    start = dict(
        zip(fit.model.parameter_names, [*fit.coef.values(), *fit.contents.latent_values], strict=False)
    )
    del start[name]
    minimum = optimize.minimize(
        lambda x: -fit.compute_log_likelihood(dict(zip(start, x, strict=True)) | {name: limit}),
        list(start.values()),
        method="SLSQP",
        bounds=[(0.01, 3) if "sd(" in key else (-0.99, 0.99) for key in start],
        tol=1e-4,
    )
    assert 2 * (fit.loglik + minimum.fun) == pytest.approx(stats.chi2.ppf(0.95, 1), abs=0.01)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("(1 | g) + (x | g)", "0 \\+ dose"),
        ("(1 + factor(g) | h)", "25 effects for each level"),
        ("(1 + I(0 * x + 3) | g)", "constant"),
        ("(1 + x + I(2 * x) | g)", "collinear"),
        ("ar1(f)", "numbers or dates"),
        ("ar1(g | g)", "at least 2 distinct times"),
        ("(1 + y | g)", "both sides"),
    ],
)
def test_an_unidentified_term_is_refused(terms, message):
    with pytest.raises(rf.RatefitError, match=message):
        fit_terms(terms)
