"""Sums of expected counts: a total over new rows, and the events attributable to a setting."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from ratefit.data.frames import prepend_labels
from ratefit.errors import RatefitError
from ratefit.postestimation.averages import average_rates, get_total_exposure, select_population
from ratefit.postestimation.new_rows import NewRows
from ratefit.postestimation.prediction_checks import count_nans, warn_nan_predictions
from ratefit.results.distribution import Interval, stack_intervals
from ratefit.results.result import Result


def compute_total(result: Result, rows: NewRows, group: str | None) -> Interval:
    """The rows share their coefficients, so the limits of a sum are not the sums of their limits."""
    model, distribution, level = result.model, result.distribution, result.level
    (rate,) = average_rates(model, distribution, rows, [{}], group)
    if model.is_linear:
        interval = distribution.compute_interval(rate, level)
    else:
        interval = distribution.compute_interval(rate.take_log(), level).exponentiate_limits()
    warn_nan_predictions(count_nans(interval.estimate))
    return interval.multiply_limits(rows.exposure)


def estimate_attributable_events(
    result: Result, baseline: Mapping[str, Any], data: Any, group: str | None
) -> pl.DataFrame:
    """Greenland and Drescher (1993, Biometrics 49:865), conditional on the rows' covariates."""
    model, distribution, level = result.model, result.distribution, result.level
    if not baseline:
        raise RatefitError('baseline= sets at least one column, as in {"smoke": 0}.')
    rows = select_population(model, "An attributable number", data, [{}], group)
    fitted, counterfactual = average_rates(model, distribution, rows, [{}, baseline], group)
    events = distribution.compute_interval(fitted.subtract_quantity(counterfactual), level)
    log_ratio = counterfactual.take_log().subtract_quantity(fitted.take_log())
    ratio = distribution.compute_interval(log_ratio, level).exponentiate_limits()
    fraction = Interval(1 - ratio.estimate, 1 - ratio.upper, 1 - ratio.lower)
    warn_nan_predictions(count_nans(events.estimate))
    table = stack_intervals([events.multiply_limits(get_total_exposure(model, rows)), fraction]).to_frame()
    return prepend_labels({"measure": ["events", "fraction"]}, table)
