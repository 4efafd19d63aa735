import numpy as np
import polars as pl
import pytest
from brute_force import (
    build_indicators,
    build_matrix,
    get_finding_codes,
    get_values,
    is_estimable,
    simulate_data,
)
from numpy.testing import assert_allclose
from scipy import optimize, stats

import ratefit as rf

G, H, ROW = pl.col("g"), pl.col("h"), pl.int_range(pl.len())
DATA = simulate_data(1, alpha=0.3, sd=0.5)
LAYOUTS = {
    "one": ("g", DATA),
    "crossed": ("gh", DATA),
    "three": ("ghk", DATA),
    "nested": ("gh", DATA.with_columns(h=G // 3)),
    "nested beside the largest": ("ghk", DATA.with_columns(k=H // 2)),
    "disconnected": ("gh", DATA.with_columns(h=H % 3 + 3 * (G > 5))),
    "singletons": (
        "gh",
        DATA.with_columns(g=pl.when(ROW < 5).then(ROW + 20).otherwise(G), y=pl.col("y") + 1),
    ),
}


def fit_model(formula, data=DATA, **options):
    return rf.fit(formula, data, exposure="t", **options)


def fit_both_forms(factors, data, **options):
    absorbed = fit_model("y ~ x + b | " + " + ".join(factors), data, **options)
    return absorbed, fit_model(
        "y ~ x + b" + "".join(f" + factor({name})" for name in factors), data, **options
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["poisson", "negbin", "linear"])
def test_absorbed_effects_equal_dummy_columns(layout, family):
    factors, data = LAYOUTS[layout]
    actual, expected = fit_both_forms(factors, data, family=family, weights="w", weight_type="precision")
    assert (actual.loglik, actual.aic, actual.alpha) == pytest.approx(
        (expected.loglik, expected.aic, expected.alpha)
    )
    assert_allclose(
        actual.predict_count(data)["estimate"], expected.predict_count(data)["estimate"], rtol=1e-6
    )
    kinds = [{"se": kind} for kind in ("model", "quasi", "HC1", "HC3", "HAC")]
    for options in [*kinds, {"se": "HC0", "cluster": "g"}]:
        actual_table, expected_table = (
            actual.with_se(**options).table(),
            expected.with_se(**options).table()[1:3],
        )
        assert_allclose(actual_table[:, 1:5], expected_table[:, 1:5], rtol=1e-5, err_msg=str(options))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["poisson", "linear"])
def test_only_linked_levels_are_predicted(layout, family):
    factors, data = LAYOUTS[layout]
    mixed_up = data.with_columns(pl.col(name).shuffle(seed) for seed, name in enumerate(factors))
    fitted, new = (
        np.column_stack([build_indicators(rows[name]) for name in factors]) for rows in (data, mixed_up)
    )
    rates = fit_both_forms(factors, data, family=family)[0].predict_rate(mixed_up)["estimate"]
    assert rates.is_finite().to_list() == is_estimable(new, fitted).tolist()


def test_large_crossed_factors_solve_the_score_equations():
    data = simulate_data(2, 30_000, groups=3000, sd=0.5)
    data = data.with_columns(h=np.random.default_rng(0).integers(1500, size=len(data)))
    actual = fit_model("y ~ x + b | g + h", data, cluster="g")
    assert actual.nobs == len(data) - (
        data.group_by("g").agg(pl.col("y").sum(), pl.len()).filter(y=0)["len"].sum()
    )
    rows = data[actual.influence()["row"] - 1].with_columns(residual=actual.residuals("response"))
    assert_allclose(build_matrix(rows, "x", "b").T @ rows["residual"].to_numpy(), 0, atol=1e-4)
    for name in "gh":
        assert_allclose(rows.group_by(name).agg(pl.col("residual").sum())["residual"], 0, atol=1e-5)


def test_effects_alone_are_the_crude_rates():
    crude = DATA.group_by("g").agg(rate=pl.col("y").sum() / pl.col("t").sum()).sort("g")
    assert_allclose(fit_model("y ~ 1 | g").group_effects()["effect"].exp(), crude["rate"])


def test_absorbed_effects_rebuild_the_fitted_rates():
    actual = fit_model("y ~ x + b | g + h")
    of_g, of_h = (actual.group_effects().filter(grouping=name)["effect"].to_numpy() for name in "gh")
    eta = DATA["x", "b"].to_numpy() @ get_values(actual.coef) + of_g[DATA["g"]] + of_h[DATA["h"]]
    assert of_h[0] == 0
    assert_allclose(actual.predict_rate(DATA)["estimate"], np.exp(eta))


def test_an_absorbed_group_without_events_is_set_aside():
    actual = fit_model("y ~ x | g", DATA.with_columns(y=pl.col("y") * (G != 3)))
    assert "dropped_empty_groups" in get_finding_codes(actual)
    assert actual.coef == pytest.approx(fit_model("y ~ x | g", DATA.filter(G != 3)).coef)
    with pytest.raises(rf.RatefitError, match="had events"):
        actual.predict_rate({"x": [0], "g": [3]})


def compute_laplace_likelihood(parameters, data):
    """The Poisson marginal log-likelihood, one group at a time."""
    base = data["t"].to_numpy() * np.exp(build_matrix(data, "x") @ parameters[:2])
    y, variance, total = data["y"].to_numpy(), parameters[2] ** 2, 0.0
    for own in build_indicators(data["g"]).T > 0:
        events, expected = y[own].sum(), base[own].sum()
        mode = optimize.brentq(lambda u, o=events, e=expected: o - e * np.exp(u) - u / variance, -50, 50)
        total += stats.poisson.logpmf(y[own], base[own] * np.exp(mode)).sum() - mode**2 / variance / 2
        total -= np.log1p(variance * expected * np.exp(mode)) / 2
    return total


@pytest.mark.parametrize(("mean", "sd"), [(0.1, 1.5), (3, 0.3), (1e4, 2)])
def test_random_intercepts_maximise_the_laplace_approximation(mean, sd):
    data = simulate_data(5, 120, mean, sd=sd)
    actual = fit_model("y ~ x + (1 | g)", data, se="model")
    at, errors = np.array([*actual.coef.values(), actual.group_sd["g"]]), [*actual.se.values(), 0.1]
    assert actual.loglik == pytest.approx(compute_laplace_likelihood(at, data), abs=1e-6)
    assert all(
        compute_laplace_likelihood(at + 0.01 * step, data) < actual.loglik
        for step in [*np.diag(errors), *-np.diag(errors)]
    )


def test_a_variance_of_zero_gives_the_plain_fit():
    alike = pl.concat([DATA[:30].with_columns(g=g) for g in range(6)])
    actual, expected = fit_model("y ~ x + (1 | g)", alike, se="model"), fit_model("y ~ x", alike, se="model")
    assert actual.group_sd == {"g": 0}
    assert "zero_variance" in get_finding_codes(actual)
    assert_allclose(actual.table()[:, 1:3], expected.table()[:, 1:3], rtol=1e-5)


@pytest.mark.parametrize(("mean", "alpha", "sd"), [(0.2, 5, 0.5), (100, 0, 0), (1e6, 3, 2)])
def test_larger_mixed_models_converge_and_fit_no_worse(mean, alpha, sd):
    for seed in range(4):
        data = simulate_data(seed, 80, mean, alpha, sd=sd)
        one = fit_model("y ~ x + b + (1 | g)", data, family="negbin").loglik
        assert one > fit_model("y ~ x + b + (1 | g)", data).loglik - 1e-5
        assert one > fit_model("y ~ x + b", data, family="negbin").loglik - 1e-5
        assert one < fit_model("y ~ x + b + (1 | g) + (1 | h)", data, family="negbin").loglik + 1e-5


def test_groups_too_sparse_for_laplace_are_reported():
    assert "sparse_groups" in get_finding_codes(
        fit_model("y ~ x + (1 | g) + (1 | h)", DATA.with_columns(y=pl.col("y") * (G < 3)))
    )


def test_predictions_say_which_group_they_are_for():
    actual, new = fit_model("y ~ x + (1 | g)"), {"x": [0], "g": [4]}
    typical = np.exp(actual.coef["Intercept"])
    factors = {"typical": 1, "known": actual.group_effects()["estimate"][4]}
    for group, factor in (factors | {"average": np.exp(actual.group_sd["g"] ** 2 / 2)}).items():
        row = actual.predict_rate(new, group=group).row(0, named=True)
        assert row["estimate"] == pytest.approx(typical * factor)
        assert row["group"].startswith(group)
    assert actual.predict_rate({"x": [0]}).equals(actual.predict_rate(new, group="average"))
    with pytest.raises(rf.RatefitError, match='group="average"'):
        actual.predict_rate({"x": [0], "g": [99]})


def test_group_effects_carry_the_uncertainty_in_the_coefficients():
    actual = fit_model("y ~ x + (1 | g)", se="model")
    mu, members = actual.influence()["fitted"].to_numpy(), build_indicators(DATA["g"])
    own = members.T @ mu + actual.group_sd["g"] ** -2
    loadings = members.T @ (build_matrix(DATA, "x") * mu[:, None]) / own[:, None]
    variances = actual.distribution.effects.variances
    assert_allclose(variances, 1 / own, rtol=0.15)  # they differ by the uncertainty in the sd
    se = np.sqrt(variances + np.diag(loadings @ actual.vcov @ loadings.T))
    effects = actual.group_effects()
    assert_allclose(effects["upper"] / effects["estimate"], np.exp(stats.norm.ppf(0.975) * se), rtol=1e-6)


def test_linear_gee_is_generalised_least_squares():
    actual = fit_model("y ~ x + b", family="linear", cluster="g", correlation="exchangeable", se="model")
    design, rates, members = (
        build_matrix(DATA, "x", "b"),
        (DATA["y"] / DATA["t"]).to_numpy(),
        build_indicators(DATA["g"]),
    )
    inverse = np.linalg.inv(actual.correlation * members @ members.T + (1 - actual.correlation) * np.eye(200))
    bread = np.linalg.inv(design.T @ inverse @ design)
    assert_allclose(get_values(actual.coef), bread @ design.T @ inverse @ rates, rtol=1e-6)
    assert_allclose(actual.vcov, bread * np.mean(actual.residuals("response") ** 2), rtol=1e-6)


def test_gee_falls_back_on_independence_when_no_correlation_is_possible():
    # Pairs that offset each other, beside a cluster too large for so negative a correlation.
    data = {"y": [1, 9] * 40 + [5] * 10, "t": [1] * 90, "g": [*np.repeat(range(40), 2), *[40] * 10]}
    actual = fit_model("y ~ 1", data, cluster="g", correlation="exchangeable", se="HC0")
    assert actual.correlation == 0
    assert "no_correlation" in get_finding_codes(actual)
    assert_allclose(actual.table()[:, 1:3], fit_model("y ~ 1", data, cluster="g", se="HC0").table()[:, 1:3])
