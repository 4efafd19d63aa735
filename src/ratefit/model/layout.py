"""The order of the parameters in a vector, for optimizers, samplers and results alike."""

from collections.abc import Sequence

import numpy as np

from ratefit.arrays import Array

type Block = Array | Sequence[float]


class ParameterLayout:
    """Slices for coefficients, latent terms' log variances, the family's log variances, and effects.

    A block that is fixed or integrated out is empty. The dense parameters are all but the effects.
    """

    def __init__(
        self, coefficient_count: int, latent_count: int, auxiliary_count: int, level_counts: Sequence[int]
    ) -> None:
        self.coefficient_count, self.auxiliary_count = coefficient_count, auxiliary_count
        self.latent_count, self.level_counts = latent_count, tuple(level_counts)
        self.hyperparameter_count = latent_count + auxiliary_count
        self.dense_count = coefficient_count + self.hyperparameter_count
        self.size = self.dense_count + sum(level_counts)
        self.coefficients = slice(0, coefficient_count)
        self.latent = slice(coefficient_count, coefficient_count + latent_count)
        self.auxiliary = slice(self.latent.stop, self.dense_count)
        self.hyperparameters = slice(coefficient_count, self.dense_count)
        self.dense = slice(0, self.dense_count)
        self.effects = slice(self.dense_count, self.size)

    @staticmethod
    def join_blocks(
        coefficients: Block = (), latent: Block = (), auxiliary: Block = (), effects: Block = ()
    ) -> Array:
        return np.concatenate([coefficients, latent, auxiliary, effects])

    def drop_hyperparameters(self, parameters: Array) -> Array:
        """Select the coefficients and effects, in which eta is linear."""
        if not self.hyperparameter_count:
            return parameters
        return np.concatenate([parameters[..., self.coefficients], parameters[..., self.effects]], axis=-1)

    def insert_hyperparameters(self, linear_parameters: Array, hyperparameters: Block | float) -> Array:
        """Invert `drop_hyperparameters` for one vector."""
        values = np.broadcast_to(hyperparameters, self.hyperparameter_count)
        count = self.coefficient_count
        return np.concatenate([linear_parameters[:count], values, linear_parameters[count:]])

    def split_effects(self, effects: Array) -> list[Array]:
        """Split the last axis by grouping."""
        return list(np.split(effects, np.cumsum(self.level_counts), axis=-1)[:-1])
