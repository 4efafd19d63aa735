"""The textbook random walk, scaled by the Laplace covariance (Gelman, Roberts and Gilks's 2.4² / p)."""

import math

import numpy as np

from ratefit.progress import track_progress
from ratefit.sampling.chains import Chains, SamplerConfig
from ratefit.sampling.density import Density, Mode

_WARMUP = 1000
_START_VARIANCE = 1.5


@np.errstate(all="ignore")
def run_metropolis(
    density: Density, mode: Mode, config: SamplerConfig, random: np.random.Generator
) -> Chains:
    warmup, size = config.get_warmup(_WARMUP), len(mode.location)
    length = warmup + config.draws
    current = (
        mode.location
        + math.sqrt(_START_VARIANCE) * random.standard_normal((config.chains, size)) @ mode.root.T
    )
    value = np.nan_to_num(density.compute_values(current), nan=-np.inf)
    path = 2.4 / math.sqrt(size) * random.standard_normal((length, config.chains, size)) @ mode.root.T
    thresholds = random.standard_exponential((length, config.chains))
    accepted = np.empty((length, config.chains), bool)
    for i in track_progress(range(length), "Sampling", length):
        proposed = current + path[i]
        proposed_value = density.compute_values(proposed)
        accepted[i] = proposed_value + thresholds[i] > value
        value = np.where(accepted[i], proposed_value, value)
        path[i] = current = np.where(accepted[i, :, None], proposed, current)
    draws = path.swapaxes(0, 1)
    return Chains("metropolis", draws[:, warmup:], draws[:, :warmup], accepted[warmup:].mean(axis=0))
