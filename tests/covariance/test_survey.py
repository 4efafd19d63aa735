import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf

DATA = pl.read_csv(Path(__file__).with_name("survey.csv"))
EXPECTED = json.loads(Path(__file__).with_name("r_survey.json").read_text())
FULL = {"strata": "stratum", "cluster": "unit"}
DESIGNS = {
    "full": FULL,
    "subpopulation": FULL | {"subpopulation": "adult"},
    "strata_only": {"strata": "stratum"},
    "strata_subpopulation": {"strata": "stratum", "subpopulation": "adult"},
    "units_only": {"cluster": "stratum:unit", "se": "survey"},
    "weights_only": {"se": "survey"},
}


def fit_survey(data=DATA, **options):
    return rf.fit("y ~ x + b", data, exposure="t", weights="w", weight_type="sampling", **options)


@pytest.mark.parametrize("name", DESIGNS)
def test_errors_and_estimands_match_r(name):
    actual, expected = fit_survey(**DESIGNS[name]), EXPECTED[name]
    coefficients, covariance = np.array(expected["coef"]), np.array(expected["vcov"])
    assert_allclose(list(actual.coef.values()), coefficients, rtol=1e-7)
    assert_allclose(actual.vcov, covariance, rtol=1e-5)
    contrast = np.array([1, 0.5, 1])
    half_width = stats.t.ppf(0.975, expected["df"]) * np.sqrt(contrast @ covariance @ contrast)
    limits = np.exp(contrast @ coefficients + np.array([0, -half_width, half_width]))
    assert_allclose(actual.predict_rate({"x": [0.5], "b": [1]}).row(0), limits, rtol=1e-5)


def test_rows_with_missing_values_stay_in_the_design():
    actual = fit_survey(DATA.with_columns(x=pl.when(pl.col("adult") == 1).then("x")), **FULL)
    assert_allclose(actual.vcov, EXPECTED["subpopulation"]["vcov"], rtol=1e-5)


def test_with_se_adds_a_design():
    assert_allclose(fit_survey().with_se("survey", **FULL).vcov, EXPECTED["full"]["vcov"], rtol=1e-5)


def test_a_stratum_with_one_unit_is_reported():
    assert "single_unit_stratum" in {finding.code for finding in fit_survey(**FULL).findings}


def test_a_design_without_degrees_of_freedom_is_refused():
    with pytest.raises(rf.RatefitError, match="0 degrees of freedom"):
        fit_survey(DATA.with_columns(unit=1), **FULL)
