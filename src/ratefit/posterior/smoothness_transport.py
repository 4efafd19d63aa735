"""A change of variables under which smooth terms' sds are nearly independent of the other parameters.

A point is (u, x). Each u is near a standard normal and gives one theta = log sd². The dense parameters x are
those of the model at a reference theta, and are mapped to the same quantiles of their normal approximation
at theta. For a straight curve this is the non-centred form, and for a well-measured one the centred form.
The Jacobian is exact, so the approximations affect only efficiency.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.linalg import block_diag, solve_triangular

from ratefit.arrays import Array
from ratefit.latent.smoothness_prior import SmoothnessPrior
from ratefit.optimization.smoothness import QuadraticModel, SmoothingProfile

_NODE_STEP = 0.5
_NODES = _NODE_STEP * np.arange(-7, 8)  # of u; beyond them theta is linear in u
_THETA_GRID = np.linspace(-50, 12, 1241)  # relative to twice the log of the sd's prior mean


def compute_theta_quantiles(prior: SmoothnessPrior, model: QuadraticModel, theta: Array) -> Array:
    """Approximate each theta's posterior given the others. Returns shape (count, len(_NODES))."""
    penalty, quantiles = prior.build_penalty(theta, len(model.score)), list[Array]()
    covariance = model.compute_covariance(penalty)
    grids = _THETA_GRID[:, None] + prior.mean_theta
    log_priors = prior.compute_log_hyperprior(grids)
    for block, smoothing in zip(penalty.blocks, penalty.smoothing, strict=True):
        marginal = model.marginalize_block(covariance, covariance @ model.score, block.columns)
        for margin in range(len(smoothing)):
            profile, index = SmoothingProfile.from_block(marginal, block, smoothing, margin), len(quantiles)
            values = profile.compute_criterion(np.exp(-grids[:, index]), 1.0) + log_priors[:, index]
            masses = np.exp(values - values.max())
            cumulative = (masses.cumsum() - masses / 2) / masses.sum()
            quantiles.append(np.interp(special.ndtr(_NODES), cumulative, grids[:, index]))
    return np.array(quantiles)


def get_medians(quantiles: Array) -> Array:
    return quantiles[:, len(_NODES) // 2]


class TransportImage(NamedTuple):
    theta: Array
    dense: Array
    log_jacobian: Array
    # From the gradients in theta and in `dense` to that in (u, x), with the Jacobian's if the flag is set.
    transform_gradient: Callable[[Array | float, Array, bool], Array]


@dataclass(frozen=True, eq=False)
class SmoothnessTransport:
    """w = x `whitening`' has one entry for each penalized coefficient, and unit variance at the reference."""

    slopes: Array  # (count, len(_NODES)): d theta / du, which is linear between the nodes
    values: Array  # theta at the nodes
    whitening: Array
    regression: Array  # of x on w, with one row for each entry of w
    mean: Array  # of w
    data_information: Array  # of w
    roughness: Array  # (count, len(mean)): the diagonal of the prior's, in w

    @staticmethod
    def from_approximation(
        prior: SmoothnessPrior,
        theta: Array,
        quantiles: Array,
        mean: Array,
        covariance: Array,
        selection: Array,
    ) -> SmoothnessTransport:
        """x ~ N(`mean`, `covariance`) at `theta`, and `selection` x are the penalized coefficients."""
        own, precision = selection @ covariance @ selection.T, prior.compute_precision(theta)
        factors, inverses, start = [], [], 0
        for block in prior.blocks:
            span = slice(start, start := start + len(block.columns))
            root = np.linalg.cholesky(own[span, span])
            vectors = np.linalg.eigh((root.T * precision[span]) @ root)[1]
            factors.append(root @ vectors)
            inverses.append(solve_triangular(root, vectors, lower=True, trans="T").T)
        whitening, roughness = block_diag(*inverses) @ selection, prior.roughness @ block_diag(*factors) ** 2
        cross, slopes = whitening @ covariance, np.gradient(quantiles, _NODE_STEP, axis=1)
        values = _NODE_STEP * (slopes.cumsum(axis=1) - slopes / 2)
        return SmoothnessTransport(
            slopes,
            values + (get_medians(quantiles) - get_medians(values))[:, None],
            whitening,
            np.linalg.solve(cross @ whitening.T, cross),
            whitening @ mean,
            (1 - np.exp(-theta) @ roughness).clip(0),
            roughness,
        )

    def _compute_theta(self, u: Array) -> tuple[Array, Array, Array]:
        """Compute theta and its first two derivatives."""
        inside, rows = u.clip(_NODES[0], _NODES[-1]), np.arange(len(self.slopes))
        nodes = ((inside - _NODES[0]) / _NODE_STEP).astype(np.intp).clip(0, len(_NODES) - 2)
        left, distance = self.slopes[rows, nodes], inside - _NODES[nodes]
        curvature = (self.slopes[rows, nodes + 1] - left) / _NODE_STEP
        slope = left + curvature * distance
        theta = self.values[rows, nodes] + (left + slope) / 2 * distance + slope * (u - inside)
        return theta, slope, curvature * (u == inside)

    def transform_points(self, points: Array) -> TransportImage:
        """`points` has shape (point_count, count + len(x))."""
        count = len(self.slopes)
        (theta, slope, curvature), x = self._compute_theta(points[:, :count]), points[:, count:]
        smoothing, w = np.exp(-theta), x @ self.whitening.T
        variance = 1 / (self.data_information + smoothing @ self.roughness)
        width = np.sqrt(variance)
        location, noise = variance * self.mean, width * (w - self.mean)

        def transform_gradient(in_theta: Array | float, in_dense: Array, with_jacobian: bool) -> Array:
            in_w = in_dense @ self.regression.T
            in_log_variance = in_w * (location + noise / 2) + with_jacobian / 2
            in_theta = in_theta + smoothing * ((in_log_variance * variance) @ self.roughness.T)
            in_u = in_theta * slope + with_jacobian * curvature / slope
            return np.concatenate([in_u, in_dense + (in_w * (width - 1)) @ self.whitening], axis=1)

        log_jacobian = np.log(slope).sum(axis=1) + np.log(width).sum(axis=1)
        dense = x + (location + noise - w) @ self.regression
        return TransportImage(theta, dense, log_jacobian, transform_gradient)
