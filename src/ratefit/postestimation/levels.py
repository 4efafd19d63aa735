"""The discrete values of a predictor: the levels of a factor, its bands, or round numbers in its range."""

import math
from typing import Any

import numpy as np

from ratefit.data.labels import Level
from ratefit.formula.bases import format_band_labels
from ratefit.results.model import Extent, Model


def map_level_values(model: Model, column: str) -> dict[Level, Any]:
    """Map each level, the reference first, to a value of `column` in it. A continuous column has none."""
    extent = model.predictor_summaries[column]
    if extent.levels:
        return {level: level for level in extent.levels}
    if not (breaks := find_band_breaks(model, column)):
        return {}
    pairs = zip(model.spec.formula.variables, model.design_spec.transforms, strict=True)
    levels = next(transform.levels for variable, transform in pairs if column in variable.columns)
    assert levels is not None and extent.low is not None
    lower_edges = np.maximum([extent.low, *breaks], extent.low).tolist()
    values = dict(zip(format_band_labels(breaks), lower_edges, strict=True))
    return {label: values[label] for label in levels}


def find_band_breaks(model: Model, column: str) -> tuple[float, ...]:
    """Return the breaks of `column` if it enters the model only through one `bands()`, or else ()."""
    pairs = zip(model.spec.formula.variables, model.design_spec.transforms, strict=True)
    match [(variable, transform) for variable, transform in pairs if column in variable.columns]:
        case [(variable, transform)] if variable.function == "bands" and variable.argument.kind == "name":
            return transform.points
    return ()


def list_round_values(extent: Extent, max_count: int = 5) -> tuple[float, ...]:
    """Return multiples of a round step within the fitted range, the one nearest the mean first.

    A skewed column is cut off at 3 times the shorter side of its mean, beyond which rows are few.
    `max_count` is exceeded where the next step would leave too few values to show a curve.
    """
    assert extent.low is not None and extent.high is not None
    mean = float(extent.typical)
    reach = 3 * min(mean - extent.low, extent.high - mean)
    low, high = max(extent.low, mean - reach), min(extent.high, mean + reach)
    if low >= high:
        return (mean,)
    magnitude = 10.0 ** math.floor(math.log10((high - low) / max_count))
    values: list[float] = []
    for step in magnitude * np.array([1, 2, 5, 10, 20]):
        multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
        if 0 < len(values) <= max_count or len(multiples) < max(2, max_count - 2):
            break
        values = [float(f"{multiple * step:.12g}") for multiple in multiples]
    reference = min(values, key=lambda value: abs(value - mean))
    return (reference, *(value for value in values if value != reference))
