"""Reading one file or many, whole or in batches that agree with each other."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import polars as pl

from ratefit.data.dtypes import widen_float
from ratefit.data.files.delimited import read_delimited
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.sources import Location, OpenFile, Source, buffer_pipe, expand_paths, open_source
from ratefit.data.files.values import is_code
from ratefit.errors import RatefitError, format_list
lazy from ratefit.data.files.columnar import count_rows, read_columnar, scan_columnar
lazy from ratefit.data.files.labelled import read_labelled
lazy from ratefit.data.files.r_data import read_r_data
lazy from ratefit.data.files.workbook import read_workbook

BATCH_ROWS = 250_000
LARGE_ROWS = 4_000_000
LARGE_BYTES = 200_000_000

_GZIP_RATIO = 4  # usual for tables; the size that gzip records wraps around at 4 GiB


class _KindChangedError(RatefitError):
    column: str


def read(
    path: Location,
    *,
    columns: Sequence[str] = (),
    optional: Sequence[str] = (),
    codes: Collection[str] = (),
    sheet: str | int | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
) -> pl.DataFrame:
    """Read text, Parquet, Arrow, Excel, Stata, SPSS, SAS or R data, refusing what is ambiguous.

    Args:
        path: A local path, a glob, or a file opened in binary mode.
        columns: The columns to read, matched ignoring case and stray spaces. By default, all.
        optional: Further columns to read if the file has them. Without `columns`, they mark the header row.
        codes: Columns to give as their stored numbers, not as value labels or dates.
        sheet: A workbook's sheet, by name or by number from 1, or a data frame's name in an .rda file.
        decimal: The decimal mark, "." or ",".
        thousands: The thousands separator: ",", ".", " " or "'".
        encoding: The text encoding, if it is not UTF-8, UTF-16 or Windows-1252.

    Returns:
        The table, in memory.

    Raises:
        RatefitError: If the file cannot be read, lacks a requested column, or is ambiguous.
    """
    return read_frame(path, ReadOptions(columns, optional, codes, sheet, decimal, thousands, encoding))


def read_frame(path: Location, options: ReadOptions) -> pl.DataFrame:
    path = buffer_pipe(path)
    while True:
        try:
            return _concatenate_frames(list(_read_consistent(expand_paths(path), options, None)))
        except _KindChangedError as change:
            # Text far down makes the whole column text, and the numbers above need their spelling back.
            if change.column in options.text:
                raise
            options.text.add(change.column)


def read_raw_head(path: Location, options: ReadOptions, row_count: int) -> pl.DataFrame:
    """Read at least `row_count` rows under `options.is_raw`. Files of a glob may differ in their columns."""
    frames: list[pl.DataFrame] = []
    for source in expand_paths(path):
        with open_source(source) as file:
            for frame in _read_file(file, options, BATCH_ROWS):
                frames.append(frame)
                if sum(map(len, frames)) >= row_count:
                    return pl.concat(frames, how="diagonal_relaxed")
    raise RatefitError(f"{path} changed while it was read.")


def read_batches(path: Location, options: ReadOptions) -> Iterator[pl.DataFrame]:
    """Yield the rows of `read_frame` in bounded memory."""
    pending: list[pl.DataFrame] = []
    for frame in _read_consistent(expand_paths(path), options, BATCH_ROWS):
        pending.append(frame)
        if (rows := sum(map(len, pending))) >= BATCH_ROWS:
            yield from _concatenate_frames(pending).iter_slices(math.ceil(rows / (rows // BATCH_ROWS)))
            pending = []
    if pending:
        yield _concatenate_frames(pending)


def is_large(path: Location) -> bool:
    """Whether the files are better streamed than loaded, going by their metadata and sizes."""
    share = 0.0
    for source in expand_paths(path):
        # A pipe can be read only once, and does not tell its size.
        if isinstance(source, Path) and source.is_file():
            with open_source(source) as file:
                if file.path and file.format in ("parquet", "arrow"):
                    share += count_rows(scan_columnar(file.path, file.format)) / LARGE_ROWS
                else:
                    share += source.stat().st_size * (1 if file.path else _GZIP_RATIO) / LARGE_BYTES
        if share > 1:
            return True
    return False


def _read_file(file: OpenFile, options: ReadOptions, batch_rows: int | None) -> Iterator[pl.DataFrame]:
    if file.format == "workbook":
        return read_workbook(file, options)
    if file.format == "r":
        return read_r_data(file, options)
    if options.sheet is not None:
        raise RatefitError("This is not a workbook, so it has no sheets. Leave out sheet.")
    if file.format == "text":
        return read_delimited(file.stream, options)
    if file.format in ("parquet", "arrow", "arrow stream"):
        return read_columnar(file, options, batch_rows)
    return read_labelled(file, options)


def _read_consistent(
    sources: Sequence[Source], options: ReadOptions, batch_rows: int | None
) -> Iterator[pl.DataFrame]:
    """Every file's batches, with the same columns holding the same kinds of value."""
    names: list[str] = []
    kinds: dict[str, str] = {}
    for source in sources:
        with open_source(source) as file:
            rows = 0
            for frame in _read_file(file, options, batch_rows):
                if frame.is_empty():
                    continue
                names = names or frame.columns
                if differing := sorted(set(names).symmetric_difference(frame.columns)):
                    listed = format_list(differing)
                    raise RatefitError(f"Its columns differ from the earlier files' in {listed}.")
                for column in frame:
                    _check_kind(column, kinds, rows)
                options.text.update(name for name, kind in kinds.items() if kind == "text")
                rows += frame.height
                yield frame if frame.columns == names else frame.select(map(frame.get_column, names))
            if not names and source is sources[-1]:
                raise RatefitError("There are no rows of data.")


def _check_kind(column: pl.Series, kinds: dict[str, str], rows_before: int) -> None:
    if column.null_count() == len(column):
        return
    kind = _classify_dtype(column.dtype)
    if kinds.setdefault(column.name, kind) == kind:
        return
    differing = column.is_not_null()
    if column.dtype == pl.String:
        is_usual = column.str.contains(r"(?i)^([-+]?[\d.,]{1,18}|[-+]?\d*[.,][\de+-]+|true|false)$")
        is_unusual = ~is_usual | is_code(column)
        differing = is_unusual if is_unusual.any() else differing
    row = differing.arg_true()[0]
    error = _KindChangedError(
        f"Row {rows_before + row + 1} has {column[row]!r} in column {column.name!r}, which holds {kind} here "
        f"but {kinds[column.name]} before. Correct the value, or store the column as one type throughout."
    )
    error.column = column.name
    raise error


def _classify_dtype(dtype: pl.DataType) -> str:
    if dtype.is_numeric():
        return "numbers"
    return "text" if dtype in (pl.String, pl.Enum) else f"{dtype.base_type()} values".lower()


def _concatenate_frames(frames: list[pl.DataFrame]) -> pl.DataFrame:
    if len(frames) == 1:
        return frames[0]
    names = frames[0].columns
    return pl.DataFrame([_concatenate_columns([frame[name] for frame in frames]) for name in names])


def _concatenate_columns(parts: list[pl.Series]) -> pl.Series:
    dtypes = [part.dtype for part in parts if part.null_count() < len(part)] or [parts[0].dtype]
    dtype = dtypes[0]
    if all(isinstance(other, pl.Enum) for other in dtypes):
        levels = pl.concat([other.categories for other in dtypes if isinstance(other, pl.Enum)])
        dtype = pl.Enum(levels.unique(maintain_order=True))
    elif any(other != dtype for other in dtypes):
        dtype = {"numbers": pl.Float64(), "text": pl.String()}.get(_classify_dtype(dtype), dtype)
    via = pl.String() if isinstance(dtype, pl.Enum) else dtype
    return pl.concat(widen_float(p) if dtype == pl.Float64 else p.cast(via).cast(dtype) for p in parts)
