"""A claim-frequency model: from a file of policies to validated relativities and a lift plot.

python examples/claim_frequency.py [FILE] OUTPUT_DIRECTORY

FILE has the columns of dataCar, in the R package insuranceData: numclaims, exposure, agecat, area, veh_age
and veh_value. Without it, policies are simulated in which the youngest drivers claim twice as often as
those of category 4.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl

import ratefit as rf

AGE_RELATIVITIES = (2.0, 1.4, 1.1, 1.0, 0.8, 0.9)
FORMULAS = {
    "Constant": "numclaims ~ 1",
    "Driver": "numclaims ~ factor(agecat, ref=4) + area",
    "Driver and vehicle": "numclaims ~ factor(agecat, ref=4) + area + factor(veh_age) + bands(veh_value, 4)",
}


def simulate_policies(count: int = 30_000, seed: int = 1) -> pl.DataFrame:
    random = np.random.default_rng(seed)
    columns = {
        "exposure": random.uniform(0.05, 1, count).round(3),
        "agecat": random.integers(1, 7, count),
        "area": random.choice(list("ABCD"), count),
        "veh_age": random.integers(1, 5, count),
        "veh_value": random.gamma(2, 0.9, count).round(2),
    }
    rate = 0.12 * np.take(AGE_RELATIVITIES, columns["agecat"] - 1) * np.exp(0.15 * columns["veh_value"])
    return pl.DataFrame({"numclaims": random.poisson(rate * columns["exposure"]), **columns})


def main(path: Path | None, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    if path is None:
        simulate_policies().write_csv(path := output_directory / "policies.csv")

    # A quarter of the policies take no part in choosing or fitting the model.
    policies = rf.read(path).sample(fraction=1, shuffle=True, seed=1)
    held_out, training = policies[: len(policies) // 4], policies[len(policies) // 4 :]
    scores = pl.concat(
        rf.cross_validate(formula, training, exposure="exposure")
        .filter(fold="all")
        .select(pl.lit(name).alias("model"), "deviance", "deviance_explained", "gini")
        for name, formula in FORMULAS.items()
    )
    print("Cross-validation", rf.render(scores, "text"), sep="\n", end="\n\n")

    fit = rf.fit(FORMULAS[scores.sort("deviance")["model"][0]], training, exposure="exposure", per=100)
    print(fit.paper_table(per=100, format="text"), end="\n\n")
    print("Held-out policies", rf.render(fit.score_predictions(held_out), "text"), sep="\n")

    rf.write_table(scores, output_directory / "scores.csv")
    rf.write_table(fit.rate_ratios(), output_directory / "relativities.csv")
    fit.write_paper_table(output_directory / "relativities.xlsx", per=100)
    fit.plot.lift(held_out).savefig(output_directory / "lift.png")
    fit.plot.actual_expected("veh_value", held_out, bins=8).savefig(output_directory / "by_value.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="the policies; simulated if omitted")
    parser.add_argument("output_directory", type=Path, help="where to write the tables and the figures")
    arguments = parser.parse_args()
    main(arguments.file, arguments.output_directory)
