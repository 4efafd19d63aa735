"""Scores of predictions against observed counts. They depend on the predicted means alone."""

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array
from ratefit.errors import RatefitError, format_count
from ratefit.findings import Finding
from ratefit.postestimation.prediction_checks import warn_caller
from ratefit.postestimation.row_predictions import RowPredictions


def compute_poisson_deviance(rows: RowPredictions, means: Array) -> float:
    """It is a consistent score for the mean of any counts (Gneiting 2011, JASA 106:746)."""
    return float(2 * special.kl_div(rows.events, means) @ rows.weights)


def compute_gini(rows: RowPredictions) -> float:
    """One less twice the area under the share of events against that of exposure, by predicted rate."""
    codes = np.unique(rows.rates, return_inverse=True)[1]  # tied rows form one straight segment
    events, exposures = (np.bincount(codes, rows.weights * x) for x in (rows.events, rows.exposures))
    return float(1 - (2 * events.cumsum() - events) @ exposures / (events.sum() * exposures.sum()))


def drop_unscored_rows(rows: RowPredictions, dropped_count: int = 0) -> RowPredictions:
    """Drop the rows without a prediction, and warn of those and of `dropped_count` earlier ones."""
    is_scored = ~np.isnan(rows.rates)
    if not is_scored.any():
        raise RatefitError("No row has a prediction, so there is nothing to score.")
    if count := dropped_count + int((~is_scored).sum()):
        message = (
            f"The scores leave out {format_count(count, 'row')} with a missing value, or with a level that "
            "had no events in the fitted rows."
        )
        remedy = "Compare models on the same rows. Merge rare levels, or give them random effects."
        warn_caller(Finding("unscored_rows", message, remedy))
    return rows.select_rows(is_scored & (rows.weights > 0))


@np.errstate(all="ignore")
def tabulate_scores(rows: RowPredictions, has_frequencies: bool) -> pl.DataFrame:
    actual, expected, exposure = (x @ rows.weights for x in (rows.events, rows.means, rows.exposures))
    deviance = np.float64(compute_poisson_deviance(rows, rows.means))
    null_deviance = compute_poisson_deviance(rows, rows.exposures * actual / exposure)
    scores = {
        "rows": round(rows.weights.sum()) if has_frequencies else len(rows.weights),
        "actual": actual,
        "expected": expected,
        "actual_over_expected": actual / expected,
        "deviance": deviance,
        "mean_deviance": deviance / rows.weights.sum(),
        "deviance_explained": 1 - deviance / null_deviance,
        "gini": compute_gini(rows),
    }
    return pl.DataFrame({name: [value] for name, value in scores.items()})
