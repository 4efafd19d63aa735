"""Inputs modelled on public bug reports. The answers are from Newton's method in 50-digit arithmetic."""

import json
from pathlib import Path

import numpy as np
import pytest

import ratefit as rf

HERE = Path(__file__).parent
CASES = json.loads((HERE / "hard.json").read_text())


def assert_refused(call, words):
    with pytest.raises(rf.RatefitError) as refusal:
        call()
    assert [word for word in words if word.lower() not in str(refusal.value).lower()] == []


def assert_step(fit, step):
    def read():
        actual = getattr(fit, step["get"])
        return actual(**step["args"]) if "args" in step else actual

    if "error" in step:
        assert_refused(read, step["error"])
        return
    actual, value = read(), step["value"]
    pairs = [(actual[key], value[key]) for key in value] if isinstance(value, dict) else [(actual, value)]
    for actual, expected in pairs:
        np.testing.assert_allclose(
            actual, np.array(expected, float), step.get("rtol", 1e-6), err_msg=step["get"]
        )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_hard_case(case):
    def fit_case():
        return rf.fit(data=HERE / case["data"], **case["args"])

    if "error" in case:
        assert_refused(fit_case, case["error"])
        return
    fit = fit_case()
    for step in case["expect"]:
        assert_step(fit, step)
    if "weights" in case["args"]:
        fit = rf.fit(data=HERE / case["data"], **case["args"], weight_type="frequency")
    by_default = fit.with_se("auto")
    assert "rows used" in str(by_default)
    assert (by_default.table()["se"].is_finite() == by_default.table()["estimate"].is_finite()).all()
