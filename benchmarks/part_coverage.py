"""Coverage and width of the default 95% intervals of compound families, on resamples of nmes.

    python benchmarks/part_coverage.py NMES_CSV [MODEL ...] [--rows 500 5000] [--replicates 1000] [--seed 0]

The method is that of real_designs.py: the population's own estimates are the true values, and each cell
gives the worst coverage and the largest width within a set of terms. Runs without an estimate are left out.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import polars as pl

import ratefit as rf

FORMULA, PART = "visits ~ chronic + gender + school + insurance", "~ chronic + insurance"
MODELS = {
    "inflated": {"zero_inflation": PART},
    "inflated-negbin": {"family": "negbin", "zero_inflation": PART},
    "hurdle": {"hurdle": PART},
    "hurdle-negbin": {"family": "negbin", "hurdle": PART},
    "truncated-negbin": {"family": "negbin", "truncated": True},
    "negbin1": {"family": "negbin1"},
    "dispersion": {"family": "negbin", "dispersion": PART},
}


def tabulate_estimates(data, options):
    """Return `set, term, estimate, lower, upper` on the log scale."""
    result, columns = rf.fit(FORMULA, data, **options), ["estimate", "lower", "upper"]
    table = result.table().filter(~pl.col("term").str.contains("Intercept"))
    kind = (
        pl.when(pl.col("term").str.ends_with(")")).then(pl.lit("other part")).otherwise(pl.lit("count part"))
    )
    table = table.select(kind.alias("set"), "term", *columns)
    if not options.keys() & {"zero_inflation", "hurdle", "truncated"}:
        return table
    overall = result.estimate_overall_ratios()
    return pl.concat([overall.select(pl.lit("overall").alias("set"), "term", pl.col(columns).log()), table])


def run_cell(population, name, row_count, replicates, seed):
    options, random = MODELS[name], np.random.default_rng([seed, row_count])
    population = population.filter(pl.col("visits") >= ("truncated" in options))
    expected = tabulate_estimates(population, options)
    samples = (population[random.integers(len(population), size=row_count)] for _ in range(replicates))
    runs = np.array([tabulate_estimates(sample, options)[:, 2:].to_numpy().T for sample in samples])
    error, lower, upper = (runs - expected["estimate"].to_numpy()).swapaxes(0, 1)
    is_covered = np.where(np.isnan(error), np.nan, (lower <= 0) & (upper >= 0))
    by_term = expected.select(
        "set",
        coverage=100 * np.nanmean(is_covered, axis=0),
        width=np.nanmedian(upper - lower, axis=0) / 2 / np.nanquantile(np.abs(error), 0.95, axis=0),
        missing=100 * np.isnan(error).mean(axis=0),
    )
    return (
        by_term.group_by("set", maintain_order=True)
        .agg(
            pl.col("coverage").min().round(1),
            pl.col("coverage").mean().round(1).alias("mean coverage"),
            pl.col("width").max().round(2),
            pl.col("missing").max().round(1).alias("% without estimate"),
        )
        .select(pl.lit(name).alias("model"), pl.lit(row_count).alias("rows"), pl.all())
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("path", type=Path, metavar="NMES_CSV")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 500, 5000])
    parser.add_argument("--replicates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore", rf.RatefitWarning)
    population = pl.read_csv(options.path)
    cells = [
        run_cell(population, name, row_count, options.replicates, options.seed)
        for name in options.models or MODELS
        for row_count in options.rows
    ]
    print(rf.render(pl.concat(cells), "markdown"))


if __name__ == "__main__":
    main()
