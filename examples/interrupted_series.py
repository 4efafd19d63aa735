"""An interrupted time series: from a file of monthly counts to the events averted, a table and a figure.

python examples/interrupted_series.py [FILE] OUTPUT_DIRECTORY

FILE has the columns of Lopez Bernal, Cummins and Gasparrini's tutorial (Int J Epidemiol 2017, 46:348) on
Sicily's smoking ban: aces (admissions), stdpop, time, month and smokban. Without it, a series is simulated
in which the ban lowers the rate by 12%.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import ratefit as rf

BAN_RATIO, MONTH_COUNT, LAST_MONTH_BEFORE = 0.88, 72, 36


def simulate_series(seed: int = 1) -> pl.DataFrame:
    """Simulate a trend, a winter peak and serially correlated shocks."""
    random, time = np.random.default_rng(seed), np.arange(1, MONTH_COUNT + 1)
    shocks = np.convolve(random.normal(0, 0.02, MONTH_COUNT + 4), 0.6 ** np.arange(5), "valid")
    ban, population = (time > LAST_MONTH_BEFORE).astype(int), 380_000 + 200 * time
    rate = 0.002 * np.exp(0.004 * time + 0.06 * np.cos(np.pi * time / 6) + shocks) * BAN_RATIO**ban
    columns = {"time": time, "month": (time - 1) % 12 + 1, "smokban": ban, "stdpop": population}
    return pl.DataFrame({"aces": random.poisson(population * rate), **columns})


def main(path: Path | None, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    if path is None:
        simulate_series().write_csv(path := output_directory / "series.csv")

    # The change of slope is written through smokban, so that the counterfactual removes it too.
    slope_change = f"smokban:I(time - {LAST_MONTH_BEFORE})"
    formula = f"aces ~ time + smokban + {slope_change} + harmonic(month, 2, period=12)"
    fit = rf.fit(formula, path, exposure="stdpop", time="time", per=100_000)
    print(fit, end="\n\n")

    after = rf.read(path).filter(smokban=1)
    table = fit.estimate_attributable_events({"smokban": 0}, data=after)
    print("Admissions attributable to the ban, in the months after it (negative if averted)")
    print(rf.render(table, "text"))

    rf.write_table(table, output_directory / "averted.csv")
    fit.plot.series({"smokban": 0}).savefig(output_directory / "series.png")
    fit.plot.autocorrelation().savefig(output_directory / "autocorrelation.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="the monthly counts; simulated if omitted")
    parser.add_argument("output_directory", type=Path, help="where to write the table and the figures")
    arguments = parser.parse_args()
    main(arguments.file, arguments.output_directory)
