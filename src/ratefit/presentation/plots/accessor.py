"""The plots of one result, as its `plot` attribute."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate

from ratefit.presentation.plots import bayesian, calibration, checks, curves
from ratefit.presentation.plots.choropleth import plot_choropleth
from ratefit.presentation.plots.comparisons import plot_comparisons
from ratefit.presentation.plots.forest import caterpillar, forest
from ratefit.presentation.plots.observed import plot_fitted_rows
from ratefit.presentation.plots.series import plot_autocorrelation, plot_series
from ratefit.results.result import Result


def _to_method[**P, T](plot: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Plots, P], T]:
    @wraps(plot)
    def call_plot(self: Plots, /, *args: P.args, **options: P.kwargs) -> T:
        return plot(self.result, *args, **options)

    return call_plot


class Plots:
    """Each returns a matplotlib Figure, and draws on `ax` if that is given."""

    def __init__(self, result: Result) -> None:
        self.result = result

    observed = _to_method(plot_fitted_rows)
    predicted = _to_method(curves.predicted)
    ratio_curve = _to_method(curves.ratio_curve)
    forest = _to_method(forest)
    comparisons = _to_method(plot_comparisons)
    caterpillar = _to_method(caterpillar)
    series = _to_method(plot_series)
    autocorrelation = _to_method(plot_autocorrelation)
    lift = _to_method(calibration.plot_lift)
    actual_expected = _to_method(calibration.plot_actual_expected)
    choropleth = _to_method(plot_choropleth)
    residuals = _to_method(checks.residuals)
    qq = _to_method(checks.qq)
    rootogram = _to_method(checks.rootogram)
    variance = _to_method(checks.variance)
    trace = _to_method(bayesian.trace)
    posterior = _to_method(bayesian.posterior)
    prior_posterior = _to_method(bayesian.prior_posterior)
    prior_intervals = _to_method(bayesian.prior_intervals)
    predictive = _to_method(bayesian.predictive)

    def __repr__(self) -> str:
        return "Plots: " + ", ".join(name for name in dir(type(self)) if not name.startswith("_"))
