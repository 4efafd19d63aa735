"""Comparisons and tests against emmeans (see r_comparisons.R) and closed forms."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import ratefit as rf

HERE = Path(__file__).parent
DATA = pl.read_csv(HERE / "comparisons.csv")
R = json.loads((HERE / "r_comparisons.json").read_text())
LIMITS = ["estimate", "lower", "upper"]


def fit(formula, data=DATA, **options):
    return rf.fit(formula, data, **{"exposure": "t", "se": "HC0"} | options)


@pytest.fixture(scope="module")
def posterior():
    return rf.bayes("y ~ z * g + x", DATA, exposure="t", seed=1, draws=500)


def compute_delta_limits(result, function):
    """The delta method by numerical differentiation of `function`, which takes the coefficients by name."""
    names, values = list(result.coef), np.array(list(result.coef.values()))

    def evaluate(point):
        return function(dict(zip(names, point, strict=True)))

    steps = 1e-6 * np.eye(len(names))
    gradient = np.array([evaluate(values + step) - evaluate(values - step) for step in steps]) / 2e-6
    return evaluate(values) + stats.norm.ppf(0.975) * np.sqrt(gradient @ result.vcov @ gradient) * np.array(
        [0, -1, 1]
    )


@pytest.mark.parametrize(
    ("key", "adjust", "se"),
    [("holm", "holm", "HC0"), ("tukey", "tukey", "HC0"), ("tukey_quasi", "tukey", "quasi")],
)
def test_all_pairs_match_emmeans(key, adjust, se):
    actual = fit("y ~ f + g + x", se=se).compare_levels("f", pairs="all", adjust=adjust)
    actual = actual.sort("level", "reference")
    assert (actual["level"] + " / " + actual["reference"]).to_list() == R[key]["contrast"]
    for name in (*LIMITS, "p"):
        assert_allclose(actual[name], R[key][name], rtol=1e-4)


def test_subgroups_match_emmeans():
    actual = fit("y ~ f * g + x").compare_levels("f", by="g")
    assert actual.columns == ["g", "level", "reference", *LIMITS, "p", "interaction_p"]
    for name in (*LIMITS, "p"):
        assert_allclose(actual[name], R["subgroups"][name], rtol=1e-5)
    assert_allclose(
        actual["interaction_p"], R["interaction_p"], rtol=2e-3
    )  # emmeans rounds its F to 3 decimals


@pytest.mark.parametrize("absorbed", ["", "| f"])
def test_a_subgroup_is_averaged_over_its_own_rows(absorbed):
    result = fit(f"y ~ z * g + z * x {absorbed}")
    for g, estimate in result.compare_levels("z", by="g")["g", "estimate"].rows():
        rows = DATA.filter(g=g)
        exposed, unexposed = (result.predict_count(rows.with_columns(z=z))["estimate"].sum() for z in (1, 0))
        assert estimate == pytest.approx(exposed / unexposed)


def test_bands_are_levels_and_subgroups():
    banded = DATA.with_columns(band=(pl.col("x") >= 1).cast(int) + (pl.col("x") >= 2))
    actual, expected = fit("y ~ bands(x, c(1, 2)) * z + z * t"), fit("y ~ factor(band) * z + z * t", banded)
    assert actual.compare_levels("x")["level"].to_list() == ["1 to <2", "2+"]
    assert_allclose(actual.compare_levels("x")[LIMITS], expected.compare_levels("band")[LIMITS])
    assert_allclose(actual.compare_levels("z", "x")[LIMITS], expected.compare_levels("z", "band")[LIMITS])
    assert_allclose(actual.test_trend("x")["p"], expected.test_trend("band")["p"])


def test_a_numeric_modifier_tests_its_one_interaction_coefficient():
    result = fit("y ~ z * dose", DATA.with_columns(dose=pl.col("x").round()), se="auto")
    assert_allclose(result.compare_levels("z", by="dose")["interaction_p"], result.test("z:dose")["p"][0])


def test_subgroups_without_an_interaction_warn():
    with pytest.warns(rf.RatefitWarning, match="no interaction of z with g"):
        assert fit("y ~ z + g").compare_levels("z", by="g")["interaction_p"].is_null().all()


def test_a_level_without_events_leaves_the_other_comparisons():
    result = fit("y ~ f * z", DATA.with_columns(y=pl.col("y") * ((pl.col("f") != "d") | (pl.col("z") == 0))))
    with pytest.warns(rf.RatefitWarning, match="NaN"):
        actual = result.compare_levels("z", by="f")
    expected = fit("y ~ f * z", DATA.filter(pl.col("f") != "d")).compare_levels("z", by="f")
    assert_frame_equal(actual[:3], expected)
    assert result.test_terms()["p"].is_nan().to_list() == [False, False, True]


def test_a_loaded_result_needs_rows_only_to_average(tmp_path):
    result = fit("y ~ z * g + x")
    result.save(tmp_path / "fit.json")
    loaded = rf.load(tmp_path / "fit.json")
    assert_frame_equal(loaded.compare_levels("z", by="g"), result.compare_levels("z", by="g"))
    assert_frame_equal(loaded.test_terms(), result.test_terms())
    with pytest.raises(rf.RatefitError, match="with_data"):
        loaded.compare_levels("z")


def test_term_tests_are_of_type_2_whatever_the_reference():
    for formula in ("y ~ f * g + x", 'y ~ factor(f, ref="c") * g + x'):
        actual = fit(formula, exposure=None, family="linear", se="model").test_terms()
        assert_allclose(actual["statistic"], R["type_2"], rtol=1e-8)
        assert_allclose(actual["p"], stats.f.sf(R["type_2"], [3, 2, 1, 6], 227))
        assert set(actual["distribution"]) == {"F"}


def test_every_statistic_gives_its_p_value():
    for se in ("auto", "HC0", "quasi"):
        for _, statistic, df, p, name, denominator_df in fit("y ~ f * z", se=se).test_terms().rows():
            expected = stats.chi2(df) if name == "chi-squared" else stats.f(df, denominator_df)
            assert p == pytest.approx(expected.sf(statistic))


@pytest.mark.parametrize(
    ("hypothesis", "rows", "values"),
    [
        ("f[b] = f[c]", [{"f[b]": 1, "f[c]": -1}], [0]),
        ("2*x + I(x^2)/2 == log(1.5)", [{"x": 2, "I(x^2)": 0.5}], [np.log(1.5)]),
        ("f[b] = f[c] = 0.1", [{"f[b]": 1}, {"f[c]": 1}], [0.1, 0.1]),
        (["`x:z` = -z", "x:z + z = 0", "x = 1e-1"], [{"x:z": 1, "z": 1}, {"x": 1}], [0, 0.1]),
    ],
)
def test_a_hypothesis_is_its_wald_statistic(hypothesis, rows, values):
    result = fit("y ~ f + x * z + I(x^2)")
    matrix = np.array([[row.get(name, 0) for name in result.coef] for row in rows])
    difference = matrix @ list(result.coef.values()) - values
    expected = difference @ np.linalg.solve(matrix @ result.vcov @ matrix.T, difference)
    assert result.test_hypothesis(hypothesis).row(0)[:2] == pytest.approx((expected, len(rows)))


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("f[a] = f[b]", r"no coefficient 'f\[a\]'"),
        ("xx = 0", "no coefficient 'xx'"),
        ("x * z = 0", "not linear"),
        ("abs(x) = 1", "not linear"),
        ("x / z = 1", "not linear"),
        ("x", "not an equation"),
        ("x >= 0", "not an equation"),
        ("x = (", "cannot be parsed"),
        ("x = x", "restricts no coefficient"),
        ("x = 0 = 1", "contradicts"),
        (3, "is text"),
    ],
)
def test_a_bad_hypothesis_is_named(hypothesis, message):
    with pytest.raises(rf.RatefitError, match=message):
        fit("y ~ f + x + z").test_hypothesis(hypothesis)


def test_trend_matches_the_linear_contrast_of_emmeans():
    for formula in ("y ~ f + g + x", 'y ~ factor(f, ref="c") + g + x'):
        assert_allclose(fit(formula).test_trend("f")["p"], R["trend_p"], rtol=1e-6)


def test_trend_takes_scores_and_refuses_an_alphabetical_order():
    data = DATA.with_columns(dose=pl.col("g").replace({"u": "low", "v": "medium", "w": "high"}))
    result, expected = fit("y ~ dose", data), fit("y ~ g").test_trend("g")
    with pytest.raises(rf.RatefitError, match="no known order"):
        result.test_trend("dose")
    assert_frame_equal(result.test_trend("dose", ["low", "medium", "high"]), expected)
    assert_frame_equal(
        fit("y ~ dose", data.cast({"dose": pl.Enum(["low", "medium", "high"])})).test_trend("dose"), expected
    )
    ratio = result.test_trend("dose", {"high": 10, "low": 0})["estimate"][0]
    assert ratio == pytest.approx(np.exp(-result.coef["dose[low]"] / 10))


def test_reri_is_hosmer_and_lemeshows():
    result = fit("y ~ z * g + x")
    actual = result.estimate_additive_interaction("z", "g")
    assert actual["z", "g"].rows() == [(1, "v"), (1, "w")]
    expected = compute_delta_limits(
        result, lambda b: np.exp(b["z"] + b["g[w]"] + b["z:g[w]"]) - np.exp(b["z"]) - np.exp(b["g[w]"]) + 1
    )
    assert_allclose(actual[LIMITS].row(1), expected, rtol=1e-6)


def test_marginal_effects_match_their_derivatives():
    result, (x, z, t) = fit("y ~ log(x) * z + log(t)"), DATA["x", "z", "t"].to_numpy().T

    def compute_mean(b, z):
        eta = b["Intercept"] + (b["log(x)"] + b["log(x):z"] * z) * np.log(x) + b["z"] * z
        return np.exp(eta) * t ** (1 + b["log(t)"])

    functions = (
        lambda b: np.mean(compute_mean(b, z) * (b["log(x)"] + b["log(x):z"] * z) / x),
        lambda b: np.mean(compute_mean(b, 1) - compute_mean(b, 0)),
        lambda b: np.mean(compute_mean(b, z) * (1 + b["log(t)"]) / t),  # t is also the exposure
    )
    actual = result.estimate_marginal_effects(["x", "z", "t"])
    assert actual["change"].to_list() == ["derivative", "1 against 0", "derivative"]
    assert_allclose(actual[LIMITS], [compute_delta_limits(result, f) for f in functions], rtol=1e-6)


def test_marginal_effects_count_weights_and_groups_without_events():
    data = DATA.with_columns(y=pl.col("y") * (pl.col("f") != "d"), copies=1 + pl.col("z"))
    result = fit("y ~ x | f", data, weights="copies", weight_type="frequency")
    mean_count = (data["y"] * data["copies"]).sum() / data["copies"].sum()
    assert_allclose(result.estimate_marginal_effects()["estimate"], result.coef["x"] * mean_count, rtol=1e-6)


@pytest.mark.parametrize("term", ["I(x > 2)", "x + bands(x, 3)", "I(z * (x >= 2))", "sqrt(x - 1)"])
def test_a_step_has_no_derivative(term):
    with pytest.raises(rf.RatefitError, match="has no derivative"):
        fit(f"y ~ {term}", DATA.with_columns(pl.col("x").clip(1))).estimate_marginal_effects("x")


def test_a_posterior_gives_each_estimand_from_its_draws(posterior):
    b = {name: values.ravel() for name, values in posterior.draws.items()}
    quantiles = [0.5, 0.025, 0.975]
    comparisons = posterior.compare_levels("z", by="g")
    assert_allclose(comparisons[LIMITS].row(1), np.exp(np.quantile(b["z"] + b["z:g[v]"], quantiles)))
    assert comparisons["p"][0] == pytest.approx(2 * min((b["z"] > 0).mean(), (b["z"] < 0).mean()), abs=2e-3)
    assert comparisons["interaction_p"][0] == pytest.approx(posterior.test("z:g")["p"][0])
    reri = np.exp(b["z"] + b["g[v]"] + b["z:g[v]"]) - np.exp(b["z"]) - np.exp(b["g[v]"]) + 1
    assert_allclose(
        posterior.estimate_additive_interaction("z", "g")[LIMITS].row(0), np.quantile(reri, quantiles)
    )
    expected = fit("y ~ z * g + x", family="negbin", se="model").estimate_marginal_effects("x")
    assert_allclose(posterior.estimate_marginal_effects("x")[LIMITS], expected[LIMITS], rtol=0.08)
    assert posterior.test_hypothesis("x = 0.2")["p"][0] == pytest.approx(
        2 * min((b["x"] > 0.2).mean(), (b["x"] < 0.2).mean()), abs=2e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "x"}, "x is continuous"),
        ({"column": "z", "by": "x"}, "x is continuous"),
        ({"column": "z", "by": "z"}, "is compared"),
        ({"column": "ff"}, "Did you mean 'f'"),
        ({"column": "f", "adjust": "tukey"}, 'needs pairs="all"'),
        ({"column": "f", "values": ["a", "a"]}, "2 or more"),
        ({"column": "f", "values": ["a", "q"]}, "no fitted row"),
        ({"column": "f", "group": "typical"}, "random effects"),
    ],
)
def test_a_bad_comparison_is_named(options, message):
    with pytest.raises(rf.RatefitError, match=message):
        fit("y ~ f + x * z").compare_levels(**options)


def test_the_forest_plot_shows_each_subgroup_and_the_interaction():
    result = fit("y ~ z * g")
    table, (ax,) = result.compare_levels("z", by="g"), result.plot.comparisons("z", by="g").axes
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["1 against 0", "g u", "g v", "g w"]
    assert_allclose(ax.lines[0].get_xdata(), table["estimate"])
    assert f"{table['interaction_p'][0]:.2g}" in ax.get_title("left")


def test_a_main_effect_keeps_its_size_with_few_clusters():
    generator, p_values = np.random.default_rng(3), []
    data = DATA.with_columns(clinic=np.arange(DATA.height) % 5)
    for _ in range(100):
        result = fit(
            "y ~ z * f",
            data.with_columns(y=generator.poisson(DATA["t"].to_numpy())),
            se="auto",
            cluster="clinic",
        )
        p_values.append(result.test_terms()["p"][0])
    assert 0.01 <= np.mean(np.array(p_values) < 0.1) <= 0.18
    assert np.isnan(
        fit("y ~ z * f", data.filter(pl.col("clinic") < 4), se="stata", cluster="clinic").test_terms()["p"][0]
    )
