"""The default posterior's dispersion, and the findings that name the next model to try."""

import numpy as np
import polars as pl
import pytest

import ratefit as rf
from ratefit.formula.parts import add_parts, get_part_texts
from ratefit.formula.terms import read_formula

QUICK = {"sampler": "laplace", "draws": 250, "seed": 1}
pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")


def simulate_data(compute_log_alpha, row_count=600, seed=0):
    random, index = np.random.default_rng(seed), np.arange(row_count)
    data = pl.DataFrame(
        {"x": random.normal(size=row_count), "b": index % 6 // 5, "my f": np.array(list("pqrst"))[index % 5]}
    )
    alpha = np.exp(data.with_columns(value=compute_log_alpha)["value"].to_numpy())
    return data.with_columns(
        y=random.poisson(15 * np.exp(0.2 * data["x"].to_numpy()) * random.gamma(1 / alpha, alpha))
    )


def get_findings(result):
    return {finding.code: finding for finding in result.findings}


@pytest.mark.parametrize(
    ("log_alpha", "expected"),
    [
        (3.0 * pl.col("b") - 3, "~ b"),
        (-3.0 * pl.col("b"), "~ b"),
        (pl.col("x") - 1, "~ x"),
        (2.0 * (pl.col("my f") == "r") - 2, "~ `my f`"),
        (2.0 * pl.col("b") + 0.7 * pl.col("x") - 2, "~ x + b"),
    ],
)
def test_the_default_models_the_terms_that_the_dispersion_depends_on(log_alpha, expected):
    data, formula = simulate_data(log_alpha), "y ~ x + b + `my f`"
    default, explicit = (
        rf.bayes(formula, data, **QUICK, **extra) for extra in ({}, {"dispersion": expected})
    )
    assert default.coef == explicit.coef
    assert default.rate_ratios().shape == (6, 4)
    assert np.median(default.draws["cv"]) == pytest.approx(default.alpha**0.5)
    assert default.probability("cv", above=default.alpha**0.5) == 0.5
    assert f'dispersion="{expected}"' in " ".join(str(default).split())
    for result in (rf.bayes(formula, data, family="negbin", **QUICK), rf.fit(formula, data, family="negbin")):
        assert not any(name.startswith("log_alpha") for name in result.coef)
        assert get_findings(result)["unequal_dispersion"].remedy.startswith('Try dispersion="~ ')


def test_a_prior_for_cv_keeps_one_dispersion_and_the_warning_names_the_call():
    priors = {"cv": rf.priors.exponential(1)}
    with pytest.warns(rf.RatefitWarning, match='sandwich.*dispersion="~ b"'):
        posterior = rf.bayes("y ~ b", simulate_data(4.0 * pl.col("b") - 4), priors=priors, seed=1)
    assert "cv" in posterior.parameters


def test_one_dispersion_is_kept_where_it_is_right_or_nearly_so():
    results = [
        rf.bayes("y ~ x + b + `my f`", simulate_data(pl.lit(-1.0), 200, seed), **QUICK) for seed in range(30)
    ]
    assert sum("cv" not in result.parameters for result in results) <= 4
    slight = simulate_data(0.2 * pl.col("b") - 1, 40_000)  # significant, but too small to matter
    assert "cv" in rf.bayes("y ~ b", slight, **QUICK | {"draws": 25}).parameters


def test_frequency_weights_select_as_the_expanded_rows_do(tmp_path):
    data = simulate_data(2.0 * pl.col("b") - 2).select("y", "b")
    data.write_parquet(tmp_path / "rows.parquet")
    table = data.group_by("y", "b").len("w").sort("y", "b")
    expected = rf.bayes("y ~ b", data, **QUICK)
    weighted = rf.bayes("y ~ b", table, weights="w", weight_type="frequency", **QUICK)
    assert weighted.coef == pytest.approx(expected.coef, abs=1e-3)
    expected.save(tmp_path / "posterior.json")
    restored = rf.load(tmp_path / "posterior.json").with_data(tmp_path / "rows.parquet")
    assert restored.loo().elpd == pytest.approx(expected.loo().elpd)


def test_excess_zeros_name_the_calls_to_try():
    data = simulate_data(pl.lit(-3.0)).with_columns(pl.col("y") * (pl.int_range(600) % 7 > 1))
    for result in (rf.fit("y ~ x", data), rf.bayes("y ~ x", data, **QUICK)):
        remedy = get_findings(result)["excess_zeros"].remedy
        assert 'zero_inflation="~ 1"' in remedy and 'hurdle="~ 1"' in remedy
    assert "excess_zeros" not in get_findings(rf.bayes("y ~ x", data, zero_inflation="~ 1", **QUICK))


@pytest.mark.parametrize("option", ["zero_inflation", "hurdle"])
def test_adding_a_dispersion_formula_keeps_the_random_effects_of_each_part_once(option):
    formula, texts = read_formula("y ~ b + (1 | site)"), {option: "~ x + (1 + x | site)"}
    first, dispersion = add_parts(formula, texts), {"dispersion": "~ b"}
    extended = add_parts(first, get_part_texts(first) | dispersion)
    assert extended.random == add_parts(formula, texts | dispersion).random
    assert len(extended.random) == 2
