"""Options, input and output shared by all commands."""

import csv
import functools
import io
import json
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import polars as pl

from ratefit import writing
from ratefit.cli.messages import rewrite_findings
from ratefit.data.event_table import read_marked_table
from ratefit.data.input_paths import resolve_input_paths
from ratefit.data.sources import File
from ratefit.errors import RatefitWarning
from ratefit.findings import Finding
from ratefit.presentation.tables import FORMATS, escape_control_characters, render, to_json_value

OUTPUT_PATH = click.Path(dir_okay=False, writable=True, path_type=Path)
INPUT_PATH = click.Path(allow_dash=True)  # may be a glob, so the reader checks that it exists


@dataclass(frozen=True)
class DataFile:
    """The FILE argument, with the options that say how to read it."""

    path: str
    sheet: str | None
    decimal: str | None
    thousands: str | None
    encoding: str | None
    codes: tuple[str, ...]

    def to_source(self) -> File:
        """Return a source for calls that read only the columns they use, and stream large files."""
        if self.path == "-" and sys.stdin.isatty():
            raise click.UsageError("FILE is -, but nothing is piped to standard input.")
        options = asdict(self)
        path = options.pop("path")
        return File(io.BytesIO(sys.stdin.buffer.read()) if path == "-" else path, options)

    def read(self, columns: Sequence[str], **roles: Any) -> pl.DataFrame:
        """Read a table of events into memory. `roles` are the keyword arguments of `read_marked_table`."""
        return read_marked_table(self.to_source(), columns, **roles)


def check_outputs(outputs: Iterable[Path | None], inputs: Collection[str]) -> None:
    """Apply the overwrite guard before any work is done. `inputs` are paths or globs as typed, or "-"."""
    if not (paths := [path for path in outputs if path is not None]):
        return
    input_paths: list[Path | int] = [*resolve_input_paths(*(name for name in inputs if name != "-"))]
    if "-" in inputs:
        with suppress(io.UnsupportedOperation):  # an in-memory stream has no file descriptor
            input_paths.append(sys.stdin.fileno())
    writing.check_outputs(paths, input_paths)


def add_file_argument(command: Callable[..., None]) -> Callable[..., None]:
    """Add FILE and its read options, which the command receives as `file: DataFile`."""
    return click.argument("file")(_add_read_options(command))


def add_data_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add --data and its read options, which the command receives as `file: DataFile | None`."""
    option = click.option("--data", "file", metavar="FILE", help="The rows to which MODEL was fitted.")
    return option(_add_read_options(command))


def _add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--sheet", metavar="NAME", help="The sheet of a workbook, by name or number.")
    @click.option("--decimal", metavar="MARK", help="The decimal mark, if it is ambiguous.")
    @click.option("--thousands", metavar="MARK", help="The thousands separator, if it is ambiguous.")
    @click.option("--encoding", metavar="NAME", help="The text encoding, such as cp1252.")
    @click.option("--codes", metavar="COLUMN", multiple=True, help="Read stored codes, not value labels.")
    @functools.wraps(command)
    def invoke_with_file(
        file: str | None,
        sheet: str,
        decimal: str,
        thousands: str,
        encoding: str,
        codes: tuple[str, ...],
        **options: Any,
    ) -> None:
        data_file = None if file is None else DataFile(file, sheet, decimal, thousands, encoding, codes)
        command(file=data_file, **options)

    return invoke_with_file


def open_rows(path: str | None) -> File | None:
    """Open a second file of rows, with the marks, encoding and codes that were given for the first."""
    if path is None:
        return None
    context = click.get_current_context()
    options = (context.parent.params if context.parent else {}) | context.params
    return DataFile(
        path, None, *(options[name] for name in ("decimal", "thousands", "encoding", "codes"))
    ).to_source()


def split_commas(values: Iterable[str]) -> tuple[str, ...]:
    """Split the values of a repeatable option on commas, except inside double quotes."""
    return tuple(item.strip() for row in csv.reader(values, skipinitialspace=True) for item in row)


def make_columns_option(name: str, help: str, required: bool = False) -> Callable[[Any], Any]:
    return click.option(
        name,
        multiple=True,
        required=required,
        metavar="COLUMN,...",
        callback=lambda _context, _option, values: split_commas(values),
        help=help,
    )


format_option = click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    default="text",
    show_default=True,
    help="csv and json keep every digit.",
)
level_option = click.option("--level", default=0.95, show_default=True, help="The level of the intervals.")
per_option = click.option("--per", default=1.0, help="Give rates per this much exposure, such as 1000.")
events_option = click.option("--events", required=True, metavar="COLUMN", help="The number of events.")
exposure_option = click.option(
    "--exposure", required=True, metavar="COLUMN", help="The time or size at risk."
)


@contextmanager
def collect_findings() -> Iterator[list[Finding]]:
    """Yield a list that receives each RatefitWarning issued in the block, as a Finding."""
    findings: list[Finding] = []
    show_warning = warnings.showwarning

    def record_warning(message: Warning | str, *details: Any, **options: Any) -> None:
        if not isinstance(message, RatefitWarning):
            show_warning(message, *details, **options)
        elif isinstance(message.args[0], Finding):
            findings.append(message.args[0])
        else:
            findings.append(Finding("warning", str(message)))

    with warnings.catch_warnings(action="always", category=RatefitWarning):
        warnings.showwarning = record_warning
        yield findings


def print_result(
    table: pl.DataFrame | str, format: str, nobs: int, findings: Sequence[Finding], **extra: Any
) -> None:
    """Print a table and its findings. `extra` adds JSON keys; other non-text formats use stderr."""
    text = table if isinstance(table, str) else render(table, format)
    if format == "json":
        metadata = to_json_value(
            {"nobs": nobs, "findings": [asdict(finding) for finding in rewrite_findings(findings)], **extra}
        )
        # The table is spliced in as text, because json.dumps would be slow on a million rows.
        click.echo(f'{{"table": {text}, {json.dumps(metadata)[1:]}')
        return
    # Without color=True, click strips ANSI-like sequences from piped text, which would alter labels.
    click.echo(text, color=True)
    if format == "text":
        click.echo(f"\nRows used: {nobs:,}")
    print_findings(findings, to_stderr=format != "text")


def print_findings(findings: Sequence[Finding], to_stderr: bool) -> None:
    for finding in rewrite_findings(findings):
        click.echo(f"Note: {escape_control_characters(str(finding))}", err=to_stderr)
