import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import ratefit as rf
from ratefit.presentation.plots.style import render_png


def test_the_series_shows_observed_fitted_and_counterfactual_rates(monthly):
    fit = rf.fit("y ~ post + harmonic(month)", monthly.reverse(), exposure="people", time="month")
    (ax,) = fit.plot.series({"post": 0}, per=1000).axes
    fitted, counterfactual = ax.lines
    assert_allclose(ax.collections[0].get_offsets()[:, 1], 1000 * monthly["y"] / monthly["people"])
    assert_allclose(fitted.get_ydata(), fit.predict_rate(monthly, 1000)["estimate"])
    expected = fit.predict_rate(monthly[48:].with_columns(post=0), 1000)["estimate"]
    assert_allclose(counterfactual.get_ydata(), expected)
    assert (fitted.get_xdata().astype("datetime64[D]") == monthly["month"].to_numpy()).all()


@pytest.mark.parametrize("function", [rf.fit, rf.bayes])
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_rows_of_one_time_are_summed_or_split_into_panels(monthly, function):
    data = pl.concat(
        [monthly.with_columns(area=pl.lit(name), y=pl.col("y") * k) for k, name in ((1, "$a$"), (2, "b"))]
    )
    before, after = data.filter(post=0), data.filter(post=1)
    result = function("y ~ area + harmonic(t, period=12)", before, seed=1)
    fitted, projected = result.plot.series(time="t", new=after).axes[0].lines
    assert fitted.get_ydata()[3] == pytest.approx(result.predict_total(data.filter(t=3))["estimate"][0])
    assert projected.get_xdata()[0] == 48
    figure = result.plot.series(time="t", by="area")
    first, second = (ax.lines[0].get_ydata() for ax in figure.axes)
    assert_allclose(second / first, 2, rtol=0.02)
    assert render_png(figure, 30)


def test_autocorrelations_skip_gaps(monthly):
    data = monthly.filter(pl.col("t") % 10 != 4)
    fit = rf.fit("y ~ post", data, exposure="people", time="month")
    residuals = np.full(72, np.nan)
    residuals[data["t"]] = fit.residuals("pearson") - fit.residuals("pearson").mean()
    pairs = np.array([residuals[:-3], residuals[3:]])
    first, second = pairs[:, ~np.isnan(pairs).any(axis=0)]
    actual = fit.plot.autocorrelation(5).axes[0].collections[-1].get_offsets()[2]
    assert_allclose(actual, [3, first @ second / np.linalg.norm(first) / np.linalg.norm(second)])


def test_lift_has_bins_of_equal_exposure_in_order_of_the_prediction(policies):
    fit, new = rf.fit("claims ~ age + area + years", policies[:2000], exposure="years"), policies[2000:]
    ax = fit.plot.lift(new, bins=2, per=1).axes[0]
    rows = new.with_columns(rate=fit.predict_rate(new)["estimate"]).sort("rate")
    low = rows.filter((pl.col("years").cum_sum() - pl.col("years")) < pl.col("years").sum() / 2)
    assert ax.lines[0].get_ydata()[0] == pytest.approx(low["claims"].sum() / low["years"].sum())
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(np.average(low["rate"], weights=low["years"]))


def test_actual_over_expected_shows_an_omitted_column(policies):
    fit = rf.fit("claims ~ area", policies, exposure="years")
    assert_allclose(fit.plot.actual_expected("area").axes[0].lines[0].get_ydata(), 1)
    ratios = fit.plot.actual_expected("age", policies, bins=4).axes[0].lines[0].get_ydata()
    assert len(ratios) == 4 and (np.diff(ratios) < -0.1).all()
    with pytest.raises(rf.RatefitError, match="as new="):
        fit.plot.actual_expected("age")
    with pytest.raises(rf.RatefitError, match="no time column"):
        fit.plot.series()
