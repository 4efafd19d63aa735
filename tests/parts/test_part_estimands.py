"""Estimands of compound families, under weights, from every source, after saving and on the command line."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import special, stats
from test_parts_against_r import TABLE

import ratefit as rf
from ratefit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
HURDLE = {"exposure": "t", "family": "negbin", "hurdle": "~ x"}


@pytest.fixture(scope="module")
def hurdle():
    return rf.fit("y ~ x + g", TABLE, se="model", **HURDLE)


def compute_hurdle_means(parameters, data):
    b0, b1, b2, b3, c0, c1, log_alpha = parameters
    x, g, t = (data[name].to_numpy() for name in "xgt")
    mu, alpha = t * np.exp(b0 + b1 * x + b2 * (g == "b") + b3 * (g == "c")), np.exp(log_alpha)
    return -np.expm1(-t * np.exp(c0 + c1 * x)) * mu / (1 - (1 + alpha * mu) ** (-1 / alpha))


def test_overall_ratios_are_standardised_with_delta_method_limits(hurdle):
    point, covariance = [*hurdle.coef.values(), np.log(hurdle.alpha)], hurdle.distribution.covariance
    pairs = {
        "x": (TABLE.with_columns(pl.col("x") + 1), TABLE),
        "g[b]": (TABLE.with_columns(g=pl.lit("b")), TABLE.with_columns(g=pl.lit("a"))),
    }
    transform = np.eye(7)
    transform[0, :6] -= hurdle.model.encoder.centre
    actual = hurdle.estimate_overall_ratios()["term", "estimate", "lower", "upper"].rows_by_key("term")
    for term, tables in pairs.items():
        steps = np.vstack([np.zeros(7), 1e-6 * np.eye(7)])
        logs = np.log([[compute_hurdle_means(point + step, data).sum() for data in tables] for step in steps])
        ratios = logs[:, 0] - logs[:, 1]
        gradient = (ratios[1:] - ratios[0]) / 1e-6 @ transform
        half_width = special.ndtri(0.975) * np.sqrt(gradient @ covariance @ gradient)
        assert_allclose(np.log(actual[term][0]), ratios[0] + half_width * np.array([0, -1, 1]), atol=1e-5)
    paper = hurdle.paper_table(crude=False).row(0, named=True)
    assert paper["adjusted"] == pytest.approx(actual["x"][0][0])
    assert [paper["count"], paper["positive"]] == pytest.approx(np.exp([point[1], point[5]]))
    assert (
        repr(hurdle).index("Overall rate")
        < repr(hurdle).index("Count part")
        < repr(hurdle).index("Any event")
    )


def test_a_hurdles_rate_needs_an_exposure(hurdle):
    with pytest.raises(rf.RatefitError, match="not proportional to the exposure"):
        hurdle.predict_rate({"x": [0], "g": ["a"]})
    new, point = (
        pl.DataFrame({"x": 0.0, "g": "a", "t": [0.5, 2]}),
        [*hurdle.coef.values(), np.log(hurdle.alpha)],
    )
    assert_allclose(hurdle.predict_rate(new)["estimate"], compute_hurdle_means(point, new) / [0.5, 2])
    rates = compute_hurdle_means(point, pl.DataFrame({"x": [0.0, 1], "g": "a", "t": 2.0}))
    curve = hurdle.ratio_curve("x", [1], 0, at={"t": 2})
    assert curve["estimate"].item() == pytest.approx(rates[1] / rates[0])


def test_parts_probabilities_and_count_limits_describe_one_distribution(hurdle):
    new = TABLE.head(3)
    parts = hurdle.predict_parts(new).partition_by("part", as_dict=True)
    mu, positive = (parts[(name,)]["estimate"].to_numpy() for name in ("count", "positive"))
    actual = hurdle.predict_probabilities(new, range(150))["probability"].to_numpy().reshape(3, -1).T
    counts = stats.nbinom(1 / hurdle.alpha, 1 / (1 + hurdle.alpha * mu))
    assert_allclose(actual[0], 1 - positive)
    assert_allclose(actual[1:], positive * counts.pmf(np.arange(1, 150)[:, None]) / counts.sf(0), atol=1e-12)
    limits = hurdle.prediction_interval(new)
    assert_allclose(limits["upper"], (actual.cumsum(axis=0) < 0.975).sum(axis=0), rtol=0.15, atol=1)
    assert limits["lower"].to_list() == [0, 0, 0]


def test_new_groups_are_averaged_over_in_every_part():
    data = TABLE.head(240)
    actual = rf.fit("y ~ x + (1 | site)", data, zero_inflation="~ 1 + (1 | site)")
    coef, sds, z = actual.coef, actual.group_sd, stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    at_risk = special.expit(-coef["zero(Intercept)"] - sds["zero(site)"] * z).mean()
    expected = at_risk * np.exp(coef["Intercept"] + sds["site"] ** 2 / 2)
    estimate, lower, upper = actual.predict_count({"x": [0]}).row(0)[:3]
    assert estimate == pytest.approx(expected, rel=1e-4) and lower < estimate < upper
    probabilities = actual.predict_probabilities({"x": [0]}, range(120))
    assert probabilities["probability"].dot(probabilities["count"]) == pytest.approx(expected, rel=1e-3)
    assert "zero(site)" in repr(actual) and set(actual.group_effects()["grouping"]) == {"site", "zero(site)"}


@pytest.mark.parametrize("options", [{}, {"se": "HC3"}, {"cluster": "site"}])
def test_frequency_weights_equal_expanded_rows(options):
    data, options = TABLE.head(160), options | {"family": "negbin", "zero_inflation": "~ x"}
    actual = rf.fit("y ~ x", data, weights="w", weight_type="frequency", **options)
    expected = rf.fit("y ~ x", data[np.repeat(np.arange(160), data["w"])], **options)
    assert_allclose(actual.table()[:, 1:5], expected.table()[:, 1:5], rtol=1e-4)
    assert_allclose(*(result.estimate_overall_ratios()[:, 3:6] for result in (actual, expected)), rtol=1e-4)


def test_the_scale_of_sampling_weights_has_no_effect():
    results = (
        rf.fit(
            "y ~ x", TABLE.with_columns(pl.col("w") * scale), weights="w", weight_type="sampling", **HURDLE
        )
        for scale in (1e-3, 1e5)
    )
    assert_allclose(*(result.table()[:, 1:5] for result in results), rtol=1e-5)


def test_profile_limits_are_where_the_likelihood_falls(hurdle):
    limits = hurdle.compute_profile_intervals(["positive(x)"]).row(0)[2:]
    for limit in limits:
        options = HURDLE | {"hurdle": f"~ offset(I({limit:.12f} * x))"}
        deviance = 2 * (hurdle.loglik - rf.fit("y ~ x + g", TABLE, se="model", **options).loglik)
        assert deviance == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    assert hurdle.compute_log_likelihood(hurdle.coef | {"alpha": hurdle.alpha}) == pytest.approx(
        hurdle.loglik
    )


def test_a_subsample_gives_the_same_maximum(monkeypatch):
    random = np.random.default_rng(5)
    x, g = random.normal(size=64_000), random.choice(list("abc"), 64_000)
    data = {
        "x": x,
        "g": g,
        "y": random.poisson(np.exp(0.3 * x)) * ((g == "a") | (random.random(64_000) < 0.7)),
    }
    actual = rf.fit("y ~ x", data, zero_inflation="~ g", se="model")
    monkeypatch.setattr("ratefit.model.part_identification.draw_subsample", lambda problem: None)
    expected = rf.fit("y ~ x", data, zero_inflation="~ g", se="model")
    assert actual.loglik == pytest.approx(expected.loglik, abs=1e-6)
    assert actual.coef == pytest.approx(expected.coef, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("options", [HURDLE, {"zero_inflation": "~ g + offset(x)"}, {"truncated": True}])
def test_a_saved_or_pickled_result_is_whole(options, tmp_path):
    data = TABLE.filter(pl.col("y") >= ("truncated" in options))
    expected = rf.fit("y ~ x + g", data, **options)
    expected.save(tmp_path / "fit.json")
    for actual in (rf.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(expected))):
        assert repr(actual) == repr(expected)
        for method in ("predict_count", "predict_parts", "prediction_interval", "predict_probabilities"):
            assert getattr(actual, method)(data.head(4)).equals(getattr(expected, method)(data.head(4)))
        assert_allclose(actual.with_data(data).residuals(), expected.residuals())


def test_commands_fit_and_predict_the_parts(hurdle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("rows.csv")

    def run_command(*arguments):
        done = CliRunner().invoke(main, [*arguments, "--format", "json"])
        assert done.exit_code == 0, done.output
        return pl.DataFrame(json.loads(done.stdout)["table"])

    options = "--exposure", "t", "--family", "negbin", "--hurdle", "~ x", "--save", "fit.json"
    assert_allclose(
        run_command("fit", "rows.csv", "y ~ x + g", *options)["estimate"], list(hurdle.coef.values())
    )
    ratios = run_command("estimate", "overall-ratios", "fit.json")
    assert_allclose(ratios["estimate"], hurdle.estimate_overall_ratios()["estimate"])
    parts = run_command("estimate", "parts", "fit.json", "rows.csv")
    assert_allclose(parts["estimate"], hurdle.predict_parts(TABLE)["estimate"])
    probabilities = run_command("estimate", "probabilities", "fit.json", "rows.csv", "--max-count", "1")
    assert_allclose(probabilities["probability"], hurdle.predict_probabilities(TABLE, [0, 1])["probability"])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"hurdle": "~ 1", "zero_inflation": "~ 1"}, "alternative models of the zeros"),
        ("y ~ x", {"truncated": True}, "zeros cannot be observed"),
        ("y ~ x", {"dispersion": "~ x"}, "has no alpha"),
        ("y ~ x", {"hurdle": "~ 1", "family": "linear"}, "needs a count family"),
        ("t ~ x", {"hurdle": "~ 1"}, "needs whole counts"),
        ("y ~ x | g", {"hurdle": "~ 1"}, "absorbed effects"),
        ("y ~ x", {"hurdle": "~ 1", "se": "quasi"}, "quasi"),
        ("y ~ x", {"hurdle": "~ 1", "cluster": "site", "correlation": "exchangeable"}, "GEE"),
        ("y ~ x", {"hurdle": "~ 1", "weights": "w", "weight_type": "precision"}, "precision"),
    ],
)
def test_a_combination_without_a_meaning_is_refused(formula, options, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.fit(formula, TABLE, **options)
