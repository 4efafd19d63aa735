"""Printing a table, or writing it to a file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import polars as pl

from ratefit.cli import common
from ratefit.findings import Finding
from ratefit.presentation.journal import AnnotatedTable
lazy from ratefit.presentation.table_files import find_table_format, write_table


def _check_extension(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        find_table_format(path)
    return path


def add_output_options(command: Callable[..., None]) -> Callable[..., None]:
    output_option = click.option(
        "--output",
        type=common.OUTPUT_PATH,
        callback=_check_extension,
        metavar="FILE",
        help="Write the table to a .docx, .xlsx, .csv, .tex, .md, .html, .json or .txt file.",
    )
    return common.format_option(output_option(command))


def emit_table(
    table: pl.DataFrame | AnnotatedTable,
    format: str,
    output: Path | None,
    nobs: int,
    findings: Sequence[Finding],
    **extra: Any,
) -> None:
    annotated = table if isinstance(table, AnnotatedTable) else AnnotatedTable(table, ())
    if output is None:
        common.print_result(annotated.render_table(format), format, nobs, findings, **extra)
    else:
        write_table(annotated, output)
        common.print_findings(findings, to_stderr=True)
