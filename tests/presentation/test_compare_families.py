"""AIC, LOO and likelihood-ratio tests across families, parts and latent terms."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from scipy import stats

import ratefit as rf

NEGBIN, INFLATED = {"family": "negbin"}, {"zero_inflation": "~ 1"}


@cache
def make_data():
    random, index = np.random.default_rng(4), np.arange(480)
    x, z, g = random.normal(size=480), random.normal(size=480), index // 12
    mean = np.exp(1.5 + 0.3 * x)
    effects = random.normal(0, 0.3, 40)[g] + random.normal(0, 0.15, 40)[g] * x
    counts = random.poisson(mean * random.gamma(4, 0.25, 480))
    columns = {"y": counts * (random.random(480) > 0.1), "grouped": random.poisson(mean * np.exp(effects))}
    columns |= {
        "plain": random.poisson(mean),
        "skewed": random.poisson(mean * np.exp(1.2 * random.standard_t(5, 480))),
    }
    return pl.DataFrame(columns | {"x": x, "z": z, "g": g, "time": index % 12, "dose": index % 3})


def fit_model(options):
    options = dict(options)
    return rf.fit(options.pop("formula", "y ~ x"), make_data(), **options)


def get_row(table, statistic):
    return table.filter(pl.col("term").is_null(), statistic=statistic).row(0)[2:]


@pytest.mark.parametrize(
    ("small", "large", "dfs"),
    [
        ({}, {"family": "negbin1"}, (0, 1)),
        ({"formula": "skewed ~ x"}, {"formula": "skewed ~ x"} | NEGBIN, (0, 1)),
        ({}, NEGBIN | {"dispersion": "~ 1"}, (0, 1)),
        (NEGBIN, NEGBIN | INFLATED, (0, 1)),
        (INFLATED, NEGBIN | INFLATED, (0, 1)),
        ({"hurdle": "~ z"}, NEGBIN | {"hurdle": "~ z"}, (0, 1)),
        (NEGBIN, NEGBIN | INFLATED | {"formula": "y ~ x + z"}, (1, 2)),
        (NEGBIN | INFLATED, NEGBIN | {"zero_inflation": "~ x + z"}, (2,)),
        (NEGBIN | {"hurdle": "~ dose"}, NEGBIN | {"hurdle": "~ factor(dose)"}, (1,)),
        (NEGBIN, NEGBIN | {"dispersion": "~ z + dose"}, (2,)),
        ({"formula": "grouped ~ x + (1 | g)"}, {"formula": "grouped ~ x + (1 + x | g)"}, (1, 2)),
        ({"formula": "grouped ~ x + (1 + x || g)"}, {"formula": "grouped ~ x + (1 + x | g)"}, (1,)),
    ],
)
def test_reference_distribution(small, large, dfs):
    fits = fit_model(small), fit_model(large)
    statistic = 2 * (fits[1].loglik - fits[0].loglik)
    expected = [statistic, max(dfs), np.mean([stats.chi2.sf(statistic, df) if df else 0 for df in dfs])]
    for ordered in (fits, fits[::-1]):
        table = rf.compare(*ordered)
        actual = [get_row(table, name)[1] for name in ("lr_statistic", "lr_df", "lr_p")]
        assert actual == pytest.approx(expected, rel=1e-9, abs=0), get_row(table, "lr_p")


@pytest.mark.parametrize(
    ("small", "large", "reason"),
    [
        (NEGBIN, {"family": "negbin1", "formula": "y ~ x + z"}, "special case"),
        (NEGBIN, NEGBIN | {"hurdle": "~ 1"}, "special case"),
        (NEGBIN | INFLATED, NEGBIN | {"hurdle": "~ z"}, "special case"),
        (NEGBIN | {"zero_inflation": "~ x"}, NEGBIN | {"zero_inflation": "~ z + dose"}, "special case"),
        (
            NEGBIN | {"zero_inflation": "~ z"},
            NEGBIN | INFLATED | {"formula": "y ~ x + z + dose"},
            "special case",
        ),
        (NEGBIN, NEGBIN | {"dispersion": "~ 0 + x + z"}, "special case"),
        (NEGBIN, NEGBIN | {"zero_inflation": "~ z"}, 'zero_inflation="~ 1" first'),
        ({}, NEGBIN | {"dispersion": "~ z"}, 'dispersion="~ 1" first'),
        ({}, NEGBIN | INFLATED, "one at a time"),
        ({}, INFLATED, "overdispersed"),
        ({"formula": "grouped ~ x"}, {"formula": "grouped ~ x + ar1(time | g)"}, "no meaning"),
    ],
)
def test_an_invalid_test_is_withheld(small, large, reason):
    table = rf.compare(fit_model(small), fit_model(large))
    *values, note = get_row(table, "lr_p")
    assert values == [None, None] and reason in note
    assert min(get_row(table, "aic_diff")[:2]) == 0


def test_terms_of_a_vanished_part_are_not_tested():
    data = {"y": [1, 2, 3, 2, 0, 2, 1, 3] * 10, "z": [0, 0, 0, 1, 1] * 16}
    fits = [rf.fit("y ~ 1", data, zero_inflation=terms) for terms in ("~ 1", "~ z")]
    table = rf.compare(fits)
    assert table.columns[2:4] == ["zero_inflation ~ 1", "zero_inflation ~ z"]
    assert "no meaning" in get_row(table, "lr_p")[2]


def test_the_boundary_test_for_inflation_keeps_its_level():
    random, p_values = np.random.default_rng(0), []
    for _ in range(60):
        data = {"y": random.poisson(1.5, 300)}
        p_values.append(
            get_row(rf.compare(rf.fit("y ~ 1", data), rf.fit("y ~ 1", data, **INFLATED)), "lr_p")[1]
        )
    p_values = np.array([p for p in p_values if p is not None])
    assert len(p_values) > 55
    assert 0.35 < (p_values == 1).mean() < 0.65
    assert stats.kstest(2 * p_values[p_values < 1], "uniform").pvalue > 0.01


def test_aic_and_loo_rank_the_families_alike():
    models = {"poisson": {"family": "poisson"}, "negbin": NEGBIN, "inflated": NEGBIN | INFLATED}
    aic = get_row(rf.compare({name: fit_model(options) for name, options in models.items()}), "aic_diff")[:3]
    with pytest.warns(rf.RatefitWarning):
        posteriors = {
            name: rf.bayes("y ~ x", make_data(), seed=1, **options) for name, options in models.items()
        }
    elpd = get_row(rf.compare(posteriors), "elpd_diff")[:3]
    assert aic[0] > aic[1] > aic[2] == 0
    assert -2 * np.array(elpd) == pytest.approx(aic, rel=0.03, abs=2)
