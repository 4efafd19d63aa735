"""What a result keeps of each smooth curve: its effective degrees of freedom and its test."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from ratefit.arrays import Array
from ratefit.formula.smooth_curves import Curve

_RANK_TOLERANCE = 0.05  # the fraction of a degree of freedom that does not raise the rank, as in mgcv


class CurveEstimate(NamedTuple):
    """The smoothness of one of `Model.curves`."""

    smoothing: Array  # the smoothing parameter of each margin
    edf: float
    directions: Array  # contrasts of its coefficients, one to a row, the least shrunken first
    rank: int  # the number of those that its test uses
    line_count: int  # the number of those that are straight lines

    @staticmethod
    def from_covariance(curve: Curve, smoothing: Array, covariance: Array) -> CurveEstimate:
        """`covariance` is (H + S)⁻¹ over the model's coefficients, and zero for those that were dropped.

        The test keeps the directions that the penalty shrinks least (Wood 2013, Biometrika 100:221). With f
        the share of a direction that it leaves, their number is the sum of 2f - f², rounded up.
        """
        is_kept = covariance.diagonal()[curve.columns] > 0
        columns, line_count = curve.columns[is_kept], int((is_kept & ~curve.is_penalized).sum())
        root = np.linalg.cholesky(covariance[np.ix_(columns, columns)])
        prior_shares, vectors = np.linalg.eigh((root.T * (smoothing @ curve.basis.roughness)[is_kept]) @ root)
        prior_shares = prior_shares.clip(0, 1)
        rank = max(math.ceil((1 - prior_shares**2).sum() - _RANK_TOLERANCE), 1)
        directions = np.zeros((max(rank, line_count + 1), len(curve.columns)))
        directions[:, is_kept] = solve_triangular(
            root, vectors[:, : len(directions)], lower=True, trans="T"
        ).T
        return CurveEstimate(smoothing, float((1 - prior_shares).sum()), directions, rank, line_count)

    def build_restrictions(self, curve: Curve, coefficient_count: int, is_linearity: bool = False) -> Array:
        """Restrictions that say that the curve is zero, or if `is_linearity` that it is straight."""
        directions = self.directions[self.line_count :] if is_linearity else self.directions[: self.rank]
        restrictions = np.zeros((len(directions), coefficient_count))
        restrictions[:, curve.columns] = directions
        return restrictions
