"""Under weight_type="frequency", every result equals that of the expanded rows."""

import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf
from ratefit.data.partitions import InMemoryPartitions
from ratefit.data.quantiles import compute_quantiles

FREQUENCY = {"weights": "w", "weight_type": "frequency"}
MODELS = [
    ("y ~ x + f", {}),
    ("y ~ ns(x, 3) + f", {"se": "model"}),
    ("y ~ poly(x, 2) + bands(z, 3)", {"se": "quasi"}),
    ("y ~ bs(x, 4)", {"se": "HC3"}),
    ("y ~ x + f", {"family": "negbin"}),
    ("y ~ x + f", {"family": "linear", "se": "model"}),
    ("y ~ x + f", {"family": "linear"}),
    ("y ~ x + f", {"cluster": "g"}),
    ("y ~ x + f", {"cluster": "g", "correlation": "exchangeable"}),
    ("y ~ x + f | g", {}),
    ("y ~ x + f + rare", {}),
    ("y ~ x + f + (1 | g)", {}),
    ("y ~ x + f + (1 | g)", {"family": "negbin"}),
]


def simulate_table(seed, row_count=80):
    rng = np.random.default_rng(seed)
    x, g, t = rng.normal(size=row_count), np.arange(row_count) % 10, rng.uniform(0.5, 2, row_count)
    y = rng.poisson(t * np.exp(0.5 + 0.3 * x + 0.5 * rng.normal(size=10)[g]) * rng.gamma(2, 0.5, row_count))
    columns = {"y": y, "x": x, "z": rng.normal(size=row_count), "f": rng.choice(list("abc"), row_count)}
    rare = (y == 0) & ((y == 0).cumsum() < 3)  # separated rows
    return pl.DataFrame(columns | {"g": g, "t": t, "rare": rare, "w": rng.integers(1, 6, row_count)})


def expand_rows(table):
    return table[np.repeat(np.arange(table.height), table["w"])]


def assert_tables_close(actual, expected, rtol=1e-4):
    assert_allclose(*(t.select(pl.selectors.numeric()) for t in (actual, expected)), rtol=rtol, atol=1e-6)


def list_messages(result):
    """Row numbers differ between a table and its expansion."""
    return [
        (f.code, re.sub(r"row \d+| Also influential.*|\d+ rows? without", "", str(f)))
        for f in result.findings
    ]


@pytest.mark.parametrize(("formula", "options"), MODELS, ids=str)
@settings(max_examples=3, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10_000))
def test_fit_equals_expanded_rows(formula, options, seed):
    table = simulate_table(seed)
    actual = rf.fit(formula, table, exposure="t", **options, **FREQUENCY)
    expected = rf.fit(formula, expand_rows(table), exposure="t", **options)
    names = "nobs residual_df loglik deviance null_deviance aic bic pseudo_r2 dispersion alpha group_sd coef"
    for name in names.split() + ["correlation"] * ("correlation" in options):
        assert getattr(actual, name) == pytest.approx(
            getattr(expected, name), rel=1e-4, abs=1e-6, nan_ok=True
        ), name
    assert list_messages(actual) == list_messages(expected)
    assert_tables_close(actual.table(), expected.table(), 1e-3)
    assert_tables_close(*(fit.adjusted_rates({"x": [0, 1]}) for fit in (actual, expected)))
    influence = expand_rows(actual.influence().with_columns(table["w"]))
    assert_tables_close(influence.drop("row", "w"), expected.influence().drop("row"))
    for kind in ("response", "pearson", "deviance"):
        assert_allclose(np.repeat(actual.residuals(kind), table["w"]), expected.residuals(kind), atol=1e-4)
    fitted = [fit.get_fitted_values("A test") for fit in (actual, expected)]
    for pair in zip(*(values.compute_variance_profile() for values in fitted), strict=True):
        assert_allclose(*pair, rtol=1e-4)
    if options.get("family") != "linear":
        for pair in zip(*(values.compute_frequencies() for values in fitted), strict=True):
            assert_allclose(*pair, rtol=1e-4)
        assert_tables_close(actual.ratio_curve("x"), expected.ratio_curve("x"))
        new = table.filter(~pl.col("rare"))[:5]
        assert_tables_close(actual.prediction_interval(new), expected.prediction_interval(new))


def test_likelihood_ratio_equals_expanded_rows():
    rng = np.random.default_rng(1)
    x = rng.integers(0, 3, 2000)
    table = pl.DataFrame({"x": x, "y": rng.poisson(np.exp(0.05 * x))}).group_by("x", "y").len("w")
    formulas = ("y ~ 1", "y ~ x")
    actual = rf.compare([rf.fit(formula, table, **FREQUENCY) for formula in formulas])
    expected = rf.compare([rf.fit(formula, expand_rows(table)) for formula in formulas])
    assert actual.filter(statistic="lr_p")[0, 3] is not None
    assert_tables_close(actual, expected)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.sampled_from([1, 3, 400]), st.sampled_from([0, 3]))
def test_quantiles_equal_expanded_values(seed, max_copies, decimals):
    rng = np.random.default_rng(seed)
    parts = [(rng.normal(size=n).round(decimals), rng.integers(1, max_copies + 1, n)) for n in (0, 5, 700)]
    probabilities = np.linspace(0, 1, 9)
    actual = compute_quantiles(InMemoryPartitions(parts), lambda p: p[0], probabilities, lambda p: p[1])
    assert_allclose(actual, np.quantile(np.concatenate([np.repeat(*part) for part in parts]), probabilities))


@pytest.mark.parametrize("family", ["poisson", "negbin"])
@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
def test_posterior_equals_expanded_rows(family):
    """The Laplace draws depend only on the mode and curvature, so the comparison has no Monte Carlo error."""
    rng = np.random.default_rng(3)
    x = rng.integers(0, 3, 3000)
    table = pl.DataFrame({"x": x, "y": rng.negative_binomial(2, 2 / (2 + np.exp(0.3 * x)))})
    table = table.group_by("x", "y").len("w").sort("x", "y")
    options = {"family": family, "sampler": "laplace", "seed": 1, "draws": 250}
    actual, expected = (
        [rf.bayes(formula, data, **options, **weights) for formula in ("y ~ x", "y ~ 1")]
        for data, weights in ((table, FREQUENCY), (expand_rows(table), {}))
    )
    assert_tables_close(rf.compare(actual), rf.compare(expected), 1e-3)
    actual, expected = actual[0], expected[0]
    assert list_messages(actual) == list_messages(expected)
    assert actual.loo().p_loo == pytest.approx(expected.loo().p_loo, rel=1e-3)
    replicates = [posterior.contents.predictive_statistics for posterior in (actual, expected)]
    assert_allclose(replicates[0].observed, replicates[1].observed)
    for pair in zip(replicates[0].simulated, replicates[1].simulated, strict=True):
        assert stats.ks_2samp(*pair).pvalue > 0.001


def test_billions_of_copies_are_not_expanded(tmp_path):
    counts = np.arange(25)
    table = {"y": counts, "w": np.rint(3e9 * stats.poisson.pmf(counts, 2))}
    posterior = rf.bayes("y ~ 1", table, family="poisson", seed=1, **FREQUENCY)
    assert all(0.05 < p < 0.95 for p in posterior.predictive_checks()["p"])
    for result in (posterior, rf.fit("y ~ 1", table, **FREQUENCY)):
        assert result.se["Intercept"] == pytest.approx(6e9**-0.5, rel=0.05)
        result.save(tmp_path / "result.json")
        assert rf.load(tmp_path / "result.json").nobs == table["w"].sum()
