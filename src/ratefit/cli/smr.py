from pathlib import Path
from typing import Any

import click

from ratefit.api.person_time import smr
from ratefit.cli import common
from ratefit.cli.strata import (
    by_option,
    last_band_option,
    parse_stratum_values,
    read_stratified_file,
    se_option,
)
from ratefit.epidemiology.indirect import INTERNAL
from ratefit.presentation.figure_files import write_figure
from ratefit.presentation.plots.funnel import funnel


@click.command("smr", short_help="Observed against expected events, with limits.")
@common.events_option
@click.option("--exposure", metavar="COLUMN", help="The time or size at risk.")
@common.make_columns_option("--strata", "What to standardise for, such as age.")
@click.option("--expected", metavar="COLUMN", help="Expected counts, in place of exposure and reference.")
@click.option(
    "--reference",
    metavar="RATES",
    help="A file with the strata and a column rate (or events and exposure), a list such as "
    "40=0.001,50=0.004, or internal for the rates of all the data.",
)
@by_option
@click.option("--per", default=1.0, help="The reference rates are per this much exposure, such as 100000.")
@click.option(
    "--funnel", "funnel_path", type=Path, metavar="FILE", help="Save a funnel plot (.png, .svg, .pdf)."
)
@se_option
@last_band_option
@common.level_option
@common.format_option
@common.add_file_argument
def run_command(
    file: common.DataFile, reference: str | None, funnel_path: Path | None, format: str, **options: Any
) -> None:
    """Compare the events in FILE (- for standard input) with those expected at reference rates.

    \b
    Examples:
      ratefit smr cohort.csv --events deaths --exposure pyears --strata age,sex \\
          --reference national.csv --per 100000
      ratefit smr wards.csv --events falls --exposure days --strata age --by ward \\
          --reference internal --funnel wards.png
    """
    if funnel_path and funnel_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter("the name must end in .png, .svg or .pdf.", param_hint="--funnel")
    if options["expected"] is None and not (options["exposure"] and options["strata"] and reference):
        raise click.UsageError("Give --exposure, --strata and --reference, or --expected.")
    with common.collect_findings() as findings:
        data = read_stratified_file(file, options | {"exposure": options["expected"] or options["exposure"]})
        strata = options.pop("strata") or None
        rates = (
            parse_stratum_values(reference, [INTERNAL], file, strata) if reference and strata else reference
        )
        table = smr(data, strata=strata, reference=rates, **options)
    if funnel_path:
        write_figure(funnel(table), funnel_path)
    common.print_result(table, format, data.height, findings)
