"""Print the coverage of smooths' default bands across the curve, and the size of their tests.

Usage: smooth_coverage.py [REPLICATES] [SEED] [PART OF A DESIGN'S NAME]
"""

import sys
from typing import NamedTuple

import numpy as np

import ratefit as rf

CURVES = {
    "wave": lambda x: 0.6 * np.sin(2 * np.pi * x),
    "peak": lambda x: np.exp(-(((x - 0.4) / 0.15) ** 2)),
    "bend": lambda x: 0.5 * x + 0.6 * (x - 0.5) ** 2,
    "line": lambda x: 0.5 * x,
    "flat": lambda x: 0 * x,
}
GRID = np.linspace(0.03, 0.97, 32)
CLUSTER_COUNT = 40


class Design(NamedTuple):
    counts: str
    row_count: int
    mean: float
    curves: tuple[str, ...]


DESIGNS = [
    Design("Poisson", 300, 3, tuple(CURVES)),
    Design("Poisson", 1000, 0.2, ("wave", "flat")),
    Design("Poisson", 60, 30, ("peak",)),
    Design("negative binomial", 300, 20, tuple(CURVES)),
    Design("negative binomial", 60, 20, ("wave",)),
    Design("unequal dispersion", 300, 20, ("wave", "flat")),
    Design("clustered", 400, 5, ("wave", "flat")),
]


def draw_rows(design, curve, random):
    """The negative binomial has alpha 0.5; under unequal dispersion, alpha rises from 0 to 1 along x."""
    x, clusters = random.uniform(size=design.row_count), np.arange(design.row_count) % CLUSTER_COUNT
    x[:2], factors = (0, 1), 1.0
    if design.counts == "clustered":  # x varies mostly between the clusters, whose rates have a cv of 0.5
        x = (clusters + 4 * x) / (CLUSTER_COUNT + 3)
        factors = random.gamma(4, 0.25, CLUSTER_COUNT)[clusters]
    elif design.counts != "Poisson":
        alpha = 0.5 + 0 * x if design.counts == "negative binomial" else x + 1e-6
        factors = random.gamma(1 / alpha, alpha)
    return {"x": x, "y": random.poisson(design.mean * factors * np.exp(CURVES[curve](x))), "g": clusters}


def measure_fit(design, curve, random):
    fit = rf.fit(
        "y ~ s(x)", draw_rows(design, curve, random), cluster="g" * (design.counts == "clustered") or None
    )
    truth = CURVES[curve](GRID)
    rates = (
        np.log(fit.predict_rate({"x": GRID})["estimate", "lower", "upper"].to_numpy().T / design.mean) - truth
    )
    ratios = (
        np.log(fit.ratio_curve("x", GRID, 0.5)["lower", "upper"].to_numpy().T) - truth + CURVES[curve](0.5)
    )
    tests = fit.test_smooths()
    return (
        ((rates[1] <= 0) & (rates[2] >= 0)).mean(),
        ((ratios[0] <= 0) & (ratios[1] >= 0)).mean(),
        tests["p"][0] < 0.05,
        tests["linearity_p"][0] < 0.05,
        any(finding.code == "small_basis" for finding in fit.findings),
        tests["edf"][0],
        (rates[2] - rates[1]).mean() / 3.92,
        *rates[0] ** 2,
    )


if __name__ == "__main__":
    replicates, seed, name = [*sys.argv[1:], *("300", "1", "")[len(sys.argv) - 1 :]]
    print("| Counts | Rows | Mean | Curve | Rate | Ratio | Width | edf | Not flat | Not straight | Small k |")
    for index, design in enumerate(DESIGNS):
        for curve in design.curves if name in design.counts else ():
            generator = np.random.default_rng([int(seed), index, list(CURVES).index(curve)])
            means = np.mean([measure_fit(design, curve, generator) for _ in range(int(replicates))], axis=0)
            shares, width = [f"{share:.1%}" for share in means[:5]], means[6] / np.sqrt(means[7:]).mean()
            cells = [*design[:3], curve, *shares[:2], f"{width:.2f}", f"{means[5]:.1f}", *shares[2:]]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
