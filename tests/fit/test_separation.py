import re

import numpy as np
import polars as pl
import pytest
from brute_force import (
    build_indicators,
    build_matrix,
    find_separated_rows,
    fit_poisson,
    get_finding_codes,
    get_finding_message,
    get_values,
    is_estimable,
    simulate_data,
)
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf

DATA = simulate_data(1)
F, X = pl.col("f"), pl.col("x")


def fit_model(formula, data, **options):
    return rf.fit(formula, data, exposure="t", **options)


def remove_events(condition, data=DATA):
    return data.with_columns(y=pl.col("y") * ~condition)


def simulate_sparse_table(seed):
    """Simulate so few events that levels, cells and combinations of columns separate in every way."""
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(25, 45))
    columns = {"x": rng.normal(size=rows).round(1), "u": rng.integers(-1, 2, rows)}
    columns["v"] = (rng.random(rows) < 0.25) * rng.integers(1, 4, rows)
    factors = {name: rng.integers(levels, size=rows) for name, levels in zip("ghk", (6, 5, 4), strict=True)}
    return pl.DataFrame({**columns, **factors, "t": rng.lognormal(0, 0.5, rows), "y": rng.poisson(0.5, rows)})


@pytest.mark.parametrize("factors", ["g", "gh", "ghk"])
@pytest.mark.parametrize("absorbed", [False, True])
def test_separated_rows_are_those_of_the_linear_programme(factors, absorbed):
    terms = " | " + " + ".join(factors) if absorbed else "".join(f" + factor({name})" for name in factors)
    for seed in range(30):
        data = simulate_sparse_table(seed)
        design = np.column_stack(
            [build_matrix(data, "x", "u", "v"), *(build_indicators(data[name]) for name in factors)]
        )
        y, t = data["y"].to_numpy(), data["t"].to_numpy()
        is_active = ~find_separated_rows(design, y)
        limit = fit_poisson(design[is_active], y[is_active], t[is_active])
        mu = t[is_active] * np.exp(design[is_active] @ limit)
        actual = fit_model("y ~ x + u + v" + terms, data)
        assert actual.loglik == pytest.approx(stats.poisson.logpmf(y[is_active], mu).sum(), abs=1e-6)
        assert actual.residual_df == is_active.sum() - np.linalg.matrix_rank(design[is_active])
        assert is_active.all() != bool(get_finding_codes(actual) & {"separation", "dropped_empty_groups"})
        if "collinear" not in get_finding_codes(actual):
            expected = np.where(is_estimable(np.eye(len(limit)), design[is_active]), limit, np.nan)[1:4]
            assert_allclose([actual.coef[name] for name in "xuv"], expected, atol=1e-5)
        if not absorbed:
            counts = actual.predict_count(data)["estimate"].to_numpy()
            assert_allclose(counts[is_active], mu, atol=1e-6)
            assert np.isnan(counts[~is_active]).all()


@pytest.mark.parametrize("level", ["a", "c"])
@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ("", {"se": "HC1"}),
        ("", {"family": "negbin", "se": "model"}),
        ("", {"cluster": "g", "se": "HC3"}),
        ("", {"cluster": "g", "se": "HC0", "correlation": "exchangeable"}),
        ("| g + h", {"se": "quasi"}),
        ("+ (1 | g)", {"se": "model"}),
    ],
)
def test_other_estimates_are_those_without_the_empty_level(level, groups, options):
    data = remove_events(level == F, simulate_data(2, alpha=0.3, sd=0.5))
    actual = fit_model(f"y ~ x + f {groups}", data, **options)
    expected = fit_model(f"y ~ x + f {groups}", data.filter(level != F), **options)
    assert np.isnan([actual.coef["f[c]"], actual.se["f[c]"]]).all()
    assert_allclose([actual.coef["x"], actual.se["x"]], [expected.coef["x"], expected.se["x"]], rtol=1e-4)
    assert "f[c]" in get_finding_message(actual, "separation")


def parse_bound(actual):
    return float(re.search(r"is (?:below|above) ([-+.\de]*\d)", get_finding_message(actual, "separation"))[1])


def test_the_bound_for_two_groups_is_the_exact_conditional_one():
    actual = fit_model("y ~ f", {"y": [12, 0], "f": ["a", "b"], "t": [100, 50]}, se="model")
    event_fraction = stats.beta.ppf(0.95, 1, 12)
    assert parse_bound(actual) == pytest.approx(event_fraction / (1 - event_fraction) * 100 / 50, rel=2e-3)


def test_the_default_bound_ignores_the_scale_of_the_weights():
    options = {"weights": "w", "weight_type": "sampling"}
    fits = [fit_model("y ~ f", remove_events(F == "c").with_columns(w=k), **options) for k in (1e-3, 1e3)]
    assert (
        parse_bound(fits[0])
        == parse_bound(fits[1])
        == parse_bound(fit_model("y ~ f", remove_events(F == "c")))
    )


def test_no_bound_is_given_where_a_slope_could_explain_the_zeros():
    assert "bounds" not in get_finding_message(fit_model("y ~ f * x", remove_events(F == "c")), "separation")


@pytest.mark.parametrize("scale", [1e-9, 1, 1e12])
def test_a_continuous_column_separates_in_any_unit(scale):
    data = remove_events(X > 0).with_columns(v=X.clip(0) * scale)
    actual = fit_model("y ~ x + v", data)
    assert np.isnan(actual.coef["v"])
    assert actual.coef["x"] == pytest.approx(fit_model("y ~ x", data.filter(X <= 0)).coef["x"])
    assert parse_bound(actual) * scale == pytest.approx(
        parse_bound(fit_model("y ~ x + v", data.with_columns(v=X.clip(0)))), rel=0.01
    )


@pytest.mark.parametrize("outlier", [-999, -1e5, -1e8, -9_999_999_999])
@pytest.mark.parametrize(
    ("groups", "family"), [("", "poisson"), ("", "negbin"), ("| g", "poisson"), ("+ (1 | g)", "poisson")]
)
def test_an_outlier_with_a_vanishing_mean_changes_nothing(outlier, groups, family):
    data = pl.concat([DATA, DATA[:1].with_columns(x=float(outlier), y=pl.lit(0, pl.Int64))])
    actual, expected = (
        fit_model(f"y ~ x + b {groups}", rows, family=family, se="model") for rows in (data, DATA)
    )
    assert_allclose(actual.table()[:, 1:3], expected.table()[:, 1:3], rtol=1e-4)
    assert "separation" not in get_finding_codes(actual)


def test_estimands_with_an_empty_reference_level():
    data = remove_events(F == "a")
    actual, expected = (
        fit_model("y ~ x + f", data, se="HC0"),
        fit_model("y ~ x + f", data.filter(F != "a"), se="HC0"),
    )
    ratio = actual.contrast({"f": "c"}, {"f": "b"}).row(0)[1:]
    assert_allclose(ratio, expected.rate_ratios().row(1)[1:], rtol=1e-6)
    assert np.isnan(actual.contrast({"f": "c"}, {"f": "a"}).row(0)[1:]).all()
    assert actual.adjusted_rates("f")["estimate"].is_nan().to_list() == [True, False, False]
    with pytest.raises(rf.RatefitError, match="no Wald test"):
        actual.test("f")


def test_collinearity_drops_the_later_column_and_names_the_dependency():
    actual = fit_model("y ~ x + b + total + t", DATA.with_columns(total=0.1 * X + 0.3 * pl.col("b")))
    expected = fit_model("y ~ x + b + t", DATA)
    assert "total is determined by x, b" in get_finding_message(actual, "collinear")
    assert_allclose(get_values(actual.coef), np.insert(get_values(expected.coef), 3, np.nan))
    new = {"x": [1, 1], "b": [1, 1], "total": [0.4, 0.5], "t": [1, 1]}
    assert_allclose(actual.predict_rate(new)["estimate"], [expected.predict_rate(new)["estimate"][0], np.nan])
    assert actual.adjusted_rates("b")["estimate"].is_nan().all()


def test_a_column_that_is_constant_within_absorbed_groups_has_no_estimate():
    actual = fit_model("y ~ size + x | g", DATA.with_columns(size=pl.col("g") * 0.1))
    assert "the absorbed effects" in get_finding_message(actual, "collinear")
    assert_allclose(get_values(actual.coef), [np.nan, fit_model("y ~ x | g", DATA).coef["x"]])
