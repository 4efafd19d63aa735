"""Smooth terms' log variances as further hyperparameters of a model with correlated effects.

They precede the parameters of the layout in a point. The model's prior holds them at a reference value, so
they enter as a change in the precision of the penalized coefficients.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ratefit.arrays import Array
from ratefit.latent.smoothness_prior import SmoothnessPrior, compute_normal_log_density
from ratefit.sampling.density import DifferentiableDensity

_MAX_LOG_VARIANCE = 60.0  # keeps the approximation's precision finite


@dataclass(frozen=True, eq=False)
class SampledSmoothness:
    """A `DifferentiableDensity` whose gradient in the log variances is left at zero."""

    prior: SmoothnessPrior
    selection: Array  # from the coefficients to the penalized ones
    inner: DifferentiableDensity  # at `prior.mean_theta`

    @cached_property
    def _reference(self) -> Array:
        return self.prior.compute_precision(self.prior.mean_theta)

    def compute_information_change(self, theta: Array) -> Array:
        """Compute the change in the coefficients' precision, of shape (count, p, p)."""
        change = (
            self.prior.compute_precision(theta.clip(-_MAX_LOG_VARIANCE, _MAX_LOG_VARIANCE)) - self._reference
        )
        return np.asarray(self.selection.T * change[:, None] @ self.selection)

    def _split_points(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the log variances, the penalized coefficients and the layout's parameters."""
        theta, inner = points[:, : self.prior.count], points[:, self.prior.count :]
        return theta, inner[:, : self.selection.shape[1]] @ self.selection.T, inner

    def compute_values(self, points: Array) -> Array:
        theta, values, inner = self._split_points(points)
        change = self.prior.compute_log_density(theta, values) - compute_normal_log_density(
            values, self._reference
        )
        return np.asarray(self.inner.compute_values(inner) + change)

    def compute_gradients(self, points: Array, with_value: bool) -> tuple[Array | None, Array]:
        theta, values, inner = self._split_points(points)
        gradient = self.inner.compute_gradients(inner, False)[1]
        change = (self._reference - self.prior.compute_precision(theta)) * values
        gradient[:, : self.selection.shape[1]] += change @ self.selection
        return self.compute_values(points) if with_value else None, np.hstack(
            [np.zeros_like(theta), gradient]
        )
