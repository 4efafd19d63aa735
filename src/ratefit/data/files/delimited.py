"""CSV and its relatives: choosing the separator, and checking each block's row widths."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import IO

import polars as pl

from ratefit.data.files.blocks import NEWLINE, QUOTE, count_byte, read_blocks
from ratefit.data.files.header import HEAD_ROWS, Row, build_layout, find_header, has_numbers, is_number
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.records import measure_records, parse_block, replace_whitespace, split_records
from ratefit.data.files.table import Cells, TableReader
from ratefit.data.files.values import QUOTABLE_MARKERS, QUOTED_PREFIX
from ratefit.errors import RatefitError
from ratefit.parallel import prefetch_items

_SEPARATORS = "\t;|,"  # the comma loses ties, as it also occurs in numbers and prose
_WHITESPACE = " "


def read_delimited(stream: IO[bytes], options: ReadOptions) -> Iterator[pl.DataFrame]:
    blocks = prefetch_items(read_blocks(stream, options.encoding))
    first_block = next(blocks)
    lines = list(islice(io.BytesIO(first_block), HEAD_ROWS))
    if lines and b"\0" in lines[0]:
        raise RatefitError("This is not a table in a known format. For UTF-16, set encoding='utf-16-le'.")
    separator, records, index = _choose_separator(b"".join(lines), options.headings)
    head = [row for _, row in records]
    body_line = records[index + 1][0] if index + 1 < len(records) else len(lines) + 1
    if _has_row_names(head[index], head[index + 1 :], b"".join(lines[body_line - 1 : body_line]), separator):
        head[index] = ("", *head[index])
    body: Iterator[bytes] = chain([first_block[sum(map(len, lines[: body_line - 1])) :]], blocks)
    if separator == _WHITESPACE:
        body, separator = map(replace_whitespace, body), "\t"
    reader = TableReader(build_layout(head, index, options), options, separator)
    yield from reader.convert_blocks(prefetch_items(_split_blocks(body, body_line, separator, reader)))


def _choose_separator(text: bytes, columns: Sequence[str]) -> tuple[str, list[tuple[int, Row]], int]:
    """Return the separator, the records that it gives with their lines, and the header's index."""

    def score(separator: str) -> tuple[tuple[int, int], tuple[str, list[tuple[int, Row]], int]]:
        source = (replace_whitespace(text), "\t") if separator == _WHITESPACE else (text, separator)
        records = split_records(*source, first_line=1)
        head = [row for _, row in records]
        index, missing_count = find_header(head, columns)
        width = len(head[index])
        counts = Counter(len(row) for row in head[index:] if separator != _WHITESPACE or has_numbers(row))
        agreeing_count = max(counts[width], counts[width + 1]) if width > 1 else int(separator == ",")
        return (missing_count, -agreeing_count), (separator, records, index)

    scores = [score(mark) for mark in _SEPARATORS if mark.encode() in text or mark == ","]
    (missing_count, negative_count), _ = best = min(scores, key=itemgetter(0))
    if b" " in text and (missing_count or -2 * negative_count <= text.count(b"\n")):
        best = min(best, score(_WHITESPACE), key=itemgetter(0))
    return best[1]


def _has_row_names(header: Row, rows: Sequence[Row], first_line: bytes, separator: str) -> bool:
    """R's write.table puts a row name, quoted or counting from 1, before each row but not in the header."""
    rows = [row for row in rows if len(row) > 1]
    names = [row[0] for row in rows]
    if not any(row[-1] for row in rows) or any(len(row) != len(header) + 1 for row in rows):
        return False
    is_sequence = separator != "," and names == [str(number + 1) for number in range(len(names))]
    return is_sequence or (first_line.startswith(b'"') and len(set(names)) == len(names))


def _split_blocks(blocks: Iterable[bytes], line: int, separator: str, reader: TableReader) -> Iterator[Cells]:
    def split_block(block: bytes) -> Cells:
        cells, max_width = _parse_regular(block, line, separator, reader), 2 * reader.layout.width
        return cells or reader.select_data_rows(split_records(block, separator, line, max_width))

    for block in blocks:
        cells = split_block(block)
        # polars does not report which cells were quoted, so quoted markers get a prefix and a second parse.
        text = [c for c in cells.text if c.dtype == pl.String and len(c) and not is_number(c[0] or "")]
        markers = {m for c in text if QUOTE in block for m in c.filter(c.is_in(QUOTABLE_MARKERS)).unique()}
        marked = block
        for marker in markers:
            marked = marked.replace(f'"{marker}"'.encode(), f'"{QUOTED_PREFIX}{marker}"'.encode())
        yield cells if len(marked) == len(block) else split_block(marked)
        line = cells.lines.stop if isinstance(cells.lines, range) else line + count_byte(block, NEWLINE)


def _parse_regular(block: bytes, line: int, separator: str, reader: TableReader) -> Cells | None:
    """Return the block's cells if every record is a data row of the right width."""
    width = reader.layout.width
    text = _parse_columns(block, separator, reader, reader.float_columns)
    if text is None or text.is_empty() or _has_blank_rows(block, separator, width, text):
        return None
    last_cells = block[block.rfind(b"\n", 0, -1) + 1 :].split(separator.encode())
    if width > 1 and sum(bool(cell.strip(b' "\r\n')) for cell in last_cells) <= 1:  # perhaps a footnote
        return None
    # polars pads short rows with nulls, and overlooks long ones unless it reads every column.
    # Once one kind is ruled out, the total of separators rules out the other.
    has_quotes = QUOTE in block
    no_short, no_long = not text[str(width - 1)].has_nulls(), text.width == width
    is_regular = no_short and no_long
    if not is_regular and (no_short or (no_long and not has_quotes)):
        is_regular = count_byte(block, ord(separator)) == text.height * (width - 1)
    if is_regular and not (has_quotes and count_byte(block, NEWLINE) + (block[-1] != NEWLINE) != text.height):
        return Cells(text, range(line, line + text.height))
    measures = measure_records(block, separator)
    if measures is None or len(measures[0]) != text.height or (measures[1] != width).any():
        return None
    return Cells(text, line + measures[0])


def _parse_columns(
    block: bytes, separator: str, reader: TableReader, float_columns: Mapping[int, str | None]
) -> pl.DataFrame | None:
    dtypes = [pl.Float64 if index in float_columns else pl.String for index in range(reader.layout.width)]
    null_values = {str(index): marker for index, marker in float_columns.items() if marker} or None
    try:
        return parse_block(block, separator, dtypes, null_values=null_values, columns=reader.loaded_indexes)
    except pl.exceptions.PolarsError:
        return _parse_columns(block, separator, reader, {}) if float_columns else None


def _has_blank_rows(block: bytes, separator: str, width: int, text: pl.DataFrame) -> bool:
    return (
        all(column.has_nulls() for column in text)
        and any(separator.join([cell] * width).encode() in block for cell in ("", '""'))
        and text.select(pl.all_horizontal(pl.all().is_null()).any()).item()
    )
