"""A table as an Excel workbook. Numbers keep every digit, and text is never a formula, a link or a date."""

import math
import textwrap
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import polars as pl
from xlsxwriter import Workbook

from ratefit.errors import RatefitError
from ratefit.presentation.journal import MIN_SHOWN_P, AnnotatedTable, choose_decimals, is_p_value_column
from ratefit.presentation.tables import escape_control_characters, format_number

MAX_ROWS, MAX_COLUMNS, _MAX_TEXT_LENGTH = 1_048_576, 16_384, 32_767  # Excel's own limits
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits, so a longer identifier is written as text
_MAX_WIDTH, _NOTE_WIDTH = 50, 110  # characters
_LINE_HEIGHT = 16  # points
_PART_NAMES = {2: ["standard error"], 3: ["lower", "upper"]}  # by the count of numbers in a cell


class Column(NamedTuple):
    header: str
    values: list[Any]
    number_formats: list[str]
    is_numeric: bool


def write_workbook(annotated: AnnotatedTable, file: BinaryIO) -> None:
    first_row, row_count = 2 * bool(annotated.title), annotated.table.height
    notes = [line for note in annotated.notes for line in textwrap.wrap(note, _NOTE_WIDTH)]
    if first_row + row_count + len(notes) + 2 > MAX_ROWS or annotated.table.width > MAX_COLUMNS:
        raise RatefitError(
            f"A sheet has at most {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Write a .csv."
        )
    columns = [part for column in annotated.table for part in _split_column(annotated, column)]
    widths = list(map(_measure_column, columns))
    with Workbook(file, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("Table")
        get_format = cache(lambda **properties: workbook.add_format(properties))
        if annotated.title:
            _write_text(sheet, 0, 0, annotated.title, get_format(bold=True))
        for index, column in enumerate(columns):
            align, indent = ("right", 0) if column.is_numeric else ("left", 1)
            header_format = get_format(bold=True, top=1, bottom=1, text_wrap=True, align=align, indent=indent)
            _write_text(sheet, first_row, index, column.header, header_format)
            for row, (value, pattern) in enumerate(zip(column.values, column.number_formats, strict=True), 1):
                is_text = isinstance(value, str)
                style = get_format(
                    num_format="@" if is_text else pattern,
                    align=align,
                    indent=indent,
                    bottom=int(row == row_count),
                )
                if is_text:
                    _write_text(sheet, first_row + row, index, value, style)
                else:
                    sheet.write(first_row + row, index, value, style)
            sheet.set_column(index, index, widths[index])
        line_counts = (len(textwrap.wrap(c.header, int(w) - 2)) for c, w in zip(columns, widths, strict=True))
        sheet.set_row(first_row, _LINE_HEIGHT * max(1, *line_counts))
        for row, line in enumerate(notes, first_row + row_count + 2):
            _write_text(sheet, row, 0, line, get_format(font_size=9))
        sheet.freeze_panes(first_row + 1, 0)
        sheet.set_landscape()
        sheet.fit_to_pages(1, 0)


def _write_text(sheet: Any, row: int, column: int, text: str, style: Any) -> None:
    if len(text := escape_control_characters(text)) > _MAX_TEXT_LENGTH:
        raise RatefitError(f"A cell holds at most {_MAX_TEXT_LENGTH:,} characters, not {len(text):,}.")
    if text.startswith("<r>"):  # XlsxWriter would copy such a string into the file as XML
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:], style)
    else:
        sheet.write_string(row, column, text, style)


def _split_column(annotated: AnnotatedTable, column: pl.Series) -> list[Column]:
    """Give each number behind a formatted cell, such as a ratio and its limits, a column of its own."""
    if column.dtype.is_numeric():
        pattern = _build_number_format(choose_decimals(column))
        if is_p_value_column(column):
            pattern = f'[<{MIN_SHOWN_P}]"<{MIN_SHOWN_P}";{pattern}'
        return [Column(column.name, list(map(_to_cell_value, column)), [pattern] * len(column), True)]
    texts = [None if value is None or value == "" else str(value) for value in column]
    if (cells := annotated.cells.get(column.name)) is None:
        return [Column(column.name, texts, ["@"] * len(texts), False)]
    patterns = [_build_number_format(cell.decimals) for cell in cells]
    parts = []
    for index, header in enumerate([column.name, *_PART_NAMES.get(max(len(c.numbers) for c in cells), [])]):
        values = [
            _to_cell_value(cell.numbers[index]) if index < len(cell.numbers) else None if index else text
            for cell, text in zip(cells, texts, strict=True)
        ]
        parts.append(Column(header, values, patterns, True))
    return parts


def _to_cell_value(value: Any) -> float | str | None:
    if value is None:
        return None
    is_representable = abs(value) < _MAX_EXACT_INTEGER if isinstance(value, int) else math.isfinite(value)
    return float(value) if is_representable else format_number(value)


def _build_number_format(decimals: int | None) -> str:
    return "0.00E+00" if decimals is None else f"{0:.{decimals}f}"


def _measure_column(column: Column) -> float:
    lengths = [
        len(value) if isinstance(value, str) else len(f"{value:.0f}") + min(len(pattern), 9) - 1
        for value, pattern in zip(column.values, column.number_formats, strict=True)
        if value is not None
    ]
    header_length = max(len(column.header) / 2, *map(len, column.header.split() or [""]))
    return min(max(header_length, *lengths, 0), _MAX_WIDTH) + 4
