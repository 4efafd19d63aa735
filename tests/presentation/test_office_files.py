"""Word and Excel tables, read back with independent readers."""

import zipfile

import docx
import fastexcel
import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import ratefit as rf
from ratefit.cli import main


def read_word_table(path):
    (table,) = docx.Document(path).tables
    return [[cell.text for cell in row.cells] for row in table.rows]


def read_sheet(path, row_count=None):
    return fastexcel.read_excel(path).load_sheet(0, n_rows=row_count).to_polars()


def count_decimals(texts):
    return {len(word.strip("()").partition(".")[2]) for text in texts for word in text.split() if "." in word}


def test_word_has_a_native_table_with_one_number_of_decimals(fit, tmp_path):
    fit.write_paper_table(
        path := tmp_path / "table.docx", title="Table 2", labels={"z": "Drug", "z[1]": "Yes"}
    )
    header, *rows = read_word_table(path)
    assert header[:3] == ["Variable", "Level", "Events"] and rows[1][0] == "Drug" and rows[2][1] == "Yes"
    assert [len(count_decimals(column)) for column in list(zip(*rows, strict=True))[-3:]] == [1, 1, 1]
    actual = [float(row[-1].split()[0]) for row in rows]
    assert_allclose(actual, fit.paper_table()["adjusted"].fill_null(1), atol=0.005)
    assert [p.text for p in docx.Document(path).paragraphs][:2] == [
        "Table 2",
        "Crude: each variable alone, on the same rows.",
    ]


def test_excel_has_unrounded_numbers_and_1_for_a_reference(fit, tmp_path):
    fit.write_paper_table(path := tmp_path / "table.xlsx")
    expected = fit.paper_table()
    actual = read_sheet(path, expected.height)
    assert_allclose(actual[:, -3], expected["adjusted"].fill_null(1), rtol=1e-14)
    assert_allclose(actual[:, -1], expected["adjusted_upper"], rtol=1e-14)
    assert actual["Level"].to_list() == expected["level"].to_list()


def test_labels_stay_text(special_labels, tmp_path):
    labels = [*special_labels, "1-4", "007", "https://example.org", "<r><t>x</t></r>", "{=1}", "_x0041_", "β"]
    table = pl.DataFrame({"=A1": [*labels, "\x00\ufffe"]})
    expected = [*labels, r"\x00\ufffe"]
    rf.write_table(table, tmp_path / "table.docx", notes="<b>\x01")
    assert read_word_table(tmp_path / "table.docx") == [[text] for text in ["=A1", *expected]]
    rf.write_table(table, tmp_path / "table.xlsx")
    assert read_sheet(tmp_path / "table.xlsx")["=A1"].to_list() == expected
    sheet = zipfile.ZipFile(tmp_path / "table.xlsx").read("xl/worksheets/sheet1.xml").decode()
    assert "<f" not in sheet and "hyperlink" not in sheet


def test_any_table_keeps_extreme_and_missing_values(tmp_path):
    table = pl.DataFrame(
        {"x": [1e-9, 12.3456, np.nan, np.inf, None], "p": [1e-9, 0.04, 1, np.nan, None], "id": [2**62] * 5}
    )
    rf.write_table(table, tmp_path / "table.docx")
    x, p, _ = zip(*read_word_table(tmp_path / "table.docx")[1:], strict=True)
    assert (x, p) == (("1.00e-09", "12.345600", "NA", "inf", ""), ("<0.0001", "0.0400", "1.0000", "NA", ""))
    rf.write_table(table, tmp_path / "table.xlsx")
    assert read_sheet(tmp_path / "table.xlsx")["id"][0] == str(2**62)
    for suffix in ("docx", "xlsx"):
        rf.write_table(table.clear(), tmp_path / f"empty.{suffix}")
    assert read_word_table(tmp_path / "empty.docx") == [table.columns]


@pytest.mark.parametrize(
    ("suffix", "format"), [("tex", "latex"), ("MD", "markdown"), ("csv", "csv"), ("txt", "text")]
)
def test_the_extension_selects_a_text_format(fit, tmp_path, suffix, format):
    fit.write_paper_table(path := tmp_path / f"table.{suffix}", crude=False)
    assert path.read_text("utf-8") == fit.paper_table(crude=False, format=format) + "\n"


def test_bad_outputs_are_refused_and_leave_no_file(visits, tmp_path):
    visits.write_excel(data := tmp_path / "visits.xlsx")
    fit = rf.fit("y ~ z", data)
    with pytest.raises(rf.RatefitError, match="input"):
        fit.write_paper_table(data)
    with pytest.raises(rf.RatefitError, match="input"):
        rf.write_comparison(data, fit, fit)
    with pytest.raises(rf.RatefitError, match=r"must end in \.docx"):
        rf.write_table(visits, tmp_path / "table.doc")
    with pytest.raises(rf.RatefitError, match="at most 50,000 cells"):
        rf.write_table(pl.concat([visits] * 10), tmp_path / "table.docx")
    with pytest.raises(rf.RatefitError, match="Did you mean 'z'"):
        fit.write_paper_table(tmp_path / "table.docx", labels={"Z": "Drug"})
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("bands(dose, c(2, 4))", ["<2", "2-3", "4+"]),
        ("bands(dose, c(2, 3))", ["<2", "2", "3+"]),
        ("bands(t, c(2, 3))", ["<2", "2 to <3", "3+"]),  # 2.5 is in the band
        ("bands(age, c(20, 30))", ["<20", "20-29", "30+"]),
    ],
)
def test_bands_of_whole_numbers_are_ranges(fit_model, visits, tmp_path, term, expected):
    fit = fit_model(f"y ~ {term}", visits.with_columns(age=10 * pl.col("t")))
    fit.write_paper_table(tmp_path / "table.docx")
    assert [row[1] for row in read_word_table(tmp_path / "table.docx")[1:]] == expected
    assert " to <" in fit.paper_table(format="csv")


def test_a_comparison_shows_errors_references_and_absorbed_effects(fit_model, tmp_path):
    fits = {"Pooled": fit_model("y ~ f"), "Within": fit_model("y ~ f | clinic")}
    rf.write_comparison(tmp_path / "table.docx", fits, scale="coefficient")
    rows = {label: cells for label, *cells in read_word_table(tmp_path / "table.docx")}
    assert rows["Absorbed: clinic"] == ["No", "Yes"] and rows["f[a]"] == ["0.000 (reference)"] * 2
    assert rows["f[b]"] == [f"{fit.coef['f[b]']:.3f} ({fit.se['f[b]']:.3f})" for fit in fits.values()]


def test_the_command_line_writes_both_tables(fit_model, visits, tmp_path):
    fits = {"main": fit_model("y ~ z + f"), "crossed": fit_model("y ~ z * f")}
    visits.write_parquet(data := tmp_path / "visits.parquet")
    for name, fit in fits.items():
        fit.save(tmp_path / f"{name}.json")
    rf.write_comparison(tmp_path / "comparison.docx", fits)
    fits["crossed"].write_paper_table(tmp_path / "paper.docx", 100, at={"f": "b"}, labels={"z": "Drug"})
    first, second = (str(tmp_path / f"{name}.json") for name in fits)
    commands = {
        "comparison": ["compare", first, second],
        "paper": ["estimate", "paper-table", second, "--per", "100", "--at", "f=b", "--label", "z=Drug"],
    }
    for name, command in commands.items():
        done = CliRunner().invoke(
            main, [*command, "--data", str(data), "--output", str(tmp_path / "out.docx")]
        )
        assert done.exit_code == 0, done.output
        assert read_word_table(tmp_path / "out.docx") == read_word_table(tmp_path / f"{name}.docx")
