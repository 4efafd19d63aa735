import io
import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import ratefit as rf
from ratefit.cli import main

PANEL = Path(__file__).with_name("panel.csv")


def run_fit(*arguments, file=PANEL, formula="y ~ x + f", **options):
    return CliRunner().invoke(main, ["fit", str(file), formula, "--exposure", "t", *arguments], **options)


@pytest.mark.parametrize(
    "options",
    [
        {"family": "negbin", "weights": "w", "level": 0.9},
        {"se": "HAC", "lags": 2},
        {"se": "bootstrap", "replicates": 50, "seed": 3},
        {"cluster": "g", "correlation": "exchangeable"},
    ],
)
def test_options_have_the_python_names(options):
    stdout = run_fit("--format", "csv", *(f"--{name}={value}" for name, value in options.items())).stdout
    expected = rf.fit("y ~ x + f", PANEL, exposure="t", **options).table()
    assert_allclose(pl.read_csv(io.StringIO(stdout)).drop("term"), expected.drop("term"))


@pytest.mark.parametrize(
    ("format", "mark"), [("text", "rate ratio"), ("markdown", "| term"), ("latex", r"\begin{tabular}")]
)
def test_formats(format, mark):
    assert mark in run_fit("--format", format).stdout


def test_json_from_standard_input_has_null_for_no_estimate():
    stdout = run_fit("--format", "json", file="-", formula="y ~ x + I(2 * x)", input=PANEL.read_text()).stdout
    document = json.loads(stdout)
    assert document["nobs"] == 120
    assert document["table"][2]["estimate"] is None
    assert "collinear" in [finding["code"] for finding in document["findings"]]


@pytest.mark.parametrize("arguments", [["--se", "HC9"], ["--cluster", "nowhere"], ["--lags", "two"]])
def test_bad_options_exit_with_status_2(arguments):
    result = run_fit(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert arguments[1] in result.stderr


def test_an_error_is_one_message_without_a_traceback():
    command = [sys.executable, "-m", "ratefit", "fit", PANEL, "x ~ f"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert len(result.stderr.splitlines()) == 1
    assert "negative" in result.stderr
