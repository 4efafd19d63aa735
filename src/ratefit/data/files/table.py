"""Rows of text to typed frames, without blank rows and notes. Delimited files and workbooks share this."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from ratefit.data.files.header import Layout, Row, has_numbers, list_filled, measure_extent
from ratefit.data.files.numbers import NumberParser
from ratefit.data.files.options import ReadOptions, fold_name
from ratefit.data.files.values import convert_cells, strip_cells
from ratefit.errors import RatefitError, format_count

_NOTE = re.compile(
    r"\s*((data )?sources?\b|(foot)?notes?\b|quelle\b|#\s|[*†©]|```|---$|\x1a|\(\d+ rows)", re.I
)


@dataclass(frozen=True)
class Cells:
    text: pl.DataFrame  # columns are named by index, and are String unless listed in `float_columns`
    lines: Sequence[int] | np.ndarray


class TableReader:
    def __init__(self, layout: Layout, options: ReadOptions, separator: str | None) -> None:
        self.layout, self._options = layout, options
        self._numbers = NumberParser(options, separator, layout.sample)
        self.loaded_indexes = sorted({*layout.indexes.values(), layout.width - 1})  # last: for short rows
        # Columns of plain decimals in the first block, which parse faster as floats, with their null markers.
        self.float_columns: Mapping[int, str | None] = {}

    def select_data_rows(self, records: Iterable[tuple[int, Row]]) -> Cells:
        layout = self.layout
        rows: list[tuple[int, Row]] = []
        note_count, is_after_gap = 0, False  # notes at the end of `rows` count as data if data follows
        for line, row in records:
            if not measure_extent(row):
                is_after_gap = True
            elif not _is_note(row, layout.width, is_after_gap or note_count > 0):
                rows.append((line, row))
                note_count, is_after_gap = 0, False
            elif not row[0].startswith("# "):
                rows.append((line, row))
                note_count += 1
        del rows[len(rows) - note_count :]
        for line, row in rows:
            if len(row) != layout.width and len(row) != len(layout.header):
                raise _make_width_error(line, row, len(layout.header))
        text = {
            str(i): [row[i] or None if i < len(row) else None for _, row in rows] for i in self.loaded_indexes
        }
        return Cells(pl.DataFrame(text, schema=dict.fromkeys(text, pl.String)), [line for line, _ in rows])

    def convert_blocks(self, blocks: Iterable[Cells]) -> Iterator[pl.DataFrame]:
        indexes = self.layout.indexes
        for number, cells in enumerate(cells for cells in blocks if len(cells.lines)):
            columns = [cells.text[str(index)].alias(name) for name, index in indexes.items()]
            if self._options.is_raw:
                yield pl.DataFrame([strip_cells(column) for column in columns])
                continue
            describe = partial(_describe_cell, cells)
            frame = pl.DataFrame([convert_cells(c, self._numbers, partial(describe, c)) for c in columns])
            if all(dtype == pl.String for dtype in frame.dtypes):
                self._reject_repeated_header(cells)
            if number == 0:
                self.float_columns = {
                    indexes[text.name]: _find_null_marker(text, values)
                    for text, values in zip(columns, frame, strict=True)
                    if values.dtype == pl.Float64 and self._numbers.decimal_marks.get(text.name) == "."
                    if text.name not in (self._options.labels or ())
                }
            yield frame

    def _reject_repeated_header(self, cells: Cells) -> None:
        names = {i: fold_name(name) for i, name in enumerate(self.layout.header) if i in self.loaded_indexes}
        same = [
            strip_cells(cells.text[str(i)]).str.to_lowercase() == name for i, name in names.items() if name
        ]
        # In a single column, one label that is also the column's name says little.
        if len(same) > 1 and len(rows := pl.select(pl.all_horizontal(same)).to_series().arg_true()):
            raise RatefitError(
                f"Line {cells.lines[rows[0]]} repeats the header, as when files are pasted together. "
                "Delete it, or read the separate files with a glob such as 'part-*.csv'."
            )


def _find_null_marker(text: pl.Series, values: pl.Series) -> str | None:
    return text.filter(values.is_null()).drop_nulls()[0] if values.null_count() > text.null_count() else None


def _describe_cell(cells: Cells, column: pl.Series, row: int) -> str:
    return f"Line {cells.lines[row]} has {column[row].strip()!r} in column {column.name!r}"


def _is_note(row: Row, width: int, is_set_apart: bool) -> bool:
    if width == 1 or (len(row) == width and row[0] and row[-1]):  # nearly every row, so decided first
        return False
    cells = list_filled(row)
    if len(row) != width and _NOTE.match(cells[0]):
        return True
    if has_numbers(cells) or (len(row) == width and len(cells) > 1):
        return False
    # A word or two on a line of their own may be all that is left of a truncated row.
    return is_set_apart or bool(_NOTE.match(cells[0])) or (len(row) == 1 and len(cells[0].split()) > 3)


def _make_width_error(line: int, row: Row, width: int) -> RatefitError:
    remedy = (
        "Put quotes around any cell that holds the separator, such as a number with a comma in it."
        if len(row) > width
        else "Complete the row, or delete it if it is a note. If it is the last, the file may be cut short."
    )
    remedy += " If the first cell is a row name from R, write with row.names=FALSE." * (len(row) == width + 1)
    count = format_count(len(row), "cell")
    cells = str(list(row))[:120]
    return RatefitError(f"Line {line} has {count} where the header has {width}: {cells}. {remedy}")
