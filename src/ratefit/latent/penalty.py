"""The penalty of smooth terms: a Gaussian prior on their coefficients, which are columns of X.

Each basis diagonalizes its roughness matrices, so with smoothing parameters lambda, up to a constant,

    log p(beta | lambda) = -1/2 sum_j s_j beta_j²,    s = lambda' roughness.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ratefit.arrays import Array


class PenaltyBlock(NamedTuple):
    """The penalized coefficients of one curve or surface."""

    columns: Array
    roughness: Array  # shape (margin_count, len(columns)); each margin has one smoothing parameter


@dataclass(frozen=True, eq=False)
class Penalty:
    """Coefficients have shape (..., column_count)."""

    blocks: tuple[PenaltyBlock, ...]
    smoothing: tuple[Array, ...]  # lambda, for each block
    column_count: int
    location: Array | float = 0.0  # the prior mean, which is zero unless an offset holds part of a curve

    @cached_property
    def precision(self) -> Array:
        """s, of shape (column_count,)."""
        precision = np.zeros(self.column_count)
        for block, smoothing in zip(self.blocks, self.smoothing, strict=True):
            precision[block.columns] = smoothing @ block.roughness
        return precision

    def compute_log_density(self, coefficients: Array) -> Array:
        return np.asarray(-0.5 * np.square(coefficients - self.location) @ self.precision)

    def compute_gradient(self, coefficients: Array) -> Array:
        return np.asarray((self.location - coefficients) * self.precision)

    def add_information(self, matrix: Array) -> Array:
        """Add s to the leading diagonal of `matrix`, in place, and return it."""
        indexes = np.arange(self.column_count)
        matrix[indexes, indexes] += self.precision
        return matrix

    def scale_precision(self, factor: float) -> Penalty:
        return replace(self, smoothing=tuple(factor * values for values in self.smoothing))

    def change_basis(self, basis: Array, origin: Array | float = 0.0) -> Penalty:
        """Express it in gamma, for beta = origin + basis gamma. `basis` must pick each penalized column."""
        basis = basis[: self.column_count]
        blocks = tuple(b._replace(columns=basis[b.columns].argmax(axis=1)) for b in self.blocks)
        location = ((self.location - origin) * (self.precision > 0)) @ basis
        return Penalty(blocks, self.smoothing, basis.shape[1], location)
