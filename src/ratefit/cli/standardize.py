from typing import Any

import click

from ratefit.api.person_time import standardize
from ratefit.cli import common
from ratefit.cli.strata import (
    by_option,
    last_band_option,
    parse_stratum_values,
    read_stratified_file,
    se_option,
    strata_option,
)
from ratefit.epidemiology.populations import POPULATIONS


@click.command("standardize", short_help="Directly standardised rates, and their ratios.")
@common.events_option
@common.exposure_option
@strata_option
@click.option(
    "--standard",
    required=True,
    metavar="WEIGHTS",
    help=", ".join(POPULATIONS) + ", a list such as 40=14,50=12.5, or a file with the strata and weight.",
)
@by_option
@click.option("--versus", metavar="LEVEL", help="Add ratios to this level of the first --by column.")
@common.per_option
@se_option
@last_band_option
@common.level_option
@common.format_option
@common.add_file_argument
def run_command(file: common.DataFile, standard: str, format: str, **options: Any) -> None:
    """Standardise the rates in FILE (- for standard input) to a population, with Fay-Feuer gamma limits.

    \b
    Examples:
      ratefit standardize deaths.csv --events deaths --exposure pyears --strata age \\
          --standard european --by region --per 100000
      ratefit standardize deaths.csv --events deaths --exposure pyears --strata age,sex \\
          --standard census.csv --by region --versus North
    """
    with common.collect_findings() as findings:
        data = read_stratified_file(file, options)
        weights = parse_stratum_values(standard, POPULATIONS, file, options["strata"])
        table = standardize(data, standard=weights, **options)
    common.print_result(table, format, data.height, findings)
