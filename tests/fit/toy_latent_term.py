"""A latent term that the package lacks: effects whose correlation halves with each unit of distance."""

from functools import cached_property

import numpy as np

from ratefit.latent import LatentTerm


class Decay(LatentTerm):
    kind = "decay"
    label = "correlated effect"

    @cached_property
    def structure(self):
        times = self.levels.to_numpy()
        return np.linalg.inv(0.5 ** np.abs(times - times[:, None])).round(12)

    @cached_property
    def pattern(self):
        diagonal = np.arange(self.effect_count)
        return tuple(np.append(diagonal, indexes) for indexes in np.tril(self.structure, -1).nonzero())

    def compute_precision_values(self, theta):
        return np.exp(-theta) * self.structure[self.pattern]

    def compute_log_determinant(self, theta):
        return np.linalg.slogdet(self.structure)[1] - self.effect_count * theta[..., 0]
