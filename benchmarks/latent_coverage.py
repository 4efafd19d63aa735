"""Print the coverage and width of the default intervals with random slopes and AR(1) effects.

Usage: python benchmarks/latent_coverage.py [REPLICATES] [SEED] [TEXT OF THE DESIGNS TO RUN]

Width is the median half-width over the 95th percentile of the true error.
"""

import sys
import warnings
from functools import partial

import numpy as np

import ratefit as rf

COEFFICIENTS = {"Intercept": 0.0, "x": 0.2, "treated": -0.3}


def draw_counts(data, effects, mean, alpha, random):
    mu = mean * np.exp(COEFFICIENTS["x"] * data["x"] + COEFFICIENTS["treated"] * data["treated"] + effects)
    noise = random.gamma(1 / alpha, alpha, len(mu)) if alpha else 1
    return data | {"y": random.poisson(mu * noise), "exposure": np.full(len(mu), float(mean))}


def simulate_slopes(group_count, size, mean, sds, correlation, random, alpha=0.0, is_balanced=True):
    sizes = np.full(group_count, size) if is_balanced else 2 + random.geometric(1 / (size - 2), group_count)
    g = np.repeat(np.arange(group_count), sizes)
    covariance = np.outer(sds, sds) * [[1, correlation], [correlation, 1]]
    effects = random.multivariate_normal([0, 0], covariance, group_count)
    data = {"g": g, "x": random.normal(size=len(g)), "treated": g % 2}
    return draw_counts(data, effects[g, 0] + effects[g, 1] * data["x"], mean, alpha, random), "(1 + x | g)"


def simulate_series(series_count, length, mean, sd, rho, random):
    effects = random.normal(0, sd, (series_count, length))
    for step in range(1, length):
        effects[:, step] = rho * effects[:, step - 1] + np.sqrt(1 - rho**2) * effects[:, step]
    g, t = np.divmod(np.arange(effects.size), length)
    treated = g % 2 if series_count > 1 else (t >= 0.6 * length) * 1
    data = {"g": g, "t": t, "x": 2 * t / length - 1, "treated": treated}
    return draw_counts(data, effects.ravel(), mean, 0, random), "ar1(t | g)" if series_count > 1 else "ar1(t)"


DESIGNS = {
    "Slopes: 8 groups of 20, mean 5": partial(simulate_slopes, 8, 20, 5, (0.5, 0.3), 0.3),
    "Slopes: 12 groups of 10, mean 3, slope sd 0.1": partial(simulate_slopes, 12, 10, 3, (0.4, 0.1), 0),
    "Slopes: 20 groups of 10, mean 3, slope sd 0": partial(simulate_slopes, 20, 10, 3, (0.4, 0), 0),
    "Slopes: 20 uneven groups, mean 3": partial(
        simulate_slopes, 20, 12, 3, (0.5, 0.3), -0.5, is_balanced=False
    ),
    "Slopes: 20 groups of 15, mean 5, alpha 0.5": partial(
        simulate_slopes, 20, 15, 5, (0.5, 0.2), 0.3, alpha=0.5
    ),
    "Slopes: 60 groups of 4, mean 1": partial(simulate_slopes, 60, 4, 1, (0.6, 0.3), 0.5),
    "AR(1): 30 series of 8, rho 0.7": partial(simulate_series, 30, 8, 5, 0.5, 0.7),
    "AR(1): 8 series of 20, rho 0.9": partial(simulate_series, 8, 20, 10, 0.4, 0.9),
    "AR(1): one series of 72, rho 0.3": partial(simulate_series, 1, 72, 100, 0.15, 0.3),
    "AR(1): one series of 72, rho 0.7": partial(simulate_series, 1, 72, 100, 0.15, 0.7),
    "AR(1): one series of 200, rho 0.8": partial(simulate_series, 1, 200, 20, 0.2, 0.8),
}


def measure_coverage(simulate, replicate_count, random):
    errors, half_widths = [], []
    for _ in range(replicate_count):
        data, term = simulate(random)
        table = rf.fit(f"y ~ x + treated + {term}", data, exposure="exposure").table()
        errors.append(np.abs(table["estimate"].to_numpy() - list(COEFFICIENTS.values())))
        half_widths.append((table["upper"] - table["estimate"]).to_numpy())
    coverage = np.mean(np.less_equal(errors, half_widths), axis=0)
    return zip(coverage, np.median(half_widths, axis=0) / np.quantile(errors, 0.95, axis=0), strict=True)


if __name__ == "__main__":
    replicates, seed, selection = [*sys.argv[1:], *["1000", "1", ""][len(sys.argv) - 1 :]]
    warnings.simplefilter("ignore", rf.RatefitWarning)
    for index, (name, design) in enumerate(DESIGNS.items()):
        if selection in name:
            results = measure_coverage(design, int(replicates), np.random.default_rng([int(seed), index]))
            print(
                f"| {name} |",
                " | ".join(f"{share:.1%}, {width:.2f}" for share, width in results),
                "|",
                flush=True,
            )
