"""Parquet, Arrow, workbooks and the files of statistical packages."""

import gzip
import io
from datetime import date, datetime

import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter
from polars.testing import assert_frame_equal

from ratefit.data.files import read
from ratefit.errors import RatefitError

TABLE = pl.DataFrame({"g": ["é", "None", None], "y": [3, None, 12], "t": [0.1234567890123, 1e-12, 1.234]})
ROWS = [TABLE.columns, *TABLE.rows()]


def write_book(path, sheets, hidden=()):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            if name in hidden:
                sheet.hide()
    return path


WRITERS = {
    "parquet": TABLE.write_parquet,
    "arrow": TABLE.write_ipc,
    "feather": lambda path: TABLE.write_ipc(path, compression="lz4"),
    "arrows": TABLE.write_ipc_stream,
    "xlsx": lambda path: write_book(path, {"Data": ROWS}),
    "dta": lambda path: pyreadstat.write_dta(TABLE, path),
    "sav": lambda path: pyreadstat.write_sav(TABLE, path),
    "zsav": lambda path: pyreadstat.write_sav(TABLE, path, compress=True),
    "xpt": lambda path: pyreadstat.write_xport(TABLE, path),
}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    path = tmp_path / f"data [1].{request.param}"
    WRITERS[request.param](path)
    return path


def test_every_format_gives_the_table(saved):
    contents = saved.read_bytes()
    for source in (saved, io.BytesIO(contents), io.BytesIO(gzip.compress(contents))):
        assert_frame_equal(read(source), TABLE, check_exact=True)


def test_every_format_matches_columns(saved):
    assert_frame_equal(read(saved, columns=["T"], optional=["y", "z"]), TABLE.select(T="t", y="y"))
    with pytest.raises(RatefitError, match="no column 'yy'"):
        read(saved, columns=["yy"])


@pytest.mark.parametrize("share", [0.02, 0.5, 0.97])
def test_a_truncated_file_is_named(saved, share):
    contents = saved.read_bytes()
    saved.write_bytes(contents[: int(len(contents) * share)])
    with pytest.raises(RatefitError, match=r"data \[1\].*corrupt or cut short"):
        read(saved)


def test_stored_types_are_widened(tmp_path):
    stored = {
        "small": pl.Series([1, 2], dtype=pl.UInt8),
        "id": pl.Series([2**64 - 1, 2], dtype=pl.UInt64),
        "x": pl.Series([0.5, float("nan")], dtype=pl.Float32),
        "country": pl.Series(["NA", "ZA"], dtype=pl.Categorical),
        "dose": pl.Series(["high", "low"], dtype=pl.Enum(["low", "high"])),
    }
    pl.DataFrame(stored).write_parquet(tmp_path / "a.parquet")
    expected = {"small": [1, 2], "id": [str(2**64 - 1), "2"], "x": [0.5, None], "country": ["NA", "ZA"]}
    expected = pl.DataFrame({**expected, "dose": stored["dose"]}, schema_overrides={"x": pl.Float32})
    assert_frame_equal(read(tmp_path / "a.parquet"), expected)


def test_a_sheet_with_titles_gaps_and_notes(tmp_path):
    rows = [[], ["Events"], [], ["G ", "Y", "T"], ROWS[1], [], ["None", "NA", 1e-12], [None, "12", 1.234]]
    path = write_book(tmp_path / "a.xlsx", {"Data": [[None, *row] for row in [*rows, [], ["Provisional"]]]})
    assert_frame_equal(read(path, columns=TABLE.columns), TABLE, check_exact=True)
    assert read(path, decimal=",").rows() == TABLE.rows()


def test_cell_types(tmp_path):
    rows = [
        ["day", "time", "mixed", "code", "flag", "count"],
        [date(2020, 1, 2), datetime(2020, 1, 2, 3, 4), date(2020, 1, 2), "007", True, 1.5],
        ["NA", date(2020, 1, 3), "3/1/2020", 7, False, "<3"],
    ]
    assert read(write_book(tmp_path / "a.xlsx", {"Data": rows})).rows() == [
        (date(2020, 1, 2), datetime(2020, 1, 2, 3, 4), "2020-01-02", "007", True, "1.5"),
        (None, datetime(2020, 1, 3), "3/1/2020", "7", False, "<3"),
    ]


def test_choice_of_sheet(tmp_path):
    sheets = {"About": [["Read me"]], "Empty": [], "2019": [["y", "z"], [1, 2]], "2020": ROWS, "Old": ROWS}
    path = write_book(tmp_path / "a.xlsx", sheets, hidden=["Old"])
    assert read(path, columns=["y", "t"]).height == 3
    assert [read(path, sheet=sheet).height for sheet in ("2019", 2020, 3, "old")] == [1, 3, 1, 3]
    for columns in ([], ["y"]):
        with pytest.raises(RatefitError, match=r"Several sheets .*'2019', '2020'\. .*sheet='2019'"):
            read(path, columns=columns)
    with pytest.raises(RatefitError, match=r"no sheet 'Abut'\. Did you mean 'About'"):
        read(path, sheet="Abut")
    with pytest.raises(RatefitError, match="empty"):
        read(path, sheet="Empty")


@pytest.mark.parametrize("format", ["dta", "sav"])
def test_value_labels(tmp_path, format):
    columns = {
        "dose": ([3, 1, 2, 1], {3: "high", 1: "none", 2: "low"}),
        "died": ([0, 1, 1, 0], {0: "alive", 1: "dead"}),
        "area": ([1, 2, 3, 4], {1: "town", 2: "other", 3: "other"}),
        "capped": ([20, 30, 40, 90], {90: "90 and over"}),
        "age": ([20, 30, 40, 99], {99: "Refused"}),
    }
    path = tmp_path / f"a.{format}"
    getattr(pyreadstat, f"write_{format}")(
        pl.DataFrame({name: codes for name, (codes, _) in columns.items()}),
        path,
        variable_value_labels={name: labels for name, (_, labels) in columns.items()},
    )
    frame = read(path)
    assert frame["dose"].dtype == pl.Enum(["none", "low", "high"])
    assert frame.to_dict(as_series=False) == {
        "dose": ["high", "none", "low", "none"],
        "died": ["alive", "dead", "dead", "alive"],
        "area": ["town", "other (2)", "other (3)", "4"],
        "capped": ["20", "30", "40", "90 and over (90)"],
        "age": ["20", "30", "40", "Refused (99)"],
    }
    assert read(path, columns=["Died"], codes=["Died"])["Died"].to_list() == [0, 1, 1, 0]


def test_declared_missing_codes_are_null(tmp_path):
    pyreadstat.write_sav(
        pl.DataFrame({"smokes": [1, 9, 0], "age": [-1, 30, 40]}),
        tmp_path / "a.sav",
        variable_value_labels={"smokes": {0: "no", 1: "yes", 9: "Refused"}},
        missing_ranges={"smokes": [9], "age": [-1]},
    )
    frame = read(tmp_path / "a.sav")
    assert frame.rows() == [("yes", None), (None, 30), ("no", 40)]
    assert frame["smokes"].dtype == pl.Enum(["no", "yes"])


@pytest.mark.parametrize("version", [114, 117, 118])
def test_stata_versions_and_dates(tmp_path, version):
    frame = pd.DataFrame({"day": pd.to_datetime(["2020-01-02"]), "g": pd.Categorical(["b"], ["b", "a"])})
    frame.to_stata(tmp_path / "a.dta", version=version, write_index=False, convert_dates={"day": "td"})
    assert read(tmp_path / "a.dta").rows() == [(date(2020, 1, 2), "b")]


def test_a_hidden_sheet_is_read_only_by_name(tmp_path):
    path = write_book(tmp_path / "a.xlsx", {"New": [["y", "years"], [1, 2]], "Old": ROWS}, hidden=["Old"])
    with pytest.raises(RatefitError, match="no column 't'"):
        read(path, columns=["y", "t"])
    assert read(path, columns=["y", "t"], sheet="Old").height == 3
