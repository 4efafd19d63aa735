"""Convergence of compound families on awkward tables, and their answers in a limit."""

import math

import numpy as np
import pytest
from awkward_tables import generate_table, list_nested_pairs

import ratefit as rf

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


def get_messages(result):
    return {finding.code: finding.message for finding in result.findings}


@pytest.mark.parametrize(
    "seed", [112, 1009, 1095, 3082, *range(0, 90, 9)]
)  # benchmarks/nested_models.py runs hundreds
def test_the_likelihood_is_at_least_that_of_each_nested_model(seed):
    data, (options, nested) = generate_table(seed), list_nested_pairs(seed)
    actual = rf.fit("y ~ x + g", data, exposure="t", **options)
    for simpler in nested:
        assert actual.loglik >= rf.fit("y ~ x + g", data, exposure="t", se="model", **simpler).loglik - 1e-6
    assert np.array_equal(np.isnan(list(actual.coef.values())), np.isnan(list(actual.se.values())))
    assert repr(actual)


def test_no_inflation_and_no_overdispersion_give_the_poisson_fit():
    random = np.random.default_rng(0)
    data = {"x": (x := random.normal(size=200)), "y": 1 + random.binomial(4, 1 / (1 + np.exp(-x)))}
    actual = rf.fit("y ~ x", data, family="negbin", zero_inflation="~ x", se="HC0")
    expected = rf.fit("y ~ x", data, se="HC0")
    assert {"no_inflation", "alpha_zero"} <= set(get_messages(actual))
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-8)
    assert actual.alpha == 0 and math.isnan(actual.coef["zero(Intercept)"])
    new = {"x": [-1.0, 2.0]}
    np.testing.assert_allclose(actual.predict_rate(new), expected.predict_rate(new), rtol=1e-5)


def test_a_variable_of_a_vanished_part_has_no_limits_for_its_ratio():
    data = {"y": np.tile([1, 2, 0, 2, 3, 2], 10), "z": np.repeat([0, 1], 30)}
    actual = rf.fit("y ~ 1", data, zero_inflation="~ z")
    estimate, *others = actual.estimate_overall_ratios().row(0)[3:]
    assert estimate == pytest.approx(1) and np.isnan(others).all()


@pytest.mark.parametrize(
    ("y", "options"),
    [
        ([0, 1], {"hurdle": "~ x"}),
        ([1, 3], {"hurdle": "~ x"}),
        ([1, 1], {"truncated": True, "family": "negbin"}),
    ],
)
def test_a_part_without_any_estimate_leaves_the_mean(y, options):
    data = {"y": np.tile(y, 10), "x": np.repeat([0, 1], 10)}
    actual = rf.fit("y ~ x", data, **options)
    assert actual.predict_count({"x": [0]})["estimate"].item() == pytest.approx(np.mean(y))
    assert "separation" in get_messages(actual) and repr(actual)


def test_a_divergent_coefficient_has_a_one_sided_profile_limit():
    data = {"y": [0, 2, 0, 4, 1, 3, 1, 2, 5, 1, 2, 3], "g": [0] * 6 + [1] * 6}
    actual = rf.fit("y ~ 1", data, hurdle="~ g", se="model")
    lower, upper = actual.compute_profile_intervals("positive(g)").row(0)[2:]
    at_limit = rf.fit("y ~ 1", data, hurdle=f"~ offset(I({lower:.12f} * g))", se="model")
    assert upper == math.inf and 2 * (actual.loglik - at_limit.loglik) == pytest.approx(3.8415, abs=1e-3)


def test_random_effects_can_take_the_zero_part_to_its_boundary():
    data = generate_table(2007)
    data["site"] = np.arange(len(data["y"])) % 6
    options = {"exposure": "t", "family": "negbin1", "quadrature": 1, "se": "model"}
    actual = rf.fit("y ~ x + g + (1 | site)", data, zero_inflation="~ g", **options)
    expected = rf.fit("y ~ x + g + (1 | site)", data, **options)
    assert "no_inflation" in get_messages(actual)
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-6)
    assert actual.se["x"] == pytest.approx(expected.se["x"], rel=1e-3)


def test_separation_in_a_hurdle_is_named_and_leaves_the_overall_rates():
    y = np.array([0, 0, 0, 0, 1, 3, 2, 5, 0, 2, 0, 4, 1, 0])
    data = {"y": y, "g": list("aaaabbbbcccccc")}
    actual = rf.fit("y ~ g", data, hurdle="~ g", se="model")
    message = get_messages(actual)["separation"]
    assert "any event is 0 in 4 rows and 1 in 4 rows" in message and "positive(g[b])" in message
    assert "unidentified_part" in get_messages(actual)
    rates = actual.adjusted_rates("g")["estimate"].to_numpy()
    assert math.isnan(rates[0]) and rates[1:] == pytest.approx([y[4:8].mean(), y[8:].mean()])


@pytest.mark.parametrize("origin", [0, 2000, 1.7e9])
def test_a_threshold_separates_whatever_the_origin_of_the_column(origin):
    x = np.arange(30.0)
    y = np.where(x < 10, 0, np.random.default_rng(1).poisson(6, 30) + 1)
    actual = rf.fit("y ~ 1", {"y": y, "x": x + origin}, zero_inflation="~ x", se="model")
    assert "structural zero is 0 in 20 rows and 1 in 10 rows" in get_messages(actual)["separation"]
    assert actual.coef["Intercept"] == pytest.approx(math.log(y[10:].mean()))
    assert actual.se["Intercept"] == pytest.approx(y.sum() ** -0.5)


def test_the_logarithmic_limit_keeps_the_ratios_and_the_mean():
    random = np.random.default_rng(2)
    y = np.append(random.logseries(0.8, 150), random.zipf(1.9, 150))
    actual = rf.fit("y ~ g", {"y": y, "g": np.repeat([0, 1], 150)}, family="negbin", truncated=True)
    assert "alpha_infinite" in get_messages(actual)
    assert math.isnan(actual.coef["Intercept"]) and actual.se["g"] > 0
    assert actual.predict_count({"g": [0, 1]})["estimate"].to_list() == pytest.approx(
        y.reshape(2, -1).mean(1)
    )


def test_collinear_columns_are_dropped_within_their_part():
    data = generate_table(3) | {"z": 2 * generate_table(3)["x"] + 1}
    actual, expected = (rf.fit("y ~ x", data, hurdle=terms) for terms in ("~ x + z", "~ x"))
    assert "positive(z) is determined by" in get_messages(actual)["collinear"]
    assert {k: v for k, v in actual.se.items() if k != "positive(z)"} == pytest.approx(expected.se)


def test_an_extreme_covariate_is_not_taken_for_a_limit():
    random = np.random.default_rng(4)
    x = random.normal(size=300)
    y = random.poisson(np.exp(1 + 0.5 * x)) * (random.random(300) < 0.7)
    expected = rf.fit("y ~ x", {"y": y, "x": x}, zero_inflation="~ 1", se="model")
    actual = rf.fit(
        "y ~ x", {"y": np.append(y, 0), "x": np.append(x, -1e5)}, zero_inflation="~ 1", se="model"
    )
    assert actual.coef == pytest.approx(expected.coef, abs=1e-5)


@pytest.mark.parametrize(("row_count", "is_weak"), [(40, True), (6_000, False)])
def test_a_barely_identified_zero_part_has_a_finding(row_count, is_weak):
    random, codes = np.random.default_rng(4), []
    for _ in range(6):
        y = random.negative_binomial(1, 0.25, row_count) * (random.random(row_count) > 0.2)
        result = rf.fit("y ~ 1", {"y": y}, family="negbin", zero_inflation="~ 1")
        codes += [finding.code for finding in result.findings]
    assert ("weak_part" in codes) == is_weak
