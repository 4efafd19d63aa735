"""Working models for the variance of a row, as multiples of the family's variance.

Predictions use the line, intercept + slope mu. The default errors need a working variance only for rows
of high leverage, where that slope is poorly estimated, so they fix the shape: the excess over the family's
variance grows as mu ** 1.5, midway between the quasi-Poisson and the negative binomial.
"""

import math
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.families import Family
from ratefit.formula.model_frame import ModelFrame
from ratefit.model.dispersion import compute_dispersion_weights
from ratefit.model.partition import EncodedPartition
from ratefit.optimization.maximum_likelihood import Estimate

# Underdispersion within this many standard errors of a chi-squared estimate is attributed to chance.
UNDERDISPERSION_STANDARD_ERRORS = 2.0
# Var(r²) / 2 P² of a negative binomial is about 1 + 3 alpha. Alpha counts up to 1, the geometric's.
MAX_KURTOSIS_FACTOR = 4.0
# The Poisson part of a variance needs no estimate, which multiplies df by up to this.
MAX_DF_MULTIPLIER = 2.0


class WorkingVariance(NamedTuple):
    intercept: float = 1.0
    slope: float = 0.0
    dispersion: float = 1.0  # the pooled ratio to the family's variance
    shortfall: float = 0.0  # `dispersion` less its estimate from the residuals
    df_multiplier: float = 1.0
    kurtosis_factor: float | None = 1.0  # None for counts, whose factor depends on the mean
    mean_sampling_weight: float = 1.0
    root_slope: float = 0.0  # of the fixed shape, 1 + root_slope sqrt(mu)
    is_known: bool = False  # whether it replaces the residuals altogether

    def compute_ratios(self, mean: Array) -> Array | float:
        """Evaluate the fixed shape."""
        return 1 + self.root_slope * np.sqrt(mean) if self.root_slope else self.dispersion

    def compute_score_variances(
        self, rows: EncodedPartition, family: Family, eta: Array, information: Array
    ) -> Array:
        """Compute the variance of each row's weighted score under the line."""
        ratios = self.intercept + self.slope * compute_row_moments(rows, family, eta)[1]
        return np.asarray(apply_sampling_weights(rows, information) * ratios)

    def compute_kurtosis_factors(self, mean: Array, variance: Array) -> Array | float:
        """Compute Var(r²) / 2 P², from the excess of the working variance P over the family's.

        The family's own kurtosis already makes the observed information weights unequal.
        """
        if self.kurtosis_factor is not None:
            return self.kurtosis_factor
        mean, total = np.maximum(mean, 1e-100), np.maximum(self.compute_ratios(mean) * variance, 1e-100)
        excess = np.maximum(total - variance, 0)
        return np.asarray(
            1 + np.minimum(3 * excess / mean**2, MAX_KURTOSIS_FACTOR - 1) * (excess / total) ** 2
        )


def compute_row_moments(rows: EncodedPartition, family: Family, eta: Array) -> tuple[Array, Array, Array]:
    """Return y, its mean and its variance. Precision weights multiply all three, as for a rate's count."""
    distribution = family.build_distribution(eta)
    y, mean, variance = rows.y, distribution.mean, distribution.variance
    if rows.weight_type == "precision":
        return rows.apply_weights(y), rows.apply_weights(mean), rows.apply_weights(variance)
    return y, mean, variance


def apply_sampling_weights(rows: EncodedPartition, information: Array) -> Array:
    """Convert each row's weighted information to the variance of its weighted score under the family."""
    return information if rows.weight_type in ("frequency", "precision") else rows.apply_weights(information)


def _apply_copies(rows: EncodedPartition, values: Array) -> Array:
    return values if rows.copies is None else values * rows.copies


def estimate_working_variance(estimate: Estimate, frame: ModelFrame, is_risk: bool) -> WorkingVariance:
    """Solve sum w g (r² - (1 - h) P) = 0 for g = 1 and g = sqrt(mu), with the mean leverage for h."""
    family, parameters, df = estimate.family, estimate.parameters, estimate.residual_df
    is_linear, is_binary = not family.is_count, not frame.summary.parts_not_binary
    if not is_linear and (stated := frame.stated_dispersion) is not None and not frame.spec.clusters:
        ratio = stated if family.is_equidispersed else 1.0
        return WorkingVariance(ratio, dispersion=ratio, is_known=True)
    if df < 1:
        return WorkingVariance(is_known=True)

    def sum_terms(rows: EncodedPartition) -> Array:
        bound = rows.bind_family(family, parameters)
        y, mean, variance = compute_row_moments(rows, bound, rows.compute_predictor(parameters))
        weights = 1 / variance if is_linear else compute_dispersion_weights(variance, is_binary)
        squares = y - mean
        squares *= squares
        fourth = float(_apply_copies(rows, np.square(squares * weights)).sum()) if is_linear else 0.0
        weights, root = _apply_copies(rows, weights), np.sqrt(np.abs(mean) if is_linear else mean)
        poisson = weights @ mean
        squares *= weights
        weights *= variance
        information, rooted = rows.apply_weights(weights), weights * root
        moments = squares.sum(), squares @ root, weights.sum(), rooted.sum(), weights @ mean, rooted @ mean
        totals = apply_sampling_weights(rows, information).sum(), information.sum()
        return np.array([*moments, poisson, fourth, *totals])

    sums = estimate.problem.partitions.map_reduce(sum_terms)
    squares, variances, slopes = sums[:6].reshape(3, 2)
    poisson, fourth, score_variance, information = sums[6:].tolist()
    if not information:  # every outcome is certain, as when all truncated counts are 1
        return WorkingVariance(is_known=True)
    squares = squares * estimate.active_row_count / df
    estimated, weight = float(squares[0] / variances[0]), score_variance / information
    if is_linear or is_risk:
        kurtosis = fourth / max(estimate.active_row_count * estimated**2, 1e-300)
        factor = min(max((kurtosis - 1) / 2, 1.0), MAX_KURTOSIS_FACTOR)
        return WorkingVariance(estimated, 0.0, estimated, 0.0, 1.0, factor, weight)
    dispersion = max(estimated, min(1.0, estimated + UNDERDISPERSION_STANDARD_ERRORS * math.sqrt(2 / df)))
    steepest = max(dispersion - 1, 0.0) * variances[0] / slopes[0]  # the slope at which the intercept is 1
    spread = slopes[1] - slopes[0] * variances[1] / variances[0]
    slope = (squares[1] - dispersion * variances[1]) / spread if spread > 1e-9 * slopes[1] else steepest
    slope = min(max(slope, 0.0), steepest)
    poisson_share = poisson / (dispersion * variances[0])
    return WorkingVariance(
        intercept=float(dispersion - slope * slopes[0] / variances[0]),
        slope=float(slope),
        dispersion=dispersion,
        shortfall=dispersion - estimated,
        df_multiplier=float(1 / max(1 - poisson_share**2, 1 / MAX_DF_MULTIPLIER)),
        kurtosis_factor=None,
        mean_sampling_weight=weight,
        root_slope=float(max(dispersion - 1, 0.0) * variances[0] / variances[1]),
    )
