"""Writing a table to a file: whole in any format, or to CSV or Parquet one batch at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, takewhile
from os import PathLike
from pathlib import Path
from threading import Event
from typing import BinaryIO

import polars as pl

from ratefit.errors import RatefitError
from ratefit.presentation.journal import AnnotatedTable
from ratefit.presentation.tables import format_csv_rows, render
from ratefit.writing import InputPaths, OutputPath, open_atomically
lazy from ratefit.presentation.excel import write_workbook
lazy from ratefit.presentation.word import write_document

_FORMATS = {
    ".docx": "docx",
    ".xlsx": "xlsx",
    ".csv": "csv",
    ".tex": "latex",
    ".md": "markdown",
    ".html": "html",
    ".json": "json",
    ".txt": "text",
}


def find_table_format(path: OutputPath) -> str:
    if not isinstance(path, str | PathLike) or (format := _FORMATS.get(Path(path).suffix.lower())) is None:
        raise RatefitError(f"Cannot write a table to {path}: the name must end in {', '.join(_FORMATS)}.")
    return format


def write_table(annotated: AnnotatedTable, path: OutputPath, input_paths: InputPaths = ()) -> None:
    format = find_table_format(path)
    if not isinstance(annotated.title, str | None):
        raise RatefitError(f"title must be text, not {annotated.title!r}.")
    with open_atomically(path, input_paths) as file:
        if format == "docx":
            write_document(annotated, file)
        elif format == "xlsx":
            write_workbook(annotated, file)
        else:
            charset = '<meta charset="utf-8">\n' * (format == "html")
            file.write(f"{charset}{annotated.render_table(format)}\n".encode())


def write_batches(batches: Iterator[pl.DataFrame], path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise RatefitError(f"The output {str(path)!r} must end in .csv or .parquet.")
    first_batch = next(batches)
    batches = chain([first_batch], batches)
    with open_atomically(path) as file:
        if path.suffix.lower() == ".parquet":
            _write_parquet(batches, first_batch.schema, file)
        else:
            file.write((render(first_batch.clear(), "csv") + "\n").encode())
            file.writelines(format_csv_rows(batch).encode() for batch in batches)


def _write_parquet(batches: Iterator[pl.DataFrame], schema: pl.Schema, file: BinaryIO) -> None:
    errors: list[RatefitError] = []
    is_cancelled = Event()

    def generate_batches(*_: object) -> Iterator[pl.DataFrame]:
        try:
            yield from (
                batch.cast(schema) for batch in takewhile(lambda _: not is_cancelled.is_set(), batches)
            )
        except RatefitError as error:  # polars would wrap it in an exception of its own
            errors.append(error)

    query = pl.io.plugins.register_io_source(generate_batches, schema=schema)
    # Signal handlers run on the main thread, which polars would block until the whole file is written.
    with ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(query.sink_parquet, file).result()
        except pl.exceptions.ComputeError as error:  # how polars reports a failed write
            raise OSError(str(error)) from error
        finally:
            is_cancelled.set()
    if errors:
        raise errors[0]
