"""Delimited text, as people save it."""

import contextlib
import gzip
import io

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import ratefit as rf
from ratefit.data.files import read
from ratefit.errors import RatefitError

CLEAN = "region,events,years\nZürich,3,10.5\nNone,0,7.25\nA Coruña,12,1200.5\n"
TABLE = pl.DataFrame(
    {"region": ["Zürich", "None", "A Coruña"], "events": [3, 0, 12], "years": [10.5, 7.25, 1200.5]}
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")

FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1200", "1.200"),
    "thousands spaces": SEMICOLONS.replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r", 2),
    "no last line end": CLEAN.strip(),
    "titles": "Events, by region\nExported: 2020-01-01\n\n" + CLEAN,
    "padded titles": "events,,\n,,\n" + CLEAN,
    "group names": "Place,Counts,\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("\n", "\n\n  \n"),
    "rows of separators": CLEAN.replace("\n", "\n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separator on the header": CLEAN.replace("\n", ",\n", 1),
    "trailing separators on the data": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces": CLEAN.replace(",", " ,\u00a0"),
    "spaces around quotes": CLEAN.replace(",3,", ', "3" ,').replace(",0,", ', "0",'),
    "space before a quote": CLEAN.replace("None", ' "None"'),
    "all quoted": '"' + CLEAN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "footnotes": CLEAN + "\nProvisional figures\nSource: Registry, 2020\n",
    "padded footnote": CLEAN + "Note: provisional,,\n",
    "wonder footer": CLEAN + '"---"\n"Dataset: Mortality, 2020"\n"---"\nCaveats:\n"1. Simulated."\n',
    "whitespace": '  region  events years\nZürich 3\t10.5 \r\n None 0 7.25\n"A Coruña"   12 1200.5',
    "whitespace with a title": "Events, all ages,\tLast modified: 01 Jan 2020\n\nregion events years\n"
    'Zürich 3 10.5\nNone 0 7.25\n"A Coruña" 12 1200.5\n',
    "comment": CLEAN.replace("None", "# checked\nNone"),
}


def read_text(contents, **options):
    return read(io.BytesIO(contents.encode() if isinstance(contents, str) else contents), **options)


def read_column(*cells, separator=",", **options):
    text = "".join(f"{cell}{separator}a\n" for cell in cells)
    return read_text(f"x{separator}other\n{text}", columns=["x"], **options)["x"]


@pytest.mark.parametrize("columns", [[], ["region", "events", "years"], ["years", "events"], ["events"]])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_table(form, columns):
    assert_frame_equal(read_text(FORMS[form], columns=columns), TABLE.select(columns or TABLE.columns))


@pytest.mark.parametrize("word", ["é", "Forlì", "São Tomé", "Ærø", "15–19", "Côte d’Or", "€", "µg/m³"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_a_few_accents_in_a_tiny_file(word, encoding):
    assert read_text(f"x,y\n{word},1\n".encode(encoding))["x"].to_list() == [word]


def test_another_encoding_can_be_named():
    assert read_text("x,y\nŁódź,1\n".encode("cp1250"), encoding="cp1250").rows() == [("Łódź", 1)]
    assert read_text("x,y\na,1\n".encode("utf-16-le"), encoding="utf-16-le").rows() == [("a", 1)]


def test_columns_match_ignoring_case_and_take_the_requested_spelling():
    frame = read_text(
        " Person  Years ,EVENTS,w\n1,2,3\n", columns=["events", "person years"], optional=["W", "z"]
    )
    assert frame.to_dicts() == [{"events": 2, "person years": 1, "W": 3}]


def test_an_exact_match_wins():
    assert read_text("N,n\n1,2\n", columns=["n", "N"]).rows() == [(2, 1)]


def test_malformed_cells_in_unused_columns_do_not_matter():
    text = 'y,pop,note,note,t\n1,"1,234",5" nail,,2\n3,"2,000","a\nb",x,4\n'
    assert read_text(text, columns=["y", "t"]).rows() == [(1, 2), (3, 4)]


def test_an_unnamed_column_is_kept_if_it_holds_anything():
    assert read_text(",y\n0,5\n1,6\n").to_dict(as_series=False) == {"column_1": [0, 1], "y": [5, 6]}


def test_a_row_is_kept_when_only_the_requested_cells_are_empty():
    assert read_text("g,y,t\na,1,2\nb,,\nc,3,4\n", columns=["y", "t"]).rows() == [
        (1, 2),
        (None, None),
        (3, 4),
    ]


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["1", "NA", ".", "", "#N/A", "NaN", " n/a "], pl.Int64, [1] + [None] * 6),
        (["1.5", "NA", "nan", "inf"], pl.Float64, [1.5, None, None, float("inf")]),
        (["None", "NA", "Nan", ""], pl.String, ["None", None, "Nan", None]),
        (["TRUE", "false", " True", "NA"], pl.Boolean, [True, False, True, None]),
        (["9007199254740993", "-1"], pl.Int64, [9007199254740993, -1]),
        (["12345678901234567890123", "1"], pl.String, ["12345678901234567890123", "1"]),
        (["7", "007", "0"], pl.String, ["7", "007", "0"]),
        (["8.45", "008.45"], pl.String, ["8.45", "008.45"]),
        (["1.50", "<3", "2"], pl.String, ["1.50", "<3", "2"]),
        (["1e+05", "−2", "３"], pl.Float64, [1e5, -2, 3]),
        (["2020-01-02", "01.02.2020"], pl.String, ["2020-01-02", "01.02.2020"]),
        (["1.234", "5.450"], pl.Float64, [1.234, 5.45]),
        (["1.234", "980"], pl.Float64, [1.234, 980]),
        (['"1,234,567"', '"1,000"', '"12,34,567"'], pl.Int64, [1234567, 1000, 1234567]),
        (["1"] * 2000 + ["2.5"], pl.Float64, [1] * 2000 + [2.5]),
        (["NA", ""], pl.Int64, [None, None]),
    ],
)
def test_types(cells, dtype, values):
    result = read_column(*cells)
    assert (result.dtype, result.to_list()) == (dtype, values)


@pytest.mark.parametrize(
    ("cell", "separator", "mark"),
    [('"5,450"', ",", ","), ("5.450", ";", "."), ("5,450", ";", ","), ("5.450", "\t", ".")],
)
def test_an_ambiguous_separator_needs_an_option(cell, separator, mark):
    with pytest.raises(RatefitError, match=f"Line 3 has '5{mark}450' in column 'x'.*thousands='{mark}'"):
        read_column("980", cell, separator=separator)
    assert read_column("980", cell, separator=separator, thousands=mark).to_list() == [980, 5450]
    assert read_column("980", cell, separator=separator, decimal=mark).to_list() == [980, 5.45]


def test_another_column_can_show_the_decimal_mark():
    assert read_text("x;t\n1,234;0,5\n", columns=["x"]).item() == 1.234


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("y,t\n1,2\n3,4,5\n6,7\n", "Line 3 has 3 cells where the header has 2"),
        ("y,t,z\n1,2,a\n3,4,5,b\n6,7,c\n", "Line 3 has 4 cells"),
        ("y,t,z\n1,2,a\n3,4,5,b\n6,7\n8,9,c\n", "Line 3 has 4 cells"),
        ("y,t,z\n1,2,a\n3,4,5,\n6,7,\n", "Line 3 has 4 cells"),
        ("y,t\n1,2,5\n3,4,5\n", "Line 2 has 3 cells"),
        ('z,y,t\n"a\nb",1,2\nc,3\nd,5,6\n', "Line 4 has 2 cells"),
        ('z,y,t\n"a,b",1,2\nc,3\nd,5,6\n', "Line 3 has 2 cells"),
        ('z,y,t\n"a\nb",1,2\nc,3,"1,000"\n', "Line 4 has '1,000'"),
        ("g,y,t\na,1,2\nSouthl", "Line 3 has 1 cell .*cut short"),
        ("g,y,t\nMen\na,1,2\n\nWomen\na,3,4\n", "Line 2 has 1 cell"),
        ('y,t,z\n1,2,a\n3,4,"b\n5,6,c\n', "Line 3 has a quote that is not closed"),
        ("y,t\n1,2\nY,T\n3,4\n", "Line 3 repeats the header"),
        ("y;t\n1;2,5\n1;3.5\n1;4,5\n", "Line 3 has '3.5' in column 't', where other cells use another"),
        ('y,t\n1,"2,5"\n', "Line 2 has '2,5'.*decimal=','"),
        ("y,t\n1,2.5\n1,(0.5)\n", r"Line 3 has '\(0.5\)'.*minus sign"),
        ("y,t\n1,0.5-\n1,2.5\n", "Line 2 has '0.5-'.*minus sign"),
        ("y,t,y\n1,2,3\n", "More than one column is named 'y'"),
        ("y,T, T\n1,2,3\n", "More than one column is named 't'"),
        ("Title\n\ny,tt\n1,2\n", "no column 't' in the data. Did you mean 'tt'"),
        ("y,t\n", "no rows of data"),
        ("", "empty"),
        (" \n\n", "empty"),
        (gzip.compress(b"y,t\n" + b"1,2\n" * 999, mtime=0)[:-12], "corrupt or cut short"),
        ("y,t\n1,2\n".encode("utf-16")[:-1], "encoding"),
        (b"\x00\x01\x02\x03", "not a table"),
        (b"\x89PNG\x81\x8d\x90\x00\x00", "not a table"),
    ],
)
def test_refusals(contents, message):
    with pytest.raises(RatefitError, match=message):
        read_text(contents, columns=["y", "t"])


@pytest.mark.parametrize("separator", " \t,;")
def test_row_names_of_r_become_the_first_column(separator):
    text = '"y" "g"\n"3" 5 "a"\n"7" 6 "b"\n'.replace(" ", separator)
    assert read_text(text).to_dict(as_series=False) == {"column_1": [3, 7], "y": [5, 6], "g": ["a", "b"]}
    assert read_text(text, columns=["g", "y"]).rows() == [("a", 5), ("b", 6)]


def test_unquoted_row_names_must_count_from_one():
    assert read_text("y t\n1 5 2.5\n2 6 3.5\n", columns=["y", "t"]).rows() == [(5, 2.5), (6, 3.5)]
    with pytest.raises(RatefitError, match="3 cells where the header has 2"):
        read_text("y t\n4 5 2.5\n2 6 3.5\n", columns=["y", "t"])


def test_a_single_column_of_labels_is_not_split_at_spaces():
    assert read_text("region name\nNorth East\nSouth West\n").columns == ["region name"]


@pytest.mark.parametrize("footer", ["", "\nSource: Registry\n"])
def test_a_quoted_marker_is_a_label_only_among_labels(footer):
    text = 'g,y,day\n"NA","NA","NA"\nNA,"2","2020-01-02"\n"ZA",3,NA\n"a ""NA"" b",4,\n' + footer
    expected = [("NA", None, None), (None, 2, "2020-01-02"), ("ZA", 3, None), ('a "NA" b', 4, None)]
    assert read_text(text).rows() == expected


def test_labels_that_are_one_number_stay_distinct(tmp_path):
    path, new_path = tmp_path / "data.csv", tmp_path / "new.csv"
    path.write_text("code,y\n" + "250.1,5\n250.10,50\n401.9,3\n" * 3)
    new_path.write_text("code\n250.10\n")
    for source in (path, read(path)):
        fit = rf.fit("y ~ factor(code)", source, se="model")
        assert list(fit.coef) == ["Intercept", "code[250.10]", "code[401.9]"]
        assert fit.predict_rate(new_path)["estimate"][0] == pytest.approx(50)
    assert list(rf.fit("y ~ code", path).coef) == ["Intercept", "code"]
    assert read_column("1.5", "1.50", "2.25").to_list() == [1.5, 1.5, 2.25]


def test_a_file_without_a_header_is_refused():
    with pytest.raises(RatefitError, match="Add a header row"):
        read_text("1,2\n3,4\n")


@pytest.mark.parametrize(
    "options",
    [
        {"decimal": ";"},
        {"thousands": "x"},
        {"decimal": ",", "thousands": ","},
        {"encoding": "x"},
        {"sheet": 1},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(RatefitError, match=next(iter(options))):
        read_text(CLEAN, **options)


labels = st.text('ab ,;"\n\té漢', max_size=6).map(lambda text: f"x{text}z")
rows = st.tuples(labels, st.none() | st.integers(-(2**62), -1), st.floats(-1e12, -1e-12))


@given(st.lists(rows, min_size=1, max_size=8), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_written_tables_round_trip(rows, separator, line_end):
    frame = pl.DataFrame(rows, schema={"g": pl.String, "k": pl.Int64, "x": pl.Float64}, orient="row")
    text = frame.write_csv(separator=separator, line_terminator=line_end, decimal_comma=separator == ";")
    decimal = "," if separator == ";" else None
    assert_frame_equal(read_text(text, columns=frame.columns, decimal=decimal), frame, check_exact=True)
    assert read_text("Title\n\n" + text + "\n\n", columns=["g"])["g"].equals(frame["g"])


@given(st.lists(st.sampled_from([*'yt01,,;\t"\n\n\r .-é\0', "NA", "Total", "1.000"]), max_size=30))
def test_any_text_gives_a_table_or_a_refusal(pieces):
    for start, columns in [("", []), ("y,t\n", ["y"]), ("y;t\n1;2\n", ["y", "t"])]:
        with contextlib.suppress(RatefitError):
            assert read_text(start + "".join(pieces), columns=columns).height
