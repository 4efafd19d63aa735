"""The rate at typical values of the predictors."""

import warnings

import polars as pl

from ratefit.errors import RatefitError, RatefitWarning
from ratefit.postestimation.ratios import get_held_values
from ratefit.results.result import Result


def compute_baseline_rate(result: Result, per: float) -> pl.DataFrame:
    """Return `estimate, lower, upper`, with numeric columns at their means and factors at the reference."""
    formula = result.model.spec.formula
    if formula.absorbed:
        raise RatefitError("A model with absorbed effects has no single baseline rate. See adjusted_rates().")
    row = {name: [value] for name, value in get_held_values(result.model, None).items()}
    with warnings.catch_warnings(action="ignore", category=RatefitWarning):  # NaN is reported by the caller
        rate = result.predict_rate(row or {"row": [1]}, per, group="typical" if formula.random else None)
    return rate.select("estimate", "lower", "upper")
