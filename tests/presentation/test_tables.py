import csv
import io
import json
import math
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from ratefit import RatefitError
from ratefit.presentation.tables import FORMATS, format_number, render, to_json_value

TABLE = pl.DataFrame({"term": ["bmi", "type[B]"], "n": [1975, None], "estimate": [-1 / 3, math.nan]})


def build_text_table(text, dtype=pl.String):
    """A table with `text` as its header and as its one cell."""
    return pl.DataFrame([pl.Series(text, [text], dtype=dtype)])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.01994, "1.020"),
        (9.99996, "10.00"),
        (-0.00123456, "-0.001235"),
        (1234567.8, "1234568"),
        (1.23456e-7, "1.235e-07"),
        (1e300, "1.000e+300"),
        (-0.0, "0"),
        (12, "12"),
        (math.nan, "NA"),
        (np.float64("-inf"), "-inf"),
    ],
)
def test_number(value, expected):
    assert format_number(value) == expected


def test_text_lines_up():
    assert render(TABLE, "text").splitlines() == [
        "term        n  estimate",
        "bmi      1975   -0.3333",
        "type[B]              NA",
    ]
    assert render(pl.DataFrame({"city": ["東京"], "n": [1]}), "text") == "city  n\n東京  1"


def test_counts_and_band_edges_are_not_rounded():
    table = pl.DataFrame({"period": [1990.5, 1991.0], "events": [3.0, 12345.0]})
    assert render(table, "text").split() == ["period", "events", "1990.5", "3", "1991.0", "12345"]


def test_terminal_controls_are_escaped():
    assert render(build_text_table("\x1b[2J\n\u202e"), "text").splitlines() == [r"\x1b[2J\n\u202e"] * 2


def test_markdown_keeps_text():
    header, rule, row = render(build_text_table("a|*b* <i> _c_ mean_rate"), "markdown").splitlines()
    assert header == row == r"| a\|\*b\* \<i\> \_c\_ mean_rate |"
    assert set(rule) == set("| -")


def test_latex_keeps_text():
    escaped = r"{[}0,5) 5\% \& \$x\_1\textasciicircum{}2 \textbackslash{}input\{f\} -{}- \\"
    assert (
        render(build_text_table(r"[0,5) 5% & $x_1^2 \input{f} --"), "latex").splitlines().count(escaped) == 2
    )


def test_html_keeps_text():
    text = '<script>alert("$1 & $2")</script>'
    page = ElementTree.fromstring(render(build_text_table(text), "html"))
    assert ["".join(page.find(f".//{tag}").itertext()) for tag in ("th", "td")] == [text, text]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", '=a,"b"'])
def test_csv_gives_spreadsheets_no_formula(text):
    for dtype in (pl.String, pl.Categorical, pl.Enum([text])):
        assert (
            list(csv.reader(io.StringIO(render(build_text_table(text, dtype), "csv")))) == [["'" + text]] * 2
        )


def test_csv_keeps_numbers_and_other_text():
    table = pl.DataFrame({"level": ["-1.5", "a-b", None, "=x"], "x": [-1 / 3, -1e-300, 0.1, None]})
    parsed = pl.read_csv(render(table, "csv").encode())
    assert parsed["level"].to_list() == ["-1.5", "a-b", None, "'=x"]
    assert parsed["x"].equals(table["x"])


def test_json_is_strict_and_exact():
    table = pl.DataFrame({"x": [-1 / 3, math.nan, math.inf, None]})
    assert json.loads(render(table, "json")) == to_json_value(table) == [{"x": -1 / 3}] + [{"x": None}] * 3
    assert to_json_value({"a": (np.float32("nan"), np.array([1, np.inf]))}) == {"a": [None, [1, None]]}


@pytest.mark.parametrize("format", FORMATS)
def test_a_table_without_rows(format):
    expected = render(TABLE.clear(), format)
    assert expected == "[]" if format == "json" else "estimate" in expected


def test_unknown_format():
    with pytest.raises(RatefitError, match="markdown"):
        render(TABLE, "xml")


@pytest.mark.parametrize("decimals", [None, 0, 2, 3])
def test_a_long_column_is_formatted_as_its_values_are_one_by_one(decimals):
    generator = np.random.default_rng(0)
    values = generator.normal(size=20_000) * 10.0 ** generator.integers(
        -9, 15 if decimals is None else 11, 20_000
    )
    ties = (generator.integers(1000, 10_000, 2000) + 0.5) * 10.0 ** generator.integers(-12, 3, 2000)
    carries = np.outer([1, 0.99995, 0.99996, np.nextafter(1, 0)], 10.0 ** np.arange(-8, 12)).ravel()
    values = np.concatenate([values, ties, carries, [0, -0.0, 5e-324, np.nan, np.inf, -np.inf]])
    values = values if decimals is None else values.round(decimals)
    expected = [
        format_number(value) if decimals is None or not np.isfinite(value) else f"{value:z.{decimals}f}"
        for value in values.tolist()
    ]
    lines = render(pl.DataFrame({"x": [None, *values]}), "text").split("\n")
    assert [line.strip() for line in lines] == ["x", "", *expected]
    assert len(set(map(len, lines[2:]))) == 1
