import numpy as np
import polars as pl
import pytest
from brute_force import build_matrix, compute_jacobian, get_values, simulate_data
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf

DATA = simulate_data(1, alpha=0.3)
Z = stats.norm.ppf(0.975)


def fit(formula, data=DATA, se="HC0", **options):
    return rf.fit(formula, data, exposure="t", se=se, **options)


def apply_delta_method(actual, function):
    estimate, gradient = (
        function(get_values(actual.coef)),
        compute_jacobian(function, get_values(actual.coef), 1e-5),
    )
    return estimate + Z * np.sqrt(gradient @ actual.vcov @ gradient) * np.array([0, -1, 1])


def test_predictions_follow_the_delta_method():
    actual, new = fit("y ~ x * b"), {"x": [2, None], "b": [1, 0], "t": [7, 1]}
    rate = np.exp(apply_delta_method(actual, lambda beta: beta @ [1, 2, 1, 2]))
    assert_allclose(actual.predict_rate(new, per=1000), [1000 * rate, [np.nan] * 3])
    assert_allclose(actual.predict_count(new).row(0), 7 * rate)


@pytest.mark.parametrize("weights", [None, "w"])
def test_adjusted_rates_and_contrasts_follow_the_delta_method(weights):
    actual, x = fit("y ~ x * b", weights=weights), DATA["x"].to_numpy()
    shares = (DATA["t"] * (DATA["w"] if weights else 1)).to_numpy()

    def rate(beta, b):
        return np.average(np.exp(beta[0] + beta[1] * x + b * (beta[2] + beta[3] * x)), weights=shares)

    adjusted = 100 * np.exp(apply_delta_method(actual, lambda beta: np.log(rate(beta, 1))))
    ratio = np.exp(apply_delta_method(actual, lambda beta: np.log(rate(beta, 1) / rate(beta, 0))))
    difference = 100 * apply_delta_method(actual, lambda beta: rate(beta, 1) - rate(beta, 0))
    assert_allclose(actual.adjusted_rates("b", per=100).row(1), [1, *adjusted])
    assert_allclose(
        actual.contrast({"b": 1}, {"b": 0}, per=100).drop("measure"), [ratio, difference], rtol=1e-6
    )


def test_a_linear_contrast_is_the_coefficient():
    actual = fit("y ~ x + b", family="linear")
    row = actual.table()["estimate", "lower", "upper"].row(2)
    assert_allclose(actual.contrast({"b": 1}, {"b": 0}).row(1)[1:], row)


def test_ratios_for_an_increment_and_along_a_curve():
    straight, curved = fit("y ~ x + b"), fit("y ~ x * b + I(x^2)")
    assert_allclose(
        straight.rate_ratios({"x": -5}).row(0)[1:],
        np.exp(apply_delta_method(straight, lambda beta: -5 * beta[1])),
    )
    expected = np.exp(apply_delta_method(curved, lambda beta: beta @ [0, 1, 0, 3, 1]))
    for requested in (2, [2], np.array(2.0)):
        curve = curved.ratio_curve("x", requested, reference=1, at={"b": 1})
        assert_allclose(curve["estimate", "lower", "upper"].row(0), expected)
    with pytest.raises(rf.RatefitError, match="ratio_curve"):
        curved.rate_ratios({"x": 5})


def test_wald_tests():
    actual = fit("y ~ x + f", se="quasi")
    beta = get_values(actual.coef)[2:]
    statistic = beta @ np.linalg.solve(actual.vcov[2:, 2:], beta)
    expected = (statistic / 2, 2, stats.f.sf(statistic / 2, 2, 196), "F", 196)
    assert actual.test("f").row(0) == pytest.approx(expected)
    by_default = actual.with_se("auto")
    assert by_default.test("x")["p"][0] == pytest.approx(by_default.table()["p"][1])


@pytest.mark.parametrize("curve", ["poly(x, 3)", "bs(x, 3)"])
def test_linearity_is_the_test_of_the_higher_powers(curve):
    expected = fit("y ~ x + I(x^2) + I(x^3)").test(["I(x^2)", "I(x^3)"])
    assert_allclose(fit(f"y ~ {curve}").test_linearity("x")[:, :3], expected[:, :3], rtol=1e-6)


@pytest.mark.parametrize(
    ("family", "mean", "alpha"),
    [("poisson", 30, 0), ("poisson", 1e10, 0), ("poisson", 30, 0.3), ("negbin", 30, 1)],
)
def test_prediction_intervals_cover_new_counts(family, mean, alpha):
    actual, new = (
        fit("y ~ x + b", simulate_data(1, 1000, mean, alpha), family=family),
        simulate_data(2, 3000, mean, alpha),
    )
    limits = actual.prediction_interval(new)
    assert 0.93 < new["y"].is_between(limits["lower"], limits["upper"]).mean() < 0.985


NOISES = {
    "alpha 0.5": lambda random, mean: random.poisson(random.gamma(2, mean / 2)),
    "5 x mean": lambda random, mean: random.poisson(random.gamma(mean / 4, 4)),
}


@pytest.mark.parametrize("noise", NOISES)
def test_prediction_intervals_cover_at_low_and_at_high_means(noise):
    random, high = np.random.default_rng(1), np.repeat([0, 1], [1800, 200])
    actual = rf.fit("y ~ high", {"high": high, "y": NOISES[noise](random, np.where(high, 100, 5))})
    for mean, (_, lower, upper) in zip(
        (5, 100), actual.prediction_interval({"high": [0, 1]}).rows(), strict=True
    ):
        new = NOISES[noise](random, np.full(5000, mean))
        assert 0.92 < np.mean((lower <= new) & (new <= upper)) < 0.99


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("formula", ["y ~ x + (1 | g)", "y ~ x | g"])
def test_a_known_groups_rate_is_covered_whatever_its_size(formula, noise):
    random, g, covered = np.random.default_rng(2), np.repeat(np.arange(20), 20), []
    rates = 10 * np.exp(np.linspace(-1.5, 2, 20))
    for _ in range(100):
        x = random.normal(size=len(g))
        actual = rf.fit(formula, {"g": g, "x": x, "y": NOISES[noise](random, rates[g] * np.exp(0.2 * x))})
        lower, upper = actual.predict_rate({"g": np.arange(20), "x": 0})["lower", "upper"].to_numpy().T
        covered.append((lower < rates) & (rates < upper))
    assert np.reshape(covered, (-1, 4, 5)).mean(axis=(0, 2)).min() >= 0.92


def test_a_logged_offset_is_the_exposure_beside_other_offsets():
    data, new = simulate_data(1, 200, 5), {"x": 0, "b": [0, 1], "t": 3}
    named, run_example = (
        fit("y ~ x + offset(b)", data, "auto"),
        rf.fit("y ~ x + offset(b) + offset(log(t))", data),
    )
    assert_allclose(run_example.predict_rate(new), named.predict_rate(new))
    assert_allclose(run_example.predict_count(new), named.predict_count(new))
    low, high = run_example.predict_rate(new)["estimate"]
    assert high / low == pytest.approx(np.e)


def test_prediction_intervals_cover_counts_in_new_groups():
    fitted, new = (simulate_data(seed, 2000, 20, groups=200, sd=0.5) for seed in (1, 2))
    limits = fit("y ~ x + b + (1 | g)", fitted, "auto").prediction_interval(new, group="average")
    assert 0.93 < new["y"].is_between(limits["lower"], limits["upper"]).mean() < 0.985


@pytest.mark.parametrize(("family", "alpha"), [("poisson", 0), ("negbin", 1)])
def test_quantile_residuals_are_normal_under_the_model(family, alpha):
    actual = fit("y ~ x + b", simulate_data(3, 2000, 0.7, alpha), family=family, seed=1)
    assert stats.kstest(actual.residuals("quantile"), "norm").pvalue > 0.05
    assert_allclose(actual.residuals("quantile"), actual.residuals("quantile"))


def test_cooks_distance_is_the_shift_from_leaving_a_row_out():
    data = DATA.with_columns(x=pl.when(pl.int_range(200) != 0).then("x"))
    actual = fit("y ~ x + b", data, "model", family="linear")
    shift = get_values(actual.coef) - get_values(fit("y ~ x + b", data[2:], family="linear").coef)
    first = actual.influence().row(0, named=True)
    assert first["row"] == 2
    assert first["cooks_distance"] == pytest.approx(shift @ np.linalg.solve(actual.vcov, shift) / 3)


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_pseudo_r2_is_against_one_common_rate(family):
    actual = fit("y ~ 0 + x + f", family=family)
    assert actual.pseudo_r2 == pytest.approx(1 - actual.loglik / fit("y ~ 1", family=family).loglik)


def test_with_terms_keeps_the_rows_and_the_offset():
    data = DATA.with_columns(b=pl.when(pl.col("x") < 1).then("b"))
    actual = rf.fit("y ~ x + b + offset(log(t))", data, se="HC0").with_terms("x")
    assert_allclose(actual.table()[:, 1:], fit("y ~ x", data.drop_nulls()).table()[:, 1:], rtol=1e-6)


def test_changing_the_data_afterwards_cannot_change_an_answer():
    columns = {name: DATA[name].to_numpy().astype(float) for name in "yxbt"}
    actual = fit("y ~ x + b", columns)
    columns["x"] += 1
    fitted = DATA["t"] * np.exp(build_matrix(DATA, "x", "b") @ get_values(actual.coef))
    assert_allclose(actual.influence()["fitted"], fitted)
    assert_allclose(actual.adjusted_rates("b"), fit("y ~ x + b").adjusted_rates("b"), rtol=1e-12)


def test_the_reflux_analysis(shared_data):
    actual = rf.fit("totalmins4 ~ bmi + esop", shared_data("reflux.csv"), exposure="totalmins", se="HC0")
    assert (actual.coef["bmi"], actual.se["bmi"]) == pytest.approx((0.0197465, 0.0047636), abs=1e-7)
    assert actual.pseudo_r2 == pytest.approx(0.0761, abs=1e-4)
