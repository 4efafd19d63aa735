"""The options that `standardize` and `smr` share."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import polars as pl

from ratefit.cli import common
from ratefit.data.sources import read_whole_frame
from ratefit.epidemiology.bands import LAST_BAND_CHOICES
from ratefit.epidemiology.inflation import POISSON_SE_CHOICES
from ratefit.epidemiology.records import format_variance_name
from ratefit.errors import RatefitError

by_option = common.make_columns_option("--by", "The groups to compare.")
strata_option = common.make_columns_option("--strata", "What to standardise for, such as age.", required=True)
se_option = click.option(
    "--se",
    type=click.Choice(POISSON_SE_CHOICES, case_sensitive=False),
    default="auto",
    show_default=True,
    help="model gives Poisson limits; auto also allows for overdispersion between the rows of a stratum.",
)
last_band_option = click.option(
    "--last-band",
    type=click.Choice(LAST_BAND_CHOICES, case_sensitive=False),
    help="Whether the last band includes all higher values, where bands are lower edges.",
)


def read_stratified_file(file: common.DataFile, options: Mapping[str, Any]) -> pl.DataFrame:
    events, exposure, labels = options["events"], options["exposure"], [*options["strata"], *options["by"]]
    optional = [format_variance_name(events)]
    return file.read(
        [events, exposure, *labels], events=events, exposure=exposure, optional=optional, labels=labels
    )


def parse_stratum_values(
    text: str, names: Collection[str], file: common.DataFile, strata: Sequence[str]
) -> Any:
    """Parse one of `names`, a list such as 40=14,50=12, or a file, which is read with the data's options."""
    if text.casefold() in names:
        return text
    if "=" in text and not os.path.exists(text):  # noqa: PTH110  (Path.exists raises on a long list)
        pairs = [item.rpartition("=") for item in common.split_commas([text])]
        if len(strata) > 1 or not all(key for key, _, _ in pairs):
            raise click.UsageError(f"{text!r} must be a list such as 40=14,50=12.5, for one --strata column.")
        return pl.DataFrame({strata[0]: [p[0] for p in pairs], f"{strata[0]} value": [p[2] for p in pairs]})
    if text != "-" and not Path(text).exists():
        raise RatefitError(f"{text!r} is not a file, a list such as 40=14,50=12.5, or {' or '.join(names)}.")
    return read_whole_frame(replace(file, path=text, sheet=None).to_source(), strata)
