"""Independent effects, written (1 | group)."""

from functools import cached_property

import numpy as np

from ratefit.arrays import Array
from ratefit.latent.base import LatentTerm


class RandomIntercept(LatentTerm):
    kind = "random_intercept"
    label = "random intercept"

    @cached_property
    def pattern(self) -> tuple[Array, Array]:
        return np.arange(self.effect_count), np.arange(self.effect_count)

    def compute_precision_values(self, theta: Array) -> Array:
        return np.exp(-theta).repeat(self.effect_count, axis=-1)

    def compute_log_determinant(self, theta: Array) -> Array:
        return -self.effect_count * theta[..., 0]

    def multiply_precision(self, theta: Array, effects: Array) -> Array:
        return np.asarray(np.exp(-theta) * effects)

    def compute_expected_gradient(self, theta: Array, moments: Array) -> Array:
        return np.asarray(np.exp(-theta) * moments.sum(axis=-1, keepdims=True) - self.effect_count) / 2

    def compute_outer_products(self, left: Array, right: Array) -> Array:
        return np.asarray(left * right)
