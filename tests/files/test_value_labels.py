"""Value labels and date formats, from a path and from the frame that `read` returns."""

import math
from datetime import date, datetime

import polars as pl
import pyreadstat
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main

CALLS = {
    "rates": lambda data: rf.rates(data, events="y", exposure="t")["events"][0],
    "fit": lambda data: 12 * math.exp(rf.fit("y ~ 1", data, exposure="t").coef["Intercept"]),
    "person_time": lambda data: rf.person_time(data, duration="t", event="y")["events"][0],
    "smr": lambda data: rf.smr(data, events="y", exposure="t", strata="age", reference={40: 1})["observed"][
        0
    ],
    "standardize": lambda data: (
        12 * rf.standardize(data, events="y", exposure="t", strata="age", standard={40: 1})["rate"][0]
    ),
}


@pytest.fixture(params=["dta", "sav"])
def write_labelled(request, tmp_path):
    def write_file(codes, labels):
        path = tmp_path / f"data.{request.param}"
        frame = pl.DataFrame({"y": codes}).with_columns(t=2.0, age=40)
        getattr(pyreadstat, f"write_{request.param}")(frame, path, variable_value_labels={"y": labels})
        return path

    return write_file


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("event", "labels"),
    [
        (1, {1: "Yes", 2: "No"}),
        (2, {1: "no", 2: "YES", 9: "Refused"}),
        (0, {0: "Yes", 1: "No"}),
        (1, {0: "Survived", 1: "Died"}),
        (1, {-1: "Keine Angabe", 0: "Nein", 1: "Ja"}),
    ],
)
def test_binary_outcomes_are_decoded(write_labelled, call, event, labels):
    other = next(code for code in labels if code not in (event, -1))
    path = write_labelled([event] * 2 + [other] * 4, labels)
    for source in (path, rf.read(path)):
        assert CALLS[call](source) == pytest.approx(2)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("codes", "labels"),
    [
        ([1, 2, 2], {1: "Died", 2: "Survived"}),
        ([1, 2, 3], {1: "Yes", 2: "No"}),
        ([0, 1, 9], {0: "Survived", 1: "Died", 9: "Sin datos"}),
        ([0, 1, 2, 99], {99: "Keine Angabe"}),
        ([0, 1, 2, -8], {-8: "不明"}),
        ([0, 1, 1, 97], {97: "No"}),
        ([0, 9, 12, 30], {9: "Refused"}),
    ],
)
def test_other_labelled_outcomes_are_refused(write_labelled, call, codes, labels):
    path = write_labelled(codes, labels)
    for source in (path, rf.read(path)):
        with pytest.raises(rf.RatefitError, match="Column 'y' must hold numbers"):
            CALLS[call](source)


def test_codes_selects_the_stored_numbers(write_labelled):
    path = write_labelled([0, 1, 2], {0: "none", 1: "one", 2: "two"})
    assert CALLS["rates"](rf.read(path, codes=["y"])) == 3
    arguments = ["rates", str(path), "--events", "y", "--exposure", "t"]
    assert "--codes" in CliRunner().invoke(main, arguments).output
    assert CliRunner().invoke(main, [*arguments, "--codes", "y"]).exit_code == 0


def test_a_binary_predictor_keeps_its_labels(write_labelled):
    frame = rf.read(write_labelled([0, 1, 0, 1], {0: "male", 1: "female"})).with_columns(
        n=pl.Series([1, 4, 2, 3])
    )
    assert list(rf.fit("n ~ y", frame).coef) == ["Intercept", "y[female]"]


@pytest.mark.parametrize(
    ("writer", "display_format", "stored", "expected"),
    [
        *[("dta", form, 15035, date(2001, 3, 1)) for form in ("%td", "%tdDD/NN/CCYY", "%d", "%-tdMon_dd")],
        ("dta", "%td", -1, date(1959, 12, 31)),
        ("dta", "%tcDDmonCCYY_HH:MM", 90_000_000, datetime(1960, 1, 2, 1)),
        ("dta", "%tw", 53, date(1961, 1, 8)),
        ("dta", "%tm", -1, date(1959, 12, 1)),
        ("dta", "%tq", 5, date(1961, 4, 1)),
        ("dta", "%th", 3, date(1961, 7, 1)),
        ("dta", "%ty", 2001, 2001),
        ("dta", "%9.0g", 15035, 15035),
        *[
            ("xport", form, 15035, date(2001, 3, 1))
            for form in ("DATE7.", "DDMMYYP10.", "E8601DA.", "MONYY7.")
        ],
        ("xport", "DATETIME19.", 90_000, datetime(1960, 1, 2, 1)),
        ("xport", "BEST12.", 15035, 15035),
        *[("sav", form, 86_400 * 2, date(1582, 10, 16)) for form in ("EDATE8", "ADATE10", "MOYR8")],
        ("sav", "DATETIME17", 90_000, datetime(1582, 10, 15, 1)),
    ],
)
def test_dates_follow_the_stored_format(tmp_path, writer, display_format, stored, expected):
    frame = pl.DataFrame({"x": [float(stored), None]})
    getattr(pyreadstat, f"write_{writer}")(frame, tmp_path / "data", variable_format={"x": display_format})
    assert rf.read(tmp_path / "data")["x"].to_list() == [expected, None]
