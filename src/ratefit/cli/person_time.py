from decimal import Decimal, DecimalException

import click

from ratefit.api.person_time import person_time
from ratefit.cli import common
from ratefit.cli.settings import make_setting_option
from ratefit.data.dates import DATE_ORDERS
from ratefit.epidemiology.follow_up import Timing
from ratefit.epidemiology.scales import MAX_EDGES


def _parse_scales(
    _context: click.Context, _option: click.Parameter, values: list[str]
) -> dict[str, list[float]]:
    scales = {}
    for text in values:
        name, _, edges = text.rpartition("=")
        if not name or name in scales:
            raise click.BadParameter(f"{text!r} must name a new scale and its edges, as in age=0,60,70.")
        try:
            scales[name] = [edge for item in edges.split(",") for edge in _parse_edges(item)]
        except ValueError, DecimalException:
            raise click.BadParameter(
                f"{edges!r} must list up to {MAX_EDGES:,} edges, as 0,60,70 or as FIRST:LAST:STEP."
            ) from None
    return scales


def _parse_edges(item: str) -> list[float]:
    if ":" not in item:
        return [float(item)]
    # In decimal arithmetic, 0:1:0.1 has an edge at exactly 0.3.
    first, last, step = map(Decimal, item.split(":"))
    if not 0 <= (steps := (last - first) / step) < MAX_EDGES:
        raise ValueError(item)
    return [float(first + step * index) for index in range(int(steps) + 1)]


@click.command("person-time", short_help="Split follow-up records into events and exposure by band.")
@click.option("--event", required=True, metavar="COLUMN", help="1 if follow-up ends in the event, else 0.")
@click.option("--duration", metavar="COLUMN", help="The length of follow-up, in the unit of the scales.")
@click.option("--entry", metavar="COLUMN", help="The date on which follow-up starts.")
@click.option("--exit", metavar="COLUMN", help="The date on which it ends.")
@click.option("--birth", metavar="COLUMN", help="The date of birth, for the scale age.")
@click.option(
    "--scales",
    "--scale",
    multiple=True,
    metavar="NAME=EDGES",
    callback=_parse_scales,
    help="A time scale and the lower edges of its bands: 0,60,70 or FIRST:LAST:STEP. Repeat for each scale.",
)
@common.make_columns_option("--by", "Further columns to total by.")
@make_setting_option("--time-varying", "A new 0/1 column and its dates, as in treated=treated_on.")
@click.option("--date-order", type=click.Choice(DATE_ORDERS), help="How to read dates such as 01/02/2003.")
@common.format_option
@common.add_file_argument
def run_command(
    file: common.DataFile,
    event: str,
    scales: dict[str, list[float]],
    by: tuple[str, ...],
    time_varying: dict[str, str],
    date_order: str | None,
    format: str,
    **timing: str | None,
) -> None:
    """Split the follow-up in FILE (- for standard input) into bands, and total events and exposure.

    Give follow-up as --duration, or as the dates --entry and --exit. A scale is a column of values at entry,
    or since_entry; dates also give period and, with --birth, age, all in years. The last band is open.

    \b
    Examples:
      ratefit person-time cohort.csv --duration years --event died --scales age=0,60,70 --by sex
      ratefit person-time cohort.csv --entry start --exit end --birth born --event died \\
          --scales age=40:85:5 --scales period=1990:2020:10 --by smoker --format csv |
          ratefit fit - "events ~ smoker + factor(age) + factor(period)" --exposure exposure
    """
    required, optional = Timing(**timing).list_columns(scales, time_varying)
    with common.collect_findings() as findings:
        data = file.read(
            [event, *required, *by], events=event, exposure=timing["duration"], optional=optional, labels=by
        )
        table = person_time(
            data,
            event=event,
            scales=scales,
            by=by,
            time_varying=time_varying,
            date_order=date_order,
            **timing,
        )
    common.print_result(table, format, data.height, findings)
