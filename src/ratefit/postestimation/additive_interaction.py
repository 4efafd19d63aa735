"""The relative excess risk due to interaction (RERI)."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from ratefit.arguments import check_column
from ratefit.data.frames import prepend_labels
from ratefit.data.labels import Level
from ratefit.errors import RatefitError
from ratefit.findings import Finding
from ratefit.postestimation.averages import MAX_SETTINGS
from ratefit.postestimation.prediction_checks import count_nans, warn_caller, warn_nan_predictions
from ratefit.postestimation.prediction_design import check_predictor
from ratefit.postestimation.relative_rates import compute_relative_log_rates, resolve_levels
from ratefit.results.distribution import Quantity, combine_quantities, stack_intervals
from ratefit.results.model import Model
from ratefit.results.result import Result

type Exposure = str | Mapping[str, Sequence[Any]]

# Relative to the terms of a sum: far above float64's rounding error, and far below any standard error.
_CANCELLATION_TOLERANCE = 1e-10


def estimate_reri(result: Result, a: Exposure, b: Exposure, group: str | None) -> pl.DataFrame:
    """Compute RERI = RR11 - RR10 - RR01 + 1 from adjusted rates, with Hosmer and Lemeshow's (1992) limits."""
    model = result.model
    (first, first_levels), (second, second_levels) = _resolve_exposure(model, a), _resolve_exposure(model, b)
    if first == second:
        raise RatefitError(f"An interaction needs two different columns, but both are {first!r}.")
    if (count := len(first_levels) * len(second_levels)) > MAX_SETTINGS:
        raise RatefitError(
            f"{first} and {second} have {count:,} combinations; the limit is {MAX_SETTINGS:,}."
        )
    if not any({first, second} <= columns for columns in model.term_columns):
        message = (
            f"The model has no interaction of {first} with {second}, so this RERI follows from its form."
        )
        warn_caller(Finding("no_interaction", message, f"Write {first} * {second} in the formula."))
    cells = list(product(first_levels, second_levels))
    settings = [{first: first_levels[i], second: second_levels[j]} for i, j in cells]
    rates = compute_relative_log_rates(result, settings, {}, group, "This RERI") or []
    ratios = {
        cell: rate.subtract_quantity(rates[0]).take_exp() for cell, rate in zip(cells, rates, strict=True)
    }
    i0, j0 = cells[0]
    exposed = [(i, j) for i, j in cells if i != i0 and j != j0]
    excesses = [
        _compute_excess((ratios[i, j], ratios[i, j0], ratios[i0, j], ratios[i0, j0])) for i, j in exposed
    ]
    limits = stack_intervals(
        [result.distribution.compute_interval(excess, result.level) for excess in excesses]
    )
    warn_nan_predictions(count_nans(limits.estimate))
    table = limits.to_frame().with_columns(p=np.array([result.test_quantities([e]).p for e in excesses]))
    return prepend_labels({first: [i for i, _ in exposed], second: [j for _, j in exposed]}, table)


def _compute_excess(ratios: Sequence[Quantity]) -> Quantity:
    """Combine RR11, RR10, RR01 and RR00.

    An additive model's RERI is 0 for all parameters. It is returned as exactly 0, because a test would
    otherwise divide one rounding error by another.
    """
    excess = combine_quantities((1, -1, -1, 1), ratios)
    for total, *terms in zip(excess, *ratios, strict=True):  # the values, then the gradient
        if total is not None and not np.abs(total).max() < _CANCELLATION_TOLERANCE * np.abs(terms).max():
            return excess
    gradient = None if excess.gradient is None else np.zeros_like(excess.gradient)
    return Quantity(np.zeros_like(excess.values), gradient)


def _resolve_exposure(model: Model, exposure: Exposure) -> tuple[str, dict[Level, Any]]:
    if isinstance(exposure, Mapping) and len(exposure) != 1:
        raise RatefitError(
            f'An exposure is one column, as in "smoke" or {{"age": [40, 60]}}, not {exposure!r}.'
        )
    ((column, values),) = exposure.items() if isinstance(exposure, Mapping) else [(exposure, None)]
    check_predictor(model.encoder, check_column("column", column))
    remedy = "Give its unexposed and exposed values, in that order."
    return column, resolve_levels(model, column, values, remedy)
