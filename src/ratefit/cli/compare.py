"""The `ratefit compare` command."""

from pathlib import Path

import click

from ratefit.api.load import load
from ratefit.cli import common
from ratefit.cli.settings import make_setting_option
from ratefit.cli.table_output import add_output_options, emit_table
from ratefit.postestimation.comparison import build_comparison
from ratefit.presentation.comparison import format_comparison
from ratefit.presentation.journal import SCALES


@click.command("compare", short_help="Set saved results side by side.")
@click.argument("models", nargs=-1, required=True, metavar="MODEL MODEL...")
@common.add_data_option
@click.option("--scale", type=click.Choice(SCALES), default="ratio", show_default=True)
@make_setting_option("--label", "Rename a coefficient or a model.", "labels")
@click.option("--title", help="A caption above the table.")
@add_output_options
def run_command(
    models: tuple[str, ...],
    file: common.DataFile | None,
    scale: str,
    labels: dict[str, str],
    title: str | None,
    format: str,
    output: Path | None,
) -> None:
    """Tabulate the results that --save wrote. Likelihood-ratio tests and LOO need --data.

    \b
    Example:
      ratefit compare crude.json adjusted.json --data cohort.csv --output table2.docx
    """
    common.check_outputs([output], [*models, *([file.path] if file else [])])
    stems = [Path(model).stem for model in models]
    results = dict(zip(stems if len(set(stems)) == len(stems) else models, map(load, models), strict=True))
    if file:
        source = file.to_source()
        results = {name: result.with_data(source) for name, result in results.items()}
    with common.collect_findings() as findings:
        table = format_comparison(results, build_comparison(results), scale, labels)
    nobs = max(result.nobs for result in results.values())
    emit_table(table._replace(title=title), format, output, nobs, findings)
