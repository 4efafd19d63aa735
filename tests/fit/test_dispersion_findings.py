"""The overdispersion finding, on cohorts and on aggregated tables."""

import numpy as np
import pytest

import ratefit as rf


def get_findings(result):
    return {finding.code: finding for finding in result.findings}


@pytest.mark.parametrize("follow_up", [0.1, 1, 10])
def test_cohorts_are_not_overdispersed(follow_up):
    rng = np.random.default_rng(4)
    for _ in range(20):
        x = rng.normal(size=300)
        survival = rng.exponential(np.exp(-0.5 * x))
        data = {"died": 1 * (survival < follow_up), "t": np.minimum(survival, follow_up), "x": x}
        fit = rf.fit("died ~ x", data, exposure="t")
        assert get_findings(fit).keys().isdisjoint({"overdispersion", "excess_zeros"})
    assert get_findings(rf.bayes("died ~ x", data, exposure="t", seed=1)).keys() == {"poisson_default"}
    printed_dispersion = str(fit).partition("Dispersion")[2].split()[0]
    assert float(printed_dispersion) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("mean", [0.3, 3, 30])
def test_finding_estimates_a_constant_dispersion(mean):
    rng = np.random.default_rng(5)
    x = rng.normal(size=20_000)
    fit = rf.fit("y ~ x", {"y": rng.negative_binomial(mean * np.exp(0.3 * x) / 2, 1 / 3), "x": x})
    assert float(get_findings(fit)["overdispersion"].message.split()[3]) == pytest.approx(3, rel=0.07)


def test_omitted_strata_are_named_as_the_cause_of_wide_intervals():
    table = {"deaths": [10, 22, 50, 95, 240, 510], "x": [0, 1] * 3, "age": list("aabbcc"), "t": [1000] * 6}
    assert "strata" in get_findings(rf.fit("deaths ~ x", table, exposure="t"))["overdispersion"].remedy
    assert "strata" not in str(rf.fit("deaths ~ x", table, exposure="t", se="model").findings)
    stated = rf.fit("deaths ~ x", table | {"deaths_variance": table["deaths"]}, exposure="t")
    assert "overdispersion" not in get_findings(stated)


def test_wide_intervals_are_reported_without_significant_overdispersion():
    fit = rf.fit("deaths ~ x", {"deaths": [40, 58, 90], "x": [0, 0, 1], "t": [100] * 3}, exposure="t")
    assert "strata" in get_findings(fit)["wide_intervals"].remedy
