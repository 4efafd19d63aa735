"""Compound families against glmmTMB, pscl and sandwich, whose answers r_parts.R stores."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ratefit as rf

REFERENCE = json.loads(Path(__file__).with_name("r_parts.json").read_text())
TABLE, FITS = pl.DataFrame(REFERENCE["data"], strict=False), REFERENCE["fits"]


def fit_case(name, **options):
    expected = FITS[name]
    data = TABLE.filter(pl.col("y") > 0) if "truncated" in expected["options"] else TABLE
    return rf.fit(expected["formula"], data, **expected["options"], **options), data


@pytest.mark.parametrize("name", FITS)
def test_estimates_errors_and_means_match(name):
    expected = FITS[name]
    actual, data = fit_case(name, se="model", **{"quadrature": 1} if expected.get("sd") else {})
    assert actual.loglik == pytest.approx(expected["loglik"], abs=1e-5)
    assert_allclose(list(actual.coef.values()), expected["coef"], atol=2e-4)
    assert_allclose(list(actual.se.values()), expected["se"], rtol=1e-3)
    assert_allclose(list(actual.group_sd.values()), expected.get("sd", []), rtol=1e-3)
    assert_allclose(actual.predict_count(data.head(5))["estimate"], expected["mean"], rtol=5e-4)


@pytest.mark.parametrize("name", ["inflated", "hurdle"])
def test_sandwich_errors_match(name):
    actual = fit_case(name, se="HC0")[0]
    assert_allclose(list(actual.se.values()), FITS[name]["hc0"], rtol=1e-4)
    assert_allclose(
        list(actual.with_se("HC0", cluster="site").se.values()), FITS[name]["clustered"], rtol=1e-4
    )


@pytest.mark.parametrize("name", ["inflated", "hurdle", "hurdle_exposure"])
def test_probabilities_match(name):
    actual = fit_case(name, se="model")[0].predict_probabilities(TABLE.head(5), range(4))
    assert_allclose(actual["probability"], np.ravel(FITS[name]["probabilities"]), rtol=1e-4)


@pytest.mark.parametrize("kind", ["HC2", "HC3"])
def test_leverage_corrections_agree_for_rows_and_for_clusters_of_one_row(kind):
    data = TABLE.head(150).with_row_index()
    rows = rf.fit("y ~ x + g", data, family="negbin", zero_inflation="~ x", se=kind)
    assert_allclose(rows.vcov, rows.with_se(kind, cluster="index").vcov, rtol=1e-6)
    assert (np.diag(rows.vcov) > np.diag(rows.with_se("HC0").vcov)).all()


def test_a_hurdles_binary_part_has_the_errors_of_logistic_regression():
    actual = rf.fit("y ~ g", TABLE, hurdle="~ x", se="HC3")
    design = np.column_stack([np.ones(TABLE.height), TABLE["x"]])
    p = 1 / (1 + np.exp(-design @ list(actual.coef.values())[3:]))
    bread = np.linalg.inv(design.T * p * (1 - p) @ design)
    leverage = p * (1 - p) * (design @ bread * design).sum(axis=1)
    influence = design @ bread * (((TABLE["y"].to_numpy() > 0) - p) / (1 - leverage))[:, None]
    assert_allclose(actual.vcov[3:, 3:], influence.T @ influence, rtol=1e-5)


def test_the_bootstrap_and_the_jackknife_approach_the_sandwich():
    actual = fit_case("hurdle_exposure", se="HC0")[0]
    for other in (actual.with_se("bootstrap", replicates=200, seed=1), actual.with_se()):
        assert_allclose(list(other.se.values()), list(actual.se.values()), rtol=0.17)
    clustered = [list(actual.with_se(kind, cluster="site").se.values()) for kind in ("auto", "HC3")]
    assert_allclose(clustered[0], np.multiply(clustered[1], (23 / 24) ** 0.5), rtol=2e-3)
