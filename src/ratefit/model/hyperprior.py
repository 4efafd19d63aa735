"""Beta priors on correlations and fractions, as densities of their unconstrained values theta.

p = expit(slope theta) has a beta distribution. For a fraction the slope is 1. For a correlation it is 2, so
that p = (1 + tanh theta) / 2.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from ratefit.arrays import Array


class BetaPriors(NamedTuple):
    """Each array has an entry for every hyperparameter. Those with a slope of 0 have another prior."""

    a: Array
    b: Array
    slopes: Array

    @property
    def log_normalizer(self) -> float:
        a, b, slopes = (values[self.slopes > 0] for values in self)
        return float((np.log(slopes) - special.betaln(a, b)).sum())

    def compute_derivatives(self, theta: Array, indexes: slice) -> tuple[Array, Array, Array]:
        """Compute the log density of the hyperparameters at `indexes`, its gradient and its information."""
        a, b, slopes = (values[indexes] for values in self)
        logits = slopes * theta
        p = special.expit(logits)
        value = a * logits - (a + b) * np.logaddexp(0, logits)
        return value, slopes * (a - (a + b) * p), slopes**2 * (a + b) * p * (1 - p)

    def draw_values(self, count: int, random: np.random.Generator) -> Array:
        """Draw theta, of shape (count, hyperparameter_count)."""
        first, second = (random.standard_gamma(shape, (count, len(shape))) for shape in (self.a, self.b))
        return np.asarray(np.log(first / second) / np.maximum(self.slopes, 1))
