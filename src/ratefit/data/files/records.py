"""Parsing with polars, and what polars does not report: each record's line and its number of cells."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ratefit.data.files.blocks import NEWLINE, QUOTE, RETURN
from ratefit.errors import RatefitError


def parse_block(block: bytes, separator: str, dtypes: Sequence[Any], **options: Any) -> pl.DataFrame:
    """Return the records, with each column named by its index. Short records are padded with nulls."""
    schema = {str(index): dtype for index, dtype in enumerate(dtypes)}
    return pl.read_csv(block, has_header=False, separator=separator, schema=schema, **options)


def measure_records(block: bytes, separator: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Return each record's zero-based first line and cell count, or None unless quotes follow RFC 4180."""
    codes = np.frombuffer(block if block.endswith(b"\n") else block + b"\n", np.uint8)
    delimiter = ord(separator)
    offsets = np.flatnonzero((codes == delimiter) | (codes == NEWLINE) | (codes == QUOTE))
    marks = codes[offsets]
    is_quote = marks == QUOTE
    neighbors = np.append(codes[offsets[is_quote][::2] - 1], codes[offsets[is_quote][1::2] + 1])
    if len(neighbors) % 2 or not np.isin(neighbors, (delimiter, NEWLINE, RETURN, QUOTE)).all():
        return None
    is_outside = ~(np.logical_xor.accumulate(is_quote) | is_quote)
    last_lines = np.flatnonzero(is_outside[marks == NEWLINE])
    cell_counts = np.diff(np.flatnonzero(marks[is_outside] == NEWLINE), prepend=-1)
    return np.append(0, last_lines[:-1] + 1), cell_counts


def split_records(
    block: bytes, separator: str, first_line: int, max_width: int | None = None
) -> list[tuple[int, Sequence[str]]]:
    """Return each record's line and cells. Without `max_width`, as in titles, a quote may stay open."""
    block = block.replace(b"\r\n", b"\n").removesuffix(b"\n") + b"\n"

    def repair_quotes(match: re.Match[bytes]) -> bytes:
        if not match[1] and max_width and match[0].lstrip().startswith(b'"'):
            raise RatefitError(
                f"Line {first_line + block.count(NEWLINE, 0, match.start())} has a quote that is not closed "
                "where its cell ends. Close it, and double any quote inside a cell. If it is the last line, "
                "the file may be cut short."
            )
        return match[1] or b'"' + match[0].replace(b'"', b'""') + b'"'

    if (measures := measure_records(block, separator)) is None:
        ends = separator.encode() + b"\n"
        cell = rb'(?<![^%b])(?: *("(?:[^"]|"")*+") *(?=[%b])|[^"%b]*+"[^%b]*)' % ((ends,) * 4)
        block = re.sub(cell, repair_quotes, block)
        measures = measure_records(block, separator)
    assert measures is not None
    lines, counts = (values.tolist() for values in measures)
    width = min(max(counts), max_width or max(counts))
    # A full first record fixes the width, and keeps polars from taking the text for compressed data.
    block = separator.join(["x"] * width).encode() + b"\n" + block
    rows = parse_block(block, separator, [pl.String] * width, truncate_ragged_lines=True).fill_null("").rows()
    records = zip(lines, counts, rows[1:], strict=True)
    return [(first_line + line, row[:count] + ("",) * (count - width)) for line, count, row in records]


def replace_whitespace(block: bytes) -> bytes:
    """Turn runs of spaces and tabs between cells into single tabs."""
    block = re.sub(rb'[ \t]*+((?:"[^"\n]*"|[^ \t\r\n])++)[ \t\r]*', rb"\1\t", block)
    return block.replace(b"\t\n", b"\n").removesuffix(b"\t")
