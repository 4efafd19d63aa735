"""The dispersion estimator behind errors, findings, rate tables and the default Bayesian family.

    phi = sum w (y - mu)² / sum w v (1 - h),    w = 1 / (1 + v)

where v is the family's variance and h the leverage. Any w gives a consistent estimate if Var(y) = phi v
(Farrington 1996, JRSS B 58:349). Pearson's w = 1/v fails for a row that is followed until its first event:
its exposure is then random, and a short one makes (1 - mu)²/mu unbounded, whereas E(y - mu)² = E(mu) still
holds (the martingale variance). This w is Pearson's for large means and constant for small ones.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array

# A smaller dispersion widens an interval by under 7%, which is not worth reporting.
MIN_REPORTED_DISPERSION = 1.15
OVERDISPERSION_TEST_LEVEL = 0.025  # one-sided


class DispersionSums(NamedTuple):
    """Sums over rows, which add across partitions."""

    squared_residuals: float  # sum w (y - mu)²
    variances: float  # sum w v
    excess: float  # sum w ((y - mu)² - y v / mu), from which the noise of the count itself has cancelled
    excess_variance: float  # its variance under the family
    row_count: float

    def estimate_dispersion(self, residual_df: float) -> float:
        """Estimate phi, with the mean leverage for h. It is NaN without residual degrees of freedom."""
        if residual_df <= 0 or not self.variances:
            return math.nan
        return self.squared_residuals / self.variances * self.row_count / residual_df

    def estimate_overdispersion(self, residual_df: float) -> float:
        """Return phi if the score test of Dean and Lawless (1989, JASA 84:467) rejects phi = 1, else 1."""
        dispersion = self.estimate_dispersion(residual_df)
        if not dispersion >= MIN_REPORTED_DISPERSION:
            return 1.0
        # The statistic is referred to the scaled chi-squared distribution with its mean and variance.
        residual_fraction = residual_df / self.row_count
        df = 2 * self.variances**2 / self.excess_variance * residual_fraction
        statistic = (1 + self.excess / self.variances) / residual_fraction
        return dispersion if special.chdtrc(df, df * max(statistic, 0)) < OVERDISPERSION_TEST_LEVEL else 1.0


def compute_dispersion_weights(variance: Array, is_binary: bool = False) -> Array:
    """Compute w. It is 1 if no row has over one event, since `variance` may then depend on the outcome."""
    return np.ones_like(variance) if is_binary else np.asarray(1 / (1 + variance))


def sum_dispersion_terms(
    y: Array, mean: Array, variance: Array, copies: Array | None = None
) -> DispersionSums:
    """All arguments have shape (row_count,); `copies` are frequency weights."""
    weights = compute_dispersion_weights(variance)
    counted = weights if copies is None else weights * copies
    ratio = np.divide(variance, mean, out=np.ones_like(mean), where=mean > 0)
    squares = float(np.square(y - mean) @ counted)
    return DispersionSums(
        squares,
        float(variance @ counted),
        squares - float((y * ratio) @ counted),
        # 2 v² for the Poisson. The negative binomial's kurtosis adds about 6 alpha v².
        float((2 * variance**2 + 6 * ratio * (ratio - 1) * variance) @ (counted * weights)),
        float(np.count_nonzero(variance) if copies is None else copies @ (variance > 0)),
    )
