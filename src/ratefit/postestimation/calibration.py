"""Actual and expected events in groups of rows, by predicted rate or by a column."""

from typing import Any

import numpy as np
import polars as pl
from scipy import special

from ratefit.arrays import Array
from ratefit.data.labels import format_label, sort_naturally
from ratefit.errors import RatefitError, suggest_name
from ratefit.formula.bases import format_band_labels
from ratefit.formula.chunk import Chunk
from ratefit.postestimation.new_rows import allow_new_levels, read_new_rows
from ratefit.postestimation.row_predictions import RowPredictions, compute_count_variances, predict_rows
from ratefit.results.result import Result

MAX_LEVEL_COUNT = 200


def tabulate_calibration(
    result: Result, column: str | None, new: Any, bin_count: int, group: str | None
) -> pl.DataFrame:
    """Return `label, exposure, expected, actual`, and `lower, upper` for the mean of `actual`.

    Without `column`, the rows are binned by predicted rate. Bins have about equal exposure.
    """
    model, group = result.model, allow_new_levels(result.model, group)
    if model.is_linear:
        raise RatefitError("A linear model has no distribution for a count. Use poisson or negbin.")
    if new is not None:
        required = [*filter(None, [column])]
        rows = read_new_rows(model, new, group, with_outcome=True, required=required, drop_incomplete=True)
        chunks = rows.chunks.parts
    elif column is None or column in model.spec.columns:
        chunks = model.require_frame("A plot of calibration").chunks.require_in_memory(
            "A plot of calibration"
        )
    else:
        raise RatefitError(
            f"{column!r} is not a column of the model, so pass the rows that have it as new=. "
            f"{suggest_name(column, model.spec.columns)}"
        )
    predictions = predict_rows(result, chunks, group)
    values = pl.Series(predictions.rates) if column is None else _concatenate_column(chunks, column)
    is_kept = ~np.isnan(predictions.rates) & (predictions.exposures * predictions.weights > 0)
    variances = compute_count_variances(result, chunks, predictions, group)[is_kept]
    predictions = predictions.select_rows(is_kept)
    labels, codes = _assign_bins(values.filter(is_kept), predictions, bin_count)
    if column is None:
        labels = [str(number + 1) for number in range(len(labels))]
    exposure, expected, actual = (
        np.bincount(codes, x * predictions.weights)
        for x in (predictions.exposures, predictions.means, predictions.events)
    )
    # Garwood's limits for the actual count, scaled by the dispersion that the model estimates.
    dispersion = np.bincount(codes, variances) / np.maximum(expected, 1e-300)
    tail, count = (1 - result.level) / 2, actual / dispersion
    lower = dispersion * np.nan_to_num(special.gammaincinv(count, tail))
    upper = dispersion * special.gammaincinv(count + 1, 1 - tail)
    columns = {"exposure": exposure, "expected": expected, "actual": actual, "lower": lower, "upper": upper}
    return pl.DataFrame({"label": labels, **columns})


def _concatenate_column(chunks: list[Chunk], name: str) -> pl.Series:
    pieces = [chunk.get_column(name).to_frame("value") for chunk in chunks if chunk.row_count]
    values = pl.concat(pieces, how="vertical_relaxed").to_series()
    declared = next((c.factors[name].declared for c in chunks if name in c.factors), ())
    return values.cast(pl.Enum(declared)) if declared else values


def _assign_bins(values: pl.Series, rows: RowPredictions, bin_count: int) -> tuple[list[str], Array]:
    levels = values.unique().sort()
    if values.dtype.is_numeric() and len(levels) > bin_count:
        numbers, probabilities = values.cast(pl.Float64).to_numpy(), np.arange(1, bin_count) / bin_count
        weights = rows.exposures * rows.weights
        breaks = np.unique(np.quantile(numbers, probabilities, method="inverted_cdf", weights=weights))
        # A bin ends with the quantile, so it is the next value that starts the next bin.
        distinct = levels.cast(pl.Float64).to_numpy()
        breaks = distinct[np.unique((np.searchsorted(distinct, breaks) + 1).clip(max=len(distinct) - 1))]
        return format_band_labels(tuple(breaks.tolist())), np.searchsorted(breaks, numbers, "right")
    if len(levels) > MAX_LEVEL_COUNT:
        raise RatefitError(f"The column has {len(levels):,} levels; the limit is {MAX_LEVEL_COUNT}.")
    ordered = sort_naturally(levels) if values.dtype == pl.String else levels.to_list()
    codes = values.replace_strict(ordered, list(range(len(ordered))), return_dtype=pl.Int64)
    return [format_label(level) for level in ordered], codes.to_numpy()
