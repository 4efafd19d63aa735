"""Files that R wrote, with r/generate.R."""

import io
import sys
from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest

import ratefit as rf

DIRECTORY = Path(__file__).parent / "r"


@pytest.mark.parametrize("name", ["cohort.rds", "cohort_bzip2.rds", "cohort.rda"])
def test_types_and_missing_values_are_kept(name):
    frame = rf.read(DIRECTORY / name)
    assert frame.rows() == [
        ("never", "NA", 1, 1.5, True, date(2020, 1, 2), datetime(2020, 1, 2, 3, 4), "Yes"),
        ("current", None, None, None, None, None, None, "No"),
        (None, "Perú", 3, 2.0, False, date(1950, 1, 1), None, "Yes"),
    ]
    assert frame["smoking"].dtype == pl.Enum(["never", "current"])


def test_sheet_selects_among_data_frames():
    with pytest.raises(rf.RatefitError, match=r"found 2\. Set sheet= to one of 'cohort', 'other'"):
        rf.read(DIRECTORY / "two_tables.rda")
    assert rf.read(DIRECTORY / "two_tables.rda", sheet="other").rows() == [(1,), (2,)]


def test_other_objects_and_truncated_files_are_refused():
    with pytest.raises(rf.RatefitError, match="Expected one data frame"):
        rf.read(DIRECTORY / "scalar.rds")
    with pytest.raises(rf.RatefitError, match="corrupt"):
        rf.read(io.BytesIO((DIRECTORY / "cohort.rda").read_bytes()[:200]))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdata", None)
    with pytest.raises(rf.RatefitError, match=r"ratefit\[r\]"):
        rf.read(DIRECTORY / "cohort.rds")


def test_local_times_and_an_na_level_are_as_r_prints_them():
    assert rf.read(DIRECTORY / "zoned.rds").rows() == [
        (datetime(2000, 1, 1), "a"),
        (datetime(2000, 1, 1), "NA"),
    ]
