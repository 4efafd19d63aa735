"""Options and output shared by the commands that fit a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import polars as pl

from ratefit.cli import common
from ratefit.cli.common import OUTPUT_PATH
from ratefit.cli.messages import rewrite_findings
from ratefit.errors import RatefitError
from ratefit.formula.weights import WEIGHT_TYPES
lazy from ratefit.api.presented import Presented
lazy from ratefit.cli import estimate
lazy from ratefit.data.distributed import open_parquet_on_cluster
lazy from ratefit.presentation import summary

_ESTIMATE_OPTION = "--estimate"


class ModelCommand(click.Command):
    """A command whose arguments after --estimate are an estimand and its options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = args.index(_ESTIMATE_OPTION) if _ESTIMATE_OPTION in args else len(args)
        remaining = super().parse_args(ctx, args[:index])
        ctx.params["estimand"] = estimate.parse_estimand(ctx, args[index + 1 :]) if args[index:] else None
        return remaining


def _reject_attached_estimand(_context: click.Context, _option: click.Parameter, value: str | None) -> None:
    if value is not None:
        raise click.UsageError(f"Write --estimate {value}, with a space, after the options of the model.")


scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Work on a Dask cluster. FILE is Parquet that its workers can read.",
)


include_rows_option = click.option(
    "--include-rows", is_flag=True, help="Show individual rows and identifiers in the report."
)


def add_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add FILE, FORMULA and the options that `fit` and `bayes` both take."""
    decorators = (
        common.add_file_argument,
        click.argument("formula"),
        click.option("--exposure", metavar="COLUMN", help="The time or size at risk."),
        click.option("--weights", metavar="COLUMN", help="Multiplies each row's log-likelihood."),
        click.option("--weight-type", metavar="TYPE", help=", ".join(WEIGHT_TYPES) + "."),
        click.option(
            "--neighbors",
            metavar="FILE",
            help="For bym2(): a table of adjacent areas, a GAL file or GeoJSON.",
        ),
        click.option("--seed", type=int, help="Makes random results repeatable."),
        common.level_option,
        common.format_option,
        click.option(
            "--ratios", is_flag=True, help="Give rate ratios, not coefficients, in formats but text."
        ),
        click.option("--paper", is_flag=True, help="Give each level's rate, and crude and adjusted ratios."),
        click.option("--focus", metavar="COLUMN", help="The predictor that leads the summary and report."),
        click.option("--per", type=float, help="Give rates per this much exposure, such as 1000."),
        click.option("--report", type=OUTPUT_PATH, metavar="FILE", help="Write a one-page HTML report."),
        include_rows_option,
        click.option(
            "--save", type=OUTPUT_PATH, metavar="FILE", help="Save the result, for `ratefit predict`."
        ),
        scheduler_option,
        click.option(
            _ESTIMATE_OPTION,
            metavar="ESTIMAND ...",
            expose_value=False,
            callback=_reject_attached_estimand,
            help="Print an estimand of `ratefit estimate`. It and its own options come last.",
        ),
    )
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def add_part_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that model the zeros and the dispersion."""
    decorators = (
        click.option("--zero-inflation", metavar="FORMULA", help='Model structural zeros, as in "~ age".'),
        click.option("--hurdle", metavar="FORMULA", help="Model whether there is any event."),
        click.option("--truncated", is_flag=True, help="Rows without events cannot be observed."),
        click.option("--dispersion", metavar="FORMULA", help="Model log alpha of a negative binomial."),
    )
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


@contextmanager
def open_data_source(file: common.DataFile, scheduler: str | None) -> Iterator[Any]:
    """Yield the data source: the file, or a Dask frame whose client stays open for the block."""
    if scheduler is None:
        yield file.to_source()
        return
    try:
        open_on_cluster = open_parquet_on_cluster  # resolves the lazy import
    except ImportError:
        raise RatefitError("--scheduler needs Dask. Install ratefit with its dask extra.") from None
    with open_on_cluster(file.path, scheduler) as frame:
        yield frame


def run_model_command(
    compute: Callable[[Any], Presented],
    file: common.DataFile,
    *,
    format: str,
    ratios: bool,
    paper: bool,
    report: Path | None,
    include_rows: bool,
    save: Path | None,
    scheduler: str | None,
    estimand: click.Context | None,
    neighbors: str | None,
    interval: str | None = None,
    build_table: Callable[[Any], pl.DataFrame] | None = None,
) -> None:
    """Call `compute` on the data, print the result, and write the requested files."""
    if paper and ratios:
        raise click.UsageError("--ratios cannot be combined with --paper.")
    if paper and interval is not None:
        raise click.UsageError("--interval cannot be combined with --paper.")
    if build_table and (paper or ratios or interval):
        raise click.UsageError("--profile and --diagnostics exclude --paper, --ratios and --interval.")
    if include_rows and report is None:
        raise click.UsageError("--include-rows requires --report.")
    outputs, inputs = [report, save], [file.path, *filter(None, [neighbors])]
    if estimand:
        if paper or ratios or interval or build_table:
            raise click.UsageError("--estimate excludes the other options that choose what is printed.")
        outputs += estimate.list_output_paths(estimand.command.params, estimand.params)
        inputs += estimate.list_input_names(estimand.command.params, estimand.params)
    common.check_outputs(outputs, inputs)
    with open_data_source(file, scheduler) as data:
        result = compute(data)
        if estimand:
            estimate.run_estimand(result, str(estimand.command.name), **estimand.params)
        elif paper:
            print_paper_table(result, format)
        elif build_table:
            common.print_result(build_table(result), format, result.nobs, result.findings, level=result.level)
        elif interval is not None:
            print_rate_ratios(result, format, interval)
        else:
            print_result(result, format, ratios)
        if save:
            result.save(save)
        if report:
            result.report(report, include_rows=include_rows)


def print_result(result: Presented, format: str, ratios: bool = False) -> None:
    if format == "text":
        content = summary.summarize_result(result)
        content = replace(content, findings=rewrite_findings(content.findings))
        click.echo(summary.render_text(content), color=True)
        return
    table = result.rate_ratios() if ratios else result.table()
    details = {
        "formula": result.formula,
        "family": result.family,
        "level": result.level,
        "method": result.method,
    }
    common.print_result(table, format, result.nobs, result.findings, **details, **result.statistics())


def print_rate_ratios(result: Presented, format: str, interval: str) -> None:
    with common.collect_findings() as findings:
        table = result.rate_ratios(interval=interval)
    common.print_result(
        table, format, result.nobs, [*result.findings, *findings], level=result.level, interval=interval
    )


def print_paper_table(result: Presented, format: str) -> None:
    table = result.paper_table(format=format)
    common.print_result(table, format, result.nobs, result.findings)


def extract_output_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `run_model_command` from `options`, and return them. Both need neighbors."""
    return {
        name: options.pop(name)
        for name in ("format", "ratios", "paper", "report", "include_rows", "save", "scheduler", "estimand")
    } | {"neighbors": options["neighbors"]}
