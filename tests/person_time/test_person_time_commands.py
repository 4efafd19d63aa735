import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import COMMANDS, common, main

COHORT = str(Path(__file__).parent / "cohort.csv")
SPLIT = ["--duration", "years", "--event", "died"]
CELLS = "g,age,d,t\na,40,2,100\na,50,12,200\nb,40,9,300\nb,50,30,150\n"
COLUMNS = ["-", "--events", "d", "--exposure", "t", "--strata", "age", "--by", "g"]


def run_command(*arguments, stdin=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def test_csv_is_the_librarys_table():
    result = run_command(
        "person-time", COHORT, *SPLIT, "--scales", "age=0,50:80:10", "--by", "sex", "--format", "csv"
    )
    table = rf.person_time(
        COHORT, duration="years", event="died", scales={"age": [0, 50, 60, 70, 80]}, by="sex"
    )
    assert pl.read_csv(result.stdout_bytes).equals(table)


def test_findings_go_where_each_format_can_hold_them():
    arguments = ["person-time", "-", *SPLIT, "--format"]
    json_, csv, text = (
        run_command(*arguments, f, stdin="years,died\n2,0\n0,1\n") for f in ("json", "csv", "text")
    )
    document = json.loads(json_.stdout)
    assert (document["table"], document["nobs"]) == (
        [{"events": 1, "exposure": 2.0, "events_variance": 1}],
        2,
    )
    assert [finding["code"] for finding in document["findings"]] == ["event_without_follow_up"]
    assert csv.stdout == "events,exposure,events_variance\n1,2.0,1\n"
    assert "row 2" in csv.stderr
    assert "row 2" in text.stdout
    assert json_.stderr == text.stderr == ""


def test_standardize_with_a_list_or_a_file(tmp_path):
    (tmp_path / "standard.csv").write_text("age,people\n40,1\n50,3\n")
    for standard in ("40=1,50=3", tmp_path / "standard.csv"):
        result = run_command(
            "standardize", *COLUMNS, "--standard", standard, "--versus", "a", "--format", "json", stdin=CELLS
        )
        assert [row["ratio"] for row in json.loads(result.stdout)["table"]] == pytest.approx([1, 3.15])


def test_smr_with_a_funnel(tmp_path):
    options = ["--reference", "40=10,50=100", "--per", 1000, "--funnel", tmp_path / "funnel.png"]
    assert run_command("smr", *COLUMNS, *options, stdin=CELLS).stdout.splitlines()[1].split()[:3] == [
        "a",
        "14",
        "21",
    ]
    assert (tmp_path / "funnel.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["person-time", "absent.csv", *SPLIT], "absent.csv"),
        (["person-time", COHORT, *SPLIT, "--by", "sexx"], "Did you mean 'sex'"),
        (["person-time", COHORT, *SPLIT, "--scales", "age=0:100:0"], "FIRST:LAST:STEP"),
        (["person-time", COHORT, *SPLIT, "--scales", "0,50"], "age=0,60,70"),
        (["standardize", *COLUMNS, "--standard", "world"], "who or european"),
        (["smr", *COLUMNS, "--reference", "40=0.1"], "age 50"),
        (["smr", *COLUMNS, "--reference", "internal", "--funnel", "absent/funnel.png"], "absent"),
    ],
)
def test_a_refusal_is_one_message(arguments, message):
    result = run_command(*arguments, stdin=CELLS)
    assert (result.exit_code, result.stdout, result.stderr.count("Error:")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples(name):
    assert f"  ratefit {name}" in run_command(name, "--help").stdout


def test_interruption(monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(common.DataFile, "read", raise_interrupt)
    assert run_command("person-time", COHORT, *SPLIT).exit_code == 130


def test_a_closed_pipe_prints_no_error():
    command = [sys.executable, "-m", "ratefit", "person-time", COHORT, *SPLIT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_labelled_event_is_read_by_its_codes(tmp_path):
    data = pd.DataFrame({"years": [2.0, 3.0], "died": pd.Categorical(["alive", "dead"])})
    data.to_stata(tmp_path / "cohort.dta")
    assert run_command("person-time", tmp_path / "cohort.dta", *SPLIT, "--format", "csv").stdout.endswith(
        "1,5.0,1\n"
    )
