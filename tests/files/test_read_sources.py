"""Paths, globs, pipes and batches."""

import gzip
import io
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ratefit.data.files import blocks, columnar, read, reading
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.reading import is_large
from ratefit.errors import RatefitError

rng = np.random.default_rng(1)
TABLE = pl.DataFrame(
    {
        "g": ["a"] * 200 + list(rng.choice(["Zürich", "x, y", 'two\n"lines"', "b"], 400)),
        "y": rng.poisson(3, 600),
        "t": [None if value < 0.1 else value for value in rng.random(600).tolist()],
    }
)


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 512)
    monkeypatch.setattr(reading, "BATCH_ROWS", 100)
    monkeypatch.setattr(columnar, "_WINDOW_ROWS", 256)


def read_batches(path, columns):
    return reading.read_batches(path, ReadOptions(columns))


def write_files(directory, **files):
    for name, text in files.items():
        (directory / f"{name}.csv").write_bytes(text.encode())
    return directory / "*.csv"


WRITERS = {
    "csv": lambda path: TABLE.write_csv(path, null_value="NA"),
    "crlf": lambda path: TABLE.write_csv(path, line_terminator="\r\n"),
    "semicolons": lambda path: TABLE.write_csv(path, separator=";", decimal_comma=True),
    "gzip": lambda path: path.write_bytes(gzip.compress(TABLE.write_csv().encode())),
    "utf-16": lambda path: path.write_bytes(TABLE.write_csv().encode("utf-16")),
    "late windows-1252": lambda path: path.write_bytes(TABLE.write_csv().encode("cp1252")),
    "notes": lambda path: path.write_bytes(f"Title\n\n{TABLE.write_csv()}\nSource: us\n".encode()),
    "parquet": lambda path: TABLE.write_parquet(path, row_group_size=70),
    "arrow": TABLE.write_ipc,
    "xlsx": lambda path: TABLE.write_excel(str(path)),
}


@pytest.mark.parametrize("form", WRITERS)
def test_batches_hold_the_same_rows(tmp_path, small_batches, form):
    WRITERS[form](path := tmp_path / "data.xls")
    for columns in (TABLE.columns, ["y"], ["t", "g"]):
        batches = list(read_batches(path, columns=columns))
        assert all(100 <= batch.height <= 200 for batch in batches[:-1])
        assert_frame_equal(pl.concat(batches), TABLE[columns])
        assert_frame_equal(read(path, columns=columns), TABLE[columns])
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("usual", "unusual"), [("1.50", "<3"), ("7", "007"), ("TRUE", "maybe")])
def test_late_text_makes_a_text_column_but_stops_a_stream(tmp_path, small_batches, usual, unusual):
    cells = [usual] * 500 + [unusual, usual]
    path = write_files(tmp_path, a="x,z\n" + "".join(f"{cell},1\n" for cell in cells))
    assert read(path)["x"].to_list() == cells
    assert read(io.BytesIO((tmp_path / "a.csv").read_bytes()))["x"].to_list() == cells
    with pytest.raises(RatefitError, match=rf"a\.csv: Row 501 has '{unusual}' in column 'x'"):
        list(read_batches(path, columns=["x"]))


def test_early_text_stays_text_and_late_decimals_widen(tmp_path, small_batches):
    path = write_files(tmp_path, a="x,y,z\nA1,1,\n" + "10,1,\n" * 500 + "10,2.5,b\n")
    batches = list(read_batches(path, columns=["x", "y", "z"]))
    assert {batch["x"].dtype for batch in batches} == {pl.String}
    assert batches[-1].row(-1) == read(path).row(-1) == ("10", 2.5, "b")


@pytest.mark.parametrize(
    ("ending", "message"),
    [("a,1,2,3\nb,1,2\n", "Line 502 has 4 cells"), ("a,1\nb,1,2\n", "Line 502 has 2 cells")],
)
def test_late_faults_are_found(tmp_path, small_batches, ending, message):
    path = write_files(tmp_path, a="g,y,t\r" + "a,2,0.5\r" * 500 + ending)
    with pytest.raises(RatefitError, match=message):
        list(read_batches(path, columns=["y"]))


def test_a_glob_is_read_in_natural_order(tmp_path):
    (directory := tmp_path / "run [2]").mkdir()
    path = write_files(directory, p10="y,g\n3.5,c\n", p2="G;Y\nb;2\n", p3="y,g\n", p1="y,g\n1,\n")
    assert read(path, columns=["y", "g"]).rows() == [(1, None), (2, "b"), (3.5, "c")]


def test_files_that_differ_are_named(tmp_path):
    path = write_files(tmp_path, a="y,w\n1,2\n", b="y,v\n1,2\n")
    for options in ({}, {"columns": ["w"]}, {"columns": ["y"], "optional": ["w"]}):
        with pytest.raises(RatefitError, match=r"b\.csv: .*w"):
            read(path, **options)
    pl.DataFrame({"y": [1]}).write_parquet(tmp_path / "a.parquet")
    pl.DataFrame({"y": ["one"]}).write_parquet(tmp_path / "b.parquet")
    with pytest.raises(RatefitError, match=r"b\.parquet: Row 1 has 'one'"):
        read(tmp_path / "*.parquet")


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    write_files(tmp_path, a="y\n1\n")
    assert read("~/a.csv").item() == read("~/*.csv").item() == 1


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.csv", "There is no file absent.csv"),
        ("*.absent", "no file that matches"),
        (".", "directory"),
        ("https://example.invalid/a.csv", "only local files"),
        (io.StringIO("y\n1\n"), "binary file"),
        (3, "not a int"),
    ],
)
def test_what_is_not_a_file(path, message):
    with pytest.raises(RatefitError, match=message):
        read(path)


def test_standard_input_is_read_without_heavy_imports():
    code = (
        "import sys; from ratefit.data.files import read; print(read(sys.stdin.buffer).rows(),"
        "{'charset_normalizer', 'fastexcel', 'pyreadstat', 'pandas', 'pyarrow'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], input=b"y,g\n1,a\n", capture_output=True, check=True
    )
    assert process.stdout.strip() == b"[(1, 'a')] set()"


def test_is_large_adds_up_rows_and_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LARGE_ROWS", 1000)
    monkeypatch.setattr(reading, "LARGE_BYTES", 10)
    TABLE.write_parquet(tmp_path / "a.bin")
    TABLE.write_ipc(tmp_path / "b.bin")
    text = write_files(tmp_path, a="y\n1\n2\n", b="y\n1\n2\n")
    assert is_large(tmp_path / "*.bin")
    assert is_large(text)
    assert not any(map(is_large, [*tmp_path.iterdir(), io.BytesIO(b"y\n1\n")]))
