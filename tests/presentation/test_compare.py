import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import ratefit as rf


def get_row(table, statistic, term=None):
    """The values for each model, and then the note."""
    return table.filter(pl.col("term").eq_missing(term), statistic=statistic).row(0)[2:]


def get_likelihood_ratio_test(*results):
    table = rf.compare(*results)
    return [get_row(table, name)[1] for name in ("lr_statistic", "lr_df", "lr_p")]


def test_each_result_has_a_column(fit_model, posterior_result):
    robust = fit_model("wide ~ x + f")
    table = rf.compare({"Robust": robust, "Model": robust.with_se("model"), "Bayes": posterior_result})
    assert table.columns == ["term", "statistic", "Robust", "Model", "Bayes", "note"]
    assert get_row(table, "se", "x")[:3] == pytest.approx(
        [r.se["x"] for r in (robust, robust.with_se("model"), posterior_result)]
    )
    assert get_row(table, "estimate", "z")[:3] == (None, None, posterior_result.coef["z"])
    assert get_row(table, "aic")[:3] == (robust.aic, robust.aic, None)
    assert "overdispersion" in get_row(table, "aic")[3]
    assert get_row(table, "elpd_loo")[:3] == (None, None, posterior_result.loo().elpd)


def test_the_rendered_table_exponentiates_coefficients_but_not_cv(fit_model, posterior_result):
    linear = fit_model("wide ~ x + z", family="linear")
    rendered = rf.compare({"<i>": linear, "Bayes": posterior_result}, format="html")
    for value in (
        linear.coef["z"],
        np.exp(posterior_result.coef["z"]),
        np.median(posterior_result.draws["cv"]),
    ):
        assert f">{value:.2f} (" in rendered
    assert "<i>" not in rendered


def test_the_test_agrees_with_statsmodels_in_either_order(fit, fit_model, visits):
    frame = visits.to_pandas()
    small, large = (
        smf.poisson(f, frame, exposure=frame["t"]).fit(disp=0) for f in ("y ~ x + z", fit.formula)
    )
    statistic = 2 * (large.llf - small.llf)
    expected = pytest.approx([statistic, 2, stats.chi2.sf(statistic, 2)], rel=1e-6)
    assert get_likelihood_ratio_test(fit_model("y ~ x + z"), fit) == expected
    assert get_likelihood_ratio_test(fit, fit_model("y ~ x + z")) == expected


def test_linear_models_get_the_exact_f_test(fit_model, visits):
    frame = visits.to_pandas()
    _, p, _ = smf.ols("I(y / t) ~ x + f", frame).fit().compare_f_test(smf.ols("I(y / t) ~ x", frame).fit())
    fits = [fit_model(formula, family="linear", se="model") for formula in ("y ~ x", "y ~ x + f")]
    assert get_likelihood_ratio_test(*fits)[2] == pytest.approx(p, rel=1e-6)


@pytest.mark.parametrize(
    ("small", "large", "df"),
    [
        ("x", "ns(x, 4)", 3),
        ("x + dose", "x + factor(dose)", 2),
        ("x + bands(noise, c(0))", "x + bands(noise, c(0, 1))", 1),
        ("x", "x + noise + I(2 * noise)", 1),
        ("x | clinic", "x + noise | clinic", 1),
        ("x + (1 | clinic)", "x + noise + (1 | clinic)", 1),
    ],
)
def test_nesting_is_detected_from_the_designs(fit_model, small, large, df):
    assert (
        get_likelihood_ratio_test(fit_model(f"y ~ z + f + {small}"), fit_model(f"y ~ z + f + {large}"))[1]
        == df
    )


@pytest.mark.parametrize(("extra", "options"), [("", {"family": "negbin"}), (" + (1 | clinic)", {})])
def test_a_variance_at_its_boundary_halves_p(fit_model, extra, options):
    outcome = "grouped" if extra else "wide"
    small, large = fit_model(f"{outcome} ~ x + z + f"), fit_model(f"{outcome} ~ x + z + f{extra}", **options)
    statistic = 2 * (large.loglik - small.loglik)
    assert get_likelihood_ratio_test(small, large) == pytest.approx(
        [statistic, 1, stats.chi2.sf(statistic, 1) / 2], rel=1e-9, abs=0
    )


@pytest.mark.parametrize(
    ("small", "large", "options", "reason"),
    [
        ("wide ~ x", "wide ~ x + z", {}, "overdispersed"),
        ("y ~ noise", "y ~ x + z + f", {}, "special case"),
        ("y ~ z + f + ns(x, 2)", "y ~ z + f + ns(x, 3)", {}, "special case"),
        ("y ~ x + offset(log(dose))", "y ~ x + z + dose", {}, "special case"),
        ("wide ~ x", "y ~ x + z", {}, "outcomes differ"),
        ("y ~ x", "y ~ x + z", {"cluster": "clinic"}, "independent"),
        ("y ~ x", "y ~ x + z", {"cluster": "clinic", "correlation": "exchangeable"}, "no likelihood"),
        ("y ~ x", "y ~ x + z", {"weights": "dose", "weight_type": "precision"}, "weights"),
        ("y ~ x", "y ~ x + z", {"family": "linear"}, "constant variance"),
        ("z ~ x", "z ~ x + f", {"exposure": None}, "not a count"),
        ("y ~ x", "y ~ x + z | clinic", {}, "absorb"),
        ("y ~ x", "y ~ x + (1 | clinic) + (1 | f)", {}, "one at a time"),
    ],
)
def test_an_invalid_test_is_withheld_with_its_reason(fit_model, small, large, options, reason):
    *values, note = get_row(rf.compare(fit_model(small, **options), fit_model(large, **options)), "lr_p")
    assert values == [None, None]
    assert reason in note


def test_moderate_overdispersion_in_few_rows_is_enough_to_withhold_it():
    fits = [
        rf.fit(f"births ~ {terms}", rf.datasets.births(), exposure="popsize")
        for terms in ("majurb", "majurb + North")
    ]
    assert 1.5 < fits[1].dispersion < 2
    assert "overdispersed" in get_row(rf.compare(fits), "lr_p")[2]


def test_a_column_of_the_same_name_with_other_values_is_not_nested(fit, fit_model, visits):
    assert (
        get_likelihood_ratio_test(fit_model("y ~ x", visits.with_columns(pl.col("x").reverse())), fit)
        == [None] * 3
    )


def test_aic_is_given_only_where_it_can_be_compared(fit, fit_model, visits):
    linear = fit_model(fit.formula, family="linear")
    *values, note = get_row(rf.compare(linear, fit, fit_model("y ~ x")), "aic")
    assert values[:2] == [None, fit.aic]
    assert "of rates" in note
    # Each loses one row without events, so their totals and their counts are alike.
    rows = np.flatnonzero(visits["y"] == 0)[:2]
    incomplete_frames = [visits.with_columns(visits["x"].clone().scatter(int(row), None)) for row in rows]
    assert get_row(rf.compare([fit_model("y ~ x", data) for data in incomplete_frames]), "aic")[1] is None


def test_loo_differences_pair_the_rows(posterior_result, visits):
    poisson = rf.bayes(posterior_result.formula, visits, exposure="t", family="poisson", seed=1)
    table, differences = (
        rf.compare(poisson, posterior_result),
        (poisson.loo().pointwise - posterior_result.loo().pointwise)["elpd"],
    )
    assert get_row(table, "elpd_diff")[:2] == pytest.approx([differences.sum(), 0])
    assert get_row(table, "elpd_diff_se")[0] == pytest.approx(
        differences.std(ddof=0) * np.sqrt(len(differences))
    )


def test_different_reference_levels_are_reported(fit_model):
    table = rf.compare(fit_model("y ~ f"), fit_model('y ~ factor(f, ref="b")'))
    assert "different reference" in get_row(table, "estimate", "f[c]")[2]


def test_only_the_likelihood_ratio_test_needs_the_rows(fit, fit_model, out_of_core_data, round_trip):
    small = fit_model("y ~ x")
    assert get_likelihood_ratio_test(small, fit_model(fit.formula, out_of_core_data)) == pytest.approx(
        get_likelihood_ratio_test(small, fit)
    )
    table = rf.compare(round_trip(small), fit)
    assert get_row(table, "aic")[:2] == (small.aic, fit.aic)
    assert "with_data" in get_row(table, "lr_p")[2]


def test_invalid_arguments_are_rejected(fit, fit_model):
    cases = {"two or more": [fit], "Give results": [fit, 3], "levels": [fit, fit_model("y ~ x", level=0.9)]}
    for message, results in cases.items():
        with pytest.raises(rf.RatefitError, match=message):
            rf.compare(*results)
