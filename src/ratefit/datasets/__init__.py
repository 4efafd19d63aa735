"""Example data."""

from importlib import resources

import polars as pl


def births() -> pl.DataFrame:
    """Births to mothers aged 15 to 19 in New Zealand's 16 regions, from a 2021 course example.

    `popsize` is the population at risk, `majurb` marks a region with a major urban area, and `North`
    one in the North Island.

    Returns:
        A row for each region.
    """
    return pl.read_csv(resources.files(__name__).joinpath("births.csv").read_bytes())
