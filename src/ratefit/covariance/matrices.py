"""A covariance of the working coefficients, and the matrix operations that its estimators share."""

import math
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array
from ratefit.covariance.degrees_of_freedom import MomentDf
from ratefit.findings import Finding


class Covariance(NamedTuple):
    matrix: Array  # shape (column_count, column_count)
    method: str  # a description that a paper could quote
    df: float | MomentDf = math.inf  # for all contrasts, or as a function of the contrast
    findings: tuple[Finding, ...] = ()
    assumes_family: bool = False  # whether it is valid only under the family's variance
    given_smoothness: Array | None = None  # `matrix` without the smoothing parameters' uncertainty, for tests


def compute_sandwich(bread: Array, meat: Array) -> Array:
    product = bread @ meat @ bread.T
    return np.asarray((product + product.T) / 2)


def apply_eigenvalue_floor(matrix: Array, floor: Array, metric: Array) -> Array:
    """Compute matrix + (floor - matrix)₊. Eigenvalues are relative to `metric`, so coding has no effect."""
    root = np.linalg.cholesky(metric)
    values, vectors = np.linalg.eigh(compute_sandwich(np.linalg.inv(root), floor - matrix))
    directions = root @ vectors[:, values > 0]
    return np.asarray(matrix + (directions * values[values > 0]) @ directions.T)
