import numpy as np
import polars as pl
import pytest
from brute_force import (
    build_matrix,
    compute_negbin_logliks,
    fit_poisson,
    get_finding_codes,
    get_values,
    simulate_data,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

import ratefit as rf

X = pl.col("x")
DATA = simulate_data(1, alpha=0.3, sd=0.4).with_columns(
    year=1990 + pl.int_range(200) % 31, ms=1.7e12 + 1e8 * X, tiny=1e-9 * X, vast=1e12 * X
)
MODELS = {
    "poisson": ("", {}),
    "negbin": ("", {"family": "negbin"}),
    "linear": ("", {"family": "linear"}),
    "clustered": ("", {"cluster": "g"}),
    "gee": ("", {"cluster": "g", "correlation": "exchangeable"}),
    "absorbed": ("| g + h", {}),
    "mixed": ("+ (1 | g)", {}),
}


def fit(model, terms, data=DATA, **options):
    groups, own = MODELS[model]
    return rf.fit(f"y ~ {terms} {groups}", data, exposure="t", **own, **options)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("raw", "tame"),
    [
        ("year + I(year^2) + I(year^3) + I(year^4)", "poly(year, 4)"),
        ("f * (year + I(year^2) + I(year^3))", "f * poly(year, 3)"),
        ("ms * f", "x * f"),
        ("ms * year", "x * I(year - 2005)"),
        ("tiny * f + I(vast^2)", "x * f + I(x^2)"),
        ("0 + f + ms", "f + x"),
        ("x + I(x + 1e-7 * b)", "x + b"),
    ],
)
def test_badly_scaled_columns_predict_as_well_scaled_ones_do(model, raw, tame):
    kind = "model" if model == "mixed" else "HC0"
    actual, expected = (fit(model, terms, se=kind).predict_rate(DATA)[:, :3] for terms in (raw, tame))
    mean_rate = expected["estimate"].mean()  # a linear model's limits pass through zero
    assert_allclose(actual / mean_rate, expected / mean_rate, rtol=1e-5, atol=1e-5 * (model == "linear"))


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=5)
@given(seed=st.integers(0, 1000), time=st.integers(-30, 30), unit=st.integers(-12, 12))
def test_row_order_and_units_change_nothing_but_the_units(model, seed, time, unit):
    other = DATA.sample(fraction=1, shuffle=True, seed=seed).with_columns(
        pl.col("t") * 10.0**time, X * 10.0**unit
    )
    actual, expected = (fit(model, "x + b", data).table()[-2:, 1:5].to_numpy() for data in (other, DATA))
    factors = np.array([[10.0**unit], [1]]) * (10.0**time if model == "linear" else 1)
    assert_allclose(actual * factors, expected, rtol=1e-4)


@pytest.mark.parametrize("model", ["poisson", "absorbed", "mixed"])
@settings(max_examples=5)
@given(share=st.floats(0.01, 0.99))
def test_splitting_exposure_leaves_a_poisson_fit_as_it_was(model, share):
    part = pl.Series(np.random.default_rng(0).binomial(DATA["y"], share))
    halves = [(part, share), (DATA["y"] - part, 1 - share)]
    split = pl.concat([DATA.with_columns(y=y, t=pl.col("t") * k) for y, k in halves])
    actual, expected = (fit(model, "x + b", data, se="model").table()[:, 1:3] for data in (split, DATA))
    assert_allclose(actual, expected, rtol=1e-4)


def test_exposures_that_span_many_orders_of_magnitude():
    data = DATA.with_columns(t=(5 * pl.col("h") - 15).exp())
    data = data.with_columns(y=np.random.default_rng(0).poisson(data["t"] * (0.3 * data["x"]).exp()))
    assert_allclose(
        get_values(fit("poisson", "x", data).coef), fit_poisson(build_matrix(data, "x"), data["y"], data["t"])
    )


@pytest.mark.parametrize(("mean", "alpha"), [(0.2, 5), (3, 0.05), (1e5, 2e-5), (50, 20)])
def test_negative_binomial_reaches_the_maximum(mean, alpha):
    data = simulate_data(3, 300, mean, alpha)
    actual, columns = (
        fit("negbin", "x + b", data),
        (build_matrix(data, "x", "b"), *data["y", "t"].to_numpy().T),
    )
    start = [np.log(mean), 0.3, 0.4, np.log(alpha)]
    best = optimize.minimize(
        lambda p: -compute_negbin_logliks(p, *columns).sum(), start, method="Powell", tol=1e-12
    )
    assert actual.loglik == pytest.approx(-best.fun, abs=1e-5)
    assert actual.alpha == pytest.approx(np.exp(best.x[-1]), rel=2e-3)


@pytest.mark.parametrize("groups", ["", "| g", "+ (1 | g)", "+ (1 | g) + (1 | h)"])
@pytest.mark.parametrize(
    ("family", "alpha"), [("poisson", 0), ("negbin", 0), ("negbin", 1e-9), ("negbin", 0.5)]
)
def test_counts_in_the_billions(groups, family, alpha):
    for seed in range(3):
        data = simulate_data(seed, 100, 1e10, alpha, sd=0.5 * bool(groups))
        actual = rf.fit(f"y ~ x + b {groups}", data, exposure="t", family=family)
        assert abs(actual.coef["x"] - 0.3) < 4 * actual.se["x"] < 2 * np.sqrt(alpha + 1e-10)
        assert actual.alpha == pytest.approx(alpha, rel=0.6, abs=1e-10)


def test_underdispersed_counts_give_the_poisson_fit():
    regular = DATA.with_columns(y=(5 * pl.col("t")).round())
    actual = fit("negbin", "x", regular)
    assert (actual.alpha, actual.coef) == (0, fit("poisson", "x", regular).coef)
    assert "alpha_zero" in get_finding_codes(actual)


@pytest.mark.parametrize("model", ["poisson", "absorbed", "mixed"])
def test_estimands_that_overflow_raise_no_warning(model):
    actual = fit(model, "x")
    assert not actual.adjusted_rates({"x": [1e5, -1e5]})["estimate"].is_finite().any()
    assert not actual.contrast({"x": 1e5}, {"x": -1e5})["estimate"].is_finite().any()
    assert not actual.prediction_interval(DATA[:1].with_columns(x=1e5, t=0))["upper"].is_finite().any()
