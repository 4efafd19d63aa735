from collections.abc import Iterable
from typing import Any

import click

from ratefit.api.rates import rates
from ratefit.cli import common
from ratefit.cli.modelling import open_data_source, scheduler_option
from ratefit.epidemiology.rates import SE_CHOICES
from ratefit.formula.weights import WEIGHT_TYPES


def _split_items(values: Iterable[str]) -> list[str]:
    """Split as `split_commas` does, except at a comma between brackets, as in bands(bmi, 4)."""
    items = []
    for value in values:
        start, depth, quoted = 0, 0, False
        for index, char in enumerate(value):
            quoted ^= char == '"'
            depth += 0 if quoted else (char in "([") - (char in ")]")
            if char == "," and not quoted and depth <= 0:
                items.append(value[start:index].strip())
                start = index + 1
        items.append(value[start:].strip())
    return [common.split_commas([item])[0] if item.startswith('"') else item for item in items if item]


@click.command("rates", short_help="Events, exposure and crude rates by group, with limits.")
@common.events_option
@common.exposure_option
@click.option("--by", multiple=True, metavar="COLUMN,...", help="Columns, or bands such as 'bands(bmi, 4)'.")
@common.per_option
@click.option(
    "--se",
    type=click.Choice(SE_CHOICES, case_sensitive=False),
    default="auto",
    show_default=True,
    help="model gives exact Poisson limits; auto also allows for overdispersion; survey is design-based.",
)
@click.option("--cluster", metavar="COLUMN", help="Rows may be correlated within the groups of this column.")
@click.option("--weights", metavar="COLUMN", help="Multiplies each row's events and exposure.")
@click.option("--weight-type", metavar="TYPE", help=", ".join(WEIGHT_TYPES) + ".")
@click.option("--strata", metavar="COLUMN", help="A survey's strata. --cluster is its sampling unit.")
@click.option("--subpopulation", metavar="COLUMN", help="Use the rows of a survey where this column is 1.")
@common.level_option
@common.format_option
@scheduler_option
@common.add_file_argument
def run_command(
    file: common.DataFile, by: tuple[str, ...], format: str, scheduler: str | None, **options: Any
) -> None:
    """Tabulate the rates in FILE (- for standard input).

    \b
    Examples:
      ratefit rates cohort.csv --events deaths --exposure pyears --by sex,smoker --per 1000
      ratefit rates cohort.csv --events deaths --exposure pyears --by "bands(age, c(50, 65))"
    """
    with common.collect_findings() as findings, open_data_source(file, scheduler) as data:
        table = rates(data, by=_split_items(by), **options)
    common.print_result(table, format, int(table["rows"].sum()), findings)
