"""Draws from the normal approximation at the mode, with importance weights to say how good it is."""

import numpy as np
from scipy.linalg import solve_triangular

from ratefit.sampling.chains import Chains, SamplerConfig
from ratefit.sampling.density import Density, Mode
from ratefit.sampling.diagnostics import compute_efficiency, estimate_pareto_k, normalize_weights

_PROBE_COUNT = 1000


def sample_laplace(
    density: Density, mode: Mode, config: SamplerConfig, random: np.random.Generator
) -> Chains:
    """Draw antithetic, standardized pairs, so that their median is the mode and their covariance is exact."""
    count, size = config.chains * config.draws, len(mode.location)
    half = random.standard_normal((count // 2, size))
    if len(half) > 2 * size:
        half = solve_triangular(np.linalg.cholesky(2 * half.T @ half / (count - 1)), half.T, lower=True).T
    z = random.permutation(np.vstack([half, -half, np.zeros((count % 2, size))]))
    draws = (mode.location + z @ mode.root.T).reshape(config.chains, config.draws, size)
    probes = random.standard_normal((_PROBE_COUNT, size))
    log_weights = density.compute_values(mode.location + probes @ mode.root.T) + 0.5 * (probes**2).sum(axis=1)
    checks = compute_efficiency(normalize_weights(log_weights)), estimate_pareto_k(log_weights)
    return Chains("laplace", draws, draws[:, :0], np.full(config.chains, np.nan), None, *checks)
