"""Each estimand, for each kind of model, against sums of that model's own predictions."""

from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal

import ratefit as rf

ROWS = pl.read_csv(Path(__file__).with_name("comparisons.csv")).with_row_index("day")
GENERATOR = np.random.default_rng(0)
CLINIC = GENERATOR.integers(0, 12, ROWS.height)
EFFECTS = GENERATOR.normal(0, 0.5, (2, 12))[:, CLINIC]
DATA = ROWS.with_columns(
    clinic=CLINIC,
    grouped=GENERATOR.poisson(
        3 * ROWS["t"].to_numpy() * np.exp(EFFECTS[0] + EFFECTS[1] * ROWS["z"].to_numpy())
    ),
    inflated=ROWS["y"] * pl.Series(GENERATOR.random(ROWS.height) > 0.15 + 0.3 * ROWS["z"].to_numpy()),
)
BAYES = {"seed": 1, "draws": 100, "sampler": "laplace"}
MODELS = {
    "zero_inflated": (rf.fit, "inflated ~ z * g + x", {"zero_inflation": "~ z + x"}),
    "hurdle": (rf.fit, "inflated ~ z * g + x", {"hurdle": "~ z + x"}),
    "dispersion": (rf.fit, "y ~ z * g + x", {"family": "negbin", "dispersion": "~ z"}),
    "intercepts": (rf.fit, "grouped ~ z * g + x + (1 | clinic)", {}),
    "slopes": (rf.fit, "grouped ~ z * g + x + (1 + z | clinic)", {}),
    "other_slopes": (rf.fit, "grouped ~ z * g + x + (1 + x || clinic)", {}),
    "ar1": (rf.fit, "y ~ z * g + x + ar1(day)", {}),
    "absorbed": (rf.fit, "grouped ~ z * g + z * x | clinic", {}),
    "smooth": (rf.fit, "y ~ z * g + s(x, k=5)", {}),
    "harmonic": (rf.fit, "y ~ z * g + harmonic(x, 1, period=2)", {"time": "day"}),
    "linear": (rf.fit, "y ~ z * g + x", {"family": "linear"}),
    "bayes_zero_inflated": (rf.bayes, "inflated ~ z * g + x", {"zero_inflation": "~ z"} | BAYES),
}

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


@cache
def fit_model(kind):
    function, formula, options = MODELS[kind]
    return function(formula, DATA, exposure="t", focus="z", **options)


def sum_counts(result, rows, **setting):
    return result.predict_count(rows.with_columns(**setting))["estimate"].sum()


@pytest.mark.parametrize("kind", MODELS)
def test_estimands_are_functions_of_the_predictions(kind):
    result = fit_model(kind)
    rtol = 0.05 if kind.startswith("bayes") else 1e-5  # a sum of medians is not the median of the sum
    subgroups = [DATA.filter(g=g) for g in "uvw"]
    expected = [sum_counts(result, rows, z=1) / sum_counts(result, rows, z=0) for rows in subgroups]
    actual = result.compare_levels("z", by="g")
    assert_allclose(actual["estimate"], expected, rtol)
    assert (actual["lower"] < actual["estimate"]).all() and 0 < actual["interaction_p"][0] < 1
    totals = np.array([[sum_counts(result, DATA, z=z, g=pl.lit(g)) for g in "uv"] for z in (0, 1)])
    reri = (totals[1, 1] - totals[1, 0] - totals[0, 1]) / totals[0, 0] + 1
    assert_allclose(result.estimate_additive_interaction("z", "g")["estimate"][0], reri, rtol, rtol)
    upper, lower = (sum_counts(result, DATA, x=pl.col("x") + step) for step in (1e-4, -1e-4))
    derivative = (upper - lower) / 2e-4 / DATA.height
    assert_allclose(result.estimate_marginal_effects("x")["estimate"], derivative, rtol, rtol)
    trend = (sum_counts(result, DATA, g=pl.lit("w")) / sum_counts(result, DATA, g=pl.lit("u"))) ** 0.5
    assert_allclose(result.test_trend("g")["estimate"], trend, rtol)


@pytest.mark.parametrize("kind", MODELS)
def test_tests_summaries_and_tables_work_fresh_and_loaded(kind, tmp_path):
    result = fit_model(kind)
    result.save(tmp_path / "result.json")
    loaded, tests = rf.load(tmp_path / "result.json"), result.test_terms()
    assert_frame_equal(loaded.test_terms(), tests)
    assert tests["term"].is_unique().all() and tests["p"].is_between(0, 1).all()
    assert_allclose(result.test_hypothesis("z:g[v] = z:g[w] = 0")["p"], tests.filter(term="z:g")["p"])
    loaded = loaded.with_data(DATA) if "inflated" in result.formula else loaded  # overall ratios are averages
    assert str(loaded) == str(result) and "z 1 against 0, where g is v" in str(loaded)
    table = result.paper_table(at={"g": "v", "x": 1}, terms="z", crude=not kind.startswith("bayes"))
    assert table["exposure"].sum() == pytest.approx(DATA.filter(g="v")["t"].sum())
    assert np.isfinite(table.select(pl.col("^(crude|adjusted)$")).row(1)).all()
    rf.write_comparison(tmp_path / "table.xlsx", loaded, loaded)


@pytest.mark.parametrize("kind", ["zero_inflated", "hurdle", "slopes"])
def test_plots_show_the_estimands(kind):
    result = fit_model(kind)
    (ax,) = result.plot.comparisons("z", by="g").axes
    assert_allclose(ax.lines[0].get_xdata(), result.compare_levels("z", by="g")["estimate"])
    assert len(result.plot.predicted("x", by="z", observed=True).axes[0].lines) == 2


@pytest.mark.parametrize("formula", ["y ~ a + b + x", "y ~ a + b * x", "y ~ a + b + poly(x, 2)"])
def test_an_additive_model_has_a_reri_of_zero_and_no_p_value(formula):
    random = np.random.default_rng(0)
    a, b, x = random.integers(2, size=200), random.integers(2, size=200), random.uniform(size=200)
    data = {"y": random.poisson(3 + a + 2 * b + x), "a": a, "b": b, "x": x}
    table = rf.fit(formula, data, family="linear").estimate_additive_interaction("a", "b")
    assert table.select("estimate", "lower", "upper").row(0) == (0, 0, 0)
    assert np.isnan(table["p"].item())
