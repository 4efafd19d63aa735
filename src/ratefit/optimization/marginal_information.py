"""The information matrix of a marginal likelihood, made safe to invert."""

import numpy as np

from ratefit.arrays import Array
from ratefit.linalg.factorization import HessianFactorization
from ratefit.linalg.information import Information

# A direction of the search coordinates with a standard error over 30 is flat, such as a correlation whose sd
# is zero.
_MIN_CURVATURE = 1e-3
_MIN_SLOPE = 1e-4  # of the log-likelihood in such a direction, for a step to follow it
# A step changes a coordinate by at most this share of the largest scale, plus a constant.
_MAX_RELATIVE_STEP, _MAX_ABSOLUTE_STEP = 0.75, 0.25


class MarginalInformation:
    """Minus the Hessian in the coefficients and then the hyperparameters, made positive definite.

    The hyperparameters' Schur complement takes the absolute values of its eigenvalues, so steps leave a
    saddle point (Dauphin et al. 2014, NeurIPS 27). `is_free` masks the parameters.
    """

    def __init__(self, matrix: Array, coefficient_count: int, is_free: Array, point: Array) -> None:
        count, self._count = coefficient_count, coefficient_count
        self._free = free = np.flatnonzero(is_free[count:]) + count
        self._leading = HessianFactorization(Information(matrix[:count, :count]))
        cross = matrix[:count, free]
        self._responses = self._leading.solve_system(cross) if len(free) else cross
        eigenvalues, self._axes = np.linalg.eigh(matrix[np.ix_(free, free)] - cross.T @ self._responses)
        self._curvatures = np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)
        self._max_step = _MAX_ABSOLUTE_STEP + _MAX_RELATIVE_STEP * np.abs(point[free]).max(initial=0)
        self._size, self.is_repaired = (
            len(matrix),
            bool(self._leading.factor.size and self._leading.is_repaired),
        )

    def solve_system(self, right_hand_side: Array) -> Array:
        """Solve for a step, which is shortened along any axis where it would be too long."""
        leading, step = right_hand_side[: self._count], np.zeros(self._size)
        slopes = (right_hand_side[self._free] - leading @ self._responses) @ self._axes
        slopes[(self._curvatures == _MIN_CURVATURE) & (np.abs(slopes) < _MIN_SLOPE)] = 0
        along_axes = slopes / self._curvatures
        step[self._free] = self._axes @ np.clip(along_axes, -self._max_step, self._max_step)
        step[: self._count] = self._leading.solve_system(leading) - self._responses @ step[self._free]
        return step

    def measure_step(self, step: Array) -> float:
        """Compute the length of `step` in standard errors."""
        leading = (step[: self._count] + self._responses @ step[self._free]) @ self._leading.factor
        return float(np.sqrt(leading @ leading + (step[self._free] @ self._axes) ** 2 @ self._curvatures))

    def compute_covariance(self) -> Array:
        root = np.zeros((self._size, len(self._free)))
        root[self._free] = self._axes / np.sqrt(self._curvatures)
        root[: self._count] = -self._responses @ root[self._free]
        covariance: Array = root @ root.T
        covariance[: self._count, : self._count] += self._leading.covariance
        return covariance
