"""Least squares on the rate: l = -(y - eta)² / 2. The variance is estimated afterwards."""

import numpy as np

from ratefit.arrays import Array
from ratefit.families.base import DistinctCounts, Family, RowDerivatives


class Linear(Family):
    name = "linear"
    label = "linear"
    is_count = False

    def compute_derivatives(
        self, y: Array, eta: Array, order: int, distinct: DistinctCounts | None = None
    ) -> RowDerivatives:
        residual = y - eta
        weight_gradient = [np.zeros_like(eta)] if order > 2 else []
        return RowDerivatives(-0.5 * residual**2, [residual], [[np.ones_like(eta)]], weight_gradient)

    def compute_mean(self, eta: Array) -> Array:
        return eta

    def compute_variance(self, mu: Array) -> Array:
        return np.ones_like(mu)

    def compute_deviance(self, y: Array, mu: Array) -> Array:
        return np.asarray((y - mu) ** 2)
