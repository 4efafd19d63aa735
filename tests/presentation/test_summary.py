"""The summary states each effect in a form that can be quoted."""

import math
import re

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

import ratefit as rf
from ratefit.cli import main
from ratefit.presentation.summary import summarize_result


def extract_numbers(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text.replace("95%", ""))]


@pytest.mark.parametrize("curve", ["ns(x, 6)", "bs(x, 5)", "poly(x, 3)"])
def test_a_curve_is_one_row_with_its_joint_test(fit_model, curve):
    fit = fit_model(f"y ~ {curve} + z", se="HC0")
    summary = summarize_result(fit)
    assert summary.table["term"].to_list() == [curve, "z"]
    assert summary.table["rate ratio"][0] is None
    statistic, df = fit.test(curve).row(0)[:2]
    assert f"{curve}, all coefficients jointly: p <0.0001 (chi-squared {statistic:.0f} on {df} df)" in str(
        fit
    )


def test_a_posterior_has_one_row_for_a_curve(visits):
    posterior = rf.bayes("y ~ ns(x, 3) + z", visits, exposure="t", sampler="laplace", seed=1, focus="z")
    assert summarize_result(posterior).table["term"].to_list() == ["z", "ns(x, 3)"]
    assert "on 3 df" in str(posterior)


@pytest.mark.parametrize("function", ["log", "log2", "log10"])
def test_a_logarithm_is_described_per_doubling_whatever_its_base(fit_model, function):
    elasticity = fit_model("y ~ log(t)", exposure=None).coef["log(t)"]
    (sentence,) = summarize_result(fit_model(f"y ~ {function}(t)", exposure=None)).sentences
    assert sentence.startswith("each doubling of t: ")
    assert f"elasticity {elasticity:.2f}" in sentence
    assert f"{100 * (2**elasticity - 1):.1f}% higher" in sentence or f"{2**elasticity:.2f} times" in sentence


def test_a_large_ratio_is_a_multiple():
    fit = rf.fit("y ~ x", {"y": [10, 780] * 3, "x": [0, 1] * 3}, se="model")
    half_width = 1.959964 * math.sqrt(1 / 30 + 1 / 2340)
    limits = f"{78 / math.exp(half_width):.0f} to {78 * math.exp(half_width):.0f}"
    assert f"x 1 against 0: rate 78 times as high, 95% CI {limits}" in str(fit)


def test_the_baseline_is_at_typical_values_in_the_requested_unit(fit_model, visits, round_trip):
    fit = fit_model("y ~ year + z + f", visits.with_columns(year=2000 + pl.col("x")), per=1000)
    rate = 1000 * math.exp(fit.coef["Intercept"] + fit.coef["year"] * (2000 + visits["x"].mean()))
    for result in (fit, round_trip(fit), fit.with_se("HC0")):
        baseline = dict(summarize_result(result).facts)["Baseline rate"]
        assert baseline.startswith(f"{rate:.0f} per 1,000 t") and baseline.endswith("z 0, f a")


def test_the_focus_leads_by_subgroup(fit_model, visits, round_trip):
    fit = fit_model("y ~ x + f * z", focus="z")
    *sentences, interaction = str(round_trip(fit)).split("\n\n")[1].splitlines()
    for level, sentence in zip("abc", sentences, strict=True):
        ratio = np.exp(fit.coef["z"] + fit.coef.get(f"f[{level}]:z", 0))
        assert sentence.startswith(f"z 1 against 0, where f is {level}: rate {100 * (ratio - 1):.1f}% higher")
    assert interaction.startswith("interaction of z with f")
    assert extract_numbers(interaction)[0] == pytest.approx(fit.test("f:z")["p"][0], abs=0.005)
    assert summarize_result(fit).table["term"][0] == "z"


def test_a_curved_focus_is_compared_at_round_values(fit_model):
    fit = fit_model("y ~ z + ns(x, 3)").with_display(focus="x")
    sentences = summarize_result(fit).focus_sentences
    ratio = fit.ratio_curve("x", [1], reference=0)["estimate"][0]
    assert sentences[1].startswith(f"x 1 against 0: rate {100 * (ratio - 1):.1f}% higher")


def test_the_focus_is_checked_before_the_data_are_read():
    with pytest.raises(rf.RatefitError, match="Did you mean 'dose'"):
        rf.fit("y ~ dose", "absent.csv", focus="doses")
    with pytest.raises(rf.RatefitError, match="per must be a positive number"):
        rf.bayes("y ~ dose", "absent.csv", per=0)


def test_the_command_line_takes_focus_and_per(fit_model, visits, tmp_path):
    visits.write_parquet(path := tmp_path / "visits.parquet")
    command = ["fit", str(path), "y ~ f * z", "--exposure", "t", "--focus", "z", "--per", "100"]
    assert CliRunner().invoke(main, command).stdout.strip() == str(fit_model("y ~ f * z", focus="z", per=100))


def test_a_saved_result_takes_another_focus_on_the_command_line(fit, tmp_path):
    fit.save(path := tmp_path / "fit.json")
    done = CliRunner().invoke(main, ["summary", str(path), "--focus", "f", "--per", "10"])
    assert done.stdout.strip() == str(fit.with_display(focus="f", per=10))


def test_rate_ratios_can_start_with_the_baseline(fit_model):
    fit = fit_model("y ~ z + f", per=100)
    actual = fit.rate_ratios(baseline=True)
    expected = 100 * np.exp(fit.table()["estimate", "lower", "upper"].row(0))
    assert actual.row(0) == pytest.approx(("Baseline rate per 100 t", *expected))
    assert actual[1:].equals(fit.rate_ratios())
    with pytest.raises(rf.RatefitError, match="no single baseline"):
        fit_model("y ~ z | clinic").rate_ratios(baseline=True)
