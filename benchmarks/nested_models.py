"""Fit compound families to seeded awkward tables, and compare each with the models nested in it.

Usage: python benchmarks/nested_models.py [FIRST_SEED LAST_SEED]
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import ratefit as rf

sys.path.append(str(Path(__file__).parents[1] / "tests" / "parts"))
from awkward_tables import generate_table, list_nested_pairs

TOLERANCE = 1e-6  # in the log-likelihood


def main(first_seed: int = 1000, last_seed: int = 1449) -> None:
    warnings.simplefilter("ignore", rf.RatefitWarning)
    outcomes = Counter[str]()
    for seed in range(first_seed, last_seed + 1):
        data, (options, nested) = generate_table(seed), list_nested_pairs(seed)
        data["is_total"] = 0 * data["y"]  # in so few rows, one can equal the sum of others by chance
        try:
            result = rf.fit("y ~ x + g", data, exposure="t", **options)
            others = [rf.fit("y ~ x + g", data, exposure="t", se="model", **other) for other in nested]
        except rf.RatefitError as error:
            print(seed, options, error)
            outcomes["refused"] += 1
            continue
        deficit = max(other.loglik for other in others) - result.loglik
        if not deficit < TOLERANCE:
            print(seed, options, f"deficit {deficit:.3g}")
        outcomes["at least every nested model" if deficit < TOLERANCE else "below a nested model"] += 1
        outcomes.update({finding.code for finding in result.findings})
    print(*(f"{count:5} {name}" for name, count in outcomes.most_common()), sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
