import numpy as np
import polars as pl
import pytest
from brute_force import (
    build_indicators,
    build_matrix,
    compute_jacobian,
    compute_negbin_logliks,
    fit_poisson,
    get_finding_codes,
    get_finding_message,
    get_values,
    simulate_data,
)
from numpy.testing import assert_allclose
from scipy import linalg, stats

import ratefit as rf

DATA = simulate_data(1, 150, alpha=0.4, sd=0.4)
ROW = pl.int_range(pl.len())


def fit(formula="y ~ x + b", data=DATA, **options):
    return rf.fit(formula, data, exposure="t", **options)


def test_clustered_hc3_is_the_jackknife_for_weighted_least_squares():
    whole = fit(family="linear", weights="w", cluster="g", se="HC3")
    without = [fit(data=DATA.filter(pl.col("g") != g), family="linear", weights="w") for g in range(12)]
    shifts = np.array([get_values(other.coef) - get_values(whole.coef) for other in without])
    assert_allclose(whole.vcov, shifts.T @ shifts, rtol=1e-7)


@pytest.mark.parametrize(("kind", "power"), [("HC2", 0.5), ("HC3", 1)])
def test_clustered_poisson_errors_use_the_symmetric_hat_matrix(kind, power):
    actual = fit(weights="w", cluster="g", se=kind)
    design, (y, t, w, g) = build_matrix(DATA, "x", "b"), DATA["y", "t", "w", "g"].to_numpy().T
    mu = t * np.exp(design @ fit_poisson(design, y, t, w))
    scaled, residuals = design * np.sqrt(w * mu)[:, None], (y - mu) * np.sqrt(w / mu)
    bread, expected = np.linalg.inv(scaled.T @ scaled), 0
    for own in build_indicators(g).T > 0:
        free = np.eye(own.sum()) - scaled[own] @ bread @ scaled[own].T
        shift = bread @ scaled[own].T @ linalg.fractional_matrix_power(free, -power).real @ residuals[own]
        expected += np.outer(shift, shift)
    assert_allclose(actual.vcov, expected, rtol=1e-5)


@pytest.mark.parametrize("weights", [None, "w"])
def test_negative_binomial_errors_include_alpha(weights):
    actual = fit(family="negbin", weights=weights, se="model")
    design, (y, t, w, g) = build_matrix(DATA, "x", "b"), DATA["y", "t", "w", "g"].to_numpy().T
    at = np.append(get_values(actual.coef), np.log(actual.alpha))

    def compute_scores(parameters):
        return compute_jacobian(
            lambda p: compute_negbin_logliks(p, design, y, t) * (w if weights else 1), parameters
        )

    scores, bread = (
        compute_scores(at),
        np.linalg.inv(-compute_jacobian(lambda p: compute_scores(p).sum(axis=0), at)),
    )
    influence = scores @ bread[:, :3]
    by_cluster, lagged = build_indicators(g).T @ influence, influence[1:].T @ influence[:-1]
    assert_allclose(scores.sum(axis=0), 0, atol=1e-5)
    assert_allclose(actual.vcov, bread[:3, :3], rtol=1e-4)
    assert_allclose(actual.with_se("HC0").vcov, influence.T @ influence, rtol=1e-4)
    assert_allclose(actual.with_se("HC0", cluster="g").vcov, by_cluster.T @ by_cluster * 12 / 11, rtol=1e-4)
    expected = influence.T @ influence + (lagged + lagged.T) / 2
    assert_allclose(actual.with_se("HAC", lags=1).vcov, expected, rtol=1e-4)


def test_stata_errors_rescale_hc0():
    assert_allclose(fit(se="stata").vcov, fit(se="HC0").vcov * 150 / 149)
    assert_allclose(fit(se="stata", cluster="g").vcov, fit(se="HC0", cluster="g").vcov)
    assert_allclose(fit(se="stata", family="linear").vcov, fit(se="HC1", family="linear").vcov)


@pytest.mark.parametrize("formula", ["y ~ x + b", "y ~ x + b | h"])
@pytest.mark.parametrize("cluster", [None, "g"])
def test_bootstrap_equals_refits_of_the_same_resamples(formula, cluster):
    random, refits = np.random.default_rng(7), []
    unit = DATA["g"].to_numpy() if cluster else np.arange(len(DATA))
    for _ in range(50):
        drawn = random.integers(unit.max() + 1, size=unit.max() + 1)
        rows = np.concatenate([np.flatnonzero(unit == one) for one in drawn])
        refits.append(get_values(fit(formula, DATA[rows], se="model").coef))
    actual = fit(formula, se="bootstrap", cluster=cluster, replicates=50, seed=7)
    assert_allclose(get_values(actual.se), np.std(refits, axis=0, ddof=1), rtol=1e-4)


@pytest.mark.parametrize("family", ["negbin", "linear"])
def test_bootstrap_is_near_the_sandwich(family):
    actual = fit(family=family, se="bootstrap", replicates=400, seed=1)
    assert_allclose(get_values(actual.se), get_values(actual.with_se("HC0").se), rtol=0.12)


def test_an_unseeded_bootstrap_records_its_seed():
    first = fit(se="bootstrap", replicates=50)
    assert fit(se="bootstrap", replicates=50, seed=first.seed).se == first.se


def test_bootstrap_says_when_resamples_lose_a_rare_level():
    def with_rare(rows):
        data = DATA.with_columns(rare=rows > ROW, y=pl.col("y") + 1)
        return fit("y ~ rare", data, se="bootstrap", replicates=200, seed=1)

    assert "bootstrap_failures" in get_finding_codes(with_rare(3))
    with pytest.raises(rf.RatefitError, match="Merge rare levels"):
        with_rare(1)


@pytest.mark.parametrize("formula", ["y ~ x + f", "y ~ x + f | k"])
@pytest.mark.parametrize(
    "options",
    [
        {"se": "HC3"},
        {"se": "HAC", "lags": 2},
        {"se": "auto", "cluster": "g"},
        {"se": "HC1", "cluster": ["g", "h"]},
    ],
)
def test_with_se_equals_a_new_fit(formula, options):
    data = DATA.with_columns(y=pl.col("y") * (pl.col("f") != "c"), x=pl.when(ROW != 4).then("x"))
    changed, fresh = fit(formula, data, se="model").with_se(**options), fit(formula, data, **options)
    assert_allclose(changed.table().drop("term"), fresh.table().drop("term"), rtol=1e-9)


def test_default_follows_underdispersion_only_when_it_is_evident():
    def compute_ratio(row_count):
        data = simulate_data(2, row_count).with_columns(y=(5 * pl.col("t")).round())
        return fit(data=data).se["x"] / fit(data=data, se="model").se["x"]

    assert compute_ratio(10) == pytest.approx(1, abs=0.02)
    assert compute_ratio(5000) < 0.3


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ x + b", {}),
        ("y ~ x + b", {"family": "negbin"}),
        ("y ~ x + b", {"family": "linear"}),
        ("y ~ x + I(g == 1)", {"cluster": "g"}),
        ("y ~ x + b", {"cluster": "g", "correlation": "exchangeable"}),
        ("y ~ x + b | g", {"cluster": "h"}),
    ],
)
def test_default_ignores_the_scale_of_the_weights(formula, options):
    options |= {"weights": "w", "weight_type": "sampling"}
    fits = [fit(formula, DATA.with_columns(pl.col("w") * k), **options) for k in (1e-8, 1e8)]
    assert_allclose(*(actual.predict_rate(DATA[:3]) for actual in fits), rtol=1e-6)


def test_default_for_a_risk_is_near_the_binomial_error():
    risks = DATA.with_columns(y=pl.col("y") > 0)
    events, rows = risks.group_by("b").agg(pl.col("y").sum(), pl.len()).drop("b").to_numpy().T
    assert rf.fit("y ~ b", risks).se["b"] == pytest.approx(np.sqrt((1 / events - 1 / rows).sum()), rel=0.02)


def test_default_with_few_residuals_allows_for_overdispersion():
    actual = rf.fit("y ~ x", {"y": [3, 90, 10, 200, 40], "x": [1, 2, 3, 4, 5]})
    assert actual.se["x"] > 5 * actual.with_se("model").se["x"]
    assert "few_residuals" in get_finding_codes(actual)


def test_default_for_a_saturated_model_is_poisson():
    actual = rf.fit("y ~ x", {"y": [8, 162], "x": [1, 0]})
    assert_allclose(actual.rate_ratios().drop("term"), actual.with_se("model").rate_ratios().drop("term"))
    assert "cannot be estimated" in get_finding_message(actual, "few_residuals")


@pytest.mark.parametrize("kind", ["auto", "HC2", "HC3"])
def test_a_row_of_leverage_one_borrows_the_dispersion(kind):
    data = DATA.with_columns(lone=ROW == 0, y=pl.when(ROW == 0).then(6).otherwise(pl.col("y") + 1))
    actual, rest = fit("y ~ x + lone", data, se=kind), fit("y ~ x", data[1:], se=kind)
    assert "leverage_one" in get_finding_codes(actual)
    mean = actual.predict_count(data)["estimate"].to_numpy()
    # The default's working variance also depends on the mean, so the row is given the average count.
    assert data["y"][0] == pytest.approx(mean.mean(), rel=0.2)
    assert actual.se["lone"] == pytest.approx(actual.with_se("quasi").se["lone"], rel=0.05)
    assert actual.se["x"] == pytest.approx(rest.se["x"], rel=0.05)


def test_default_covers_with_one_treated_cluster():
    fits = [fit("y ~ I(g == 0)", simulate_data(seed, 120, 10, sd=0.5), cluster="g") for seed in range(150)]
    assert "single_cluster_effect" in get_finding_codes(fits[0])
    assert np.mean([actual.table()["p"][1] > 0.05 for actual in fits]) >= 0.92


@pytest.mark.parametrize("options", [{}, {"family": "negbin"}, {"cluster": "g"}])
def test_default_covers_on_few_overdispersed_rows(options):
    tables = [fit(data=simulate_data(seed, 40, 10, alpha=1), **options).table()[1:] for seed in range(150)]
    covered = [
        (table["lower"].to_numpy() < [0.3, 0.4]) & (table["upper"].to_numpy() > [0.3, 0.4])
        for table in tables
    ]
    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ I(g == 1)", {"cluster": "g"}), ("y ~ x + lone", {}), ("y ~ x + f + t", {"cluster": "k"})],
)
def test_a_sandwich_with_a_variance_of_zero_is_reported(formula, options):
    data = DATA.with_columns(lone=ROW == 0, y=pl.col("y") + 1)
    assert "degenerate_errors" in get_finding_codes(fit(formula, data, se="HC0", **options))
    assert "degenerate_errors" not in get_finding_codes(fit("y ~ x", data, se="HC0", **options))


@pytest.mark.parametrize(
    ("options", "df"),
    [
        ({"se": "HC1"}, np.inf),
        ({"se": "quasi"}, 147),
        ({"se": "HC1", "family": "linear"}, 147),
        ({"se": "HC1", "family": "linear", "cluster": "g"}, 11),
    ],
)
def test_reference_distributions(options, df):
    table = fit(level=0.9, **options).table()
    assert_allclose(table["upper"], table["estimate"] + stats.t.ppf(0.95, df) * table["se"])
    assert_allclose(table["p"], 2 * stats.t.sf(table["statistic"].abs(), df))
