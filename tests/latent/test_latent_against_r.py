"""Random slopes and AR(1) effects against glmmTMB; r_fits.R writes the data and the answers."""

import json
from pathlib import Path

import polars as pl
import pytest
from numpy.testing import assert_allclose

import ratefit as rf

DIRECTORY = Path(__file__).parent
DATA = pl.read_csv(DIRECTORY / "panel.csv")
CASES = json.loads((DIRECTORY / "r_fits.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['terms']} {case['family']}")
def test_the_fit_agrees_with_glmmtmb(case):
    fit = rf.fit(f"y ~ x + {case['terms']}", DATA, exposure="e", family=case["family"], se="model")
    assert fit.loglik == pytest.approx(case["loglik"], abs=1e-4)
    assert_allclose(list(fit.coef.values()), case["coef"], atol=1e-4)
    assert_allclose(list(fit.se.values()), case["se"], rtol=2e-3)
    assert_allclose(list(fit.group_sd.values()), case["sds"], atol=2e-4)
    assert_allclose(list(fit.group_correlation.values()), case["correlations"], atol=2e-3)
    values = [*fit.coef.values(), *fit.contents.latent_values, *[fit.alpha**0.5] * (fit.alpha > 0)]
    parameters = dict(zip(fit.model.parameter_names, values, strict=False))
    assert fit.compute_log_likelihood(parameters) == pytest.approx(fit.loglik, abs=1e-6)
