"""No output overwrites an input, and a failed write keeps the previous file."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main
from ratefit.writing import open_atomically

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and resource limits")


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch, visits, fit):
    """The inputs end in .txt where the suffix rule would otherwise mask the input guard."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("run[1]/a").mkdir(parents=True)
    for name in ("data.txt", "data.csv", "run[1]/a/data.txt", "run[1]/a/data.csv"):
        visits.write_csv(name)
    Path("symbolic.txt").symlink_to("data.txt")
    Path("hard.txt").hardlink_to("data.txt")
    fit.save("model.json")


def read_directory():
    """The contents of every file, except matplotlib's font cache under HOME."""
    paths = (path for path in Path().rglob("*") if "matplotlib" not in str(path))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def run_python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=120, **options
    )


ALIASES = [
    ("data.txt", "./run[1]/../data.txt"),
    ("data.txt", "symbolic.txt"),
    ("symbolic.txt", "data.txt"),
    ("data.txt", "hard.txt"),
    ("~/data.txt", "data.txt"),
    ("data.txt", "~/data.txt"),
    ("run[1]/**/*.txt", "run[1]/a/data.txt"),
]


@pytest.mark.parametrize(("source", "output"), ALIASES)
def test_an_alias_of_the_input_is_rejected(source, output):
    expected, fit = read_directory(), rf.fit("y ~ x", source)
    for write in (fit.save, fit.report):
        with pytest.raises(rf.RatefitError, match="also an input"):
            write(output)
    for option in ("--save", "--report"):
        result = CliRunner().invoke(main, ["fit", source, "y ~ x", option, output])
        assert (result.exit_code, result.stdout) == (2, "")
        assert "also an input" in result.stderr
    assert read_directory() == expected


def test_the_input_is_protected_after_a_change_of_directory(monkeypatch):
    fit = rf.fit("y ~ x", "data.txt")
    monkeypatch.chdir("run[1]")
    with pytest.raises(rf.RatefitError, match="also an input"):
        fit.save("../data.txt")


@pytest.mark.parametrize(
    "arguments",
    [
        "predict model.json run[1]/**/*.csv --output run[1]/a/data.csv",
        "predict ~/model.json data.csv --output model.json",
        "fit data.csv y~x --save out --report ~/out",
        "demo --report data.csv",
    ],
)
def test_commands_protect_every_input(arguments):
    expected = read_directory()
    result = CliRunner().invoke(main, arguments.split())
    assert result.exit_code == 2 and "overwritten" in result.stderr
    assert read_directory() == expected


def test_redirected_standard_input_is_protected():
    expected = read_directory()
    with Path("data.txt").open("rb") as file:
        process = run_python("-m", "ratefit", "fit", "-", "y ~ x", "--save", "data.txt", stdin=file)
    assert process.returncode == 2 and "also an input" in process.stderr
    assert read_directory() == expected


def test_the_file_behind_a_frame_or_a_loaded_result_is_protected_by_its_suffix():
    expected, loaded = read_directory(), rf.load("model.json")
    for write, path in [
        (rf.fit("y ~ x", pl.scan_csv("data.csv")).save, "data.csv"),
        (loaded.report, "model.json"),
    ]:
        with pytest.raises(rf.RatefitError, match="overwritten"):
            write(path)
    assert read_directory() == expected
    loaded.save("model.json")
    assert rf.load("model.json").coef == loaded.coef


@pytest.mark.parametrize(
    "path",
    [None, 3, b"a", "", ".", "new/", "a\0b", "absent/a", "data.csv/a", "a" * 5000],
    ids=lambda path: repr(path)[:12],
)
def test_an_unusable_path_is_a_ratefit_error(fit, path):
    expected = read_directory()
    for write in (fit.save, fit.report):
        with pytest.raises(rf.RatefitError):
            write(path)
    assert read_directory() == expected


def test_a_tilde_that_names_no_user_is_part_of_the_file_name(fit):
    fit.save("~result.json")
    assert Path("~result.json").is_file()


@posix_only
def test_a_write_keeps_the_link_the_permissions_and_the_signal_handler(fit):
    Path("link.json").symlink_to("model.json")
    Path("model.json").chmod(0o600)
    handler = signal.getsignal(signal.SIGTERM)
    fit.save("link.json")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(fit.save, "link.json").result()
    assert Path("link.json").is_symlink() and Path("model.json").stat().st_mode & 0o777 == 0o600
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
def test_an_exception_keeps_the_previous_file(error_type):
    expected = read_directory()
    with pytest.raises(error_type), open_atomically("model.json") as file:
        file.write(b"incomplete")
        raise error_type
    assert read_directory() == expected


@posix_only
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failed_write_exits_with_status_2_and_keeps_the_previous_file(name):
    Path(name).write_text("previous")
    expected = read_directory()
    script = "import resource as r, ratefit.cli; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); ratefit.cli.main()"
    process = run_python("-Bc", script, "predict", "model.json", "data.csv", "--output", name)
    assert process.returncode == 2 and f"Cannot write {name}" in process.stderr
    assert read_directory() == expected


ENDLESS_WRITE = """
import itertools, os, pathlib, sys, time
import polars as pl
from ratefit.presentation.table_files import write_batches

def generate_batches():
    for index in itertools.count():
        if index == 3:
            os.kill(os.getpid(), int(sys.argv[2]))
        time.sleep(0.01)
        yield pl.DataFrame({"index": [index]})

write_batches(generate_batches(), pathlib.Path(sys.argv[1]))
"""


@posix_only
@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_write_and_keeps_the_previous_file(name, signal_number):
    Path(name).write_text("previous")
    expected = read_directory()
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + ENDLESS_WRITE
    assert run_python("-c", script, name, str(int(signal_number))).returncode == -signal_number
    assert read_directory() == expected


@pytest.mark.parametrize("name", ["table.txt", "table.dat", "table"])
def test_a_table_read_into_a_frame_is_not_replaced(tmp_path, name):
    (path := tmp_path / name).write_text(text := "y,x\n1,0\n4,1\n2,0\n6,1\n")
    result = rf.fit("y ~ x", rf.read(path))
    for write in (result.save, result.report):
        with pytest.raises(rf.RatefitError, match="would be overwritten"):
            write(path)
    assert path.read_text() == text
    for _ in range(2):  # an earlier output may be replaced, whatever its suffix
        result.save(tmp_path / "model.txt")
