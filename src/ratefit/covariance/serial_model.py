"""The default errors of a time series: the estimator's variance under AR(1) effects plus count noise.

The estimates are those of independent rows. With the inverse information B, their covariance is

    B (scale sum_i v_i x_i x_i' + Var(sum_i w_i x_i e_i)) B,

where row i has the information w_i, the variance v_i of its score under the family, and the effect e_i on
its linear predictor. A sandwich of residuals cannot estimate the second term in a short series, because a
trend and a level change absorb the slow variation that matters to them. The restricted likelihood can.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.autoregression import Autocovariance, CellMoments, estimate_autocovariance
from ratefit.covariance.matrices import Covariance, compute_sandwich
from ratefit.covariance.scores import Scorer
from ratefit.covariance.time_index import MAX_SERIES_COUNT, TimeIndex
from ratefit.covariance.working_variance import apply_sampling_weights
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate

MIN_TIME_COUNT = 8
MIN_SERIAL_DF = 3
# One evaluation of the likelihood costs cells × (columns + 2 series)². These keep a fit to seconds.
MAX_CELL_COUNT = 100_000
MAX_OPERATION_COUNT = 2e8
_RANK_TOLERANCE = 1e-11  # on the eigenvalues of a Gram matrix with a unit diagonal
_MIN_SQUARED_RESIDUAL = 1e-12  # keeps the likelihood finite where the model fits exactly


class SerialModel(NamedTuple):
    """The part of the working model that a result keeps, for the variance of new counts."""

    autocovariance: Autocovariance
    step: float  # the unit of its lags, in the units of the time column
    series_columns: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class SerialEstimator:
    estimate: Estimate
    index: TimeIndex
    shortfall: float  # of the estimated dispersion, where underdispersion is attributed to chance

    @property
    def _partitions(self) -> list[EncodedPartition]:
        return self.estimate.problem.partitions.require_in_memory("time=")

    @property
    def is_feasible(self) -> bool:
        problem, series_count = self.estimate.problem, self.index.series_count
        cell_count = len(self.index.times) * series_count
        width = problem.column_count + sum(problem.level_counts) + 2 * series_count
        return (
            series_count <= MAX_SERIES_COUNT
            and len(self.index.times) >= MIN_TIME_COUNT
            and self.estimate.residual_df >= MIN_SERIAL_DF
            and cell_count <= MAX_CELL_COUNT
            and cell_count * width**2 <= MAX_OPERATION_COUNT
        )

    def _compute_row_terms(self, rows: EncodedPartition) -> tuple[Array, Array]:
        """Return each row's expected information, without its weight, and its working residual."""
        family = self.estimate.family
        mean = family.compute_mean(rows.compute_predictor(self.estimate.parameters))
        slope = mean if family.is_count else np.ones(rows.row_count)
        information = slope**2 / np.maximum(family.compute_variance(mean), 1e-300)
        return information, np.divide(rows.y - mean, slope, out=np.zeros_like(mean), where=information > 0)

    def _sum_by_cell(self, designs_and_weights: list[tuple[Array, Array]]) -> Array:
        return self.index.sum_by_cell(
            np.hstack([design * weights for design, weights in designs_and_weights])
        )

    def _build_prior_rows(self, width: int) -> Array:
        """Write a smooth's penalty as rows [x, residual]. As free columns, it would hide slow variation."""
        if (penalty := self.estimate.problem.penalty) is None:
            return np.empty((0, width))
        rows = np.eye(penalty.column_count, width)
        rows[:, -1] = -self.estimate.coefficients
        return np.asarray((rows * np.sqrt(penalty.precision)[:, None])[penalty.precision > 0])

    @cached_property
    def cells(self) -> CellMoments:
        pieces = []
        for rows in self._partitions:
            information, residuals = self._compute_row_terms(rows)
            is_precision = rows.weight_type in ("frequency", "precision")
            columns = np.vstack(
                [
                    rows.design.append_indicators((g.codes, g.level_count) for g in rows.groups).to_dense(),
                    residuals,
                ]
            )
            pieces.append((columns, rows.apply_weights(information) if is_precision else information))
        gram = sum(columns * weights @ columns.T for columns, weights in pieces)
        precisions = self._sum_by_cell([(np.ones((1, 1)), weights) for _, weights in pieces]).ravel()
        sums = self._sum_by_cell(pieces).reshape(len(precisions), -1)
        prior_rows = self._build_prior_rows(sums.shape[1])
        transform = _build_whitening(np.asarray(gram + prior_rows.T @ prior_rows))
        means = sums @ transform / np.where(precisions > 0, precisions, 1)[:, None]
        within = transform.T @ gram @ transform - means.T * precisions @ means
        if np.count_nonzero(precisions) == sum(np.count_nonzero(weights) for _, weights in pieces):
            within[:] = 0  # one row in each cell, so this is rounding error
        within[-1, -1] += _MIN_SQUARED_RESIDUAL * (means[:, -1] ** 2 @ precisions + _MIN_SQUARED_RESIDUAL)
        within += (prior_rows := prior_rows @ transform).T @ prior_rows
        residual_df = self.estimate.active_row_count + len(prior_rows) - (len(within) - 1)
        gaps = np.diff(self.index.times) / self.index.step
        return CellMoments(means, precisions, gaps, within, max(residual_df, 1))

    @property
    def has_series_intercepts(self) -> bool:
        """Whether the model's columns can give each series its own level."""
        cells, count = self.cells, self.index.series_count
        sums = (cells.means[:, :-1] * cells.precisions[:, None]).reshape(len(self.index.times), count, -1)
        totals = cells.precisions.reshape(-1, count).sum(axis=0)
        return bool(np.allclose(np.square(sums.sum(axis=0)).sum(axis=1), totals, rtol=1e-6, atol=0))

    @cached_property
    def model(self) -> SerialModel:
        autocovariance = estimate_autocovariance(self.cells)
        autocovariance = autocovariance._replace(noise_scale=autocovariance.noise_scale + self.shortfall)
        return SerialModel(autocovariance, self.index.step, self.index.series_columns)

    def compute_covariance(self, scorer: Scorer) -> Covariance:
        pieces, noise = [], np.zeros_like(scorer.bread)
        for rows in self._partitions:
            design = scorer.build_design(rows)
            information = rows.apply_weights(self._compute_row_terms(rows)[0])
            noise += design.compute_gram(apply_sampling_weights(rows, information))
            pieces.append((design.to_dense(), information))
        autocovariance = self.model.autocovariance
        meat = autocovariance.compute_covariance(self.cells.gaps, self._sum_by_cell(pieces))
        method = "Standard errors that allow for serial correlation (AR(1) effects plus count noise"
        if (count := self.index.series_count) > 1:
            method += f", in {count} series by {' and '.join(self.index.series_columns)}"
        return Covariance(
            compute_sandwich(scorer.bread, meat + autocovariance.noise_scale * noise),
            f"{method}), with t intervals",
            float(self.cells.residual_df),
        )


def _build_whitening(gram: Array) -> Array:
    """Map [x, z] to an orthonormal basis of x, without its redundant columns, and z."""
    scales = 1 / np.sqrt(np.maximum(gram.diagonal()[:-1], 1e-300))
    values, vectors = np.linalg.eigh(gram[:-1, :-1] * scales * scales[:, None])
    is_kept = values > _RANK_TOLERANCE
    transform = np.zeros((len(gram), is_kept.sum() + 1))
    transform[:-1, :-1] = scales[:, None] * vectors[:, is_kept] / np.sqrt(values[is_kept])
    transform[-1, -1] = 1
    return transform
