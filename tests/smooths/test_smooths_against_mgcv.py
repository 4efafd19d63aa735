"""Smooths against mgcv's REML fits of the same synthetic rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import ratefit as rf

HERE = Path(__file__).parent
ANSWERS = json.loads((HERE / "r_smooths.json").read_text("utf-8"))


@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")  # two of the new rows extrapolate
@pytest.mark.parametrize("name", ANSWERS["cases"])
def test_curves_errors_and_edf_match_mgcv(name):
    """mgcv differentiates the weights too, and estimates alpha and sds by REML, hence the tolerances."""
    case = ANSWERS["cases"][name]
    fit = rf.fit(case["formula"], HERE / "curves.csv", exposure="time", family=case["family"], se="model")
    limits = fit.predict_rate(ANSWERS["new"]).select("estimate", "lower", "upper").to_numpy().T
    eta, lower, upper = limits if name == "linear" else np.log(limits)
    assert np.abs((eta - case["eta"]) / case["se"]).max() < 0.05
    assert (upper - lower) / 3.92 == pytest.approx(
        case["se"], rel=0.05 if fit.alpha or fit.group_sd else 0.01
    )
    edfs = list(fit.edf.values())
    edfs[-1] += name == "by_number"  # mgcv counts the main effect of a numeric `by` in the smooth
    assert edfs == pytest.approx(case["edf"][: len(edfs)], abs=0.1)
    assert fit.alpha == pytest.approx(case["alpha"], rel=0.03)
    if name in ("additive", "by_factor", "cyclic", "tensor"):  # the same centring gives the same main effects
        expected = list(case["coef"].values())
        assert [fit.coef[term] for term in fit.coef if "s(" not in term and "te(" not in term] == (
            pytest.approx(expected, abs=2e-3)
        )
        assert fit.aic == pytest.approx(2 * case["total_edf"] - 2 * case["loglik"], abs=0.1)


def test_a_smooth_hurdle_matches_a_logistic_gam():
    fit = rf.fit("y ~ s(z)", HERE / "curves.csv", hurdle="~ s(x) + dose", se="model")
    expected = ANSWERS["hurdle"]
    assert fit.edf["positive(s(x))"] == pytest.approx(expected["edf"], abs=0.1)
    assert fit.coef["positive(dose)"] == pytest.approx(expected["dose"], abs=0.02 * expected["se"])
    assert fit.se["positive(dose)"] == pytest.approx(expected["se"], rel=0.01)
