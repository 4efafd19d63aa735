"""Coverage and width of the default posterior's intervals where the dispersion differs between rows.

    python benchmarks/dispersion_coverage.py [REPLICATES]

Widths are relative to the normal interval of the maximum likelihood estimate, given each row's true alpha.
"""

import argparse
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import ratefit as rf
from ratefit import progress

TRUTH = {"Intercept": 0.0, "x": 0.25, "treated": -0.3}


class Design(NamedTuple):
    name: str
    row_count: int
    treated_count: int
    mean: float
    compute_alpha: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of x and treated
    term: str = "treated"
    is_lognormal: bool = False


DESIGNS = [
    Design("alpha 0.4 in all rows", 150, 30, 8, lambda x, treated: 0.4 + 0 * x),
    Design(
        "15 of 200 rows at 1.5, others 0.05", 200, 15, 10, lambda x, treated: np.where(treated, 1.5, 0.05)
    ),
    Design("10 of 50 rows at 1, others 0.1", 50, 10, 30, lambda x, treated: np.where(treated, 1, 0.1)),
    Design("30 of 150 rows at 0.6, others 0.3", 150, 30, 8, lambda x, treated: np.where(treated, 0.6, 0.3)),
    Design("25 of 150 rows at 0.05, others 1", 150, 25, 15, lambda x, treated: np.where(treated, 0.05, 1)),
    Design(
        "60 of 400 sparse rows at 4, others 0.3", 400, 60, 1, lambda x, treated: np.where(treated, 4, 0.3)
    ),
    Design("log alpha is x - 1.5", 200, 100, 10, lambda x, treated: np.exp(x - 1.5), "x"),
    Design(
        "25 of 150 at 1, others 0.1; lognormal",
        150,
        25,
        10,
        lambda x, t: np.where(t, 1, 0.1),
        is_lognormal=True,
    ),
]


def analyse_replicate(design, random):
    """For the default and for one dispersion: coverage, width over the ideal, and whether alpha has terms."""
    count = design.row_count
    data = {"x": random.normal(size=count), "treated": 1 * (np.arange(count) < design.treated_count)}
    data["t"] = design.mean * random.uniform(0.5, 1.5, count)
    columns = np.column_stack([np.ones(count), data["x"], data["treated"]])
    mean, alpha = (
        data["t"] * np.exp(columns @ list(TRUTH.values())),
        design.compute_alpha(data["x"], data["treated"]),
    )
    variance = np.log1p(alpha)
    noise = (
        random.lognormal(-variance / 2, variance**0.5)
        if design.is_lognormal
        else random.gamma(1 / alpha, alpha)
    )
    data["y"] = random.poisson(mean * noise)
    index = list(TRUTH).index(design.term)
    ideal = 3.92 * np.linalg.inv(columns.T * (mean / (1 + alpha * mean)) @ columns)[index, index] ** 0.5
    results = []
    for family in ("auto", "negbin"):
        posterior = rf.bayes(
            "y ~ x + treated", data, exposure="t", family=family, draws=500, seed=random.integers(2**31)
        )
        _, lower, upper = (column[index] for column in posterior.coefficients)
        results.append(
            [
                lower < TRUTH[design.term] < upper,
                (upper - lower) / ideal,
                "log_alpha(Intercept)" in posterior.coef,
            ]
        )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("replicates", nargs="?", type=int, default=200)
    replicates, random = parser.parse_args().replicates, np.random.default_rng(2027)
    progress.QUIET_SECONDS = np.inf
    warnings.simplefilter("ignore", rf.RatefitWarning)
    print("| Dispersion | Ratio of | Formula chosen | Default covers | Width | One alpha covers | Width |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: |")
    for design in DESIGNS:
        default, constant = np.mean([analyse_replicate(design, random) for _ in range(replicates)], axis=0)
        figures = " | ".join(f"{covered:.1%} | {width:.2f}" for covered, width, _ in (default, constant))
        print(f"| {design.name} | {design.term} | {default[2]:.0%} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
