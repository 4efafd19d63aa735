"""Models with an independent effect for each row, and the spelling of their areas."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

import ratefit as rf

AREAS = [f"Área {index}" for index in range(50)]
PAIRS = list(pairwise(AREAS))


@pytest.fixture(scope="module")
def data():
    random = np.random.default_rng(0)
    effects = np.append([-3, -3], random.normal(0, 0.3, 48))  # the outliers inflate the Pearson dispersion
    return {"area": AREAS, "y": random.poisson(30 * np.exp(random.permutation(effects)))}


@pytest.mark.parametrize(("term", "neighbors"), [("(1 | area)", None), ("bym2(area)", PAIRS)])
def test_overdispersion_is_not_counted_twice(data, term, neighbors):
    fit = rf.fit(f"y ~ {term}", data, neighbors=neighbors)
    assert fit.dispersion > 1.5
    assert "overdispersion" not in [finding.code for finding in fit.findings]
    rates = fit.predict_rate(data)
    standard_errors = np.log(rates["upper"] / rates["lower"]).to_numpy() / (2 * stats.t.ppf(0.975, 48))
    # Shrinkage leaves a row's log rate no less precise than its own Poisson count does.
    assert np.median(standard_errors * np.sqrt(rates["estimate"].to_numpy())) < 1.05


@pytest.mark.parametrize("label", ["ÁREA 3", "Área\u00a03", "A\u0301rea 3", "Área 3.", "Área \uff13"])
def test_a_second_spelling_of_an_area_is_refused(data, label):
    with pytest.raises(rf.RatefitError, match="Use one spelling"):
        rf.fit("y ~ bym2(area)", data, neighbors=[*PAIRS, (AREAS[9], label)])


def test_a_grouping_is_not_called_absent_from_the_model(data):
    with pytest.raises(rf.RatefitError, match="only indexes the model's group effects"):
        rf.fit("y ~ (1 | area)", data).ratio_curve("area", AREAS[:2])
