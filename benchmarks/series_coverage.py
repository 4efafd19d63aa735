"""Coverage and width of the default intervals with time=, and of estimate_excess.

Usage: python benchmarks/series_coverage.py [replicate_count] [scenario substring]

The ideal width is the distance between the 2.5% and 97.5% points of the estimator, from 4,000 fits.
"""

import sys
import warnings
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

import ratefit as rf

IDEAL_REPLICATE_COUNT = 4_000
LEVEL_CHANGE = -0.15
_BURN_IN = 100


class Scenario(NamedTuple):
    design: str
    time_count: int
    mean: float
    sd: float
    coefficients: tuple[float, ...]  # of the autoregression
    noise_sd: float = 0.0  # of independent effects

    @property
    def name(self):
        extra = f", noise {self.noise_sd}" * bool(self.noise_sd)
        process = "/".join(map(str, self.coefficients))
        return f"{self.design}, {self.time_count} times, mean {self.mean}, sd {self.sd}, AR {process}{extra}"


SCENARIOS = [
    *(Scenario("slope", count, 800, 0.05, (rho,)) for count in (72, 200) for rho in (0, 0.3, 0.6, 0.8)),
    *(Scenario("level", count, 100, 0.3, (rho,)) for count in (72, 200) for rho in (0, 0.4, 0.8)),
    *(Scenario("gaps", 72, 5, 0.3, (rho,)) for rho in (0, 0.8)),
    Scenario("level", 72, 30, 0, (0,)),
    Scenario("level", 72, 200, 0.15, (0.8,), 0.1),
    Scenario("level", 200, 200, 0.15, (0.4, 0.35)),
    *(Scenario("control", 72, 100, 0.15, (rho,)) for rho in (0, 0.8)),
]


def simulate_effects(random, scenario, shape):
    denominator = np.append(1, np.negative(scenario.coefficients))
    scale = scenario.sd / np.linalg.norm(lfilter([1], denominator, np.eye(1, 1000)[0]))
    innovations = random.normal(size=(*shape[:-1], shape[-1] + _BURN_IN))
    effects = lfilter([scale], denominator, innovations)[..., _BURN_IN:]
    return effects + random.normal(0, scenario.noise_sd, shape)


def build_design(random, scenario, replicate_count):
    """Return the formula, its columns with `post` first, and the simulated counts."""
    count = scenario.time_count
    time = np.arange(count)
    start = 2 * count // 3 if scenario.design == "slope" else 2 * count // 5
    effects = simulate_effects(random, scenario, (replicate_count, count))
    if scenario.design == "control":  # two series, which share half of their variance
        own = simulate_effects(random, scenario, (replicate_count, 2, count))
        effects = ((effects[:, None] + own) / np.sqrt(2)).reshape(replicate_count, -1)
        time = np.tile(time, 2)
    angle = 2 * np.pi * time / 12
    columns = {"post": 1.0 * (time >= start), "t": time, "sine": np.sin(angle), "cosine": np.cos(angle)}
    if scenario.design == "slope":
        columns |= {"since": np.maximum(time - start, 0), "sine2": np.sin(2 * angle)}
    if scenario.design == "control":
        treated = np.repeat([0.0, 1.0], count)
        columns |= {"post": columns["post"] * treated, "late": columns["post"], "treated": treated}
    eta = LEVEL_CHANGE * columns["post"] + 0.2 * time / count + 0.25 * columns["cosine"]
    counts = random.poisson(scenario.mean * np.exp(eta + effects))
    is_kept = random.random(len(time)) > 0.25 * (scenario.design == "gaps")
    columns = {name: values[is_kept] for name, values in columns.items()}
    return "y ~ " + " + ".join(columns), columns, counts[:, is_kept]


def fit_level_changes(columns, counts):
    """Fit all replicates at once, by Newton's method."""
    x = np.column_stack([*columns.values(), np.ones(counts.shape[1])])
    products = (x[:, :, None] * x[:, None]).reshape(len(x), -1)
    beta = np.linalg.lstsq(x, np.log(counts + 0.5).T)[0].T
    for _ in range(6):
        mean = np.exp(beta @ x.T)
        information = (mean @ products).reshape(len(beta), x.shape[1], -1)
        beta = beta + np.linalg.solve(information, ((counts - mean) @ x)[..., None])[..., 0]
    return beta[:, 0]


def measure_level_change(random, scenario, replicate_count):
    formula, columns, counts = build_design(random, scenario, IDEAL_REPLICATE_COUNT)
    ideal_width = np.ptp(np.quantile(fit_level_changes(columns, counts), [0.025, 0.975]))
    fits = (rf.fit(formula, columns | {"y": y}, time="t") for y in counts[:replicate_count])
    lower, upper = np.transpose([[limits[1] for limits in fit.coefficients[1:]] for fit in fits])
    return ((lower < LEVEL_CHANGE) & (upper > LEVEL_CHANGE)).mean(), (upper - lower).mean() / ideal_width


def measure_excess(random, rho, replicate_count):
    """Five years of weekly deaths, then 26 weeks without any excess."""
    time, limits = np.arange(286), []
    effects = simulate_effects(random, Scenario("excess", 286, 1000, 0.04, (rho,)), (replicate_count, 286))
    for y in random.poisson(1000 * np.exp(0.15 * np.cos(2 * np.pi * time / 52) + effects)):
        fit = rf.fit("y ~ t + harmonic(t, 1, period=52)", {"y": y[:260], "t": time[:260]}, time="t")
        limits.append(fit.estimate_excess({"y": y[260:], "t": time[260:]}).row(2)[1:])
    estimate, lower, upper = np.transpose(limits)
    return ((lower <= 0) & (upper >= 0)).mean(), (upper - lower).mean() / (3.92 * estimate.std())


def main():
    warnings.simplefilter("ignore", rf.RatefitWarning)
    replicate_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000
    tasks = [(scenario.name, measure_level_change, scenario) for scenario in SCENARIOS]
    tasks += [(f"excess, AR {rho}", measure_excess, rho) for rho in (0, 0.5, 0.8)]
    for seed, (name, measure, argument) in enumerate(tasks, 20_270):
        if all(text in name for text in sys.argv[2:]):
            coverage, width = measure(np.random.default_rng(seed), argument, replicate_count)
            print(f"| {name} | {100 * coverage:.1f} | {width:.2f} |", flush=True)


if __name__ == "__main__":
    main()
