"""Joint Wald tests under a fit's normal approximation, with the fit's own kind of errors."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ratefit.arrays import Array
from ratefit.errors import RatefitError
from ratefit.results.distribution import Quantity, combine_quantities
from ratefit.results.fit.normal import NormalApproximation
from ratefit.results.joint_test import (
    RANK_TOLERANCE,
    UNDEFINED_TEST,
    JointTest,
    find_independent_combinations,
)

_MIN_EIGENVALUE_RATIO = 1e-11  # of a covariance that is not singular to rounding error


def compute_contrast_test(normal: NormalApproximation, contrasts: Array, values: Array) -> JointTest:
    """Test that independent `contrasts` of the working coefficients, estimated as `values`, are 0."""
    # Orthonormal rows test the same thing, and keep raw powers of a year from looking singular.
    scale = np.sqrt(normal.covariance.diagonal()).clip(1e-300)
    orthonormal, triangle = np.linalg.qr((contrasts * scale).T)
    contrasts, values = orthonormal.T / scale, np.linalg.solve(triangle.T, values)
    statistic = _compute_statistic(values, contrasts @ normal.covariance @ contrasts.T)
    if isinstance(normal.df, int | float):
        return JointTest.from_wald(statistic, len(values), normal.df)
    return _build_hotelling_test(statistic, len(values), normal.df.compute_joint_df(contrasts))


def compute_quantity_test(normal: NormalApproximation, quantities: Sequence[Quantity]) -> JointTest:
    """Test that `quantities` are all zero, by the delta method. Those that repeat others add no df."""
    gradients, count = np.array([quantity.gradient for quantity in quantities]), len(normal.mean)
    if not (np.isfinite(gradients).all() and all(np.isfinite(q.values).all() for q in quantities)):
        return UNDEFINED_TEST
    gradients[:, :count] *= np.sqrt(normal.covariance.diagonal())
    weights = find_independent_combinations(gradients)
    basis = [combine_quantities(row, quantities) for row in weights]
    if not basis:
        return UNDEFINED_TEST
    values = np.concatenate([quantity.values for quantity in basis])
    if len(basis) > 1 and np.abs(weights @ gradients[:, count:]).max(initial=0) < RANK_TOLERANCE:
        return compute_contrast_test(normal, np.array([q.gradient for q in basis])[:, :count], values)
    errors = [normal.compute_quantity_errors(quantity) for quantity in basis]
    covariance = np.diag([float(error.se[0]) ** 2 for error in errors])
    for i, j in combinations(range(len(basis)), 2):  # 2 Cov(a, b) = Var(a) + Var(b) - Var(a - b)
        variance = normal.compute_quantity_errors(basis[i].subtract_quantity(basis[j])).se[0] ** 2
        covariance[i, j] = covariance[j, i] = (covariance[i, i] + covariance[j, j] - variance) / 2
    df = float(min(np.min(error.df) for error in errors))
    statistic = _compute_statistic(values, covariance)
    return _build_hotelling_test(statistic, len(basis), max(df - len(basis) + 1, min(df, 1)))


def _compute_statistic(values: Array, covariance: Array) -> float:
    variances, vectors = np.linalg.eigh(covariance)
    if variances[0] <= _MIN_EIGENVALUE_RATIO * variances[-1]:
        raise RatefitError(
            "These errors rest on too few clusters or residuals to test so many coefficients at once."
        )
    return float(((vectors.T @ values) ** 2 / variances).sum())


def _build_hotelling_test(statistic: float, count: int, denominator_df: float) -> JointTest:
    """Hotelling's T² on the F scale, for a covariance matrix that is estimated as a whole."""
    return JointTest.from_wald(statistic / (1 + (count - 1) / denominator_df), count, denominator_df)
