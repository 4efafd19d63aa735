"""A disease map: from a file of counts and a map to smoothed relative risks and a choropleth.

python examples/disease_map.py [COUNTS MAP] OUTPUT_DIRECTORY

COUNTS has the columns area, cases and population. MAP is a GeoJSON file whose features are named by area.
Without them, hexagonal districts are simulated, with a cluster around D5-4 in which the risk is 2.5 times
as high.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import polars as pl

import ratefit as rf

COLUMN_COUNT, ROW_COUNT, CLUSTER_CENTRE, CLUSTER_RATIO = 12, 10, (5, 4), 2.5
RISK_THRESHOLD = 1.25


def simulate_districts(counts_path: Path, map_path: Path, seed: int = 1) -> None:
    random, cells = np.random.default_rng(seed), list(np.ndindex(COLUMN_COUNT, ROW_COUNT))
    names = [f"D{column}-{row}" for column, row in cells]
    centres = 1000 * np.array([np.sqrt(3) * (column + row % 2 / 2) + 1.5j * row for column, row in cells])
    corners = centres[:, None] + 1000 * np.exp(1j * np.pi / 3 * (np.arange(7) % 6 + 0.5))
    rings = np.stack([corners.real, corners.imag], axis=-1).round(3).tolist()
    features = [
        {
            "type": "Feature",
            "properties": {"area": name},
            "geometry": {"type": "Polygon", "coordinates": [ring]},
        }
        for name, ring in zip(names, rings, strict=True)
    ]
    map_path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), "utf-8")
    distances = np.abs(centres - centres[cells.index(CLUSTER_CENTRE)])
    population = random.integers(2_000, 40_000, len(cells))
    cases = random.poisson(8e-4 * population * CLUSTER_RATIO ** np.exp(-((distances / 3500) ** 2)))
    pl.DataFrame({"area": names, "cases": cases, "population": population}).write_csv(counts_path)


def main(paths: list[Path], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    counts_path, map_path = paths or (output_directory / "counts.csv", output_directory / "map.geojson")
    if not paths:
        simulate_districts(counts_path, map_path)

    posterior = rf.bayes("cases ~ bym2(area)", counts_path, exposure="population", neighbors=map_path, seed=1)
    print(posterior, end="\n\n")
    risks = posterior.estimate_area_risks(above=RISK_THRESHOLD).sort("estimate", descending=True)
    print(f"The highest relative risks, and the probability that each is above {RISK_THRESHOLD}")
    print(rf.render(risks.head(10), "text"))

    rf.write_table(risks, output_directory / "risks.csv")
    posterior.plot.choropleth(map_path).savefig(output_directory / "risks.png")
    exceedance = posterior.plot.choropleth(map_path, "probability", above=RISK_THRESHOLD)
    exceedance.savefig(output_directory / "exceedance.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*", help="the counts and the map; simulated if omitted")
    parser.add_argument("output_directory", type=Path, help="where to write the table and the maps")
    arguments = parser.parse_args()
    if len(arguments.paths) not in (0, 2):
        parser.error("give both COUNTS and MAP, or neither")
    main(arguments.paths, arguments.output_directory)
