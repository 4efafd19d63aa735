"""Satterthwaite degrees of freedom as a function of the contrast, whatever the coding of the columns.

If unit g (a row or a cluster) contributes c'A_g c to the working variance c'Nc of the contrast c, then

    1 / df(c) = sum_g (c'A_g c)² / (c'Nc)²

(Bell and McCaffrey 2002, Survey Methodology 28:169). The numerator is a quartic form. It is stored as a
factor of its coefficient matrix, so that a result needs and holds no rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.design import Design

# Units with a smaller leverage together add under 1% to 1/df, which moves a 95% limit by under 1.3%.
MIN_COUNTED_LEVERAGE = 0.01
MAX_MOMENT_VALUES = 200_000  # units x pairs of directions; bounds time and the size of a saved result
MIN_EXACT_DIRECTIONS = 12
# Outside the exact directions, sum s_g² is taken as this fraction of its upper bound, sum s_g leverage_g.
# The true fraction is 1 for the mean of one level, 1/2 for a difference of two, 3/(p + 2) for a covariate.
REMAINDER_FRACTION = 1 / 3
_TIE_TOLERANCE = 1e-6


class DegreesOfFreedom(Protocol):
    def compute_contrast_df(self, contrasts: Design, variance_share: Array | float = 1.0) -> Array:
        """For each row of `contrasts`, where the estimated part is `variance_share` of the variance."""

    def compute_joint_df(self, restrictions: Array) -> float:
        """The denominator df of Hotelling's test of `restrictions`, of shape (count, column_count)."""


def pack_symmetric(matrices: Array) -> Array:
    """Map shape (..., k, k) to (..., k (k + 1) / 2), keeping Frobenius products."""
    first, second, scale = _index_pairs(matrices.shape[-1])
    return np.asarray(matrices[..., first, second] * scale)


def pack_outer_products(vectors: Array) -> Array:
    """`pack_symmetric` of z z' for each column z of `vectors`; the result has one row for each."""
    first, second, scale = _index_pairs(len(vectors))
    return np.asarray((vectors[first] * vectors[second]).T * scale)


@cache
def _index_pairs(size: int) -> tuple[Array, Array, Array]:
    first, second = np.tril_indices(size)
    return first, second, np.where(first == second, 1, math.sqrt(2))


@dataclass(frozen=True, eq=False)
class MomentDf:
    """1/df(c) = (|F pack(z z')|² + (c'Rc)(c'Nc) + sum_j (c'C_j c)²) / (c'Nc)², with z = D'c."""

    working_covariance: Array  # N, shape (p, p)
    directions: Array  # D, shape (p, k)
    factor: Array  # F, shape (rank, k (k + 1) / 2)
    remainder: Array | None  # R, shape (p, p), for the directions outside D
    components: Array  # C, shape (count, p, p): variance components, each over the root of its df
    minimum: float
    maximum: float
    multiplier: float = 1.0  # on df, after the limits

    def compute_contrast_df(self, contrasts: Design, variance_share: Array | float = 1.0) -> Array:
        variances = contrasts.compute_quadratic_forms(self.working_covariance)
        noise = np.zeros(contrasts.row_count)
        for block in contrasts.split_rows(self.factor.shape[1]) if self.factor.size else ():
            projected = contrasts.select_rows(block).multiply_coefficients(self.directions.T)
            noise[block] = np.square(pack_outer_products(projected) @ self.factor.T).sum(axis=1)
        if self.remainder is not None:
            noise += contrasts.compute_quadratic_forms(self.remainder) * variances
        for component in self.components:
            noise += contrasts.compute_quadratic_forms(component) ** 2
        inverse = np.divide(noise, variances**2, out=np.zeros_like(noise), where=noise > 0)
        return self._apply_limits(inverse * np.square(variance_share))

    def compute_joint_df(self, restrictions: Array) -> float:
        """The approximate Hotelling test of Pustejovsky and Tipton (2018, JBES 36:672)."""
        count = len(restrictions)
        root = np.linalg.cholesky(restrictions @ self.working_covariance @ restrictions.T)
        whitened = np.linalg.solve(root, restrictions)
        projected = whitened @ self.directions
        first, second, scale = _index_pairs(projected.shape[1])
        moments = np.zeros((len(self.factor), projected.shape[1], projected.shape[1]))
        moments[:, first, second] = moments[:, second, first] = self.factor / scale
        blocks = np.concatenate([projected @ moments @ projected.T, whitened @ self.components @ whitened.T])
        noise = np.square(np.trace(blocks, axis1=1, axis2=2)).sum() + np.square(blocks).sum()
        if self.remainder is not None:
            noise += 2 * np.trace(whitened @ self.remainder @ whitened.T)
        wishart_df = float(self._apply_limits(np.array(noise / (count * (count + 1)))))
        return max(wishart_df - count + 1, min(self.minimum, self.maximum))

    def transform_parameters(self, matrix: Array) -> MomentDf:
        """The same function for the parameters `matrix` @ (the present ones)."""
        return replace(
            self,
            working_covariance=matrix @ self.working_covariance @ matrix.T,
            directions=matrix @ self.directions,
            remainder=None if self.remainder is None else matrix @ self.remainder @ matrix.T,
            components=matrix @ self.components @ matrix.T,
        )

    def _apply_limits(self, inverse: Array) -> Array:
        return np.asarray(self.multiplier / np.clip(inverse, 1 / self.maximum, 1 / self.minimum))


def build_moment_df(
    working_covariance: Array,
    unit_count: int,
    compute_concentration: Callable[[], Array],
    compute_moments: Callable[[Array], Array],
    limits: tuple[float, float],
) -> MomentDf:
    """Build the function for `unit_count` units whose leverage is at least `MIN_COUNTED_LEVERAGE`.

    `compute_concentration` returns sum_g leverage_g A_g, whose leading eigenvectors are the directions
    that rest on the fewest units. `compute_moments(P)` returns pack(P A_g P'), with one row a unit.
    """
    column_count, root = len(working_covariance), np.linalg.cholesky(working_covariance)
    inverse, vectors, remainder = np.linalg.inv(root), np.eye(column_count), None
    exact_count = max(int(math.sqrt(2 * MAX_MOMENT_VALUES / max(unit_count, 1))), MIN_EXACT_DIRECTIONS)
    if not unit_count:
        vectors = vectors[:, :0]
    elif exact_count < column_count:
        values, vectors = np.linalg.eigh(inverse @ compute_concentration() @ inverse.T)
        # Tied eigenvalues have arbitrary eigenvectors, so they stay on one side of the cut.
        is_exact = values > values[-exact_count - 1] + _TIE_TOLERANCE * abs(values[-1])
        others = root @ vectors[:, ~is_exact]
        remainder = REMAINDER_FRACTION * (others * values[~is_exact].clip(0)) @ others.T
        vectors = vectors[:, is_exact]
    factor = np.linalg.qr(compute_moments(vectors.T @ inverse), "r") if vectors.size else np.empty((0, 0))
    components = np.empty((0, column_count, column_count))
    return MomentDf(working_covariance, root @ vectors, factor, remainder, components, *limits)
