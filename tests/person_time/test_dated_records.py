from collections import Counter
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ratefit as rf
from ratefit.data.dates import to_days

DAY = (date(2001, 3, 25) - date(1970, 1, 1)).days
DATES = {"entry": "entry", "exit": "exit", "birth": "birth", "event": "d"}


def parse_days(*values, order=None):
    return to_days(pl.Series("seen", values), order)[0].tolist()


@pytest.mark.parametrize(
    "value",
    [
        *["2001-03-25", "2001/3/25", " 2001.03.25 ", "20010325", "2001-03-25T00:00:00Z", "25/03/2001"],
        *["25.3.2001", "3/25/2001", "3/25/2001 12:00 AM", "25mar2001", "25-Mar-2001", "25th March 2001"],
        *["March 25, 2001", 20010325, 20010325.0, date(2001, 3, 25), datetime(2001, 3, 25)],
    ],
)
def test_forms(value):
    assert parse_days(value) == [DAY]


@pytest.mark.parametrize(
    "value",
    [
        "2001-03-25 18:00",
        "25/3/2001 6:00:00 pm",
        "2001-03-25T12:30-05:30",
        datetime(2001, 3, 25, 18, tzinfo=UTC),
    ],
)
def test_times(value):
    assert parse_days(value) == [DAY + 0.75]


@pytest.mark.parametrize("value", [36975, 36975.0, "36975"])
def test_spreadsheet_days_are_read_and_reported(value):
    values, (finding,) = to_days(pl.Series("seen", [value]))
    assert values.tolist() == [DAY]
    assert "2001-03-25" in finding.message


def test_the_order_comes_from_the_column_or_the_option():
    assert parse_days("01/04/2001", "25/03/2001") == parse_days("04/01/2001", "03/25/2001") == [DAY + 7, DAY]
    assert (
        parse_days("01/04/2001", order="day-first")
        == parse_days("04/01/2001", order="month-first")
        == [DAY + 7]
    )
    assert parse_days("04/04/2001") == [DAY + 10]


@pytest.mark.parametrize(
    ("values", "order", "message"),
    [
        (["2001-03-25", "01/02/2003"], None, "'seen' could be day-first or month-first.*row 2.*date_order"),
        (["25/03/2001", "03/25/2001"], None, "day-first dates in row 1.*month-first dates in row 2"),
        (["25/03/2001"], "month-first", "row 1.*month-first"),
        (["2001-03-25", "2001-02-29"], None, "row 2 .'2001-02-29'"),
        (["25/03/01"], None, "four-digit years"),
        (["2001-03-25", "alive"], None, "row 2"),
        (["9999-12-31"], None, "outside the years"),
        ([1995.5, 2001.0], None, "look like years"),
        ([-400, 9000], None, "row 1"),
        ([True], None, "must hold dates"),
        (["2001-03-25"], "dmy", "day-first, month-first"),
    ],
)
def test_unreadable_dates(values, order, message):
    with pytest.raises(rf.RatefitError, match=message):
        parse_days(*values, order=order)


def count_completed_years(origin, day):
    return day.year - origin.year - ((day.month, day.day) < (origin.month, origin.day))


@given(
    st.lists(
        st.tuples(st.dates(date(1890, 1, 1), date(2010, 1, 1)), st.integers(0, 30_000), st.integers(1, 1500)),
        min_size=1,
        max_size=4,
    )
)
@example([(date(1896, 2, 29), 0, 3000), (date(1999, 1, 1), 0, 365), (date(1999, 3, 1), 365, 1)])
def test_each_day_falls_in_its_calendar_cell(people):
    records, events, exposure = [], Counter(), Counter()
    for birth, entry_age_days, length in people:
        entry = birth + timedelta(entry_age_days)
        records.append({"birth": birth, "entry": entry, "exit": entry + timedelta(length), "d": 1})
        for day in (entry + timedelta(n) for n in range(length)):
            cell = (count_completed_years(birth, day), day.year, count_completed_years(entry, day))
            exposure[cell] += 1
        events[cell] += 1
    scales = {"age": range(100), "period": range(1890, 2100), "since_entry": range(10)}
    table = rf.person_time(pl.DataFrame(records), **DATES, scales=scales)
    assert table.rows() == [
        (*cell, events[cell], exposure[cell] / 365.25, events[cell]) for cell in sorted(exposure)
    ]


PERSON = {"birth": "1950-01-01", "entry": "2000-01-01", "exit": "2001-01-01", "d": 1}


def test_parts_of_years_and_scales_from_columns():
    table = rf.person_time(
        PERSON | {"employed": 4.25}, **DATES, scales={"period": [2000, 2000.5], "employed": [0, 5]}
    )
    assert table.drop("exposure", "events_variance").rows() == [(2000, 0, 0), (2000.5, 0, 0), (2000.5, 5, 1)]
    assert (table["exposure"] * 365.25).cum_sum().to_list() == pytest.approx([183, 0.75 * 365.25, 366])


@pytest.mark.parametrize(
    ("change", "scales", "message"),
    [
        ({"exit": "1999-12-31"}, {}, "before entry.*row 1"),
        ({"birth": "2050-01-01"}, {}, "before birth.*row 1"),
        ({"exit": ["2001-01-01", None, ""]}, {}, "'exit' is missing in rows 2, 3"),
        ({"birth": "1950-01-02"}, {"age": [50]}, "below the first band of 'age'"),
        ({}, {"year": [1990]}, "'period'"),
    ],
)
def test_impossible_records(change, scales, message):
    with pytest.raises(rf.RatefitError, match=message):
        rf.person_time(PERSON | change, **DATES, scales=scales)
