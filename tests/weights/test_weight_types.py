"""Refusals of ambiguous weights, and results under precision and sampling weights."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ratefit as rf


def list_codes(result):
    return [finding.code for finding in result.findings]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=400), rng.integers(1, 30, 400)
    columns = {"y": rng.poisson(t * np.exp(0.3 * x - 1)), "x": x, "t": t, "g": np.arange(400) % 20}
    return pl.DataFrame(columns).with_columns(
        rate=pl.col("y") / pl.col("t"),
        whole=1 + pl.col("g") % 3,
        real=rng.uniform(1, 3, 400),
        is_kept=pl.col("g") > 2,
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda data: rf.fit("y ~ x", data, weights="whole"),
        lambda data: rf.fit("y ~ x", data, weights="whole", cluster="g"),
        lambda data: rf.fit("y ~ x", data, weights="whole", family="linear"),
        lambda data: rf.fit("y ~ x", data, weights="whole", se="HC0").with_se(),
        lambda data: rf.fit("y ~ x + (1 | g)", data, weights="real"),
        lambda data: rf.bayes("y ~ x", data, weights="whole"),
        lambda data: rf.bayes("y ~ x", data, weights="real"),
    ],
)
def test_ambiguous_weights_are_refused(table, call):
    with pytest.raises(rf.RatefitError, match="Set weight_type="):
        call(table)


def test_unambiguous_weights_need_no_type(table):
    def compute_se(formula="y ~ x", data=table, **options):
        return pytest.approx(rf.fit(formula, data, exposure="t", **options).se)

    assert compute_se(weights="is_kept") == compute_se(data=table.filter("is_kept")).expected
    for options, weight_type in [
        ({"weights": "real"}, "sampling"),
        ({"weights": "whole", "se": "HC0"}, "sampling"),
        ({"weights": "whole", "strata": "g"}, "sampling"),
        ({"weights": "whole", "se": "model"}, "frequency"),
        ({"weights": "whole", "se": "model", "formula": "y ~ x + (1 | g)"}, "frequency"),
    ]:
        assert compute_se(**options) == compute_se(**options, weight_type=weight_type).expected


def test_sampling_weights_are_refused_where_their_scale_matters(table):
    with pytest.raises(rf.RatefitError, match=r"Use fit\(\)"):
        rf.bayes("y ~ x", table, weights="real", weight_type="sampling")
    with pytest.raises(rf.RatefitError, match="cluster='g'"):
        rf.fit("y ~ x + (1 | g)", table, weights="real", weight_type="sampling")


@pytest.mark.parametrize("zero_fraction", [0, 0.2])
def test_rate_with_precision_weights_equals_count_with_exposure(table, zero_fraction):
    table = table.with_columns(pl.col("y", "rate") * (pl.int_range(400) >= 400 * zero_fraction))
    actual = rf.fit("rate ~ x", table, weights="t", weight_type="precision")
    expected = rf.fit("y ~ x", table, exposure="t")
    assert (
        list_codes(actual) == list_codes(expected) == ["overdispersion", "excess_zeros"] * bool(zero_fraction)
    )
    assert [f.message for f in actual.findings] == [f.message for f in expected.findings]
    assert (actual.dispersion, actual.deviance) == pytest.approx((expected.dispersion, expected.deviance))
    assert_allclose(actual.residuals("pearson"), expected.residuals("pearson"), atol=1e-6)
    assert_allclose(actual.influence()["cooks_distance"], expected.influence()["cooks_distance"], atol=1e-8)


@pytest.mark.parametrize("family", ["poisson", "negbin"])
def test_predictive_draws_divide_the_variance_by_precision_weights(family):
    rng = np.random.default_rng(1)
    weights = np.tile([1, 0.25], 200)
    data = {"y": (rng.poisson(6 * weights) / weights), "w": weights}
    posterior = rf.bayes("y ~ 1", data, weights="w", weight_type="precision", family=family, seed=1)
    simulated = posterior.predictive_draws()
    assert simulated[:, 1::2].var() / simulated[:, ::2].var() == pytest.approx(4, rel=0.05)
    if family == "poisson":
        assert not posterior.findings
        assert all(0.01 < p < 0.99 for p in posterior.predictive_checks()["p"])


def test_checks_describe_the_population_under_sampling_weights():
    """Rows with a large count are oversampled from a Poisson population."""
    rng = np.random.default_rng(2)
    y = rng.poisson(1, 60_000)
    probability = np.where(y >= 3, 0.5, 0.02)
    sample = pl.DataFrame({"y": y, "w": 1 / probability}).filter(rng.random(len(y)) < probability)
    fits = [
        rf.fit("y ~ 1", sample.with_columns(pl.col("w") * scale), weights="w", weight_type="sampling")
        for scale in (1, 1e-6)
    ]
    for fit in fits:
        assert not fit.findings
        assert fit.dispersion == pytest.approx(1, abs=0.1)
        assert np.isnan(fit.aic) and "AIC" not in str(fit)
        frequencies = fit.get_fitted_values("A test").compute_frequencies()
        assert_allclose(frequencies.observed[:4], frequencies.expected[:4], rtol=0.15)
    assert str(fits[0]).partition("Dispersion")[2] == str(fits[1]).partition("Dispersion")[2]
    assert_allclose(*(fit.residuals() for fit in fits), rtol=1e-6)
    assert_allclose(*(fit.influence() for fit in fits), rtol=1e-6)


def test_sampling_weights_give_no_likelihood_comparison(table):
    fits = [rf.fit(f, table, weights="real", weight_type="sampling") for f in ("y ~ 1", "y ~ x")]
    for row in rf.compare(fits).filter(pl.col("statistic").is_in(["aic", "lr_p"])).rows():
        assert row[2:4] == (None, None) and "pseudo-likelihood" in row[4]


@pytest.mark.parametrize(
    ("options", "phrases"),
    [
        ({"weight_type": "frequency"}, ["whole (frequency weights)"]),
        ({"weight_type": "precision"}, ["whole (precision weights)"]),
        (
            {"strata": "g", "cluster": "t", "subpopulation": "is_kept"},
            [
                "(sampling weights)",
                "stratified by g",
                "t as the primary sampling units",
                "subpopulation is_kept",
            ],
        ),
    ],
)
def test_outputs_name_the_weight_type_and_design(table, tmp_path, options, phrases):
    fit = rf.fit("y ~ x", table, exposure="t", weights="whole", **options)
    fit.report(tmp_path / "report.html")
    fit.save(tmp_path / "fit.json")
    page = (tmp_path / "report.html").read_text()
    for text in (str(fit), str(rf.load(tmp_path / "fit.json")), fit.paper_table(format="text"), page):
        assert [phrase for phrase in phrases if phrase not in " ".join(text.split())] == []
    assert all(f"{name}=" in page for name in options)


def test_default_bayes_takes_precision_weights_only_without_overdispersion():
    rng, options = np.random.default_rng(3), {"weights": "w", "weight_type": "precision", "seed": 1}
    weights = np.tile([1, 0.25], 100)
    data = {"y": rng.poisson(6 * weights) / weights, "w": weights}
    assert rf.bayes("y ~ 1", data, **options).family == "poisson"
    data["y"] = rng.negative_binomial(2, 2 / (2 + 6 * weights)) / weights
    with pytest.raises(rf.RatefitError, match="exposure='w'"):
        rf.bayes("y ~ 1", data, **options)
