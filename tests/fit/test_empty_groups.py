"""Absorbed groups without events count their exposure at rate zero."""

import pickle

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ratefit as rf


def simulate_panel():
    generator, group = np.random.default_rng(0), np.repeat(np.arange(60), 5)
    x, t = generator.normal(size=300), generator.uniform(0.5, 2, 300)
    columns = {"x": x, "t": t, "g": group, "b": generator.integers(2, size=300)}
    return pl.DataFrame(columns).with_columns(
        y=generator.poisson(0.2 * t * np.exp(0.3 * x)), w=generator.uniform(0.5, 2, 300)
    )


DATA = simulate_panel()
IS_EMPTY = pl.sum("y").over("g") == 0


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("terms", ["x + b", "x * b"])
def test_averages_equal_those_of_dummy_columns(terms, weights):
    absorbed, dummies = (
        rf.fit(f"y ~ {terms} {groups}", DATA, exposure="t", weights=weights, se="model")
        for groups in ("| g", "+ factor(g)")
    )
    assert absorbed.nobs < 250
    group = DATA.filter(~IS_EMPTY)["g"][0]
    for compute_table in (
        lambda fit: fit.adjusted_rates("b"),
        lambda fit: fit.adjusted_rates({"b": [0, 1], "g": [group]}),
        lambda fit: fit.contrast({"b": 1}, {"b": 0}),
    ):
        assert_allclose(compute_table(absorbed)["estimate"], compute_table(dummies)["estimate"], rtol=1e-5)


def test_paper_table_has_the_crude_rates_of_all_rows():
    data = DATA.with_columns(
        f=pl.when(IS_EMPTY & (pl.col("x") > 1)).then(pl.lit("rare")).otherwise(pl.format("b{}", "b"))
    )
    fit = pickle.loads(pickle.dumps(rf.fit("y ~ f | g", data, exposure="t")))
    expected = data.group_by("f").agg(rate=pl.sum("y") / pl.sum("t")).sort("f")["rate"][:2]
    assert_allclose(fit.paper_table()["rate"], expected)


def test_with_data_checks_the_rows_of_empty_groups(tmp_path):
    fit = rf.fit("y ~ x + b | g", DATA, exposure="t")
    fit.save(tmp_path / "fit.json")
    loaded = rf.load(tmp_path / "fit.json")
    assert_allclose(loaded.with_data(DATA.reverse()).adjusted_rates("b"), fit.adjusted_rates("b"))
    edited = [DATA.with_columns(pl.col(name) + IS_EMPTY) for name in "tx"]
    for data in (DATA.filter(~IS_EMPTY), *edited):
        with pytest.raises(rf.RatefitError, match="groups without events"):
            loaded.with_data(data)
