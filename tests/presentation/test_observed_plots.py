"""Binned rates and bands, rate columns beside counts, the coefficient scale, and the focus of a report."""

import re

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import ratefit as rf
from ratefit.postestimation.local_rates import compute_smooth, sum_bins
from ratefit.postestimation.observed import Axis, build_observed_frame, sample_rows


def simulate_rows(generator, row_count, log_rate, shape=None):
    x, t = generator.uniform(0, 1, row_count), generator.uniform(0.02, 2, row_count)
    frailty = 1 if shape is None else generator.gamma(shape, 1 / shape, row_count)
    return {"x": x, "t": t, "y": generator.poisson(t * np.exp(log_rate + x) * frailty)}


def test_rare_events_are_binned_with_their_exposure():
    data = simulate_rows(np.random.default_rng(0), 8000, -4)
    (ax,) = rf.plot.observed(data, "x", events="y", exposure="t").axes
    circles = ax.collections[0]
    pooled = np.average(circles.get_offsets()[:, 1], weights=circles.get_sizes())
    assert pooled == pytest.approx(data["y"].sum() / data["t"].sum())
    assert ax.get_ylim()[1] < 3 * ax.lines[0].get_ydata().max() and "binned" in ax.get_title("left")
    (ax,) = rf.plot.observed(data, "x", events="y", exposure="t", points="rows").axes
    assert len(ax.collections[0].get_offsets()) > 4000


def test_the_band_covers_an_overdispersed_rate():
    generator, axis, coverages = np.random.default_rng(1), Axis("x", None), []
    for _ in range(100):
        frame = build_observed_frame(simulate_rows(generator, 300, 1, shape=2), "y", "t", "x", None)
        (bins,) = sum_bins(frame, axis, None, sample_rows(frame, axis, None), False)
        x, (_, lower, upper) = compute_smooth(bins, False, 0.95)
        coverages.append(np.mean((lower < np.exp(1 + x)) & (np.exp(1 + x) < upper)))
    assert 0.91 < np.mean(coverages) < 0.98


def test_a_level_has_the_t_interval_of_its_log_mean(visits):
    (ax,) = rf.plot.observed(visits, "f", events="wide").axes
    counts = visits.filter(f="a")["wide"].to_numpy()
    half_width = stats.t.ppf(0.975, len(counts) - 1) * stats.sem(counts) / counts.mean()
    assert_allclose(
        ax.collections[-1].get_segments()[0][:, 1], counts.mean() * np.exp([-half_width, half_width])
    )


@pytest.mark.parametrize("unit", [1, 1000])
def test_a_linear_model_of_a_rate_column_stands_beside_a_poisson_one(fit_model, visits, unit):
    data = visits.with_columns(rate=unit * pl.col("y") / pl.col("t"))
    poisson, linear = fit_model("y ~ x"), fit_model("rate ~ x", data, exposure=None, family="linear")
    actual = rf.plot.predicted([linear, poisson], "x", per=100).axes[0]
    expected = fit_model("y ~ x", family="linear").plot.predicted("x", per=100).axes[0]
    assert_allclose(actual.lines[0].get_ydata(), expected.lines[0].get_ydata())
    assert actual.get_ylabel() == expected.get_ylabel()


def test_a_linear_model_of_the_counts_is_not_taken_for_rates(fit_model, visits):
    data = visits.with_columns(t=10.0)
    with pytest.raises(rf.RatefitError, match="different exposures"):
        rf.plot.predicted([fit_model("y ~ x", data), rf.fit("y ~ x", data, family="linear")], "x")


@pytest.mark.parametrize("plot", ["posterior", "prior_posterior", "prior_intervals"])
def test_posterior_plots_take_the_coefficient_scale(posterior_result, plot):
    ratios, coefficients = (
        getattr(posterior_result.plot, plot)("z", scale=s).axes[0] for s in ("ratio", "coefficient")
    )
    assert (ratios.get_xscale(), coefficients.get_xscale()) == ("log", "linear")
    assert_allclose(coefficients.lines[0].get_xdata(), np.log(ratios.lines[0].get_xdata()))


def test_arviz_keeps_names_that_are_its_dimensions(visits):
    data = visits.head(50).rename({"x": "draw", "z": "chain", "noise": "draw_", "y": "row"})
    posterior = rf.bayes("row ~ draw + chain + draw_", data, sampler="laplace", draws=20, seed=1)
    tree = posterior.to_arviz()
    for name, exported in {"draw": "draw__", "chain": "chain_", "draw_": "draw_"}.items():
        assert_allclose(tree.posterior[exported], posterior.draws[name])
    assert_allclose(tree.observed_data["row"], data["row"])


@pytest.mark.parametrize(("focus", "title"), [("z", "Rate ratio for z, by f"), ("x", "Rate ratio along x")])
def test_the_focus_leads_the_report(fit_model, round_trip, tmp_path, focus, title):
    round_trip(fit_model("y ~ f * z + x", focus=focus)).report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert title in re.search(r"<figure.*?</figure>", page, re.S)[0]
    assert re.search(rf"<li><b>(each unit of )?{focus}\b", page)


@pytest.mark.parametrize("focus", ["patient_id", "z"])
def test_the_focus_discloses_no_identifier(fit_model, visits, round_trip, tmp_path, focus):
    data = visits.with_columns(patient_id=pl.format("secret{}", pl.col("clinic") % 3))
    round_trip(fit_model("y ~ z * patient_id", data, focus=focus)).report(tmp_path / "report.html")
    assert "secret" not in (tmp_path / "report.html").read_text("utf-8")
