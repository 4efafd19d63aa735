"""Syntax and family names that mean something in other packages."""

import numpy as np
import pytest

import ratefit as rf


@pytest.mark.parametrize("call", [rf.fit, rf.bayes])
@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("nbinom2", 'Use family="negbin"\\.'),
        ("NegativeBinomial", 'Use family="negbin"\\.'),
        ("negative.binomial", 'Use family="negbin"\\.'),
        ("nbinom1", 'family="negbin1"'),
        ("zero_inflated_poisson", 'family="poisson", zero_inflation='),
        ("truncated_nbinom2", 'family="negbin", truncated=True'),
        ("tweedie", "must be one of"),
    ],
)
def test_a_foreign_family_name_gets_its_replacement(call, family, expected):
    with pytest.raises(rf.RatefitError, match=expected):
        call("y ~ 1", {"y": [1, 2, 3]}, family=family)


@pytest.mark.parametrize(
    ("column", "options", "is_reported"),
    [
        ("continuous", {}, True),
        ("rounded", {}, True),
        ("whole", {}, True),
        ("whole", {"cluster": "whole"}, False),
        ("text", {}, False),
        ("clinic", {}, False),
    ],
)
def test_absorbing_a_covariate_names_both_readings(column, options, is_reported):
    random = np.random.default_rng(0)
    z, whole = random.normal(size=400), random.integers(150, size=400)
    data = {"y": random.poisson(2, 400), "x": random.normal(size=400), "continuous": z, "rounded": z.round(1)}
    data |= {"whole": whole, "text": [f"id{i}" for i in whole], "clinic": whole % 30}
    findings = {finding.code: finding for finding in rf.fit(f"y ~ x | {column}", data, **options).findings}
    assert ("absorbed_numeric" in findings) == is_reported
    if is_reported:
        assert "fixed effect" in findings["absorbed_numeric"].message
        assert f'zero_inflation="~ {column}"' in findings["absorbed_numeric"].remedy


@pytest.mark.parametrize(("terms", "is_reported"), [("x + z", True), ("x + x:z", False), ("x", False)])
def test_absorbing_a_term_of_the_formula_names_both_readings(terms, is_reported):
    random = np.random.default_rng(0)
    data = {"y": random.poisson(2, 400), "x": random.normal(size=400), "z": random.integers(5, size=400)}
    codes = [finding.code for finding in rf.fit(f"y ~ {terms} | z", data).findings]
    assert ("absorbed_numeric" in codes) == is_reported
