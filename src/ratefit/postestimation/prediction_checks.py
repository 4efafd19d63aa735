"""Warnings for predictions that are NaN, or that extrapolate far beyond the fitted range."""

import warnings
from collections import Counter
from pathlib import Path

import numpy as np

from ratefit.arrays import Array
from ratefit.data.decimal_years import format_decimal_year
from ratefit.errors import RatefitError, RatefitWarning, format_count, format_list
from ratefit.findings import Finding
from ratefit.formula.arithmetic import list_columns
from ratefit.formula.chunk import Chunk
from ratefit.results.model import Extent, Model

# Distance beyond an end of a predictor's fitted range, as a fraction of that range. It is a convention
# that admits a short forecast, and detects a change of unit or a missing-value code.
MAX_EXTRAPOLATION = 0.5
# A number in a column of dates is a decimal year if it is within this many years of the fitted dates.
_MAX_YEAR_DISTANCE = 100
_YEAR_RANGE = 1600, 2200  # of numbers that may be decimal years, where no fitted dates are known
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1] / "_").removesuffix("_")  # with a trailing separator


def check_date_columns(model: Model, chunk: Chunk) -> None:
    """Refuse numbers for fitted dates, and dates for fitted numbers, unless the numbers are decimal years."""
    for name in sorted((model.design_spec.date_columns ^ chunk.date_columns) & chunk.numbers.keys()):
        _, low, high, _ = model.predictor_summaries.get(name, Extent(0))
        if name not in chunk.date_columns:
            first, last = map(float, _YEAR_RANGE)
            if low is not None and high is not None:
                first, last = low - _MAX_YEAR_DISTANCE, high + _MAX_YEAR_DISTANCE
            values = chunk.numbers[name]
            if len(invalid := values[(values < first) | (values > last)]):
                raise RatefitError(
                    f"Column {name!r} held dates in the fitted rows, but has the number {invalid[0]:.10g}, "
                    "which is not a decimal year near them. Give dates, such as 2005-01-31."
                )
        elif low is not None and high is not None and not _YEAR_RANGE[0] <= low <= high <= _YEAR_RANGE[1]:
            raise RatefitError(
                f"Column {name!r} has dates, but held numbers from {low:.6g} to {high:.6g} in the fitted "
                "rows. Give numbers on that scale."
            )


def count_extrapolations(model: Model, chunk: Chunk) -> Counter[str]:
    """Count, by column, the values that exceed MAX_EXTRAPOLATION. A periodic column has none."""
    check_date_columns(model, chunk)
    counts = Counter[str]()
    for name, (_, low, high, _) in model.predictor_summaries.items():
        if name in chunk.numbers and low is not None and high is not None and not _is_periodic(model, name):
            values, margin = chunk.numbers[name], MAX_EXTRAPOLATION * (high - low)
            counts[name] = int(((values < low - margin) | (values > high + margin)).sum())
    return +counts


def _is_periodic(model: Model, name: str) -> bool:
    spec = model.spec
    return all(v.is_periodic for v in spec.formula.variables if name in v.columns) and not any(
        name in list_columns(offset) for offset in spec.rate_offsets + spec.part_offsets
    )


def warn_extrapolations(model: Model, counts: Counter[str]) -> None:
    if counts:
        columns = [
            f"{format_count(count, 'value')} of {name} (fitted from {_format_range(model, name)})"
            for name, count in counts.items()
        ]
        message = f"The prediction extrapolates far outside the fitted range for {format_list(columns)}."
        warn_caller(Finding("extrapolation", message, "Check the units, and any codes for missing values."))


def _format_range(model: Model, name: str) -> str:
    _, low, high, _ = model.predictor_summaries[name]
    assert low is not None and high is not None
    if name in model.design_spec.date_columns:
        return f"{format_decimal_year(low)} to {format_decimal_year(high)}"
    return f"{low:.6g} to {high:.6g}"


def warn_nan_predictions(unestimable_count: int, missing_count: int = 0) -> None:
    """`missing_count` rows have a missing value, and `unestimable_count` complete rows have no estimate."""
    if missing_count:
        message = f"The prediction is NaN for {format_count(missing_count, 'row')} with a missing value."
        warn_caller(Finding("missing_prediction", message, "Impute the values, or drop those rows."))
    if unestimable_count:
        message = (
            f"The prediction is NaN for {format_count(unestimable_count, 'row')} that the fitted data do "
            "not determine, because of separation, collinearity or unconnected absorbed effects."
        )
        warn_caller(Finding("unestimable_prediction", message, "The result's findings name the terms."))


def count_nans(values: Array) -> int:
    return int(np.isnan(values).sum())


def warn_caller(finding: Finding) -> None:
    warnings.warn(RatefitWarning(finding), skip_file_prefixes=(_PACKAGE_DIRECTORY,))
