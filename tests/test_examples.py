"""The examples run as a user would run them, and give answers that are known from elsewhere."""

import runpy
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import statsmodels.formula.api as smf

import ratefit as rf

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), str(tmp_path)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return {path.name: path for path in tmp_path.iterdir() if path.stat().st_size}

    return run_example


@pytest.mark.filterwarnings("ignore::ratefit.RatefitWarning")
def test_births(run, capsys):
    files = run("births.py")
    assert {"traces.png", "ratios.png", "priors.png", "report.html"} < files.keys()
    assert "5 chains of 1,000 draws after 1,000 of warm-up" in " ".join(capsys.readouterr().out.split())
    assert pl.read_csv(files["diagnostics.csv"])["rhat"].max() < 1.05
    # The priors are wide beside the likelihood, so the posterior is near the maximum-likelihood fit.
    births = rf.datasets.births().to_pandas()
    peer = smf.poisson("births ~ majurb + North", births, exposure=births["popsize"]).fit(disp=0)
    actual = np.log(pl.read_csv(files["ratios.csv"])["estimate"].to_numpy())
    assert (np.abs(actual - peer.params[1:]) < 0.3 * peer.bse[1:]).all()


def test_reflux(run, shared_data):
    files = run("reflux.py", shared_data("reflux.csv"))
    assert {"rates.png", "families.png", "splines.png", "prior_posterior.png", "report.html"} < files.keys()
    first = pl.read_csv(files["description.csv"]).row(0, named=True)
    assert (first["mean_rate"], first["var_rate"]) == pytest.approx((0.061755, 0.00157239), rel=1e-5)
    data = pl.read_csv(shared_data("reflux.csv")).to_pandas()
    peer = smf.poisson("totalmins4 ~ bmi + esop", data, exposure=data["totalmins"]).fit(disp=0)
    daily = pl.read_csv(files["daily.csv"])
    assert daily["estimate"].to_list() == pytest.approx(list(peer.predict(daily.to_pandas(), exposure=1440)))
    errors = pl.read_csv(files["errors.csv"]).filter(term="bmi", statistic="se").row(0, named=True)
    assert errors["Model-based"] == pytest.approx(peer.bse["bmi"])
    assert min(errors["Robust"], errors["Bayesian"]) > 5 * errors["Model-based"]


def test_cohort(run):
    files = run("cohort.py")
    table = pl.read_csv(files["table.csv"])
    smokers = table.filter(variable="smoker", level="yes").row(0, named=True)
    assert smokers["crude_upper"] < smokers["adjusted_lower"] < 2 < smokers["adjusted_upper"]
    assert table.filter(variable="sex")["events"].sum() == pl.read_csv(files["cohort.csv"])["died"].sum()
    assert "Smoking and mortality" in files["report.html"].read_text("utf-8")


def test_interrupted_series(run):
    files = run("interrupted_series.py")
    assert {"series.png", "autocorrelation.png"} < files.keys()
    fraction = pl.read_csv(files["averted.csv"]).row(1, named=True)
    assert fraction["lower"] < 1 - 1 / 0.88 < fraction["upper"] < 0


def test_events_averted_in_sicily(run, shared_data):
    files = run("interrupted_series.py", shared_data("sicily.csv"))
    assert round(pl.read_csv(files["averted.csv"])["estimate"][0]) == -2376


def test_claim_frequency(run):
    files = run("claim_frequency.py")
    assert {"relativities.xlsx", "lift.png", "by_value.png"} < files.keys()
    assert pl.read_csv(files["scores.csv"])["deviance"].is_sorted(descending=True)
    youngest = pl.read_csv(files["relativities.csv"]).filter(term="agecat[1]").row(0, named=True)
    assert youngest["lower"] < 2 < youngest["upper"]


def test_disease_map(run):
    files = run("disease_map.py")
    assert {"risks.png", "exceedance.png"} < files.keys()
    risks = pl.read_csv(files["risks.csv"])
    highest = risks.row(0, named=True)
    assert highest["area"] == "D5-4" and highest["probability"] > 0.95
    assert risks.filter(pl.col("area").str.starts_with("D11-"))["probability"].max() < 0.5
