"""Coverage and width of the default 95% intervals on real populations.

    python benchmarks/real_designs.py DATA_DIRECTORY [DESIGN ...] [--replicates 2000]

DATA_DIRECTORY holds mgus.csv, nmes.csv, cars.csv, roaches.csv and guns.csv; docs/coverage.md gives their
sources. A population is resampled with replacement, and its own coefficients are the true values. On guns,
laws are assigned at random, so the true values are zero. Each row reports the worst coefficient. Width is
the median half-width over the 95th percentile of the true error. Runs without an estimate are left out.
"""

import argparse
import zlib
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import polars as pl

import ratefit as rf

# name: file, formula, exposure
POPULATIONS = {
    "mgus": ("mgus", "death ~ age + sex", "years"),
    "nmes visits": ("nmes", "visits ~ chronic + gender + school + insurance", None),
    "nmes hospital": ("nmes", "hospital ~ chronic + gender + age", None),
    "cars": ("cars", "numclaims ~ agecat + gender", "exposure"),
    "roaches": ("roaches", "y ~ roach1 + treatment + senior", "exposure2"),
}
ROW_COUNTS = (40, 100, 500, 5000)
# name: the number of states with a law, or None for the real adoption years, and the formula's terms
PLACEBOS = {
    "guns law": (None, "law"),
    "guns event study": (None, "factor(rel, ref=-1)"),
    "guns 12 states": (12, "law"),
    "guns 6 states": (6, "law"),
}
NEVER = 9999


def iterate_resampled_errors(directory, name, row_count, random):
    file, formula, exposure = POPULATIONS[name]
    population = pl.read_csv(directory / f"{file}.csv")
    expected = rf.fit(formula, population, exposure=exposure).coef
    del expected["Intercept"]
    while True:
        sample = population[random.integers(len(population), size=row_count)]
        try:
            table = rf.fit(formula, sample, exposure=exposure).table()[1:]
        except rf.RatefitError:
            continue
        if table["term"].to_list() == list(expected):
            yield table.select("estimate", "lower", "upper").to_numpy().T - list(expected.values())


def iterate_placebo_errors(directory, name, random):
    treated_count, terms = PLACEBOS[name]
    panel = pl.read_csv(directory / "guns.csv")
    state, year = panel["state"].rank("dense").to_numpy() - 1, panel["year"].to_numpy()
    adoption_years = panel.unique("state").sort("state")["cohort"].to_numpy()
    while True:
        if treated_count:
            adoption_years = np.full(len(adoption_years), NEVER)
            adoption_years[:treated_count] = random.integers(year.min() + 5, year.max() - 4, treated_count)
        adoption = random.permutation(adoption_years)[state]
        data = panel.with_columns(
            law=1 * (year >= adoption), rel=np.where(adoption == NEVER, -1, np.clip(year - adoption, -5, 5))
        )
        fit = rf.fit(f"crimes ~ {terms} | state + year", data, exposure="population", cluster="state")
        yield fit.table().select("estimate", "lower", "upper").to_numpy().T


def run_cell(directory, replicates, cell):
    name, row_count = cell
    random = np.random.default_rng(zlib.crc32(repr(cell).encode()))
    runs = (
        iterate_resampled_errors(directory, name, row_count, random)
        if row_count
        else iterate_placebo_errors(directory, name, random)
    )
    error, lower, upper = np.stack([next(runs) for _ in range(replicates)], axis=1)
    is_covered = np.where(np.isnan(error), np.nan, (lower <= 0) & (upper >= 0))
    width = np.nanmedian(upper - lower, axis=0) / 2 / np.nanquantile(np.abs(error), 0.95, axis=0)
    coverage = round(100 * np.nanmean(is_covered, axis=0).min(), 1)
    return {"design": name, "rows": row_count, "coverage": coverage, "width": round(width.max(), 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path, metavar="DATA_DIRECTORY")
    parser.add_argument("designs", nargs="*", metavar="DESIGN", help=", ".join([*POPULATIONS, *PLACEBOS]))
    parser.add_argument("--replicates", type=int, default=2000)
    options = parser.parse_args()
    cells = [
        (name, row_count)
        for name in options.designs or [*POPULATIONS, *PLACEBOS]
        for row_count in (ROW_COUNTS if name in POPULATIONS else [None])
    ]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        rows = list(pool.map(partial(run_cell, options.directory, options.replicates), cells))
    print(rf.render(pl.DataFrame(rows), "markdown"))


if __name__ == "__main__":
    main()
