"""The joint prior of smooth terms' coefficients and their smoothness, for sampling both.

With theta = log sd² = -log lambda for each margin of each curve, the penalized coefficients are independent
normals with the precisions exp(-theta)' roughness, and each sd is exponential. An sd is the typical size, in
log rate, of the curve's departure from a straight line, so this is a penalized-complexity prior (Simpson et
al. 2017, Statist. Sci. 32:1).

`theta` has shape (..., count), and `values`, the coefficients at `columns`, has shape (..., len(columns)).
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from ratefit.arrays import Array
from ratefit.latent.penalty import Penalty, PenaltyBlock


@dataclass(frozen=True, eq=False)
class SmoothnessPrior:
    blocks: tuple[PenaltyBlock, ...]
    scale_means: Array  # the prior mean of each sd

    @property
    def count(self) -> int:
        return len(self.scale_means)

    @property
    def mean_theta(self) -> Array:
        """theta with each sd at its prior mean."""
        return 2 * np.log(self.scale_means)

    @cached_property
    def columns(self) -> Array:
        return np.concatenate([block.columns for block in self.blocks])

    @cached_property
    def roughness(self) -> Array:
        """Shape (count, len(columns))."""
        return np.asarray(block_diag(*(block.roughness for block in self.blocks)))

    def build_penalty(self, theta: Array, column_count: int) -> Penalty:
        """For one point."""
        splits = np.cumsum([len(block.roughness) for block in self.blocks])[:-1]
        return Penalty(self.blocks, tuple(np.split(np.exp(-theta), splits)), column_count)

    def compute_precision(self, theta: Array) -> Array:
        return np.asarray(np.exp(-theta) @ self.roughness)

    def compute_log_hyperprior(self, theta: Array) -> Array:
        """Elementwise, as a density of theta."""
        return np.asarray(theta / 2 - np.exp(theta / 2) / self.scale_means - np.log(2 * self.scale_means))

    def compute_log_density(self, theta: Array, values: Array) -> Array:
        conditional = compute_normal_log_density(values, self.compute_precision(theta))
        return np.asarray(conditional + self.compute_log_hyperprior(theta).sum(axis=-1))

    def compute_gradients(self, theta: Array, values: Array) -> tuple[Array, Array]:
        """Differentiate `compute_log_density` in `theta` and in `values`."""
        precision = self.compute_precision(theta)
        in_theta = np.exp(-theta) * ((values**2 - 1 / precision) @ self.roughness.T)
        return (in_theta + 1 - np.exp(theta / 2) / self.scale_means) / 2, -precision * values


def compute_normal_log_density(values: Array, precision: Array) -> Array:
    """Sum over the last axis, for independent normals with mean zero."""
    return np.asarray((np.log(precision / (2 * math.pi)) - precision * values**2).sum(axis=-1) / 2)
