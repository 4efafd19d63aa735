import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import ratefit as rf
from ratefit.cli import main
from ratefit.data import sources

pytestmark = pytest.mark.filterwarnings("ignore:.*over twice as wide")


def tabulate_rates(data, by=None, **options):
    return rf.rates(data, events="y", exposure="t", by=by, **options)


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(1), 600
    t = rng.lognormal(size=n)
    return pl.DataFrame(
        {
            "y": rng.poisson(3 * t * rng.gamma(2, 0.5, n)),
            "t": t,
            "age": np.repeat(["10-14", "5-9", "<5"], n // 3),
            "dose (mg, daily)": rng.choice([0.5, 2, 10], n),
            "x": rng.normal(size=n),
            "w": rng.integers(1, 4, n),
        }
    )


def test_each_cell_against_its_own_rows(rows):
    table = tabulate_rates(rows, ["age", "dose (mg, daily)"], per=100, se="model", level=0.9)
    assert table[:, :2].rows() == [(a, d) for a in ("<5", "5-9", "10-14") for d in (0.5, 2, 10)]
    for age, dose, *actual in table.rows():
        y, t = rows.filter(pl.col("age") == age, pl.col("dose (mg, daily)") == dose)["y", "t"].to_numpy().T
        limits = stats.chi2.ppf([0.05, 0.95], [2 * y.sum(), 2 * y.sum() + 2]) / 2
        mu = t * y.sum() / t.sum()
        dispersion = ((y - mu) ** 2 / (1 + mu)).sum() / (mu * (1 - t / t.sum()) / (1 + mu)).sum()
        crude = 100 * np.r_[y.sum(), limits] / t.sum()
        moments = [np.mean(100 * y / t), np.var(100 * y / t, ddof=1), dispersion]
        assert_allclose(actual, [y.sum(), t.sum(), *crude, len(y), *moments], rtol=1e-9)


def test_reflux_by_bands(shared_data):
    by = ["bands(bmi, c(24.7, 27.7, 32.4))", "esop"]
    table = rf.rates(shared_data("reflux.csv"), events="totalmins4", exposure="totalmins", by=by)
    assert table.columns[:2] == by
    assert_allclose(table["mean_rate"][[0, -1]], [0.061755, 0.126317], atol=5e-7)
    assert_allclose(table["var_rate"][[0, -1]], [0.00157239, 0.00345687], atol=5e-9)


def test_single_rows_have_exact_limits_when_nothing_shows_dispersion():
    data = {"y": [0, 7], "t": [10, 20], "g": ["a", "b"]}
    table = tabulate_rates(data, "g")
    assert_frame_equal(table, tabulate_rates(data, "g", se="model"))
    assert table.row(0)[3:6] == pytest.approx((0, 0, -np.log(0.025) / 10))
    assert table["dispersion"].null_count() == table["var_rate"].null_count() == 2


def test_small_cells_have_at_least_the_pooled_dispersion(rows):
    small = pl.DataFrame({"y": [40, 0, 0, 20, 20], "t": [9.0, 5, 5, 6, 6], "g": list("abbcc")})
    data = pl.concat([small, rows.select("y", "t", g=pl.lit("d"))])
    table, exact = tabulate_rates(data, "g"), tabulate_rates(data, "g", se="model")
    widening = ((table["upper"] - table["lower"]) / (exact["upper"] - exact["lower"]))[:3]
    dispersion = table["dispersion"][3]
    assert dispersion > 2
    assert widening.is_between(0.99 * dispersion**0.5, dispersion).all()


def test_variances_keep_their_digits():
    table = tabulate_rates({"y": [10**12, 10**12 + 1, 10**12 + 2], "t": 1})
    assert table["var_rate"][0] == pytest.approx(1)


@pytest.mark.parametrize("source_kind", ["threads", "spooled", "dask"])
def test_partitions_give_the_same_table(rows, source_kind, monkeypatch):
    rows = rows.with_columns(y=pl.when(pl.int_range(pl.len()) >= 160).then("y"))  # empties some partitions
    by = ["age", "bands(x, 3)"]
    with pytest.warns(rf.RatefitWarning, match="160 rows"):
        expected = tabulate_rates(rows, by)
        monkeypatch.setattr(sources, "PART_ROWS", 70)
        monkeypatch.setattr(sources, "LOADED_ROWS", 10)
        data = {"threads": rows, "spooled": rows.lazy(), "dask": dd.from_pandas(rows.to_pandas(), 4)}[
            source_kind
        ]
        assert_frame_equal(tabulate_rates(data, by), expected, rel_tol=1e-11)


def test_only_cells_that_occur_are_made():
    ids = np.arange(6000)
    table = tabulate_rates({"y": ids, "t": 1, **dict.fromkeys("abcdef", ids[::-1])}, list("abcdef"))
    assert table["a"].to_list() == ids.tolist() == table["events"].to_list()[::-1]


def test_a_declared_order_and_a_reference_are_kept():
    data = pd.DataFrame({"y": 1, "t": 1, "g": pd.Categorical(["high", "low"], ["low", "mid", "high"])})
    assert tabulate_rates(data, "g")["g"].dtype == pl.Enum(["low", "high"])
    assert tabulate_rates(data, "g")["g"].to_list() == ["low", "high"]
    assert tabulate_rates(data, "factor(g, ref='high')")["g"].to_list() == ["high", "low"]


def test_a_heading_that_looks_like_an_expression(rows):
    fine = tabulate_rates(rows, ["bands(x, 3)", "age"])
    pooled = rf.rates(fine, events="events", exposure="exposure", by="bands(x, 3)")
    assert_frame_equal(pooled[:, :4], tabulate_rates(rows, "bands(x, 3)")[:, :4])


def test_a_by_column_named_as_a_result_column():
    table = tabulate_rates({"y": [1, 2], "t": 1, "rate": ["a", "b"]}, "rate")
    assert table["rate_", "rate"].rows() == [("a", 1), ("b", 2)]


def test_dropped_rows_are_reported():
    with pytest.warns(rf.RatefitWarning) as caught:
        table = tabulate_rates({"y": [1, 2, 0, 4], "t": [1, 1, 0, 2], "g": ["a", None, "b", "a"]}, "g")
    assert table["g", "events", "rows"].rows() == [("a", 5, 2)]
    codes = [warning.message.args[0].code for warning in caught]
    assert codes == ["dropped_missing", "dropped_no_exposure", "vanished_level"]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"y": [1, -1]}, {}, "negative"),
        ({"t": [1, 0]}, {}, "exposure 't' is zero"),
        ({"sex": ["m", "M"]}, {"by": "sex"}, r"factor\(sex\)"),
        ({}, {"by": "sexe"}, "Did you mean 'sex'"),
        ({}, {"by": "bands(t)"}, "breaks is missing"),
        ({}, {"by": "bands(sex, 2)"}, "must hold numbers"),
        ({}, {"by": "bands(t, 2) + sex"}, "in a list"),
        ({}, {"by": [1, 2]}, "name of a column"),
        ({}, {"se": "HC3"}, "auto, model"),
        ({}, {"per": 0}, "per"),
        ({}, {"level": 95}, "level"),
    ],
)
def test_refusals(change, options, words):
    with pytest.raises(rf.RatefitError, match=words):
        tabulate_rates({"y": [1, 2], "t": [1, 2], "sex": ["f", "m"]} | change, **options)


def run_command(*arguments, stdin):
    arguments = ["rates", "-", "--events", "y", "--exposure", "t", *arguments]
    return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)


@pytest.mark.parametrize("dose", ["dose (mg, daily)", '"dose (mg, daily)"'])
def test_command_gives_the_librarys_table(rows, dose):
    options = ["--by", f"bands(x, c(0, 1)), {dose}", "--by", "age", "--per", "10", "--format", "json"]
    printed = json.loads(run_command(*options, stdin=rows.write_csv()).stdout)
    table = tabulate_rates(rows, ["bands(x, c(0, 1))", "dose (mg, daily)", "age"], per=10)
    assert_frame_equal(pl.DataFrame(printed["table"]), table, rel_tol=1e-12)
    assert printed["nobs"] == rows.height


def test_command_notes_and_refusals():
    assert "Note: Left out 1 row" in run_command(stdin="y,t\n1,2\n,3\n4,5\n").stdout
    refused = run_command(stdin="y,t\n1,2\n3,-1\n")
    assert (refused.exit_code, refused.stdout) == (2, "")
    assert "row 2" in refused.stderr
