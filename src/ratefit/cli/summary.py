"""The `ratefit summary` command."""

from pathlib import Path

import click

from ratefit.api.load import load
from ratefit.cli import common, modelling


@click.command("summary", short_help="Print the summary of a saved result, or write its report.")
@click.argument("model")
@common.add_data_option
@click.option("--focus", metavar="COLUMN", help="The predictor that leads the summary and report.")
@click.option("--per", type=float, help="Give rates per this much exposure, such as 1000.")
@click.option("--report", type=common.OUTPUT_PATH, metavar="FILE", help="Write a one-page HTML report.")
@modelling.include_rows_option
@common.format_option
def run_command(
    model: str,
    file: common.DataFile | None,
    focus: str | None,
    per: float | None,
    report: Path | None,
    include_rows: bool,
    format: str,
) -> None:
    """Summarise MODEL, which --save wrote. A report's checks and counts by level need --data.

    \b
    Example:
      ratefit summary model.json --focus smoke --per 1000 --data cohort.csv --report smoking.html
    """
    if include_rows and report is None:
        raise click.UsageError("--include-rows requires --report.")
    common.check_outputs([report], [model, *([file.path] if file else [])])
    result = load(model).with_display(focus=focus, per=per)
    result = result.with_data(file.to_source()) if file else result
    modelling.print_result(result, format)
    if report:
        result.report(report, include_rows=include_rows)
