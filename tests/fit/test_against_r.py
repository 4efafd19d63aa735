"""Fits to a small synthetic panel, against the answers that r_fits.R stored."""

import json
from pathlib import Path

import numpy as np
import pytest

import ratefit as rf

HERE = Path(__file__).parent
CASES = json.loads((HERE / "r_fits.json").read_text())
FIRST = 6  # row-wise answers are stored for the first rows only


READERS = {
    "coef": lambda fit: list(fit.coef.values()),
    "se": lambda fit: list(fit.se.values()),
    "group_sd": lambda fit: list(fit.group_sd.values()),
    "leverage": lambda fit: fit.influence()["leverage"][:FIRST],
    "cooks_distance": lambda fit: fit.influence()["cooks_distance"][:FIRST],
    "pearson": lambda fit: fit.residuals("pearson")[:FIRST],
    "deviance_residuals": lambda fit: fit.residuals("deviance")[:FIRST],
    "effects": lambda fit: np.log(fit.group_effects()["estimate"][:FIRST]),
}


def get_options(case):
    return {name: value[0] if len(value) == 1 else value for name, value in case["options"].items()}


@pytest.mark.parametrize(
    "case", CASES, ids=lambda c: " ".join([c["formula"], *map(str, get_options(c).values())])
)
def test_agrees_with_r(case):
    fit = rf.fit(case["formula"], HERE / "panel.csv", exposure="t", **get_options(case))
    # glmmTMB stops its optimiser early, and differences its Hessian.
    tolerance = {"rtol": 2e-3, "atol": 2e-4} if fit.group_sd else {"rtol": 1e-6}
    for name, expected in case["expected"].items():
        actual = READERS[name](fit) if name in READERS else getattr(fit, name)
        np.testing.assert_allclose(actual, expected, err_msg=name, **tolerance)
