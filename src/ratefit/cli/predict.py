"""The `ratefit predict` command."""

from collections.abc import Iterator
from pathlib import Path

import click
import polars as pl

from ratefit.api.load import load
from ratefit.cli import common
from ratefit.cli.estimands import unseen_option
from ratefit.postestimation.prediction_design import GROUP_CHOICES
from ratefit.presentation.table_files import write_batches
from ratefit.results.result import PREDICTIONS


@click.command("predict", short_help="Predict rates or counts from a saved result.")
@click.argument("model")
@common.add_file_argument
@click.option(
    "--kind",
    type=click.Choice(PREDICTIONS),
    default="rate",
    show_default=True,
    help="count and interval (limits for the count itself) need the exposure column.",
)
@common.per_option
@click.option("--group", type=click.Choice(GROUP_CHOICES), help="With random effects, whom to predict for.")
@unseen_option
@common.make_columns_option("--keep", "Columns of FILE to copy beside the predictions, such as an id.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE",
    help="Write to a .csv or .parquet file, in bounded memory however large the input is.",
)
@common.format_option
def run_command(
    model: str,
    file: common.DataFile,
    kind: str,
    per: float,
    group: str | None,
    unseen: str,
    keep: tuple[str, ...],
    output: Path | None,
    format: str,
) -> None:
    """Predict for each row of FILE (- for standard input) from MODEL, which --save wrote.

    \b
    Examples:
      ratefit predict model.json new.csv --per 1000
      ratefit predict model.json "claims/*.parquet" --kind count --keep policy --output expected.parquet
    """
    if per != 1 and kind != "rate":
        raise click.UsageError("--per applies only to --kind rate.")
    common.check_outputs([output], [model, file.path])
    batches: Iterator[pl.DataFrame] = load(model).predictions(
        file.to_source(), kind, per, group, keep, unseen=unseen
    )
    with common.collect_findings() as findings:
        if output:
            write_batches(batches, output)
        else:
            table = pl.concat(batches)
    if output:
        common.print_findings(findings, to_stderr=True)
    else:
        common.print_result(table, format, table.height, findings)
