"""Confidence limits for Poisson counts and for weighted sums of them."""

import numpy as np
import scipy

from ratefit.arrays import Array


def compute_exact_limits(events: Array, level: float, inflation: Array | float = 1) -> tuple[Array, Array]:
    """Compute Garwood's limits for the mean of each count, which need not be whole.

    With k = `inflation`, they are k times the limits for events / k, whose variance is k times the Poisson's.
    """
    events, tail = np.asarray(events, dtype=float) / inflation, (1 - level) / 2
    lower = np.where(events == 0, 0.0, scipy.special.gammaincinv(events, tail))
    return inflation * lower, inflation * scipy.special.gammainccinv(events + 1, tail)


def compute_gamma_limits(
    total: Array, variance: Array, max_weight: Array, level: float
) -> tuple[Array, Array]:
    """Fay and Feuer's limits for a weighted sum of counts, whose largest weight is `max_weight`."""
    tail = (1 - level) / 2
    shape, scale = _match_gamma_moments(total, variance)
    lower = np.where(total == 0, 0.0, scale * scipy.special.gammaincinv(shape, tail))
    shape, scale = _match_gamma_moments(total + max_weight, variance + max_weight**2)
    return lower, scale * scipy.special.gammainccinv(shape, tail)


def compute_ratio_limits(numerator: Array, denominator: Array, level: float) -> Array:
    """Return the ratio and its limits, of shape (3, n). The arguments are as for the lower limit."""
    with np.errstate(divide="ignore", invalid="ignore"):
        upper = 1 / _compute_ratio_lower_limit(denominator, numerator, level)
        lower = _compute_ratio_lower_limit(numerator, denominator, level)
        return np.array([numerator[0] / denominator[0], lower, upper])


def _compute_ratio_lower_limit(numerator: Array, denominator: Array, level: float) -> Array:
    """Compute the lower limit for a ratio of independent weighted sums, each (total, variance, max_weight).

    It divides the gamma behind one's lower limit by that behind the other's upper limit, which gives an
    F distribution. With equal weights it is the exact conditional limit.
    """
    (total, variance, _), (other, other_variance, max_weight) = numerator, denominator
    shape, _ = _match_gamma_moments(total, variance)
    other_shape, _ = _match_gamma_moments(other + max_weight, other_variance + max_weight**2)
    quantile = scipy.special.fdtri(2 * shape, 2 * other_shape, (1 - level) / 2)
    limit: Array = total / (other + max_weight) * np.where(total == 0, 0.0, quantile)
    return limit


def _match_gamma_moments(mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return the shape and scale with these moments; NaN where there are no events."""
    with np.errstate(invalid="ignore"):
        return mean**2 / variance, variance / mean
