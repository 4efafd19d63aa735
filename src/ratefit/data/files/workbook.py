"""Spreadsheets: choosing the sheet, and its cells as the text that a CSV would hold."""

from collections.abc import Iterator, Sequence

import polars as pl
lazy from fastexcel import ExcelReader, ExcelSheet, FastExcelError, read_excel

from ratefit.data.files.header import HEAD_ROWS, Row, build_layout, find_header, list_filled
from ratefit.data.files.options import ReadOptions, fold_name
from ratefit.data.files.sources import OpenFile, make_corruption_error
from ratefit.data.files.table import TableReader
from ratefit.errors import RatefitError, format_list, suggest_name

_DATE_CELL = r"^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?$"


def read_workbook(file: OpenFile, options: ReadOptions) -> Iterator[pl.DataFrame]:
    try:
        book = read_excel(file.stream.read())
        sheet = (
            _find_table_sheet(book, options.headings)
            if options.sheet is None
            else _load_named_sheet(book, options.sheet)
        )
        rows = _read_rows(book, sheet)
    except FastExcelError as error:
        raise make_corruption_error(f"it is not a readable workbook: {error}") from error
    head = rows[:HEAD_ROWS]
    index, _ = find_header(head, options.headings)
    reader = TableReader(build_layout(head, index, options), options, separator=None)
    for frame in reader.convert_blocks([reader.select_data_rows(enumerate(rows[index + 1 :], index + 2))]):
        yield pl.DataFrame([_convert_dates(column) for column in frame])


def _load_named_sheet(book: ExcelReader, sheet: str | int) -> ExcelSheet:
    names = book.sheet_names
    by_key = {str(number): name for number, name in enumerate(names, 1)} | {fold_name(n): n for n in names}
    if fold_name(str(sheet)) not in by_key:
        raise RatefitError(f"There is no sheet {sheet!r}. {suggest_name(str(sheet), names)}")
    return book.load_sheet(by_key[fold_name(str(sheet))], header_row=None, skip_rows=0, dtypes="string")


def _find_table_sheet(book: ExcelReader, columns: Sequence[str]) -> ExcelSheet:
    """The one visible sheet that holds the columns or, if none are named, that holds a table."""
    ranked = []
    for name in book.sheet_names:
        sheet = book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
        head = sheet.to_polars().head(HEAD_ROWS).fill_null("").rows()
        if sheet.visible == "visible" and any(map(list_filled, head)):
            is_prose = sum(len(list_filled(row)) > 1 for row in head) < 2
            ranked.append(((find_header(head, columns)[1], is_prose), sheet))
    if not ranked:
        raise RatefitError("The visible sheets are empty. To read a hidden sheet, set sheet.")
    best = min(rank for rank, _ in ranked)
    sheets = [sheet for rank, sheet in ranked if rank == best]
    if len(sheets) > 1 and best[0] == 0:
        raise RatefitError(
            f"Several sheets hold {'these columns' if columns else 'a table'}: "
            f"{format_list([repr(sheet.name) for sheet in sheets])}. Choose one, as in "
            f"sheet={sheets[0].name!r}."
        )
    return sheets[0]


def _read_rows(book: ExcelReader, sheet: ExcelSheet) -> list[Row]:
    # As text, number cells are rounded to nine decimals, so their digits come from a second reading.
    numbers = book.load_sheet(sheet.name, header_row=None, skip_rows=0, dtypes="float").to_polars()
    columns = []
    for text, exact in zip(sheet.to_polars(), numbers, strict=True):
        rounded = (text.cast(pl.Float64, strict=False) != exact).fill_null(False)
        columns.append(exact.cast(pl.String).zip_with(rounded, text).fill_null(""))
    return list(pl.DataFrame(columns).rows())


def _convert_dates(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String or not (is_date := column.str.contains(_DATE_CELL)).any():
        return column
    if is_date.all():
        times = column.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False)
        if times.null_count() == column.null_count():
            return times.dt.date() if (times == times.dt.truncate("1d")).all() else times
    return column.str.strip_suffix(" 00:00:00")  # among dates typed as text, they read as ISO dates
