"""Coverage and width of the default 95% limits of `rates`, `smr` and `standardize`.

    python benchmarks/rate_coverage.py

Width is the median half-width over the 95th percentile of the absolute error, so 1 is ideal. Each line gives
the worst of its settings. The exit status is 1 if a line misses its bounds.
"""

import sys
import warnings
from collections.abc import Iterator
from itertools import product

import numpy as np
import polars as pl

import ratefit as rf

GROUP_COUNT = 4000
MIN_COVERAGE = 0.93
MAX_WIDTH, MAX_WIDTH_WITH_FEW_UNITS = 1.3, 1.7
MEANS = (0.5, 5, 80)
VARIANCES = ("Poisson", "5 times the mean", "alpha 0.5", "alpha 2")
STRATUM_RATES = np.array([0.25, 0.5, 1.25, 2.0])  # their mean is 1
# Its rows vary less than Poisson counts. The default is never narrower than the exact limits, so the width
# is reported without a bound.
UNDERDISPERSED_DESIGN = "rates, cohort with a rising hazard"
COLUMNS = {"events": "y", "exposure": "t", "by": "g"}

rng = np.random.default_rng(11)


def draw_counts(mean: np.ndarray, variance: str) -> np.ndarray:
    if variance == "5 times the mean":
        mean = rng.gamma(mean / 4, 4)
    elif variance.startswith("alpha"):
        alpha = float(variance.split()[1])
        mean = mean * rng.gamma(1 / alpha, alpha, mean.size)
    return rng.poisson(mean)


def simulate_rows(row_count: int) -> dict[str, np.ndarray]:
    index = np.arange(row_count * GROUP_COUNT)
    return {"t": rng.lognormal(-0.5, 1, index.size), "g": index // row_count, "age": index % 4}


def simulate_tables(design: str, unit_count: int) -> Iterator[tuple[pl.DataFrame, str, float]]:
    """Yield a table, the column of its estimates and their true value, for each setting of a design."""
    if design.startswith("rates, cohort"):
        for shape, follow_up in product((2,) if design == UNDERDISPERSED_DESIGN else (0.7, 1), (0.3, 2)):
            population = rng.weibull(shape, 1_000_000)
            y, t = 1 * (population < follow_up), population.clip(max=follow_up)
            rows = simulate_rows(unit_count)
            sample = rng.integers(0, y.size, rows["g"].size)
            yield rf.rates(rows | {"y": y[sample], "t": t[sample]}, **COLUMNS), "rate", y.sum() / t.sum()
        return
    if design == "rates, one cell":  # each group is a call of its own, so it has no pooled dispersion
        for variance in VARIANCES:
            rows = simulate_rows(unit_count)
            groups = pl.DataFrame(rows | {"y": draw_counts(5 * rows["t"], variance)}).partition_by("g")
            yield (
                pl.concat([rf.rates(group, **COLUMNS) for group in groups], how="vertical_relaxed"),
                "rate",
                5,
            )
        return
    for mean, variance in product(MEANS, VARIANCES):
        rows = simulate_rows(unit_count)
        if design in ("smr", "standardize"):
            rows["y"] = draw_counts(mean * rows["t"] * STRATUM_RATES[rows["age"]], variance)
        else:
            rows["y"] = draw_counts(mean * rows["t"], variance)
        match design:
            case "rates":
                yield rf.rates(rows, **COLUMNS), "rate", mean
            case "rates, clusters":  # each unit's events are split at random between two rows
                first = rng.binomial(rows["y"], 0.5)
                halves = pl.DataFrame(rows).with_row_index("id").with_columns(pl.col("t") / 2)
                data = pl.concat([halves.with_columns(y=pl.Series(y)) for y in (first, rows["y"] - first)])
                yield rf.rates(data, **COLUMNS, cluster="id"), "rate", mean
            case "rates, sampling weights":
                rows["w"] = rng.lognormal(4, 0.5, rows["g"].size)
                yield rf.rates(rows, **COLUMNS, weights="w", weight_type="sampling"), "rate", mean
            case "smr":
                reference = dict(enumerate(mean * STRATUM_RATES))
                yield rf.smr(rows, **COLUMNS, strata="age", reference=reference), "smr", 1
            case "standardize":
                standard = dict.fromkeys(range(4), 1)
                yield rf.standardize(rows, **COLUMNS, strata="age", standard=standard), "rate", mean


def measure_table(table: pl.DataFrame, column: str, truth: float) -> tuple[float, float]:
    """Return coverage and width. The width is 0 if 5% of estimates are 0, where the error is bounded."""
    estimate, lower, upper = table[column, "lower", "upper"].to_numpy().T
    width = np.median(upper - lower) / 2 / np.quantile(np.abs(estimate - truth), 0.95)
    return ((lower <= truth) & (truth <= upper)).mean(), width * (np.quantile(estimate, 0.05) > 0)


def main() -> int:
    warnings.simplefilter("ignore", rf.RatefitWarning)
    unit_counts = {
        "rates": (8, 16, 50, 200),
        "rates, one cell": (8,),
        "rates, cohort": (50, 300),
        UNDERDISPERSED_DESIGN: (300,),
        "rates, clusters": (8, 50),
        "rates, sampling weights": (16, 200),
        "smr": (16, 48, 200),
        "standardize": (16, 48, 200),
    }
    failure_count = 0
    print("| Design | Units a group | Lowest coverage | Width |\n| --- | --- | --- | --- |")
    for design, counts in unit_counts.items():
        for unit_count in counts:
            coverages, widths = np.array([measure_table(*t) for t in simulate_tables(design, unit_count)]).T
            max_width = MAX_WIDTH if unit_count >= 100 else MAX_WIDTH_WITH_FEW_UNITS
            has_failed = coverages.min() < MIN_COVERAGE or (
                widths.max() > max_width and design != UNDERDISPERSED_DESIGN
            )
            failure_count += has_failed
            width_range = f"{widths[widths > 0].min():.2f} to {widths.max():.2f}"
            print(
                f"| {design} | {unit_count} | {coverages.min():.1%} | {width_range} |"
                + " missed" * bool(has_failed)
            )
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
