"""The baseline rate of a summary."""

import math
from collections.abc import Collection

from ratefit.data.decimal_years import format_decimal_year
from ratefit.data.labels import format_label
from ratefit.errors import RatefitError, format_list
from ratefit.postestimation.baseline import compute_baseline_rate
from ratefit.presentation.journal import NOT_ESTIMABLE
from ratefit.presentation.summary.labels import choose_rate_multiplier, format_interval_name, format_rate_unit
from ratefit.presentation.tables import format_number
from ratefit.results.model import Model
from ratefit.results.result import Result

_ROUNDING_ERROR = 1e-10  # of a centred column's mean, relative to its maximum


def describe_baseline(result: Result, hidden_columns: Collection[str]) -> str:
    model = result.model
    per = choose_rate_multiplier(result) if model.spec.exposure_name or model.display.per else 1
    try:
        estimate, lower, upper = compute_baseline_rate(result, per).row(0)
    except RatefitError:  # the means may be in an empty band, or outside the domain of a transform
        return f"{NOT_ESTIMABLE} at the means of the numeric columns"
    if math.isnan(estimate):
        return NOT_ESTIMABLE
    limits = f"{format_interval_name(result)} {format_number(lower, 3)} to {format_number(upper, 3)}"
    parts = [f"{format_number(estimate, 3)} {format_rate_unit(result, per)}", limits]
    extents = model.predictor_summaries
    if any(name in hidden_columns for name in extents):
        parts.append("with numeric columns at their means and factors at their reference levels")
    elif extents:
        parts.append("at " + format_list([f"{name} {_format_typical(model, name)}" for name in extents]))
    return ", ".join(parts + ["in a typical group"] * bool(result.group_sd))


def _format_typical(model: Model, name: str) -> str:
    extent = model.predictor_summaries[name]
    if not extent.levels and abs(float(extent.typical)) < _ROUNDING_ERROR * (extent.high or 0):
        return "0 (mean)"
    if name in model.design_spec.date_columns and not extent.levels:
        return f"{format_decimal_year(float(extent.typical))} (mean)"
    return format_label(extent.typical) if extent.levels else f"{format_number(float(extent.typical))} (mean)"
