"""Observed and expected events of each row, fitted or new, for scores and for plots of calibration."""

from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.formula.chunk import Chunk
from ratefit.postestimation.new_rows import compute_outcome, get_weights
from ratefit.postestimation.prediction_design import build_prediction_design
from ratefit.postestimation.predictions import get_exposure, predict_rates
from ratefit.results.result import Result


class RowPredictions(NamedTuple):
    """Each has shape (row_count,), and no weights are applied."""

    events: Array
    rates: Array
    exposures: Array
    weights: Array

    @property
    def means(self) -> Array:
        return self.rates * self.exposures

    def select_rows(self, rows: Array) -> RowPredictions:
        return RowPredictions(*(column[rows] for column in self))


def concatenate_predictions(pieces: list[RowPredictions]) -> RowPredictions:
    return RowPredictions(*(np.concatenate(columns) for columns in zip(*pieces, strict=True)))


def predict_rows(result: Result, chunks: list[Chunk], group: str | None) -> RowPredictions:
    model = result.model

    def predict_chunk(chunk: Chunk) -> RowPredictions:
        points = build_prediction_design(model.encoder, chunk, group)
        rates = predict_rates(model, result.distribution, points, result.level).estimate
        exposures = get_exposure(model, chunk) * np.ones(chunk.row_count)
        return RowPredictions(compute_outcome(model, chunk), rates, exposures, get_weights(model, chunk))

    return concatenate_predictions([predict_chunk(chunk) for chunk in chunks if chunk.row_count])


def apply_variance_weights(result: Result, variances: Array, weights: Array) -> Array:
    """Convert the family's variance of each row to that of its weighted count."""
    is_additive = result.model.spec.weight_type in ("frequency", "precision")
    return variances * (weights if is_additive else weights**2)


def compute_count_variances(
    result: Result, chunks: list[Chunk], rows: RowPredictions, group: str | None
) -> Array:
    """The variance of each weighted count, given its latent effects. `rows` are those of `chunks`."""
    chunks = [chunk for chunk in chunks if chunk.row_count]
    means = np.split(rows.means, np.cumsum([chunk.row_count for chunk in chunks[:-1]], dtype=np.intp))
    variances = [
        result.compute_row_variances(chunk, build_prediction_design(result.model.encoder, chunk, group), mean)
        for chunk, mean in zip(chunks, means, strict=True)
    ]
    return apply_variance_weights(result, np.concatenate(variances), rows.weights)
