"""The variance inflation that `rates`, `smr` and `standardize` share."""

import io
import warnings

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf
from ratefit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*over twice as wide")

COLUMNS = {"events": "y", "exposure": "t", "by": "g"}
TABLE_COLUMNS = {"events": "events", "exposure": "exposure", "by": "g"}


def simulate_rows(rows_per_group, mean, variance, group_count=2000):
    rng = np.random.default_rng(2)
    t = rng.lognormal(-0.5, 1, rows_per_group * group_count)
    mu = {
        "poisson": mean * t,
        "alpha 0.5": mean * t * rng.gamma(2, 0.5, len(t)),
        "alpha 2": mean * t * rng.gamma(0.5, 2, len(t)),
        "five times": rng.gamma(mean * t / 4, 4),
    }[variance]
    index = np.arange(len(t))
    return pl.DataFrame({"y": rng.poisson(mu), "t": t, "g": index // rows_per_group, "age": index % 4})


def compute_coverage(table, truth):
    return ((table["lower"] <= truth) & (table["upper"] >= truth)).mean()


def compute_widths(table):
    return table["upper"] - table["lower"]


@pytest.mark.parametrize("variance", ["poisson", "alpha 0.5", "alpha 2", "five times"])
@pytest.mark.parametrize("mean", [0.5, 5, 80])
@pytest.mark.parametrize("rows_per_group", [8, 16, 50])
def test_default_limits_cover_and_contain_the_exact_ones(rows_per_group, mean, variance):
    data = simulate_rows(rows_per_group, mean, variance)
    table, exact = rf.rates(data, **COLUMNS), rf.rates(data, **COLUMNS, se="model")
    assert compute_coverage(table, mean) >= 0.93
    assert (table["lower"] <= exact["lower"]).all() and (table["upper"] >= exact["upper"]).all()
    if variance == "poisson":
        assert (compute_widths(table) / compute_widths(exact)).median() < 1.2


@pytest.mark.parametrize("variance", ["poisson", "alpha 0.5", "five times"])
@pytest.mark.parametrize("rows_per_group", [8, 40])
def test_stratified_limits_cover(rows_per_group, variance):
    data, values = simulate_rows(rows_per_group, 5, variance), dict.fromkeys(range(4), 5)
    assert compute_coverage(rf.smr(data, **COLUMNS, strata="age", reference=values), 1) >= 0.93
    assert compute_coverage(rf.standardize(data, **COLUMNS, strata="age", standard=values), 5) >= 0.93


@pytest.mark.parametrize("variance", ["poisson", "alpha 2"])
def test_limits_equal_the_documented_equations(variance):
    data = simulate_rows(60, 5, variance, group_count=1)
    y, t, n = data["y"].to_numpy(), data["t"].to_numpy(), data.height
    h = t / t.sum()
    mu = h * y.sum()
    phi = ((y - mu) ** 2 / (1 + mu)).sum() / (mu * (1 - h) / (1 + mu)).sum()
    j = ((y - mu) / (1 - h)) ** 2 / y.sum()
    df = min(1 / (h @ h), 2 * j.sum() ** 2 / (n * j.var())) * (n - 1) / n
    ratio, df = (phi, n - 1) if variance == "poisson" else (max(phi, j.sum()), max(df, 4))
    k = max(1, ratio * (stats.t.ppf(0.975, df) / stats.norm.ppf(0.975)) ** 2)
    expected = k * stats.gamma.ppf([0.025, 0.975], y.sum() / k + np.arange(2)) / t.sum()
    assert_allclose(rf.rates(data, **COLUMNS)["lower", "upper"].row(0), expected)


@pytest.mark.parametrize("se", ["auto", "model"])
def test_one_stratum_gives_the_crude_limits(se):
    data = simulate_rows(7, 5, "alpha 0.5", group_count=30).with_columns(age=0)
    expected = rf.rates(data, **COLUMNS, se=se)["lower", "upper"]
    assert_allclose(
        rf.smr(data, **COLUMNS, strata="age", reference={0: 1}, se=se)["lower", "upper"], expected
    )
    direct = rf.standardize(data, **COLUMNS, strata="age", standard={0: 1}, se=se)
    assert_allclose(direct["lower", "upper"], expected)


def test_differences_between_strata_are_not_dispersion():
    data = {"y": [10, 10, 900, 900, 50], "t": 1, "age": [0, 0, 1, 1, 2], "g": "a"}
    for function, name in ((rf.smr, "reference"), (rf.standardize, "standard")):
        options = COLUMNS | {"strata": "age", name: {0: 300, 1: 300, 2: 300}}
        assert function(data, **options).equals(function(data, **options, se="model"))


def test_wide_limits_name_the_remedies():
    data = {"y": [10, 900, 50], "t": 1, "age": 0, "g": "a"}
    with pytest.warns(rf.RatefitWarning, match="name those columns in by=.*'y_variance'"):
        rf.rates(data, **COLUMNS)
    with pytest.warns(rf.RatefitWarning, match="add those columns to strata="):
        rf.smr(data, **COLUMNS, strata="age", reference="internal")
    with warnings.catch_warnings(action="error"):
        stated = rf.rates(data | {"y_variance": data["y"]}, **COLUMNS)
    assert stated["lower", "upper"].equals(rf.rates(data, **COLUMNS, se="model")["lower", "upper"])


@pytest.mark.parametrize("variance", [[1, 2, 3], [10, None, 50]])
def test_a_column_that_cannot_be_the_variance_is_ignored(variance):
    data = {"y": [10, 900, 50], "t": 1, "age": 0, "g": "a"}
    for function, options in ((rf.rates, {}), (rf.smr, {"strata": "age", "reference": "internal"})):
        actual = function(data | {"y_variance": variance}, **COLUMNS, **options)
        assert actual.equals(function(data, **COLUMNS, **options))


def simulate_cohort(row_count=3000):
    rng = np.random.default_rng(3)
    age = rng.uniform(30, 90, row_count)
    survival = rng.exponential(30 * np.exp(-0.07 * (age - 50)))
    columns = {"y": 1 * (survival < 8), "t": survival.clip(max=8), "g": rng.integers(0, 2, row_count)}
    return pl.DataFrame(columns | {"age": age, "sex": rng.integers(0, 2, row_count)})


def test_rows_followed_to_their_event_are_not_overdispersed():
    survival = np.random.default_rng(4).exponential(8, 60_000)
    data = {"y": 1 * (survival < 8), "t": survival.clip(max=8), "g": np.arange(60_000) // 300}
    table, exact = rf.rates(data, **COLUMNS), rf.rates(data, **COLUMNS, se="model")
    assert table["dispersion"].mean() == pytest.approx(1, abs=0.02)
    assert (compute_widths(table) / compute_widths(exact)).median() < 1.03


@pytest.mark.parametrize("edges", [[0, 60], range(0, 100, 5)])
def test_a_person_time_table_has_poisson_limits_for_any_bands(edges):
    people = simulate_cohort()
    table = rf.person_time(people, duration="t", event="y", scales={"age": edges}, by=["g", "sex"])
    table = pl.read_csv(io.StringIO(table.write_csv()))
    strata = {"strata": "sex"}
    for function, options in (
        (rf.rates, {}),
        (rf.smr, strata | {"reference": "internal"}),
        (rf.standardize, strata | {"standard": {0: 1, 1: 2}}),
    ):
        expected = function(people, **COLUMNS, **options, se="model")["lower", "upper"]
        assert_allclose(function(table, **TABLE_COLUMNS, **options)["lower", "upper"], expected)


@pytest.mark.filterwarnings("ignore:.*is above 1")
def test_a_person_time_table_states_the_documented_variance_of_recurrent_events():
    people = simulate_rows(200, 5, "alpha 2", group_count=3).with_row_index("id")
    y, share = pl.col("y"), pl.col("t") / pl.col("t").sum()
    sums = people.group_by("g").agg(
        squares=((y - share * y.sum()) ** 2).sum(),
        expected=(share * (1 - share)).sum() * y.sum(),
        cases=(y > 0).sum() * (share * (1 - share)).sum(),
        events=y.sum(),
    )
    squares, expected, cases, events = sums.sort("g").drop("g").to_numpy().T
    ratios = (cases * squares / expected + 5 * squares.sum() / expected.sum()) / (cases + 5)
    variances = events * ratios * (stats.t.ppf(0.975, cases.sum() / 2) / stats.norm.ppf(0.975)) ** 2
    table = rf.person_time(people, duration="t", event="y", scales={"age": [0, 2, 4]}, by="g")
    assert_allclose(table.group_by("g").sum().sort("g")["events_variance"], variances)
    by_person = rf.person_time(people, duration="t", event="y", by=["g", "id"])
    expected = rf.rates(people, **COLUMNS)["lower", "upper"]
    assert_allclose(rf.rates(by_person, **TABLE_COLUMNS)["lower", "upper"], expected)


@pytest.mark.parametrize("command", [["rates"], ["smr", "--strata=sex", "--reference=internal"]])
def test_the_variance_survives_the_pipe(command):
    def run_command(arguments, text):
        return CliRunner().invoke(main, [*arguments, "-", "--format=csv"], input=text).stdout

    split = ["person-time", "--duration=t", "--event=y", "--scales=age=0:90:10", "--by=sex"]
    table = run_command(split, simulate_cohort().write_csv())
    arguments = [*command, "--events=events", "--exposure=exposure"]
    actual, expected = (
        pl.read_csv(run_command([*arguments, f"--se={se}"], table).encode()) for se in ("auto", "model")
    )
    assert_allclose(actual["lower", "upper"], expected["lower", "upper"])
