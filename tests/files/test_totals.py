"""Rows that total other rows are dropped or refused, from every source and in every call."""

import io
import json
from itertools import combinations, product

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main
from ratefit.data.files import reading
from ratefit.data.totals import find_totals

pytestmark = pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
DIMENSIONS = ["year", "sex", "age"]


def simulate_table(years=range(2010, 2015), seed=0):
    frame = pl.DataFrame(list(product(map(str, years), "FM", ["0", "40", "60"])), DIMENSIONS, orient="row")
    rng = np.random.default_rng(seed)
    population = rng.integers(20_000, 90_000, frame.height)
    return frame.with_columns(y=rng.poisson(population / 1000), t=population)


def add_margins(frame, margins, label):
    """Append the sums over each tuple of columns in `margins`, with `label` in those columns."""
    sums = [
        frame.with_columns(pl.lit(label, pl.String).alias(name) for name in margin)
        .group_by(DIMENSIONS, maintain_order=True)
        .sum()
        for margin in margins
    ]
    return pl.concat([frame, *sums])


def count_events(data):
    return rf.rates(data, events="y", exposure="t")["events"][0]


def parse_rows(text):
    return rf.read(io.BytesIO(f"g,y,t\n{text}".encode()))


TABLE = simulate_table()
EXPECTED = TABLE["y"].sum()
BY_SEX = add_margins(TABLE, [["sex"]], "Male and female")
CROSSED = add_margins(TABLE, [c for size in (1, 2, 3) for c in combinations(DIMENSIONS, size)], "T")
NESTED = add_margins(TABLE, [DIMENSIONS[2:], DIMENSIONS[1:], DIMENSIONS], None).sort(
    DIMENSIONS, nulls_last=True
)
LAYOUTS = {
    "one level": BY_SEX,
    "sorted by level": BY_SEX.sort("sex", "y"),
    "crossed": CROSSED,
    "crossed and shuffled": CROSSED.sample(fraction=1, shuffle=True, seed=1),
    "nested": NESTED,
    "with notes, codes and rates": NESTED.select(
        pl.when(pl.col("age").is_null()).then(pl.lit("Total")).alias("notes"),
        pl.all(),
        sex_code=pl.col("sex").str.to_lowercase(),
        rate=pl.col("y") / pl.col("t"),
    ),
    "rounded exposure": BY_SEX.with_columns(t=(pl.col("t") / 100).round() * 100),
    "grand total": add_margins(TABLE, [DIMENSIONS], "Norge"),
    "in one year only": pl.concat([TABLE, BY_SEX.filter(year="2011", sex="Male and female")]).sort(
        "year", "age", "sex"
    ),
    "named subtotals": add_margins(TABLE, [["sex", "age"]], "")
    .sort(DIMENSIONS)
    .select("y", "t", area=pl.int_range(pl.len()).cast(pl.String) + "x"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_totals_are_dropped_from_every_source(tmp_path, layout):
    frame = LAYOUTS[layout]
    frame.write_csv(tmp_path / "a.csv")
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_excel(tmp_path / "a.xlsx")
    frame.to_pandas().to_stata(tmp_path / "a.dta", write_index=False)
    paths = list(tmp_path.iterdir())
    in_memory = [frame, frame.lazy(), frame.to_pandas(), frame.to_arrow(), frame.to_dict(as_series=False)]
    for source in [*paths, *map(rf.read, paths), *in_memory]:
        with pytest.warns(rf.RatefitWarning, match=f"Left out {frame.height - TABLE.height} rows? whose"):
            assert count_events(source) == EXPECTED


CALLS = {
    "fit": lambda data: list(rf.fit("y ~ year", data, exposure="t").coef.values()),
    "offset": lambda data: list(rf.fit("y ~ factor(age) + offset(log(t))", data).coef.values()),
    "no exposure": lambda data: list(rf.fit("y ~ sex", data).coef.values()),
    "smr": lambda data: rf.smr(data, events="y", exposure="t", strata="age", reference="internal").row(0),
    "standardize": lambda data: rf.standardize(
        data, events="y", exposure="t", strata="age", standard={0: 3, 40: 2, 60: 1}
    ).row(0),
}


@pytest.mark.parametrize("call", CALLS)
def test_every_call_gives_the_result_without_totals(tmp_path, call):
    TABLE.write_csv(tmp_path / "expected.csv")
    CROSSED.write_csv(tmp_path / "actual.csv")
    assert CALLS[call](tmp_path / "actual.csv") == pytest.approx(CALLS[call](tmp_path / "expected.csv"))


def test_person_time_drops_a_grand_total():
    data = parse_rows("a,1,2.5\nb,0,3.25\nc,1,1.5\nd,1,7\nTotal,3,14.25\n")
    assert rf.person_time(data, duration="t", event="y").row(0)[:2] == (3, 14.25)


@pytest.mark.parametrize("command", ["rates", "smr --strata age --reference internal"])
def test_commands_check_unused_columns_of_standard_input(command):
    arguments = [*command.split(), "-", "--events", "y", "--exposure", "t", "--format", "json"]
    output = CliRunner().invoke(main, arguments, input=BY_SEX.write_csv()).stdout
    assert "dropped_totals" in output
    assert f": {EXPECTED}," in json.dumps(json.loads(output))


def test_a_level_is_dropped_although_some_parts_are_suppressed():
    frame = BY_SEX[2:]
    assert count_events(frame) == TABLE[2:]["y"].sum()


def test_a_long_table_is_checked():
    table = simulate_table(range(4000))
    assert count_events(add_margins(table, [["sex"]], "T")) == table["y"].sum()


def test_streams_and_dask_frames_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGE_BYTES", 10)
    monkeypatch.setattr(reading, "BATCH_ROWS", 15)
    for frame in (BY_SEX.sort("year", "age"), LAYOUTS["grand total"]):
        frame.write_csv(tmp_path / "a.csv")
        for source in (tmp_path / "a.csv", dd.from_pandas(frame.to_pandas(), npartitions=2)):
            with pytest.raises(rf.RatefitError, match="totals of other rows"):
                count_events(source)


@pytest.mark.parametrize(
    "rows",
    [
        "placebo,20,200\nlow,12,100\nhigh,8,100\n",
        "a,12,100.5\nb,7,80\nc,30,410.25\nGRAND TOTAL:,52,600\n",  # a part is suppressed
    ],
)
def test_is_total_settles_an_ambiguous_table(rows):
    frame = parse_rows(rows)
    with pytest.raises(rf.RatefitError, match=r"totals of other rows in row \d.*is_total"):
        count_events(frame)
    assert count_events(frame.with_columns(is_total=0)) == frame["y"].sum()
    assert (
        count_events(frame.with_columns(is_total=pl.col("y") == pl.max("y"))) == frame["y"].sort()[:-1].sum()
    )


@pytest.mark.parametrize(
    "rows",
    [
        "a,8,101.5\nb,12,130.2\nc,9,98.1\nd,14,160.7\ne,11,120.4\nf,54,700.9\n",
        "a,8,100\nb,12,130\nc,31,230\n",
        "a,1,10\nb,2,20\nc,3,30\n",
        "a,10,100\nb,20,200\nc,30,300\n" * 20,
        "a,0,5\nb,100,5\nc,0,5\nd,0,5\ne,0,5\nf,100,5\n",
        "Partial,3,10\nTotal,5,12\nPartial,4,11\nTotal,9,21\n",
        "None,30,100\nPartial,20,80\nTotal,5,12\n",
        "Neither,0,11\nA,50,12\nB,0,14\nBoth,50,9\n" * 5,
        "a,12,100.5\nb,7,80\nc,30,410.25\nTotal hip replacement,60,700\n",
    ],
)
def test_ordinary_rows_are_kept(rows):
    frame = parse_rows(rows)
    assert count_events(frame) == frame["y"].sum()


@pytest.mark.parametrize("decimals", [0, 1, None])
def test_simulated_tables_have_no_totals(decimals):
    rng = np.random.default_rng(decimals or 7)
    for row_count in np.geomspace(4, 2000, 150).astype(int):
        exposure = rng.lognormal(3, 1, row_count).round(decimals or 0) + 1
        events = rng.poisson(exposure * rng.choice([0.02, 0.2, 2])).astype(float)
        labels = pl.DataFrame({"id": range(row_count), "g": rng.integers(0, 3, row_count)})
        assert not find_totals(events, None if decimals is None else exposure, labels).is_total.any()


@pytest.mark.parametrize("columns", [["y", "t", "sex", "age"], ["sex", "age", "y", "t"]])
def test_the_order_of_the_columns_does_not_matter(columns):
    table = simulate_table([2010])
    assert count_events(add_margins(table, [["sex"]], "Persons ").select(columns)) == table["y"].sum()
    assert count_events(add_margins(table, [["age"]], "X").select(columns).to_pandas()) == table["y"].sum()


@pytest.mark.parametrize("label", ["T", "All ages", "Total"])
@pytest.mark.parametrize(
    "rows",
    [
        "a,,63659\nb,172,45591\nc,431,20111\n{},607,129361\n",
        "a,1381,10545\nb,891,6653\nc,553,4167\nd,326,1994\nN,2272,17198\nS,879,6161\n{},3151,23359\n",
    ],
    ids=["suppressed", "tiers"],
)
def test_an_incomplete_or_tiered_total_is_refused(rows, label):
    with pytest.raises(rf.RatefitError, match="totals of other rows"):
        count_events(parse_rows(rows.format(label)))
