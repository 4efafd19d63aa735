import tracemalloc
from collections import Counter
from fractions import Fraction
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import ratefit as rf
from ratefit.epidemiology import splitting

TEST_DIRECTORY = Path(__file__).parent
PEOPLE = {"age": [58.0, 61, 45], "t": [4.0, 2, 1], "d": [1, 0, 1], "sex": ["F", "M", "F"]}


def split_people(change=None, **options):
    options = {"duration": "t", "event": "d", "scales": {"age": [40, 60]}} | options
    return rf.person_time(PEOPLE | (change or {}), **options)


def test_agrees_with_pyears():
    scales = {"age": [30, 50, 65, 80], "year": [1980, 1995, 2005], "since_entry": [0, 2.5]}
    table = rf.person_time(
        TEST_DIRECTORY / "cohort.csv", duration="years", event="died", scales=scales, by="sex"
    )
    expected = (
        pl.read_csv(TEST_DIRECTORY / "pyears.csv").sort(*scales, "sex").with_columns(events_variance="events")
    )
    assert_frame_equal(table, expected.select(table.columns), rel_tol=1e-12)


def compute_exact_cells(people, edges):
    """Split each person separately, in rational arithmetic."""
    events, exposure = Counter(), Counter()
    for starts, duration, event, group in people:
        scales = list(zip(starts, edges, strict=False))
        cuts = {
            edge - start
            for start, scale_edges in scales
            for edge in scale_edges
            if 0 < edge - start < duration
        }
        for begin, end in pairwise(sorted({0, duration, *cuts})):
            cell = (
                *(float(max(e for e in scale_edges if e <= start + begin)) for start, scale_edges in scales),
                group,
            )
            exposure[cell] += end - begin
        events[cell] += event
    return [
        (*cell, events[cell], pytest.approx(float(exposure[cell]), abs=1e-11), events[cell])
        for cell in sorted(exposure)
    ]


def generate_tenths(minimum):
    """Not exact in binary, and few enough that exits and edges often coincide."""
    return st.integers(minimum, 25).map(lambda n: Fraction(n, 10))


@given(
    people=st.lists(
        st.tuples(
            st.tuples(*[generate_tenths(0)] * 3), generate_tenths(1), st.integers(0, 1), st.sampled_from("ab")
        ),
        min_size=1,
    ),
    edges=st.lists(st.sets(generate_tenths(1)).map(lambda inner: [0, *sorted(inner)]), max_size=3),
    origin=st.sampled_from([0, -3, 1990]),
)
def test_every_cell_holds_its_exact_totals(people, edges, origin):
    people = [([start + origin for start in starts], *rest) for starts, *rest in people]
    edges = [[edge + origin for edge in scale_edges] for scale_edges in edges]
    rows = [(*map(float, starts), float(t), d, group) for starts, t, d, group in people]
    data = pl.DataFrame(rows, schema=list("xyztdg"), orient="row")
    table = rf.person_time(
        data, duration="t", event="d", scales=dict(zip("xyz", edges, strict=False)), by="g"
    )
    assert table.rows() == compute_exact_cells(people, edges)
    assert table["events"].sum() == data["d"].sum()
    assert table["exposure"].sum() == pytest.approx(data["t"].sum(), rel=1e-12)


def simulate_cohort(row_count):
    rng = np.random.default_rng(1)
    columns = {
        "age": rng.uniform(0, 80, row_count),
        "t": rng.exponential(10, row_count),
        "d": rng.integers(0, 2, row_count),
    }
    return pl.DataFrame(columns).with_row_index("id")


def test_each_person_keeps_their_totals_across_blocks():
    data = simulate_cohort(3 * splitting.BLOCK_ROWS + 1)
    table = rf.person_time(data, duration="t", event="d", scales={"age": range(0, 100, 2)}, by="id")
    totals = table.group_by("id").sum().sort("id")
    assert totals["events"].equals(data["d"])
    np.testing.assert_allclose(totals["exposure"], data["t"], rtol=1e-12)


def test_memory_does_not_grow_with_the_split_rows():
    data = simulate_cohort(20_000)  # 8 million pieces, which would take 128 MB
    tracemalloc.start()
    rf.person_time(data, duration="t", event="d", scales={"age": np.arange(0, 100, 0.025)})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_an_event_on_an_edge_is_in_the_band_that_ends_there():
    assert split_people({"age": [58, 60, 45], "t": [2, 2, 1]}).rows() == [(40, 2, 3.0, 2), (60, 0, 2.0, 0)]


def test_groups_keep_their_order():
    assert split_people({"sex": ["10-14", "5-9", "<5"]}, scales=None, by="sex")["sex"].to_list() == [
        "<5",
        "5-9",
        "10-14",
    ]
    declared = pl.Series(PEOPLE["sex"], dtype=pl.Enum(["M", "X", "F"]))
    assert split_people({"sex": declared}, scales=None, by="sex")["sex"].equals(
        declared[1:], check_dtypes=True
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"t": [4, 2, 0]}, "no follow-up in row 3"),
        ({"d": [0, 2, 1]}, "'d' is above 1 in row 2"),
        ({"sex": ["F", None, "F"]}, "'sex' is missing in row 2"),
    ],
)
def test_rows_with_findings_are_counted(change, message):
    with pytest.warns(rf.RatefitWarning, match=message):
        table = split_people(change, by="sex")
    assert table["events"].sum() == sum((PEOPLE | change)["d"])
    assert table["exposure"].sum() == sum((PEOPLE | change)["t"])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"t": [4, -1, -2]}, {}, "'t' is negative in rows 2, 3"),
        ({"t": [4, None, 1]}, {}, "'t' is missing in row 2"),
        ({"age": [np.inf, 50, 50]}, {}, "'age' is infinite in row 1"),
        ({"age": ["58", "61", "90+"]}, {}, "'age'.*row 3"),
        ({"d": [0.5, 0, 1]}, {}, "'d' is not a whole number.*row 1"),
        ({"d": [1, 2, 1]}, {}, "'d' has only the values 1 and 2"),
        ({"d": [2, 2, 2]}, {}, "'d' has only the values 1 and 2"),
        ({"sex": ["F", "M", "f"]}, {"by": "sex"}, "differ only in letter case"),
        ({"events_variance": 1}, {"by": "events_variance"}, "two columns named"),
        ({"age": [58, 61, 39.9]}, {}, "below the first band of 'age'.*row 3"),
        ({"t": [1, 0, 1], "d": [0, 1, 0]}, {}, "no follow-up.*row 2"),
        ({"t": [0, 0, 0]}, {}, "no follow-up.*rows 1, 3"),
        ({name: [] for name in PEOPLE}, {}, "no rows"),
        ({}, {"scales": {"age": [60, 40]}}, "increasing"),
        ({}, {"scales": {"age": 5}}, "increasing"),
        ({}, {"scales": {"age": range(10**12)}}, "10,000"),
        ({}, {"scales": {"agee": [0]}}, "Did you mean 'age'"),
        ({}, {"by": "age"}, "two columns named 'age'"),
        ({}, {"entry": "t"}, "either as duration="),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(rf.RatefitError, match=message):
        split_people(change, **options)


def test_too_many_cells(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_CELLS", 1)
    with pytest.raises(rf.RatefitError, match="wider bands"):
        split_people()
