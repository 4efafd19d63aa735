"""Coverage of 95% intervals in simulation, for the default errors and the other kinds.

    python benchmarks/calibration.py [GRID ...] [--replicates 2000] [--all-kinds]

Each cell gives the worse of two coefficients: a continuous covariate and an unbalanced binary one.
Width is the median half-width over the 95th percentile of the true error. A coefficient without an
estimate (its group had no events) has no interval, and is left out.
"""

import argparse
import itertools
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import polars as pl

import ratefit as rf

TRUTH = np.array([0.3, 0.4])
EXPOSURE_SD = 0.7
BINARY_SHARE = 0.25
NOISES = ("Poisson", "alpha 0.5", "alpha 2", "5 x mean")


def draw_counts(random, mean, noise):
    if noise == "5 x mean":
        mean = random.gamma(mean / 4, 4)
    elif noise != "Poisson":
        alpha = float(noise.split()[1])
        mean = mean * random.gamma(1 / alpha, alpha, len(mean))
    return random.poisson(mean)


def simulate_data(random, mean, noise, rows=None, groups=None, size=None, sd=0.0, within=False):
    """With groups, the binary covariate belongs to the group unless it varies `within` them."""
    group = (
        np.arange(rows)
        if groups is None
        else np.repeat(np.arange(groups), 2 + random.poisson(size - 2, groups))
    )
    rows, units = len(group), group[-1] + 1
    binary = random.random(rows) < BINARY_SHARE if within else group < max(3, round(BINARY_SHARE * units))
    x, exposure = random.normal(size=rows), random.lognormal(0, EXPOSURE_SD, rows)
    rate = np.exp(TRUTH[0] * x + TRUTH[1] * binary + random.normal(0, sd, units)[group])
    y = draw_counts(random, mean * exposure * rate / np.mean(exposure * rate), noise)
    return pl.DataFrame({"y": y, "x": x, "b": binary * 1.0, "t": exposure, "g": group})


def list_cells(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


ROWS = list_cells(rows=(16, 40, 200, 1500), mean=(0.5, 5, 80), noise=NOISES)
GROUPS = list_cells(
    groups=(10, 20, 40), size=(8,), mean=(0.5, 5, 80), sd=(0.0, 0.5), noise=("Poisson", "alpha 0.5")
)
PANELS = list_cells(groups=(10, 60), size=(4, 12), mean=(0.5, 20), sd=(0.5,), noise=NOISES, within=(True,))
MIXED = list_cells(
    groups=(10, 40), size=(8,), mean=(0.5, 20), sd=(0.0, 0.5), noise=("Poisson", "alpha 0.5", "5 x mean")
)
# name: cells, formula, options, other kinds of error, and the share of the replicates that it gets
GRIDS = {
    "poisson": (ROWS, "y ~ x + b", {}, ("model", "quasi", "HC0", "HC3"), 1),
    "negbin": (ROWS, "y ~ x + b", {"family": "negbin"}, ("model", "HC0"), 0.5),
    "clustered": (GROUPS, "y ~ x + b", {"cluster": "g"}, ("HC0", "HC3"), 1),
    "gee": (GROUPS, "y ~ x + b", {"cluster": "g", "correlation": "exchangeable"}, ("HC0",), 0.5),
    "absorbed": (PANELS, "y ~ x + b | g", {}, ("model", "HC0"), 0.5),
    "absorbed-clustered": (PANELS, "y ~ x + b | g", {"cluster": "g"}, ("HC0",), 0.5),
    "mixed": (MIXED, "y ~ x + b + (1 | g)", {}, ("model",), 0.5),
    "mixed-negbin": (MIXED, "y ~ x + b + (1 | g)", {"family": "negbin"}, ("model",), 0.25),
}


def compute_intervals(fit, kind):
    """A kind that is refused, for want of residuals, leaves the run in the other kinds' counts."""
    try:
        return (fit if kind == "auto" else fit.with_se(kind)).coefficients
    except rf.RatefitError:
        return np.full_like(fit.coefficients, np.nan)


def run_cell(grid, replicates, all_kinds, cell):
    _, formula, options, others, share = GRIDS[grid]
    random = np.random.default_rng(zlib.crc32(f"{grid}{cell}".encode()))
    kinds, results, refused = ("auto", *(others if all_kinds else ())), [], 0
    for _ in range(round(replicates * share)):
        try:
            fit = rf.fit(formula, simulate_data(random, **cell), exposure="t", **options)
            results.append([compute_intervals(fit, kind) for kind in kinds])
        except rf.RatefitError:
            refused += 1
    estimate, lower, upper = np.array(results)[..., -2:].transpose(
        2, 1, 0, 3
    )  # each is kinds by runs by terms
    covered = np.where(np.isnan(estimate), np.nan, (lower <= TRUTH) & (upper >= TRUTH))
    width = (
        np.nanmedian(upper[0] - lower[0], axis=0)
        / 2
        / np.nanquantile(np.abs(estimate[0] - TRUTH), 0.95, axis=0)
    )
    coverage = dict(zip(kinds, (100 * np.nanmean(covered, axis=1).min(axis=1)).round(1), strict=True))
    settings = {name: value for name, value in cell.items() if name != "within"}
    return settings | coverage | {"width": round(width.max(), 2), "refused": refused}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("grids", nargs="*", metavar="GRID", help=", ".join(GRIDS))
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument(
        "--all-kinds", action="store_true", help="put the other kinds of error beside the default"
    )
    options = parser.parse_args()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for grid in options.grids or GRIDS:
            run = partial(run_cell, grid, options.replicates, options.all_kinds)
            table = pl.DataFrame(list(pool.map(run, GRIDS[grid][0])))
            print(f"\n## {grid}\n\nWorst coverage {table['auto'].min()}%, widest {table['width'].max()}.\n")
            print(rf.render(table, "markdown"), flush=True)


if __name__ == "__main__":
    main()
