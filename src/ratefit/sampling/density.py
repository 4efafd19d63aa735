"""All that the samplers know of a posterior. Points have shape (count, parameter_count)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from ratefit.arrays import Array


class Density(Protocol):
    def compute_values(self, points: Array) -> Array:
        """Compute the log density, up to a constant."""


class DifferentiableDensity(Density, Protocol):
    def compute_gradients(self, points: Array, with_value: bool) -> tuple[Array | None, Array]:
        """Compute the log density if `with_value`, and its gradient."""


@dataclass(frozen=True, eq=False)
class Mode:
    """A normal approximation. The last `variance_count` parameters are log variances of the others."""

    location: Array
    precision: Array
    value: float  # the log density at `location`
    variance_count: int

    @cached_property
    def root(self) -> Array:
        """A Cholesky factor of the covariance. Its columns take the variances first and parameter 0 last.

        In that order a seed gives the same draws wherever the encoder has centred the columns.
        """
        indexes = np.arange(len(self.location))
        start = len(indexes) - self.variance_count
        order = np.append(indexes[:start], indexes[start:][::-1])
        factor, failed_pivot = lapack.dpotrf(self.precision[np.ix_(order, order)], lower=1)
        if failed_pivot:
            raise np.linalg.LinAlgError(f"The precision is not positive definite at pivot {failed_pivot}.")
        return np.ascontiguousarray(lapack.dtrtri(factor, lower=1)[0].T[np.argsort(order), ::-1])

    @property
    def log_mass(self) -> float:
        return self.value + float(np.linalg.slogdet(self.root)[1])

    def is_near(self, other: Mode) -> bool:
        """Test for a distance under half a standard deviation."""
        difference = self.location - other.location
        return bool(difference @ other.precision @ difference < 0.25)
